"""The readers against the usual ways to read the same files: `python -m benchmarks.readers --help`.

Every run of every contender is a process of its own, forked from one that has loaded nothing.
Contenders take turns, and the order is reversed each round. A run is one epoch, timed from before
the loader is built, so it includes starting the workers but not indexing the files. Files come from
the page cache. A ratio is the median over the rounds, each of which compares neighbouring runs.
"""
