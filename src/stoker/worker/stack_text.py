"""A worker's stacks in the form of faulthandler's dump, where no signal can ask for that."""

from __future__ import annotations

import sys
import threading
import traceback
from collections.abc import Iterable
from types import FrameType


def of_frames(innermost_first: Iterable[FrameType]) -> list[str]:
    return [
        f'  File "{frame.f_code.co_filename}", line {frame.f_lineno} in {frame.f_code.co_name}'
        for frame in innermost_first
    ]


def of_other_threads() -> str:
    """With the main thread last."""
    frames = sys._current_frames()
    del frames[threading.get_ident()]
    lines = []
    for thread in sorted(frames, key=lambda thread: thread == threading.main_thread().ident):
        lines.append(f"Thread {thread:#x} (most recent call first):")
        lines += of_frames(frame for frame, _ in traceback.walk_stack(frames[thread]))
    return "\n".join([*lines, ""])
