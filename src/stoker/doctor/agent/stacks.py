"""Reads the stacks of running threads."""

from __future__ import annotations

import itertools
import os
import traceback
from collections.abc import Iterable, Iterator
from types import FrameType, TracebackType
from typing import Any

from stoker.doctor import locations
from stoker.doctor.records import Frame
from stoker.errors import show
from stoker.fetch.fetcher import Fetcher
from stoker.safety.usage import TRANSFORMING

_MAX_FRAMES = 64
COPYING_PARTS = tuple(
    locations.PACKAGE + part
    for part in ("transport", f"fetch{os.sep}rows.py", f"fetch{os.sep}parts.py")
)
# What runs in place of a library's function. Its time belongs to the line that called that.
_STAND_INS = tuple(f"{locations.PACKAGE}{name}{os.sep}" for name in ("images", "cache"))
_POOLS = tuple(
    locations.STANDARD_LIBRARY + part for part in ("concurrent", f"multiprocessing{os.sep}pool.py")
)
_IDLE_HELPERS = ("_worker", "worker", "wait", "get", "put", "select")


def outwards(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def _describe(frame: FrameType) -> Frame:
    code = frame.f_code
    transform = ""
    line = frame.f_lineno or code.co_firstlineno
    if code.co_name in TRANSFORMING and code.co_argcount:
        owner = frame.f_locals.get(code.co_varnames[0])
        transform = "" if owner is None else type(owner).__name__
    return Frame(
        code.co_filename, line, code.co_name, locations.is_users(code.co_filename), transform
    )


def below_loader(top: FrameType | None) -> tuple[list[Frame], FrameType | None]:
    """The frames that the loader has called, outermost first, and the loader's innermost.

    What lies above is the training loop, and in a forked worker all of its parent's stack.
    """
    frames: list[Frame] = []
    for frame in outwards(top):
        if locations.is_loaders(frame.f_code.co_filename):
            return frames[::-1], frame
        if frame.f_code.co_filename.startswith(_STAND_INS):
            continue
        if len(frames) < _MAX_FRAMES:
            frames.append(_describe(frame))
    return frames[::-1], None


def of_suspended(frames: list[FrameType]) -> list[Frame]:
    return [_describe(f) for f in frames if not locations.is_loaders(f.f_code.co_filename)]


def of_users(top: FrameType | None) -> list[Frame]:
    frames = [f for f in outwards(top) if locations.is_users(f.f_code.co_filename)]
    return [_describe(f)._replace(column=_column(f)) for f in reversed(frames[:_MAX_FRAMES])]


def _column(frame: FrameType) -> int | None:
    """It tells apart two loaders that one line makes. Python 3.10 does not know it."""
    positions: Iterable[Any] = getattr(frame.f_code, "co_positions", tuple)()
    found = next(itertools.islice(positions, max(0, frame.f_lasti) // 2, None), None)
    return found[2] if found else None


def of_traceback(trace: TracebackType | None) -> list[Frame]:
    passed = [(f.f_code, line) for f, line in traceback.walk_tb(trace)][-_MAX_FRAMES:]
    return [
        Frame(code.co_filename, line or 0, code.co_name, locations.is_users(code.co_filename))
        for code, line in passed
    ]


def is_copying(boundary: FrameType | None) -> bool:
    """Rows move into the batch between one sample and the next."""
    return boundary is not None and boundary.f_code.co_filename.startswith(COPYING_PARTS)


def waits_for_pool(frames: list[Frame]) -> bool:
    """A wait on a queue or an event is not followed: any thread at all might be meant."""
    called = itertools.takewhile(lambda frame: not frame.users, reversed(frames))
    return any(frame.file.startswith(_POOLS) for frame in called)


def is_at_work(frames: list[Frame]) -> bool:
    """Of a thread that the dataset has started."""
    innermost = frames[-1] if frames else None
    return innermost is not None and (innermost.users or innermost.function not in _IDLE_HELPERS)


def local_of_loader(boundary: FrameType | None, name: str) -> Any:
    """The innermost variable of that name among the loader's own frames."""
    for frame in outwards(boundary):
        if not locations.is_loaders(frame.f_code.co_filename):
            break
        # The timing wrapper names its argument `key` even where that is an iterator.
        if name in frame.f_code.co_varnames and frame.f_code.co_name != "timed_read":
            return frame.f_locals.get(name)
    return None


def suspended_frames(boundary: FrameType | None, position: int) -> list[FrameType]:
    """The frames of the async sample at that position, from the fetcher that is on the stack."""
    for frame in outwards(boundary):
        if isinstance(fetcher := frame.f_locals.get("self"), Fetcher):
            return fetcher.suspended_frames(position)
        if not locations.is_loaders(frame.f_code.co_filename):
            break
    return []


def json_index(key: Any) -> Any:
    """A sample's index as JSON can hold it."""
    if key is None or type(key) is int or (type(key) is str and len(key) < 200):
        return key
    try:
        return int(key.__index__())
    except Exception:
        return show(key)
