"""Times samples one by one, as often as that costs next to nothing."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any, NamedTuple

from stoker.fetch.worker_status import POSITION

SampleTimes = list[tuple[float, int]]  # seconds and position

_COST_PER_SAMPLE = 400e-9
_COST_PER_BATCH = 10e-6
_SHARE_OF_LOADING = 0.003
_SLOWEST_SENT = 5


class Timing(NamedTuple):
    """Where the time of one batch went."""

    began: float = 0.0
    collate_seconds: float = 0.0
    pack_seconds: float = 0.0
    samples: int = 0
    slowest: tuple[tuple[float, int], ...] = ()
    threads: int = 1


class Stopwatch:
    """The timer of single samples. It times only so many batches that its cost stays tiny."""

    def __init__(self, status: memoryview, *, watched: bool) -> None:
        self._status = status
        self._watched = watched
        self._credit = 1000 * _COST_PER_SAMPLE
        self.times: SampleTimes | None = []  # None while samples go untimed
        self.collate_seconds = 0.0

    def timed(self, read: Callable[[Any], Any]) -> Callable[[Any], Any]:
        if self.times is None:
            return read
        record = self.times.append
        status = self._status
        clock = time.monotonic

        def timed_read(key: Any) -> Any:
            began = clock()
            sample = read(key)
            record((clock() - began, status[POSITION]))
            return sample

        return timed_read

    def earn(self, seconds: float) -> None:
        """Ends a batch that was not timed."""
        self._credit += seconds * _SHARE_OF_LOADING
        self.times = [] if self._credit > 0 or self._watched else None
        self.collate_seconds = 0.0

    def lap(self, seconds: float) -> tuple[float, tuple[tuple[float, int], ...]]:
        """After a batch that took this long: its time in collate_fn, and its slowest samples."""
        times = self.times or []
        collate_seconds = self.collate_seconds
        if self.times is not None:
            self._credit -= _COST_PER_BATCH + len(times) * _COST_PER_SAMPLE
        self.earn(seconds)
        times.sort(reverse=True)
        return collate_seconds, tuple(times if self._watched else times[:_SLOWEST_SENT])
