"""Whether the fast path is worth its own cost, which only a loader of very cheap samples notices.

The times are rough estimates, in microseconds. They decide speed alone, never a result.
"""

from __future__ import annotations

PATCHING_COST = 15.0  # for a batch
CALL_COST = 2.0
TRACING_COST = 8.0  # of finding the user's line

MAX_CREDIT = 20_000.0
MAX_DEBT = 300.0
MIN_PAUSE = 128  # batches
MAX_PAUSE = 4096


class Payoff:
    """The balance that pauses the path once it has cost more than it saved, longer each time."""

    def __init__(self) -> None:
        self.paused_for = 0
        self._balance = 0.0
        self._next_pause = MIN_PAUSE

    def end_batch(self, saved: float) -> None:
        """`saved` is net of the costs of the batch's calls."""
        if self.paused_for:
            self.paused_for -= 1
            return
        self._balance = min(self._balance + saved - PATCHING_COST, MAX_CREDIT)
        if self._balance == MAX_CREDIT:
            self._next_pause = MIN_PAUSE
        elif self._balance < -MAX_DEBT:
            self.paused_for = self._next_pause
            self._next_pause = min(2 * self._next_pause, MAX_PAUSE)
            self._balance = 0.0
