"""Tells the user's code from the rest, and finds frames in the text of a report."""

from __future__ import annotations

import functools
import os
import re

from stoker.doctor.records import Frame

PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
# The parts of stoker that call a dataset. The others are called by one, or by these.
LOADER_PARTS = tuple(
    PACKAGE + part
    for part in (
        *(f"{name}{os.sep}" for name in ("engine", "pool", "worker", "fetch", "transport")),
        *(f"{name}{os.sep}" for name in ("safety", "inspect", "doctor")),
        "loader.py",
    )
)
_FRAME = re.compile(r'File "(.*)", line (\d+),? in (.*)')
_ESCAPE = re.compile(r"\\(?:x[0-9a-f]{2}|u[0-9a-f]{4}|U[0-9a-f]{8})")


@functools.lru_cache(maxsize=4096)
def is_users(file: str) -> bool:
    installed = "site-packages" in file or "dist-packages" in file
    generated = file.startswith("<") and file != "<stdin>"
    return not (installed or generated or file.startswith((PACKAGE, STANDARD_LIBRARY)))


def is_loaders(file: str) -> bool:
    """What calls a dataset, as opposed to the parts of stoker that a dataset calls."""
    return file.startswith(LOADER_PARTS)


def frames_in(text: str) -> list[Frame]:
    """Of a traceback, or of one of the loader's reports."""
    return [Frame(file, int(n), name, is_users(file)) for file, n, name in _FRAME.findall(text)]


def called_by_loader(frames: list[Frame]) -> list[Frame]:
    """Those below the innermost of the loader's own frames."""
    own = [n for n, frame in enumerate(frames) if is_loaders(frame.file)]
    return frames[max(own, default=-1) + 1 :]


def main_thread_of(dump: str) -> list[Frame]:
    """faulthandler lists that thread last, its innermost frame first, and in ASCII."""
    last = re.split(r"(?m)^(?:Current t|T)hread 0x", dump)[-1]
    frames = frames_in(_ESCAPE.sub(lambda found: chr(int(found[0][2:], 16)), last))
    return frames[::-1]


def innermost_of_user(frames: list[Frame]) -> Frame | None:
    """The innermost line that the user can change, or else the innermost of all."""
    return next((f for f in reversed(frames) if f.users), frames[-1] if frames else None)
