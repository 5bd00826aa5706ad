"""How stoker speaks to its user: warnings, notes on exceptions, and names for samples."""

from __future__ import annotations

import logging
import os
import reprlib
import sys
import warnings
from collections.abc import Sequence
from types import FrameType

from stoker.samplers import ranks

_PACKAGE = os.path.dirname(__file__) + os.sep
_MOST_KEYS_SHOWN = 16

log = logging.getLogger("stoker")
log.addHandler(logging.NullHandler())


class StokerWarning(UserWarning):
    """Something in the data pipeline is probably wrong, stuck, or was worked around."""

    __module__ = "stoker"


def warn(message: str) -> None:
    """Warn from the first line on the stack that is not the loader's own."""
    message = ranks.label() + message
    log.info("%s", message)  # below WARNING, or a program that logs would show it twice
    level = 1
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_back is not None and _is_loader_code(frame):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, StokerWarning, stacklevel=level)


def _is_loader_code(frame: FrameType) -> bool:
    in_torch = frame.f_globals.get("__name__") == "torch.utils.data.dataloader"
    return in_torch or is_own_file(frame.f_code.co_filename)


def is_own_file(path: str) -> bool:
    return path.startswith(_PACKAGE)


def add_note(error: BaseException, note: str) -> None:
    """Like BaseException.add_note, which Python 3.10 lacks and frozen exceptions refuse."""
    notes = vars(error).setdefault("__notes__", [])
    if note not in notes:
        notes.append(note)
        if sys.version_info < (3, 11):
            _print_above(error, note)


def name_rank(error: BaseException) -> None:
    """In a job of several processes, unless its message already does."""
    if (label := ranks.label()) and label not in text_of(error):
        add_note(error, f"Raised on rank {ranks.current().own}.")


def text_of(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return ""


class Note(Exception):
    """Python 3.10 prints no notes, but it prints the exceptions that came before."""

    __module__ = "stoker"


def _print_above(error: BaseException, note: str) -> None:
    seen = {id(error)}
    while True:
        earlier = error.__cause__ if error.__suppress_context__ else error.__context__
        if earlier is None or id(earlier) in seen:
            break
        seen.add(id(error := earlier))
    object.__setattr__(error, "__context__", Note(note))
    object.__setattr__(error, "__suppress_context__", False)


def show(value: object) -> str:
    """A repr of bounded length that cannot raise."""
    printer = reprlib.Repr()
    printer.maxstring = printer.maxother = 200
    try:
        return printer.repr(value)
    except Exception:
        return f"<{type(value).__name__}>"


def name_samples(keys: Sequence[object]) -> str:
    if len(keys) == 1:
        return f"sample {show(keys[0])}"
    names = ", ".join(show(key) for key in keys[:_MOST_KEYS_SHOWN])
    rest = len(keys) - _MOST_KEYS_SHOWN
    return f"samples {names}" + (f" and {rest} more" if rest > 0 else "")


def show_bytes(count: int) -> str:
    return f"{count / 2**30:.1f} GiB" if count >= 2**30 else f"{count / 2**20:.1f} MiB"
