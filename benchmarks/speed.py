"""Time loaders in alternating runs."""

import statistics
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from benchmarks.loop import Run
from benchmarks.trainer import Trainer
from benchmarks.workloads import Case

# Lets the last run's exiting workers and spinning OpenMP threads get off the cores.
SETTLE_SECONDS = 0.1


@dataclass(frozen=True)
class Speed:
    """One loader's timings in one case."""

    samples_per_run: int
    warm_up: Run
    runs: list[Run]

    @property
    def rate(self) -> float:
        return self.samples_per_run / statistics.median(run.seconds for run in self.runs)

    @property
    def cold_first_batch(self) -> float:
        return self.warm_up.first_batch_seconds

    @property
    def later_first_batch(self) -> float:
        return statistics.median(run.first_batch_seconds for run in self.runs)

    @property
    def checksums(self) -> list[int]:
        return [run.checksum for run in (self.warm_up, *self.runs)]

    def speedups_over(self, baseline: "Speed") -> list[float]:
        pairs = zip(baseline.runs, self.runs, strict=True)
        return [theirs.seconds / ours.seconds for theirs, ours in pairs]


def measure(case: Case, loaders: Sequence[str], folder: Path, runs: int) -> dict[str, Speed]:
    epochs = case.workload.epochs_per_run
    timed: dict[str, list[Run]] = {name: [] for name in loaders}
    with ExitStack() as stack:
        trainers = {name: stack.enter_context(Trainer(case, name, folder)) for name in loaders}
        for trainer in trainers.values():
            trainer.wait_until_ready()
        warm_ups = {name: _settled_run(trainers[name], 1) for name in loaders}
        for turn in range(runs):
            for name in reversed(loaders) if turn % 2 else loaders:
                timed[name].append(_settled_run(trainers[name], epochs))
    samples = case.workload.samples * epochs
    return {name: Speed(samples, warm_ups[name], timed[name]) for name in loaders}


def _settled_run(trainer: Trainer, epochs: int) -> Run:
    time.sleep(SETTLE_SECONDS)
    return trainer.run(epochs)
