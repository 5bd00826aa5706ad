"""Which way a loader's batches take to a device, and which of them are read back."""

from __future__ import annotations

import enum
from collections import Counter

MAX_CHECKS = 2  # of each kind of source


class Route(enum.IntEnum):
    """A way to copy. Each is slower than the one before, and leans on less."""

    REGISTERED = 0  # on a side stream, straight from the shared buffer
    PINNED = 1  # on a side stream, through torch's pinned allocator
    PLAIN = 2  # to(device) on the loop's stream


class DeviceRoute:
    """What a loader has learnt about copying to one device. It only ever falls back."""

    def __init__(self, device: object, best: Route) -> None:
        self.device = device
        self.best = best
        self.note = ""  # why it fell back
        self.fault = ""  # the same as a warning, if that is the device's or its driver's doing
        self._batches: Counter[tuple[bool, bool]] = Counter()  # by kind of source

    @property
    def name(self) -> str:
        """Of the route in use. Small batches, and those made in this process, need no buffer."""
        has_registered = self._batches[True, False] > 0
        return (self.best if has_registered else max(self.best, Route.PINNED)).name.lower()

    def needs_check(self, *, is_registered: bool, is_reused: bool) -> bool:
        """Counts a batch. A stale registration shows only once its buffer is written again."""
        kind = is_registered, is_registered and is_reused
        self._batches[kind] += 1
        return self.best is not Route.PLAIN and self._batches[kind] <= MAX_CHECKS

    def fall_back(self, route: Route, why: str) -> None:
        if route > self.best:
            self.best = route
            self.note = why

    def was_refused(self, error: str) -> None:
        self.fall_back(Route.PINNED, f"A shared buffer could not be registered ({error}).")
        self.fault = (
            f"{self.note} Batches are right, but reach {self.device} through pinned copies, as "
            "with pin_memory=True, which is slower.\nLikely cause and fix: The system limits "
            "locked memory. Raise the limit (ulimit -l, or docker run --ulimit memlock=-1)."
        )

    def found_mismatch(self, *, is_registered: bool) -> None:
        route = Route.PINNED if is_registered else Route.PLAIN
        self.fall_back(route, f"A batch read back from {self.device} differed from the host's.")
        self.fault = (
            f"{self.note} It was copied again, and this loader now makes {route.name.lower()} "
            "copies, which are slower.\nLikely cause and fix: The driver or the hardware is at "
            "fault. To test them, run `make check-gpu` in stoker's source folder."
        )
