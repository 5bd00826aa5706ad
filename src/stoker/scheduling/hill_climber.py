"""Finds how many threads or workers it takes to keep the cores busy when samples mostly wait."""

from __future__ import annotations

import math

_BUSY_ENOUGH = 0.9  # of the cores
_CROWDED = 0.85  # from here on, more threads may only get in each other's way
_SATURATED = 0.97
_MIN_STEP = 1.3  # less is lost in the noise
_SHARE_OF_PROMISED_GAIN = 0.15  # that a step up must bring
_HARMLESS = 0.97  # of the rate, that a step down must keep
_MAX_HOLD = 64


class HillClimber:
    """A count that grows while cores idle and growing helps. A useless step is taken back."""

    def __init__(
        self, start: int, most: int, cores: float, *, stride: int, shares_a_gil: bool = False
    ) -> None:
        self.count = start
        self._least = start
        self._most = most
        self.cores = cores
        self._shares_a_gil = shares_a_gil
        self._stride = stride
        self._before: tuple[int, float] | None = None  # the last count, and the rate to beat
        self._prefers_up = True
        self._held = 0
        self._next_hold = 1  # rounds; short at first, since one round may have been unlucky

    @property
    def on_trial(self) -> bool:
        return self._before is not None

    def observe(self, rate: float, cores_used: float, room: int | None = None) -> int:
        """`room` is the most that could be put to use just now."""
        before = self._before
        self._before = None
        most = min(self._most, room or self._most)
        may_grow = cores_used < _BUSY_ENOUGH * self.cores and self.count < most
        crowded = _CROWDED * min(1.0, self.cores) if self._shares_a_gil else _SATURATED * self.cores
        may_shrink = cores_used > crowded and self.count > self._least
        if before is not None and rate < before[1]:
            self._prefers_up = self.count < before[0]
            self.count = before[0]
            self._held = self._next_hold
            self._next_hold = min(8 * self._next_hold, _MAX_HOLD)
        elif self._held:
            self._held -= 1
        elif may_grow and (self._prefers_up or not may_shrink):
            factor = min(self._stride, _SATURATED * self.cores / max(cores_used, 1e-6))
            wanted = min(math.ceil(self.count * max(factor, _MIN_STEP)), most)
            promised = min(2.0, wanted / self.count, self.cores / max(cores_used, 1e-6)) - 1
            self._before = self.count, rate * (1 + _SHARE_OF_PROMISED_GAIN * promised)
            self.count = wanted
        elif may_shrink:
            # Samples may also have stopped waiting, as they do once a cache is warm.
            step = 2 if cores_used > _SATURATED * self.cores else _MIN_STEP
            self._before = self.count, rate * _HARMLESS
            self.count = max(self._least, int(self.count / step))
        return self.count

    def reset_to(self, count: int) -> None:
        self.count = count
        self._before = None
