"""Find the fastest of several set-ups with short runs."""

import sys
import time
from contextlib import closing

from benchmarks.tuned import peers
from benchmarks.tuned.forked import CallError
from benchmarks.tuned.setups import Setup
from benchmarks.tuned.trainer import Task, Trainer

SCREEN_SECONDS = 0.8
# Several times the longest sample, or the result would be a matter of luck.
SLEEPING_SCREEN_SECONDS = 1.2
# Enough for spawned workers to import torch.
DEADLINE = 15.0
# Less than 1, so that noise does not end the search before a peer's best count.
CLEARLY_SLOWER = 0.9


class Screening:
    def __init__(self, task: Task) -> None:
        self._task = task
        self.rates: dict[str, float] = {}
        self.failures: list[str] = []

    def best_baseline(self) -> Setup:
        workload = self._task.workload
        if len(workload.baselines) == 1:
            return workload.baselines[0]
        return max(workload.baselines, key=lambda setup: self._rate(setup, warm=True))

    def best_of_peer(self, library: str) -> Setup | None:
        counts = self._task.workload.peer_counts
        assert counts is not None
        best, best_rate = None, 0.0
        for variant in (variant for variant in peers.VARIANTS if variant.library == library):
            peak = 0.0
            for setup in map(variant.at, counts(variant)):
                try:
                    rate = self._rate(setup, warm=False)
                except CallError as error:
                    self.failures.append(str(error))
                    break
                if rate > best_rate:
                    best, best_rate = setup, rate
                if rate < CLEARLY_SLOWER * peak:
                    break
                peak = max(peak, rate)
        return best

    def _rate(self, setup: Setup, *, warm: bool) -> float:
        workload = self._task.workload
        cap = SLEEPING_SCREEN_SECONDS if workload.sleeps else SCREEN_SECONDS
        started = time.monotonic()
        with closing(Trainer(self._task, setup)) as trainer:
            if warm:  # a second of a first epoch may be all stragglers, or all new buffers
                batches = workload.samples // workload.batch_size // (4 if workload.sleeps else 1)
                trainer.run(batches * workload.batch_size)
            rate = trainer.run(cap=None if warm else cap, deadline=DEADLINE).rate(from_iter=False)
        print(f"  {setup}: {rate:,.0f}/s, in {time.monotonic() - started:.1f} s", file=sys.stderr)
        self.rates[str(setup)] = rate
        return rate
