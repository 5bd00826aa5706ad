"""How much image work took the fast path, and what kept the rest off it."""

from __future__ import annotations

import os
import sys
import threading
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

from stoker.images.payoff import TRACING_COST

MAX_LINES = 32
_LIBRARIES = frozenset({"PIL", "torch", "torchvision"})


@dataclass
class ImageCounts:
    """The image work over some period of loading. An operation counts as its number of pixels."""

    fast: int = 0
    slow_lines: Counter[str] = field(default_factory=Counter)  # by "file:line: cause"
    off_reason: str | None = None
    mismatch: str | None = None  # the text of a warning
    saved: float = field(default=0.0, repr=False, compare=False)  # for payoff.py, in one batch

    def __add__(self, other: ImageCounts) -> ImageCounts:
        return ImageCounts(
            self.fast + other.fast,
            self.slow_lines + other.slow_lines,
            self.off_reason or other.off_reason,
            self.mismatch or other.mismatch,
        )

    @property
    def slow(self) -> int:
        return sum(self.slow_lines.values())

    @property
    def share(self) -> float | None:
        """The fraction that took the fast path, or None if no image work was seen."""
        total = self.fast + self.slow
        return self.fast / total if total else None

    @property
    def slow_line(self) -> str | None:
        """The line that left the most work to the library, with the cause."""
        return self.slow_lines.most_common(1)[0][0] if self.slow_lines else None

    def add_slow(self, cause: str, pixels: int) -> None:
        line = f"{_calling_line(sys._getframe(1))}: {cause}"
        if line not in self.slow_lines and len(self.slow_lines) >= MAX_LINES:
            line = "other lines"
        self.slow_lines[line] += pixels
        self.saved -= TRACING_COST


class _ThreadState(threading.local):
    """A thread's counts, which are None unless it is on the fast path."""

    counts: ImageCounts | None = None
    load_cached: Callable[[Any], None] | None = None  # loads an image file by way of `cache=`


thread = _ThreadState()


def _calling_line(frame: FrameType | None) -> str:
    """The innermost line of the user's code, or torchvision's if the user's has no part in it."""
    found = None
    while frame is not None:
        module = frame.f_globals.get("__name__", "")
        package = module.partition(".")[0]
        if package == "stoker":
            if not module.startswith("stoker.images"):
                break
        elif package not in _LIBRARIES:
            found = frame
            break
        elif package == "torchvision" and found is None:
            found = frame
        frame = frame.f_back
    if found is None:
        return "Pillow"
    return f"{os.path.basename(found.f_code.co_filename)}:{found.f_lineno}"
