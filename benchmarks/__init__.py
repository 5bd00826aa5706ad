"""stoker's benchmarks. Run `python -m benchmarks --help` from the repository's root.

Every figure compares contenders within one run. Each contender has a process of its own, forked
from one that has imported torch and has never run a loader. They take turns, one working while the
others idle, and the order is reversed each round. A ratio is the median over the rounds, and its
spread is their least and greatest. Files come from the page cache.

Each file in `rows/` is a group of rows, and its docstring gives the rest of their method. To add
a group, add a file such as `rows/my_group.py`. Its row is then `my-group/sums`:

    @row("sums", "Sums of a range")
    def sums(bench):
        def prepare(name):      # in the contender's process, off the clock
            loader = loader_class(name)(range(10_000), 100)
            return lambda: sum(batch.sum().item() for batch in loader)      # timed

        runs = bench.compare({name: partial(prepare, name) for name in LOADERS})
        bench.report("speed-up", ratios(runs["torch"], runs["stoker"]), at_least=1)
"""
