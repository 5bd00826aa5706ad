"""executor="ray": ordinary workers on other machines, each the child of a Ray actor.

    Pool <-channel-> Relay (a thread) <-Ray-> Host (the actor) <-channel-> worker (serve.main)

To the worker pool a relay is a worker's end of a channel, and to the worker its host is the pool.
Neither reads a message, except to copy a result's large fields from one slab to another.

Ray itself is reached through `session.import_ray()`, so that it stays optional.
"""
