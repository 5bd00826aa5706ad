"""What loader.stats() returns."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Stats:
    """Counts run from the loader's construction. The rest describes its latest iterator."""

    batches: int
    """Batches delivered."""
    restarts: int
    """Workers that were replaced."""
    errors: list[Any]
    """The index of each sample that `on_error` skipped or replaced, once each."""
    workers: int
    """Worker processes in use, which may be fewer than were asked for."""
    start_method: str
    """ "fork", "spawn", "forkserver", or "none" when loading in the training process."""
