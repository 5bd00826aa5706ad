"""num_workers="auto": measures for the autotuner, and adds and removes workers as it says."""

from __future__ import annotations

import time
from collections.abc import Callable

from stoker.engine.metrics import Metrics
from stoker.errors import log
from stoker.pool.pool import WorkerPool
from stoker.scheduling.scheduler import Scheduler
from stoker.scheduling.worker_autotuner import WorkerAutotuner
from stoker.system import cores, memory
from stoker.worker.arguments import WorkerSetup

_WARM_UP = 0.25  # seconds; a new worker's first samples are not typical
_MIN_WORKER_BYTES = 64 << 20


class Autoscaler:
    """The link between a running pool and the loader's `WorkerAutotuner`."""

    def __init__(
        self,
        autotuner: WorkerAutotuner,
        pool: WorkerPool,
        scheduler: Scheduler,
        metrics: Metrics,
        setup: WorkerSetup,
        may_grow: Callable[[], bool],
    ) -> None:
        """`setup` is the model for those of new workers."""
        self.autotuner = autotuner
        self._pool = pool
        self._scheduler = scheduler
        self._metrics = metrics
        self._setup = setup
        self._may_grow = may_grow
        self._cores = cores.available()
        self._leaving: set[int] = set()
        self._clocked = time.monotonic()
        self._warm_at = 0.0
        self._idle = cores.IdleMeter()
        self._worker_bytes: dict[int, int] = {}  # by the number of workers that it was read at
        self.is_settling = True

    def clock(self, *, waiting: bool, counts: bool = True) -> None:
        """Book the time since the last call."""
        now = time.monotonic()
        if counts and not self.is_settling:
            occupied = sum(map(bool, self._scheduler.queues.values())) if waiting else 0
            self.autotuner.elapsed(now - self._clocked, waiting=waiting, occupied=occupied)
        self._clocked = now

    def mark_unavailable(self) -> None:
        self._scheduler.unavailable = self._pool.starting() | self._leaving

    def adjust(self) -> None:
        pool = self._pool
        scheduler = self._scheduler
        if done := [worker for worker in self._leaving if not scheduler.queues[worker]]:
            pool.remove(done)
            self._leaving.difference_update(done)
            for worker in done:
                scheduler.remove_worker(worker)
        pool.share_cores(self._cores)
        if self.is_settling:
            now = time.monotonic()
            if pool.starting() - self._leaving:
                self._warm_at = now + _WARM_UP
            self.is_settling = now < self._warm_at
            self._idle.since_last()
        elif self.autotuner.round_is_over:
            idle_cores = self._idle.since_last()
            self._resize(self.autotuner.decide(self._room(), idle_cores, self._metrics.threads))
        self._metrics.workers = len(pool)
        self.mark_unavailable()
        scheduler.fill_window()

    def _resize(self, wanted: int) -> None:
        present = list(self._scheduler.queues)
        self._leaving = set(present[wanted:])
        free = [worker for worker in range(wanted + len(present)) if worker not in present]
        setups = [
            self._setup._replace(
                id=worker, workers=max(wanted, worker + 1), threads=self._metrics.threads
            )
            for worker in free[: max(0, wanted - len(present))]
        ]
        if setups and not self._may_grow():
            self.autotuner.stay_at(len(present))
        elif setups:
            try:
                self._pool.add(setups, self._scheduler.add_worker)
            except OSError as error:  # out of processes or descriptors: those that run are enough
                log.info("No more than %d workers can start: %s", len(present), error)
                self.autotuner.cap_at(len(present))
                return
            self.is_settling = True
            self._warm_at = time.monotonic() + _WARM_UP

    def _room(self) -> int:
        """The number of workers that there is memory for."""
        count = len(self._pool)
        if count not in self._worker_bytes:  # reading it is slow, so it is done once for each count
            self._worker_bytes = {count: max(_MIN_WORKER_BYTES, self._pool.private_bytes() or 0)}
        each = self._worker_bytes[count]
        # One is given back when there would be no room for another to grow.
        free = memory.available()
        return count + (free // 2 // each if free >= each else -1)
