"""How stoker speaks to its user: warnings, notes on exceptions, and names for samples."""

from __future__ import annotations

import logging
import os
import re
import reprlib
import sys
import warnings
from collections.abc import Sequence
from types import FrameType
from typing import Literal

from stoker.samplers import ranks

_PACKAGE = os.path.dirname(__file__) + os.sep
_MAX_KEYS_SHOWN = 16

log = logging.getLogger("stoker")
log.addHandler(logging.NullHandler())

Kind = Literal[
    "stall",  # no progress for stall_warning seconds
    "restart",  # a worker died or deadlocked, and was replaced
    "growth",  # the workers will exhaust memory
    "error",  # on_error skipped or replaced a sample
    "repeats",  # workers give the same records
    "cursor",  # the sample schedule may lose or repeat a cursor's records
    "history",  # samples depend on what their worker loaded before
    "generator",  # workers make the same random draws
    "shared-file",  # workers seek or write in one inherited file
    "shared-connection",  # a worker reads from the training process's connection
    "stale",  # workers read a value that the training process has changed
    "short",  # an IterableDataset ended before its length
    "set_epoch",  # a DistributedSampler repeats its order
    "uneven",  # one rank's IterableDataset has ended before another's
    "unsplit",  # every rank gets all the records
    "order",  # a resumed sampler gives another order
    "input",  # a reader left something out, or found it amiss
    "fast-images",  # a kernel disagreed with the library, and is turned off
    "device",  # a quick route to the device failed, so a plainer one is used
    "cache",  # the cache is smaller than asked, or a function is not cached
    "checkpoint",  # a resume is not exact
    "spawned",  # forked workers failed, so workers are spawned
    "fewer",  # one worker loads, or the training process
    "cores",  # the workers share one core
    "seeding",  # per-sample seeds may disturb another thread's draws
    "unchecked",  # a safety check could not run
    "unserved",  # another iterator serves the loader, and ignores stoker's arguments
    "compatibility",  # a library's version is not supported in full
]
# A blanket warnings.filterwarnings("ignore") hides these, and no others: the data is still right.
_ADVISORY: frozenset[Kind] = frozenset({"fewer", "cores", "seeding", "unchecked", "compatibility"})


class StokerWarning(UserWarning):
    """Something in the data pipeline is probably wrong, stuck, or was worked around."""

    __module__ = "stoker"
    kind: Kind | None = None


def warn(message: str, kind: Kind = "input") -> None:
    """Warn from the first line on the stack that is not the loader's own."""
    warning = StokerWarning(ranks.label() + message)
    warning.kind = kind
    log.info("%s", warning)  # below WARNING, or a program that logs would show it twice
    level = 1
    frame = sys._getframe()
    while frame.f_back is not None and _is_loader_code(frame):
        frame = frame.f_back
        level += 1
    action = None if kind in _ADVISORY else _action_behind_blanket_ignore(warning, frame)
    if action is None:
        warnings.warn(warning, stacklevel=level)
    elif action == "error":
        raise warning
    elif action != "ignore" and sys.stderr is not None:
        location = frame.f_code.co_filename, frame.f_lineno
        sys.stderr.write(warnings.formatwarning(warning, StokerWarning, *location))
        sys.stderr.flush()


def _action_behind_blanket_ignore(warning: StokerWarning, frame: FrameType) -> str | None:
    """What to do if the first filter that matches ignores this without naming it, else None."""
    module = str(frame.f_globals.get("__name__"))
    is_ignored = False
    for action, text, category, modules, line in warnings.filters:
        if not issubclass(StokerWarning, category) or line not in (0, frame.f_lineno):
            continue
        if not (_matches(text, str(warning)) and _matches(modules, module)):
            continue
        # A pattern such as ".*" names no message in particular.
        if category is StokerWarning or not _matches(text, ""):
            return action if is_ignored else None
        if action != "ignore" and not is_ignored:
            return None
        is_ignored = True
    return "always" if is_ignored else None


def _matches(pattern: re.Pattern[str] | str | None, text: str) -> bool:
    if isinstance(pattern, str):  # as in Python's own default filters
        return pattern == text
    return pattern is None or pattern.match(text) is not None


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
    """A note in the form of an earlier exception, as Python 3.10 prints only those."""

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
    names = ", ".join(show(key) for key in keys[:_MAX_KEYS_SHOWN])
    rest = len(keys) - _MAX_KEYS_SHOWN
    return f"samples {names}" + (f" and {rest} more" if rest > 0 else "")


def show_bytes(count: int) -> str:
    return f"{count / 2**30:.1f} GiB" if count >= 2**30 else f"{count / 2**20:.1f} MiB"
