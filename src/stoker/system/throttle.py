"""Keeps a recurring task within a share of the time."""

from __future__ import annotations

import sys
import time

# Times one short task. A thread's CPU time leaves out waits for a core, but on Windows it moves
# in steps of 16 ms, so that most tasks would seem free.
cost_clock = time.perf_counter if sys.platform == "win32" else time.thread_time


class Throttle:
    """A timer that, after a task has run, waits until that was only `share` of the time."""

    def __init__(self, share: float, free_seconds: float = 0.0) -> None:
        """A task that takes no more than `free_seconds` is due again at once."""
        self._share = share
        self._free_seconds = free_seconds
        self._due_at = 0.0

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._due_at

    def spent(self, seconds: float) -> None:
        if seconds > self._free_seconds:
            self._due_at = time.monotonic() + seconds / self._share
