"""Watches the workers' memory, warns of growth that will exhaust it, and replaces the largest."""

from __future__ import annotations

import math
import time

from stoker.engine.config import LoaderConfig
from stoker.engine.metrics import Metrics
from stoker.engine.progress import EpochProgress
from stoker.errors import Kind, log, show_bytes
from stoker.fetch.spec import length_of
from stoker.inspect import containers
from stoker.inspect.containers import Container
from stoker.pool.pool import WorkerPool
from stoker.scheduling.memory_growth import Forecast, GrowthTracker, MemoryReading
from stoker.system import cores, memory
from stoker.system.throttle import Throttle

_MAX_LEAK_RATE = 4 << 30  # bytes a second in one worker: as quick as pages can be had
_MIN_INTERVAL = 0.01  # seconds, while free memory falls; reading it takes half a millisecond
_MIN_CALM_INTERVAL = 0.1
_FIRST_INTERVAL = 0.05
_MAX_INTERVAL = 1.0
_DROP = 1 / 12  # of free memory, after which the workers are measured
_MAX_SHARE_OF_TIME = 0.002
_MIN_SHARE_EXPLAINED = 0.2  # of a worker's growth, for a container to be named


class GrowthMonitor:
    """One pool's. It reads free memory, which is cheap, and the workers only when that falls."""

    def __init__(
        self,
        config: LoaderConfig,
        pool: WorkerPool,
        metrics: Metrics,
        warnings: list[tuple[Kind, str]],
    ) -> None:
        self._config = config
        self._pool = pool
        self._metrics = metrics
        self._warnings = warnings
        self._tracker: GrowthTracker | None = None
        self._free_when_measured = 0
        self._measured_at = -math.inf
        self._throttle = Throttle(_MAX_SHARE_OF_TIME)
        self._has_warned = False
        self.in_worker: list[Container] | None = None
        """What the largest worker held when it was last asked."""
        is_local = config.spec.executor == "local"
        self.due_at = time.monotonic() + _FIRST_INTERVAL if is_local else math.inf

    def check(self, progress: EpochProgress) -> None:
        """Between events, on the loop's thread."""
        pool = self._pool
        now = time.monotonic()
        free = memory.available()
        if free < (1 - _DROP) * self._free_when_measured:
            self._measure(now, free, progress)
        elif self._throttle.is_due:
            self._free_when_measured = max(free, self._free_when_measured)
        if replaced := pool.replace_retired():
            self._metrics.memory_restarts += replaced
            self._free_when_measured = memory.available()
        is_falling = self._has_warned or now - self._measured_at < _MAX_INTERVAL
        shortest = _MIN_INTERVAL if is_falling else _MIN_CALM_INTERVAL
        interval = min(_MAX_INTERVAL, max(shortest, free / _MAX_LEAK_RATE / len(pool)))
        self.due_at = now if pool.has_retiring else now + interval

    def _measure(self, now: float, free: int, progress: EpochProgress) -> None:
        pool = self._pool
        config = self._config
        workers = pool.working()
        found = {pid: memory.private_bytes(pid) for pid in workers}
        self._throttle.spent(time.monotonic() - now)
        self._free_when_measured = free
        self._measured_at = now
        length = None
        if not (config.persistent or config.spec.is_iterable):
            length = length_of(config.sampler.sampler)
        is_bounded = length is not None and length >= progress.batches
        reading = MemoryReading(
            now,
            free,
            {pid: size for pid, size in found.items() if size is not None},
            self._metrics.batches,
            (length or 0) - progress.batches if is_bounded else math.inf,
            len(progress.in_flight),
        )
        self._tracker = self._tracker or GrowthTracker(cores.ranks_on_host())
        if (forecast := self._tracker.observe(reading)) is None:
            return
        can_replace = not (config.spec.is_iterable or pool.has_cursor)
        if not self._has_warned and forecast.is_near:
            self._warn(forecast, free, can_replace=can_replace)
        elif not self._has_warned:
            pool.ask_for_containers(workers[forecast.largest])
        for pid in forecast.to_replace if can_replace else ():
            log.info("Worker %d has grown to %d bytes, and is replaced.", workers[pid], found[pid])
            pool.retire(workers[pid])

    def _warn(self, forecast: Forecast, free: int, *, can_replace: bool) -> None:
        self._has_warned = True
        if can_replace:
            remedy = (
                "Before then the largest worker is replaced, as often as needed, with the same "
                "batches and random draws; any other state in it starts again."
            )
        else:
            remedy = "They cannot be replaced, as new ones would repeat records."
        self._warnings.append(
            (
                "growth",
                f"The DataLoader's workers grow by {_show_rate(forecast.bytes_per_second)}, and "
                f"would use up the {show_bytes(free)} of memory that is still free in about "
                f"{_show_time(forecast.seconds_left)}. {remedy}\nLikely cause and fix: "
                f"{self._likely_cause(forecast.largest_growth)}",
            )
        )

    def _likely_cause(self, growth: int) -> str:
        own = containers.largest(self._config.spec, loads_here=False)
        least = _MIN_SHARE_EXPLAINED * growth
        before = {one.path: one for one in own}
        empty = Container("", 0, 0, 0)
        grown = [
            one
            for one in self.in_worker or ()
            if one.length > before.get(one.path, empty).length
            and one.bytes - before.get(one.path, empty).bytes >= least
        ]
        if grown:
            # What holds a large container is as large, and tells less.
            found = max(grown, key=lambda one: one.length)
            return (
                f"{found.path} has grown to {found.length:,} items, some "
                f"{show_bytes(found.bytes)}, in one worker. Bound it, or keep results in one "
                "shared copy with @stoker.cached and cache=."
            )
        copied = [one for one in own if one.object_bytes >= least]
        if copied and self._metrics.start_method == "fork":
            found = max(copied, key=lambda one: one.length)
            return (
                f"Reading the {found.length:,} items of {found.path} writes to their reference "
                "counts, so each worker ends up with a copy. Use a stoker.SharedList, or an array."
            )
        if self.in_worker is None:
            return "Look for a cache with no bound, or for a native library that leaks."
        return (
            "No container that the dataset reaches explains it, so look for a native library that "
            "leaks, such as a decoder, or for files and handles that are never closed."
        )


def _show_rate(bytes_per_second: float) -> str:
    unit, seconds = ("second", 1) if bytes_per_second >= 1 << 20 else ("hour", 3600)
    return f"{show_bytes(int(bytes_per_second * seconds))} {'a' if seconds == 1 else 'an'} {unit}"


def _show_time(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.0f} minutes" if seconds < 7200 else f"{seconds / 3600:.0f} hours"
