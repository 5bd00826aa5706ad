"""Whether the workers' growth will exhaust memory, and which of them to replace before it does.

Growth is judged in steps of bytes, not of time. So a leak is seen alike whether it takes seconds or
days, and growth that has levelled off makes no further step, and no decision.
"""

from __future__ import annotations

import math
from collections import deque
from typing import NamedTuple

MIN_STEP_BYTES = 2 << 20
MIN_RESERVE_BYTES = 128 << 20  # a new worker needs some too
MAX_RESERVE_BYTES = 4 << 30
_STEP = 1 / 16  # of what is free
# Shares of the room, which is what would be free if the workers had not grown.
_FORECAST_WHEN_FREE = 0.7
_WARN_WHEN_FREE = 0.4
_RESERVE = 0.15
_MAX_RESERVE = 0.5  # or large batches, which come and go, could pass for a quick leak
_SPARE_AT_THE_END = 0.05


class MemoryReading(NamedTuple):
    """A reading of memory and progress at one moment."""

    seconds: float
    free: int
    sizes: dict[int, int]  # private bytes by pid, of the workers that have loaded a batch
    batches: int  # delivered so far
    batches_left: float  # until these workers end; infinite if they persist, or if nobody knows
    batches_in_flight: int


class Forecast(NamedTuple):
    """A forecast that growth will exhaust memory before the workers end."""

    bytes_per_second: float  # of this rank's workers
    seconds_left: float
    largest: int  # its pid
    largest_growth: int
    is_near: bool  # until then it may well level off, and is worth no warning
    to_replace: list[int]  # pids; none until memory is nearly gone


class _Step(NamedTuple):
    """The workers' growth up to a moment, with that of those which have been replaced."""

    seconds: float
    batches: int
    growth: int


class GrowthTracker:
    """The history of one pool's growth. A worker's first reading is its size before any."""

    def __init__(self, ranks_on_host: int = 1) -> None:
        self._ranks = ranks_on_host  # whose workers are taken to grow alike
        self._first: dict[int, int] = {}
        self._peak: dict[int, int] = {}
        self._fresh_size: int | None = None  # of a worker, once some have been replaced
        self._growth = 0
        self._steps: deque[_Step] = deque(maxlen=3)

    def observe(self, reading: MemoryReading) -> Forecast | None:
        grown = self._note_sizes(reading.sizes)
        if not grown or not self._makes_a_step(reading) or len(self._steps) < 3:
            return None
        before = self._steps[-2]
        now = self._steps[-1]
        step_bytes = self._ranks * (now.growth - before.growth)
        per_batch = step_bytes / (now.batches - before.batches)
        free = reading.free
        room = free + self._ranks * sum(grown.values())
        if per_batch * reading.batches_left < free - _SPARE_AT_THE_END * room:
            return None
        # A worker first finishes its batches, and the next reading may be as many batches away.
        reserve = max(MIN_RESERVE_BYTES, min(_RESERVE * room, MAX_RESERVE_BYTES))
        reserve += 2 * reading.batches_in_flight * per_batch
        reserve = min(reserve, _MAX_RESERVE * room)
        if free >= _FORECAST_WHEN_FREE * room:
            return None
        is_near = free < max(reserve, _WARN_WHEN_FREE * room)
        by_size = sorted((pid for pid in grown if grown[pid]), key=lambda pid: -reading.sizes[pid])
        if not by_size:
            return None
        to_replace = []
        for pid in by_size:
            if free < reserve:
                to_replace.append(pid)
                free += self._ranks * grown[pid]
        if to_replace and self._fresh_size is None:
            self._fresh_size = min(self._first.values())
        rate = step_bytes / max(now.seconds - before.seconds, 1e-6)
        left = reading.free / rate
        largest = by_size[0]
        return Forecast(rate / self._ranks, left, largest, grown[largest], is_near, to_replace)

    def _note_sizes(self, sizes: dict[int, int]) -> dict[int, int]:
        """Only a new peak counts, or a batch that comes and goes would add up to a leak."""
        # A replacement has grown by the time that it is first read.
        fresh = math.inf if self._fresh_size is None else self._fresh_size
        self._first = {
            pid: self._first.get(pid, int(min(fresh, size))) for pid, size in sizes.items()
        }
        earlier = {pid: self._peak.get(pid, size) for pid, size in sizes.items()}
        self._peak = {pid: max(earlier[pid], size) for pid, size in sizes.items()}
        self._growth += sum(self._peak.values()) - sum(earlier.values())
        return {pid: max(0, size - self._first[pid]) for pid, size in sizes.items()}

    def _makes_a_step(self, reading: MemoryReading) -> bool:
        if self._steps:
            last = self._steps[-1]
            least = max(MIN_STEP_BYTES, _STEP * reading.free / self._ranks)
            if self._growth - last.growth < least or reading.batches <= last.batches:
                return False
        self._steps.append(_Step(reading.seconds, reading.batches, self._growth))
        return True
