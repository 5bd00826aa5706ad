"""What a loader costs where loading itself costs next to nothing.

The first four rows give stoker's CPU time over torch's, with that of the workers. torch is held to
one thread.

The `holds-` rows give the time that stoker's inspection of the dataset adds to an epoch after the
first. Both contenders are stoker's loader, and both processes have built the large object, so that
their forks cost the same. Only one's dataset holds it. The target is 10 ms or 5% of the epoch.
"""

import random
import statistics
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from benchmarks.harness import LOADERS, Bench, loader_class, ratios, row

EPOCHS_PER_RUN = 4
_built: list[Any] = []


def against_torch(name: str, title: str, at_most: float) -> Callable[[Any], None]:
    """Register a function that takes a loader class, and returns the work to be timed."""

    def register(prepare: Callable[[Any], Callable[[], Any]]) -> None:
        def contender(loader: str) -> Callable[[], Any]:
            torch.set_num_threads(1)
            torch.manual_seed(0)
            return prepare(loader_class(loader))

        @row(name, title, runs=5)
        def measure(bench: Bench) -> None:
            theirs, ours = bench.compare({n: partial(contender, n) for n in LOADERS}).values()
            if [run.value for run in theirs] != [run.value for run in ours]:
                raise RuntimeError("stoker's batches differ from torch's")
            bench.report("torch, CPU ms", [1e3 * run.cpu_seconds for run in theirs])
            cost = ratios(ours, theirs, "cpu_seconds")
            bench.report("CPU time over torch's", cost, at_most=at_most)

    return register


@against_torch("new-loaders", "A new loader for each tiny epoch, no workers", 1.3)
def new_loaders(kind: Any) -> Callable[[], Any]:
    rows = list(torch.rand(8, 16))
    return lambda: [batch for _ in range(2000) for batch in kind(rows, 8)][-1].tolist()


@against_torch("next-iter", "next(iter(loader)) at each step, no workers", 1.2)
def next_iter(kind: Any) -> Callable[[], Any]:
    loader = kind(list(torch.rand(1000, 16)), 32, shuffle=True)
    return lambda: [next(iter(loader)) for _ in range(1500)][-1].tolist()


@against_torch("unbatched", "batch_size=None, no workers", 1.1)
def unbatched(kind: Any) -> Callable[[], Any]:
    loader = kind(list(torch.rand(30_000, 16)), batch_size=None)
    return lambda: list(loader)[-1].tolist()


class Clients(torch.utils.data.Dataset[float]):
    """A dataset with an RNG for each of 500 clients."""

    def __init__(self) -> None:
        self.generators = [random.Random(seed) for seed in range(500)]

    def __len__(self) -> int:
        return 2000

    def __getitem__(self, index: int) -> float:
        return self.generators[index % 500].random()


@against_torch("generators", "A dataset that holds 500 generators, 2 workers", 1.3)
def generators(kind: Any) -> Callable[[], Any]:
    warnings.simplefilter("ignore")  # each worker has a copy of them, which stoker points out
    return lambda: torch.cat(list(kind(Clients(), 16, num_workers=2))).tolist()


class Holder(torch.utils.data.Dataset[Any]):
    """A dataset whose code can call what it holds, and never does."""

    def __init__(self, held: Any) -> None:
        self.held = held
        self.rows = torch.rand(256, 16)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Any:
        return self.rows[index] if index >= 0 else self.held(index)


def inspection(build: Callable[[], Any], bench: Bench) -> None:
    def contender(workers: int, holds: bool) -> Callable[[], Any]:
        torch.set_num_threads(1)
        _built.append(build())
        dataset = Holder(_built[0] if holds else None)
        loader = loader_class("stoker")(dataset, 16, num_workers=workers)
        return lambda: [len(list(loader)) for _ in range(EPOCHS_PER_RUN)]

    for workers in (0, 2):
        contenders = {
            "plain": partial(contender, workers, False),
            "holding": partial(contender, workers, True),
        }
        plain, holding = (
            [1e3 * run.seconds / EPOCHS_PER_RUN for run in runs]
            for runs in bench.compare(contenders).values()
        )
        added = [more - less for more, less in zip(holding, plain, strict=True)]
        allowed = max(10, round(0.05 * statistics.median(plain)))
        bench.report(f"{workers} workers: ms an epoch without it", plain)
        bench.report(f"{workers} workers: ms added", added, at_most=allowed)


def densenet() -> Any:
    from torchvision.models import densenet201

    return densenet201()


def graph() -> Any:
    import networkx  # one of torch's dependencies

    return networkx.gnm_random_graph(50_000, 200_000, seed=0)


row("holds-densenet", "A dataset that holds DenseNet-201", runs=5)(partial(inspection, densenet))
row("holds-graph", "A dataset that holds 200,000 edges", runs=5)(partial(inspection, graph))
