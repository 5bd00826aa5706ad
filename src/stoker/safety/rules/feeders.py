"""A thread that feeds the dataset stays behind in the training process."""

from __future__ import annotations

import sys
import threading
import types
from collections import deque
from collections.abc import Iterator
from typing import Any

from stoker.inspect import graph
from stoker.safety import bytecode
from stoker.safety.analysis import AnalysedDataset, DatasetAnalysis, Finding, Hazard
from stoker.safety.key_use import KeyUse
from stoker.safety.rules import BUILD_PER_WORKER, SPLIT_BY_WORKER
from stoker.safety.rules.cursors import GIVING, QUEUES, TAKING
from stoker.safety.usage import AttributeUse, CodeUsage, methods

_FILLING = GIVING | {"__setitem__", "update", bytecode.STORE}


def check(analysis: DatasetAnalysis) -> Iterator[Finding]:
    for name, trace in _other_threads() if analysis.datasets else ():
        # What the main thread has assigned is mostly how it set the dataset up.
        filling = GIVING if name == threading.main_thread().name else _FILLING
        filled = [use for use in trace.uses.values() if use.methods_called & filling]
        for dataset in analysis.datasets:
            for key, use in dataset.trace.uses.items():
                same = key in trace.uses and trace.uses[key] in filled
                shared = _is_container(use) and any(t.value is use.value for t in filled)
                if (same or shared) and _depends_on(dataset, use):
                    in_turn = dataset.is_iterable or dataset.ignores_key
                    yield Hazard(
                        0,
                        f"{use.label} is filled by the thread {name!r}, which a worker lacks",
                        BUILD_PER_WORKER + (f" {SPLIT_BY_WORKER}" if in_turn else ""),
                    )


def has_helper_threads(analysis: DatasetAnalysis) -> bool:
    """Whether a live thread is held by the dataset, or works on something that it uses."""
    if any(node.value.is_alive() for node in analysis.of_type(threading.Thread)):
        return True
    used = {key for dataset in analysis.datasets for key in dataset.trace.uses}
    return any(
        key in used and not callable(use.value)
        for _, trace in (_other_threads() if used else ())
        for key, use in trace.uses.items()
    )


def _is_container(use: AttributeUse) -> bool:
    return graph.is_a(use.value, (*QUEUES, list, deque, dict, set))


def _depends_on(dataset: AnalysedDataset, use: AttributeUse) -> bool:
    if graph.is_a(use.value, QUEUES):
        return bool(use.methods_called & TAKING)
    in_turn = dataset.is_iterable or dataset.key_use < KeyUse.SELECTS
    if use.methods_called & (TAKING - {"get"}) and in_turn:
        return True
    if use.methods_called & _FILLING:  # a cache that the dataset fills for itself on a miss
        return False
    holds_records = use.value is None or hasattr(type(use.value), "__len__")
    return (holds_records and dataset.ignores_key) or _waits_in_a_loop(dataset, use)


def _waits_in_a_loop(dataset: AnalysedDataset, use: AttributeUse) -> bool:
    name = use.label.rpartition(".")[2]
    return any(
        name in body and not body.isdisjoint({"sleep", "wait"})
        for code in dataset.trace.codes
        for body in bytecode.loops(code)
    )


def _other_threads() -> Iterator[tuple[str, CodeUsage]]:
    """What each thread is running, or is about to. It need not be stored on the dataset."""
    for thread in threading.enumerate():
        if thread is not threading.current_thread():
            trace = CodeUsage()
            for function in methods(thread, "run"):
                trace.follow(function, thread, "thread")
            _follow_target(trace, vars(thread).get("_target"), vars(thread).get("_args", ()))
            trace.follow_callable(vars(thread).get("function"), "thread")  # a Timer's
            _follow_stack(trace, sys._current_frames().get(thread.ident or 0))
            yield thread.name, trace


def _follow_target(trace: CodeUsage, target: Any, arguments: Any) -> None:
    trace.follow_callable(target, "thread")
    function = getattr(target, "__func__", target)
    if isinstance(function, types.FunctionType) and graph.is_users(function):
        names = function.__code__.co_varnames[function is not target :]
        trace.follow_code(function.__code__, dict(zip(names, arguments, strict=False)), {}, "")


def _follow_stack(trace: CodeUsage, frame: types.FrameType | None) -> None:
    while frame is not None:
        if frame.f_code.co_name != "<module>":
            trace.follow_frame(frame)
        frame = frame.f_back
