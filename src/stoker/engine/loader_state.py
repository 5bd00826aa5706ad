"""What a loader remembers from one iterator to the next."""

from __future__ import annotations

import threading
import time
import weakref
from collections.abc import Sequence
from typing import Any

from stoker.checkpoint.keeper import Keeper
from stoker.engine.metrics import Metrics
from stoker.errors import Kind, log, warn
from stoker.fetch.executors import EventLoops
from stoker.pool.ladder import Lessons
from stoker.scheduling.worker_autotuner import WorkerAutotuner
from stoker.stats import Stats
from stoker.system import memory
from stoker.transport.slab_pool import SlabPool

_SECONDS_TO_EARN_A_WEIGHING = 1.0
_SHARE_FOR_WEIGHING = 0.005
_MAX_REPAIRS_NOTED = 100


class Record:
    def __init__(self) -> None:
        self.lessons = Lessons()
        self.event_loops = EventLoops()
        self.tuner: WorkerAutotuner | None = None
        self.meter = Metrics()
        self.keeper = Keeper()
        self.home_thread = threading.get_ident()
        self.epochs = 0
        self.restarts = 0
        self.workers = 0
        self.start_method = "none"
        self.start_reason = "It has not been iterated."
        self.errors: dict[str, Any] = {}  # keys need not be hashable, so they go by their repr
        self.last_shuffle: object = None
        self.iterators: weakref.WeakSet[Any] = weakref.WeakSet()
        self._idle_slabs: list[SlabPool] = []
        self._last_sizes: list[int] = []
        self._next_weighing = 0.0
        self._warned: set[str] = set()
        self._repairs: set[str] = set()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of a loader starts with a clean record."""
        return Record, ()

    def warn_once(self, topic: Kind, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            self.warn(topic, message)

    def warn(self, topic: Kind, message: str) -> None:
        if self.meter.observer is not None:
            self.meter.observer.noted(topic, message)
        warn(message, topic)

    def note_repair(self, what: str) -> None:
        if what not in self._repairs and len(self._repairs) < _MAX_REPAIRS_NOTED:
            self._repairs.add(what)
            log.info("%s", what)
            if self.meter.observer is not None:
                self.meter.observer.noted("repair", what)

    def started(self, workers: int, method: str, reason: str) -> None:
        if (method, reason) != (self.start_method, self.start_reason):
            log.info("Loading with %d workers, start method %s. %s", workers, method, reason)
        self.workers, self.start_method, self.start_reason = workers, method, reason

    def weigh_workers(self, processes: Sequence[Any], epoch_began: float) -> None:
        """Before they stop, if the epoch was long enough to pay for it."""
        if time.monotonic() - epoch_began > len(processes) * _SECONDS_TO_EARN_A_WEIGHING:
            self._weigh(processes)

    def _weigh(self, processes: Sequence[Any]) -> None:
        """It takes milliseconds a worker, and a loop may ask for stats() at every step."""
        began, remote = time.monotonic(), self.start_method == "ray"
        if processes and began >= self._next_weighing:
            sizes = [p.private_bytes if remote else memory.private_bytes(p.pid) for p in processes]
            self._last_sizes = [size for size in sizes if size is not None] or self._last_sizes
            self._next_weighing = began + (time.monotonic() - began) / _SHARE_FOR_WEIGHING

    def stats(self) -> Stats:
        meter = self.meter
        seconds = meter.waited + meter.step
        processes = [process for iterator in list(self.iterators) for process in iterator._workers]
        self._weigh(processes)
        return Stats(
            batches=meter.batches,
            restarts=self.restarts,
            errors=list(self.errors.values()),
            workers=self.workers,
            start_method=self.start_method,
            start_reason=self.start_reason,
            threads=meter.threads,
            samples=meter.samples,
            seconds=seconds,
            rate=meter.samples / seconds if seconds else 0.0,
            wait_fraction=meter.waited / seconds if seconds else 0.0,
            stages=meter.stages(),
            slowest=list(meter.slowest),
            worker_memory=list(self._last_sizes),
        )

    def has_warned(self, topic: str) -> bool:
        return topic in self._warned

    def borrow_slabs(self) -> SlabPool:
        """An iterator has its slabs to itself, so that two can run in different threads."""
        try:
            return self._idle_slabs.pop()
        except IndexError:
            return SlabPool()

    def keep_slabs(self, slabs: SlabPool) -> None:
        self.free_slabs()
        self._idle_slabs.append(slabs)

    def free_slabs(self) -> None:
        while self._idle_slabs:
            self._idle_slabs.pop().clear()
