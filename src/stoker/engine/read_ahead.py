"""Notices code between a loader and its loop that takes batches before the loop does.

A checkpoint stands after the last batch that the iterator gave, so resuming would lose those. The
first two calls of each epoch are noted, and judged only when a checkpoint is taken.
"""

from __future__ import annotations

import dis
import functools
import gc
import inspect
import sys
import threading
import traceback
from collections.abc import Sequence
from types import CodeType, FrameType, GeneratorType
from typing import NamedTuple

CALLS_NOTED = 2

# compat/lightning.py saves the state from before what Lightning reads ahead.
_LIGHTNING = ("lightning.pytorch.", "pytorch_lightning.")
_HANDS_OVER = ("YIELD_", "RETURN_", "RAISE_", "RERAISE")
_ALWAYS_JUMPS = ("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_ABSOLUTE")


class _Caller(NamedTuple):
    """A frame above next(), which is not kept itself: it would keep the iterator alive."""

    code: CodeType
    offset: int
    module: str
    frame_id: int

    def __str__(self) -> str:
        return f"{self.module}.{getattr(self.code, 'co_qualname', self.code.co_name)}"


class Consumer:
    """What calls next() on a loader's latest iterator."""

    moved_in: int | None = None  # the epoch in which outside code has had the sampler's iterator
    _thread: threading.Thread | None = None
    _first: Sequence[_Caller] = ()
    _second: Sequence[_Caller] = ()
    # A wrapper that took its first batch while it was being set up, and the code that asks for it.
    _prefetcher: tuple[_Caller, CodeType] | None = None

    def note(self, frame: FrameType | None, *, is_first: bool) -> None:
        callers = []
        plain = 0  # a wrapper may get its batch through one helper
        while frame is not None and plain < 2:
            code = frame.f_code
            module = str(frame.f_globals.get("__name__"))
            if not module.startswith(_LIGHTNING):
                callers.append(_Caller(code, frame.f_lasti, module, id(frame)))
            plain = 0 if _is_wrapper(code) else plain + 1
            frame = frame.f_back
        if is_first:
            self._thread = threading.current_thread()
            self._first = callers
            self._second = ()
            return
        self._second = callers
        for caller in self._first:
            if callers and _sets_up(caller.code):
                self._prefetcher = caller, callers[0].code

    def reading_ahead(self, *, has_ended: bool, is_drained: bool) -> str | None:
        """Who may hold batches that the loop has yet to get.

        `has_ended`: the iterator has met the epoch's end. `is_drained`: a thread holds no more.
        """
        thread = self._thread
        if thread and thread not in (threading.current_thread(), threading.main_thread()):
            return None if is_drained else f"The thread {thread.name!r}"
        if not self._second:
            return None
        # A wrapper that takes the state itself knows where it stands.
        running = {frame.f_code for frame, _ in traceback.walk_stack(sys._getframe())}
        then = {caller.code: caller.offset for caller in reversed(self._second)}
        for caller in self._first:
            code = caller.code
            is_suspect = _is_wrapper(code) and code in then and code not in running
            if is_suspect and _asks_again(code, caller.offset, then[code]):
                return str(caller) if not has_ended or self._is_suspended(code) else None
        if self._prefetcher is not None and not has_ended:
            wrapper, asking = self._prefetcher
            if asking is self._second[0].code and wrapper.code not in running:
                return str(wrapper)
        return None

    def _is_suspended(self, code: CodeType) -> bool:
        """Whether a generator of this code that reads this loader, not another, has yet to end."""
        noted = {caller.frame_id for caller in (*self._first, *self._second)}
        generators = (one for one in gc.get_referrers(code) if type(one) is GeneratorType)
        return any(id(one.gi_frame) in noted for one in generators)


def _is_wrapper(code: CodeType) -> bool:
    return bool(code.co_flags & inspect.CO_GENERATOR) or code.co_name == "__next__"


def _sets_up(code: CodeType) -> bool:
    """These return no batch, so one that they take is kept for later."""
    return code.co_name in ("__init__", "__iter__") and not _is_wrapper(code)


@functools.lru_cache(maxsize=64)
def _asks_again(code: CodeType, first: int, second: int) -> bool:
    """Whether a function can get from one request for a batch to the next without giving any."""
    steps = [step for step in dis.get_instructions(code) if step.opname != "PRECALL"]
    place_of = {step.offset: place for place, step in enumerate(steps)}
    precalls = {step.offset for step in dis.get_instructions(code) if step.opname == "PRECALL"}

    def place_at(offset: int) -> int:
        """A frame's offset may lie in an instruction's cache, or at the PRECALL before its CALL."""
        start = max(found for found in (*place_of, *precalls) if found <= offset)
        return place_of[min(found for found in place_of if found >= start)]

    start = place_at(first)
    goal = place_at(second)
    reached: set[int] = set()
    waiting = [] if steps[start].opname.startswith(_HANDS_OVER) else [start + 1]
    while waiting:
        place = waiting.pop()
        if place in reached or place == len(steps) or steps[place].opname.startswith(_HANDS_OVER):
            continue
        reached.add(place)
        step = steps[place]
        jumps = step.opcode in dis.hasjrel or step.opcode in dis.hasjabs
        if jumps and not step.opname.startswith("SETUP_"):  # those lead to an exception's handler
            waiting.append(place_at(step.argval))
        if not step.opname.startswith(_ALWAYS_JUMPS):
            waiting.append(place + 1)
    return goal in reached
