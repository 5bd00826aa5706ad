"""Adds up where a loader's time goes, in bounded memory."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

from stoker.engine.observation import Observer, Work
from stoker.errors import show
from stoker.fetch.timing import Timing
from stoker.stats import SlowSample

_SLOWEST_KEPT = 10


class Metrics:
    def __init__(self) -> None:
        self.observer: Observer | None = None
        self.batches = self.samples = 0
        self.startup = self.wait = self.batch_transform = self.step = 0.0
        self.busy = self.collate = self.transfer = self.cpu = 0.0
        self.threads = 1
        self.slowest: list[SlowSample] = []

    @property
    def waited(self) -> float:
        """The loop's time in the loader. `startup` and `wait` hold `batch_transform` apart."""
        return self.startup + self.wait + self.batch_transform

    def stages(self) -> dict[str, float]:
        return {
            "startup": self.startup,
            "wait": self.wait,
            "batch_transform": self.batch_transform,
            "step": self.step,
            "load": max(0.0, self.busy - self.collate - self.transfer),
            "collate": self.collate,
            "transfer": self.transfer,
            "cpu": self.cpu,
        }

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
        for took, position in timing.slowest:
            if len(self.slowest) == _SLOWEST_KEPT and took <= self.slowest[-1].seconds:
                break
            self._rank(SlowSample(key_at(position), took))
        if self.observer is not None:
            times = [(took, key_at(position)) for took, position in timing.slowest]
            stages = timing.collate_seconds, timing.pack_seconds
            work = Work(*where, timing.began, seconds, cpu, *stages, timing.samples, size, times)
            self.observer.worked(work)

    def worked_briefly(self, seconds: float, collate_seconds: float) -> None:
        """Too quick to be worth more timing, and so not waiting for anything."""
        self.busy += seconds
        self.cpu += seconds
        self.collate += collate_seconds

    def _rank(self, sample: SlowSample) -> None:
        """A sample that is slow in every epoch is listed once."""
        ranked = sorted([*self.slowest, sample], key=lambda entry: -entry.seconds)
        first_of_each: dict[object, SlowSample] = {}
        for entry in ranked:
            name = entry.index if isinstance(entry.index, int) else show(entry.index)
            first_of_each.setdefault(name, entry)
        self.slowest = list(first_of_each.values())[:_SLOWEST_KEPT]


class LoopClock:
    """Tells the meter how the time of one iterator's loop divides."""

    def __init__(self, meter: Metrics) -> None:
        self._meter = meter
        self._entered_at = self._transforming_before = 0.0
        self._left_at: float | None = None  # None unless the last call gave a batch

    def enter(self, *, new_epoch: bool) -> None:
        meter = self._meter
        now = self._entered_at = time.monotonic()
        self._transforming_before = meter.batch_transform
        if self._left_at is not None and not new_epoch:
            meter.step += now - self._left_at
        if meter.observer is not None:
            meter.observer.entered(now, new_epoch=new_epoch)

    def leave(self, *, starting: bool, delivered: bool) -> None:
        meter, now = self._meter, time.monotonic()
        waited = now - self._entered_at - (meter.batch_transform - self._transforming_before)
        if starting:
            meter.startup += waited
        else:
            meter.wait += waited
        self._left_at = now if delivered else None
        if meter.observer is not None:
            meter.observer.left(now, delivered=delivered)
