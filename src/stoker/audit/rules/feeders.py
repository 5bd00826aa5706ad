"""A thread that feeds the dataset stays behind in the training process."""

from __future__ import annotations

import sys
import threading
import types
from collections import deque
from collections.abc import Iterator
from typing import Any

from stoker.audit import bytecode, graph
from stoker.audit.rules import BUILD_PER_WORKER, SPLIT_BY_WORKER
from stoker.audit.rules.cursors import GIVING, QUEUES, TAKING
from stoker.audit.scene import Finding, Hazard, Limit, Reader, Scene
from stoker.audit.trace import Touch, Trace, methods

_FILLING = GIVING | {"__setitem__", "update", bytecode.STORE}


def check(scene: Scene) -> Iterator[Finding]:
    for name, trace in _other_threads() if scene.readers else ():
        filled = [touch for touch in trace.touches.values() if touch.verbs & _FILLING]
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
    """Whether a thread that the dataset holds, or that runs the user's code, is alive."""
    held = any(node.value.is_alive() for node in scene.of_type(threading.Thread))
    return held or any(trace.touches for _, trace in _other_threads())


def _is_container(touch: Touch) -> bool:
    return graph.is_a(touch.value, (*QUEUES, list, deque, dict, set))


def _depends_on(reader: Reader, touch: Touch) -> bool:
    if graph.is_a(touch.value, QUEUES):
        return bool(touch.verbs & TAKING)
    if touch.verbs & (TAKING - {"get"}):
        # A cache that the dataset fills for itself on a miss needs no thread.
        return reader.is_stream or reader.ignores_key or "sleep" in reader.trace.names
    holds_records = touch.value is None or hasattr(type(touch.value), "__len__")
    waits = not reader.trace.names.isdisjoint({"sleep", "wait", "wait_for"})
    return holds_records and not touch.verbs & _FILLING and (reader.ignores_key or waits)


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
        module = types.SimpleNamespace(__module__=frame.f_globals.get("__name__"))
        if graph.is_users(module) and frame.f_code.co_name != "<module>":
            trace.follow_code(frame.f_code, {**frame.f_globals, **frame.f_locals}, {}, "")
        frame = frame.f_back
