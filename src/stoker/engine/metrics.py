"""Adds up where a loader's time goes, in bounded memory."""

from __future__ import annotations

import operator
import time
from collections.abc import Callable, Sequence
from typing import Any

from stoker.cache.counts import CacheCounts
from stoker.engine.observation import Observer, Work
from stoker.errors import log, show
from stoker.fetch.timing import Timing
from stoker.images import ImageCounts
from stoker.scheduling.device_route import DeviceRoute
from stoker.stats import SlowSample, Stats
from stoker.system import memory
from stoker.system.throttle import Throttle

_MAX_SLOWEST = 10
_MAX_ERRORS_LISTED = 10_000
_SHARE_FOR_READING_MEMORY = 0.005
_SECONDS = operator.attrgetter("seconds")


class Metrics:
    """The counts and times behind loader.stats(), from the loader's construction on."""

    observer: Observer | None = None
    batches = samples = restarts = workers = 0
    memory_restarts = samples_dropped = samples_repeated = 0
    dropped_more = False
    threads = 1
    start_method = "none"
    start_reason = "It has not been iterated."
    # Seconds of the loop's. `startup` and `wait` leave out `batch_transform`.
    startup = wait = batch_transform = step = 0.0
    # Seconds, summed over workers.
    busy = collate = transfer = cpu = 0.0
    images = ImageCounts()
    cache = CacheCounts()
    device_route: DeviceRoute | None = None
    slowest: Sequence[SlowSample] = ()
    _worker_memory: Sequence[int] = ()
    _memory_throttle: Throttle | None = None

    def __init__(self) -> None:
        self._errors: dict[str, Any] = {}  # keys need not be hashable, so they go by their repr

    @property
    def waited(self) -> float:
        """The loop's time in the loader."""
        return self.startup + self.wait + self.batch_transform

    def started(self, workers: int, method: str, reason: str) -> None:
        if reason != self.start_reason or method != self.start_method:
            log.info("Loading with %d workers, start method %s. %s", workers, method, reason)
        self.workers = workers
        self.start_method = method
        self.start_reason = reason

    def dropped(self, key: Any) -> None:
        if len(self._errors) < _MAX_ERRORS_LISTED:
            self._errors.setdefault(show(key), key)

    def worked(
        self,
        where: tuple[int | None, int],
        seconds: float,
        cpu: float,
        timing: Timing,
        key_at: Callable[[int], Any],
        size: int = 0,
    ) -> None:
        """`where` is the worker's number and pid."""
        self.busy += seconds
        self.cpu += cpu
        self.threads = timing.threads
        self.collate += timing.collate_seconds
        self.transfer += timing.pack_seconds
        if timing.slowest:
            least = self.slowest[-1].seconds if len(self.slowest) == _MAX_SLOWEST else 0.0
            slower = timing.slowest[:_MAX_SLOWEST]
            if slower[0][0] > least:
                self._rank([SlowSample(key_at(at), took) for took, at in slower if took > least])
        if self.observer is not None:
            times = [(took, key_at(position)) for took, position in timing.slowest]
            stages = timing.collate_seconds, timing.pack_seconds
            work = Work(*where, timing.began, seconds, cpu, *stages, timing.samples, size, times)
            self.observer.worked(work)

    def add_cache_counts(self, counts: CacheCounts) -> list[str]:
        """Returns the warnings among them that no worker has sent before."""
        news = [message for message in counts.warnings if message not in self.cache.warnings]
        self.cache = self.cache.then(counts)
        return news

    def worked_briefly(self, seconds: float, collate_seconds: float) -> None:
        """Too quick to be worth more timing, and so not waiting for anything."""
        self.busy += seconds
        self.cpu += seconds
        self.collate += collate_seconds

    def _rank(self, samples: list[SlowSample]) -> None:
        """A sample that is slow in every epoch is listed once."""
        first_of_each: dict[object, SlowSample] = {}
        for entry in sorted([*self.slowest, *samples], key=_SECONDS, reverse=True):
            name = entry.index if isinstance(entry.index, int) else show(entry.index)
            first_of_each.setdefault(name, entry)
        self.slowest = list(first_of_each.values())[:_MAX_SLOWEST]

    def read_worker_memory(self, processes: Sequence[Any]) -> None:
        """It takes milliseconds a worker, and a loop may ask for stats() at every step."""
        throttle = self._memory_throttle = self._memory_throttle or Throttle(
            _SHARE_FOR_READING_MEMORY
        )
        if processes and throttle.is_due:
            began = time.monotonic()
            remote = self.start_method == "ray"
            sizes = [p.private_bytes if remote else memory.private_bytes(p.pid) for p in processes]
            self._worker_memory = [s for s in sizes if s is not None] or self._worker_memory
            throttle.spent(time.monotonic() - began)

    def stats(self) -> Stats:
        seconds = self.waited + self.step
        return Stats(
            batches=self.batches,
            restarts=self.restarts,
            errors=list(self._errors.values()),
            workers=self.workers,
            start_method=self.start_method,
            start_reason=self.start_reason,
            threads=self.threads,
            samples=self.samples,
            seconds=seconds,
            rate=self.samples / seconds if seconds else 0.0,
            wait_fraction=self.waited / seconds if seconds else 0.0,
            stages={
                "startup": self.startup,
                "wait": self.wait,
                "batch_transform": self.batch_transform,
                "step": self.step,
                "load": max(0.0, self.busy - self.collate - self.transfer),
                "collate": self.collate,
                "transfer": self.transfer,
                "cpu": self.cpu,
            },
            slowest=list(self.slowest),
            worker_memory=list(self._worker_memory),
            cache_hits=self.cache.hits,
            cache_misses=self.cache.misses,
            cache_bytes=self.cache.used,
            cache_size=self.cache.capacity,
            cache_needed=self.cache.needed,
            fast_image_share=self.images.share,
            fast_image_note=self.images.off_reason or self.images.slow_line or "",
            memory_restarts=self.memory_restarts,
            samples_dropped=self.samples_dropped,
            dropped_more=self.dropped_more,
            samples_repeated=self.samples_repeated,
            device_route="" if self.device_route is None else self.device_route.name,
            device_note="" if self.device_route is None else self.device_route.note,
        )
