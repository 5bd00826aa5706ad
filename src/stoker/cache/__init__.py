"""`cache=` and `@stoker.cached`: results of pure operations, kept once for the whole host.

docs/cache.md explains the design. Nothing here is imported until one of the two is used.
"""
