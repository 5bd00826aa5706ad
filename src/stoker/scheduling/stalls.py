"""Tells how long one piece of work has stood still, and when to say so."""

from __future__ import annotations


class StallClock:
    """The clock of how long one activity has lasted, and of when a report is due."""

    def __init__(self, patience: float) -> None:
        self._patience = patience
        self._activity: object = None
        self._since = 0.0
        self._next_report = patience

    def observe(self, activity: object, now: float) -> float:
        """Seconds since this activity was first seen. None stands for having nothing to do."""
        if activity is None or activity != self._activity:
            self._activity = activity
            self._since = now
            self._next_report = self._patience
        return now - self._since

    def report_due(self, stalled: float) -> bool:
        """True after `patience`, and then each time the stall has doubled."""
        if stalled < self._next_report:
            return False
        self._next_report = 2 * stalled
        return True


def check_interval(*limits: float) -> float:
    """How often to look at work that is under way, given the limits that are set."""
    return max(0.01, min([0.25, *(limit / 4 for limit in limits if limit)]))
