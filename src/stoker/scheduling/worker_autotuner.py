"""num_workers="auto": how many workers to have, from what the loop and the workers have done."""

from __future__ import annotations

import math
import statistics
from dataclasses import dataclass, field

from stoker.scheduling.hill_climber import HillClimber

MAX_WORKERS = 64
_ROUND = 0.3  # seconds, at least
_WAITING = 0.05
_NOT_WAITING = 0.02
_MAX_COSTS = 1000
_STRIDE = 8  # each step costs a round and a start, so idle cores call for few of them
_HEADROOM = 1.5
_FULLY_EMPLOYED = 0.6
_HARDLY_COMPUTING = 0.3
_LEFT_TO_THREADS = 0.6  # of the cores; beyond it, the two kinds of trial mislead each other
_MANY_THREADS = 32


@dataclass
class _Round:
    """What has been measured since the last decision."""

    seconds: float = 0.0
    waited: float = 0.0
    batches: int = 0
    costs: list[float] = field(default_factory=list)  # of each task, in seconds per sample
    busy: float = 0.0
    occupied: float = 0.0
    cpu: float = 0.0
    queued: float = 0.0


class WorkerAutotuner:
    """The chooser of the number of workers.

    It outlives epochs, so that short ones add up and later ones start where it left off.
    """

    def __init__(self, cores: int, *, threads_adapt: bool = False) -> None:
        self._cores = cores
        self._threads_adapt = threads_adapt
        self._climber = HillClimber(cores, max(cores, MAX_WORKERS), cores, stride=_STRIDE)
        self._round = _Round()
        self._calm_rounds = 0
        self._threads = 1

    @property
    def workers(self) -> int:
        return self._climber.count

    def worked(self, samples: int, seconds: float, cpu: float, queued: float = 0.0) -> None:
        """`queued` is the time spent waiting for a core."""
        self._round.queued += queued
        self._round.costs.append(seconds / samples)
        del self._round.costs[:-_MAX_COSTS]
        self._round.busy += seconds
        self._round.cpu += cpu

    def elapsed(self, seconds: float, *, waiting: bool, occupied: int = 0) -> None:
        """`occupied` workers held a task meanwhile. A slow one reports only when it is done."""
        self._round.occupied += seconds * occupied
        self._round.seconds += seconds
        self._round.waited += seconds if waiting else 0.0

    def delivered(self) -> None:
        self._round.batches += 1

    def stay_at(self, workers: int) -> None:
        """The last decision could not be carried out just now."""
        self._climber.reset_to(workers)

    def cap_at(self, workers: int) -> None:
        self._cores = min(self._cores, workers)
        self._climber = HillClimber(workers, workers, self._cores, stride=_STRIDE)

    @property
    def round_is_over(self) -> bool:
        done = self._round
        enough = done.batches >= 2 or (done.waited > 0.9 * done.seconds and done.busy > 0)
        return done.seconds >= _ROUND and enough and done.busy >= done.waited * self.workers / 4

    def decide(self, room: int, idle_cores: float = math.inf, threads: int = 1) -> int:
        """`room` is how many workers there is memory for. Others may be using the cores too."""
        done = self._round
        self._round = _Round()
        busy = max(done.busy, done.occupied)
        waiting = done.waited / done.seconds
        employed = busy / done.seconds
        needed = max(1, math.ceil(employed * _HEADROOM))
        self._calm_rounds = self._calm_rounds + 1 if waiting < _NOT_WAITING else 0
        if room < self.workers:
            self._climber.reset_to(max(1, room))
        elif waiting > _WAITING and self.workers < min(self._cores, room):
            self._climber.reset_to(min(self._cores, room, max(needed, 2 * self.workers)))
        elif waiting > _WAITING and employed > _FULLY_EMPLOYED * self.workers:
            # From the typical task, which stragglers and the ends of epochs do not distort.
            rate = self.workers / max(statistics.median(done.costs), 1e-9)
            used = self.workers * done.cpu / busy
            # Samples that hardly compute gain from more workers even on a busy machine. Time in the
            # queue for a core says nothing about the samples, and more workers would only join it.
            unqueued = max(busy - done.queued, done.cpu, 1e-9)
            if self.workers * done.cpu / unqueued > _HARDLY_COMPUTING * self._cores:
                used = max(used, self._cores - idle_cores)
            self._climb(rate, used, room, threads)
        elif self._calm_rounds >= 2:
            self._climber.reset_to(min(self.workers, needed))
        return self.workers

    def _climb(self, rate: float, used: float, room: int, threads: int) -> None:
        paired = min(room, 2 * self._cores, max(self._cores, MAX_WORKERS))
        threads_grow = threads > 2 * self._threads
        self._threads = threads
        if not self._threads_adapt or used <= _LEFT_TO_THREADS * self._cores:
            # Threads that are still multiplying may fill the cores without more workers.
            room = min(room, max(paired, self.workers)) if threads_grow else room
            self._climber.observe(rate, used, room)
        elif threads >= _MANY_THREADS and self.workers <= paired:
            # Two to a core: one runs while the other's threads end a batch or hand over the GIL.
            self._climber.reset_to(paired)
        else:
            self._climber.observe(rate, used, self.workers)
