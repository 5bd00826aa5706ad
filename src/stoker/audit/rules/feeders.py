"""A thread that feeds the dataset stays behind in the training process."""

from __future__ import annotations

import sys
import threading
import types
from collections import deque
from collections.abc import Iterator
from typing import Any

from stoker.audit import bytecode, graph
from stoker.audit.key_use import KeyUse
from stoker.audit.rules import BUILD_PER_WORKER, SPLIT_BY_WORKER
from stoker.audit.rules.cursors import GIVING, QUEUES, TAKING
from stoker.audit.scene import Finding, Hazard, Limit, Reader, Scene
from stoker.audit.trace import Touch, Trace, methods

_FILLING = GIVING | {"__setitem__", "update", bytecode.STORE}


def check(scene: Scene) -> Iterator[Finding]:
    for name, trace in _other_threads() if scene.readers else ():
        # What the main thread has assigned is mostly how it set the dataset up.
        filling = GIVING if name == threading.main_thread().name else _FILLING
        filled = [touch for touch in trace.touches.values() if touch.verbs & filling]
        for reader in scene.readers:
            for key, touch in reader.trace.touches.items():
                same = key in trace.touches and trace.touches[key] in filled
                shared = _is_container(touch) and any(t.value is touch.value for t in filled)
                if (same or shared) and _depends_on(reader, touch):
                    in_turn = reader.is_stream or reader.ignores_key
                    yield Hazard(
                        Limit.TRAINING_PROCESS,
                        f"{touch.label} is filled by the thread {name!r}, which a worker lacks",
                        BUILD_PER_WORKER + (f" {SPLIT_BY_WORKER}" if in_turn else ""),
                    )


def has_helper_threads(scene: Scene) -> bool:
    """Whether a live thread is held by the dataset, or works on something that it uses."""
    if any(node.value.is_alive() for node in scene.of_type(threading.Thread)):
        return True
    used = {key for reader in scene.readers for key in reader.trace.touches}
    return any(
        key in used and not callable(touch.value)
        for _, trace in (_other_threads() if used else ())
        for key, touch in trace.touches.items()
    )


def _is_container(touch: Touch) -> bool:
    return graph.is_a(touch.value, (*QUEUES, list, deque, dict, set))


def _depends_on(reader: Reader, touch: Touch) -> bool:
    if graph.is_a(touch.value, QUEUES):
        return bool(touch.verbs & TAKING)
    in_turn = reader.is_stream or reader.key_use < KeyUse.SELECTS
    if touch.verbs & (TAKING - {"get"}) and in_turn:
        return True
    if touch.verbs & _FILLING:  # a cache that the dataset fills for itself on a miss
        return False
    holds_records = touch.value is None or hasattr(type(touch.value), "__len__")
    return (holds_records and reader.ignores_key) or _waits_in_a_loop(reader, touch)


def _waits_in_a_loop(reader: Reader, touch: Touch) -> bool:
    name = touch.label.rpartition(".")[2]
    return any(
        name in body and not body.isdisjoint({"sleep", "wait"})
        for code in reader.trace.codes
        for body in bytecode.loops(code)
    )


def _other_threads() -> Iterator[tuple[str, Trace]]:
    """What each thread is running, or is about to. It need not be stored on the dataset."""
    for thread in threading.enumerate():
        if thread is not threading.current_thread():
            trace = Trace()
            for function in methods(thread, "run"):
                trace.follow(function, thread, "thread")
            _follow_target(trace, vars(thread).get("_target"), vars(thread).get("_args", ()))
            trace.follow_callable(vars(thread).get("function"), "thread")  # a Timer's
            _follow_stack(trace, sys._current_frames().get(thread.ident or 0))
            yield thread.name, trace


def _follow_target(trace: Trace, target: Any, arguments: Any) -> None:
    trace.follow_callable(target, "thread")
    function = getattr(target, "__func__", target)
    if isinstance(function, types.FunctionType) and graph.is_users(function):
        names = function.__code__.co_varnames[function is not target :]
        trace.follow_code(function.__code__, dict(zip(names, arguments, strict=False)), {}, "")


def _follow_stack(trace: Trace, frame: types.FrameType | None) -> None:
    while frame is not None:
        if frame.f_code.co_name != "<module>":
            trace.follow_frame(frame)
        frame = frame.f_back
