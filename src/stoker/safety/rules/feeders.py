"""A thread that feeds the dataset, and that stays behind in the training process."""

from __future__ import annotations

import sys
import threading
import types
from collections import deque
from collections.abc import Iterator
from typing import Any

from stoker.inspect import graph
from stoker.safety import advice, bytecode
from stoker.safety.analysis import AnalysedDataset, DatasetAnalysis, Finding, Hazard
from stoker.safety.rules.cursors import GIVING, QUEUES, TAKING
from stoker.safety.usage import AttributeUse, CodeUsage, KeyUse, methods

_FILLING = GIVING | {"__setitem__", "update", bytecode.STORE}


def check(analysis: DatasetAnalysis, *, batch_size: int | None) -> Iterator[Finding]:
    for name, usage in _other_threads() if analysis.datasets else ():
        # What the main thread has assigned is mostly how it set the dataset up.
        filling = GIVING if name == threading.main_thread().name else _FILLING
        filled = [use for use in usage.uses.values() if use.methods_called & filling]
        for dataset in analysis.datasets:
            for key, use in dataset.usage.uses.items():
                same = key in usage.uses and usage.uses[key] in filled
                shared = _is_container(use) and any(t.value is use.value for t in filled)
                if (same or shared) and _depends_on(dataset, use):
                    yield Hazard(
                        0,
                        f"{use.label} is filled by the thread {name!r}, which a worker lacks",
                        advice.for_feeder(analysis, dataset, batch_size),
                    )


def has_helper_threads(analysis: DatasetAnalysis) -> bool:
    """Whether a live thread is held by the dataset, or works on something that it uses."""
    if any(node.value.is_alive() for node in analysis.of_type(threading.Thread)):
        return True
    used = {key for dataset in analysis.datasets for key in dataset.usage.uses}
    return any(
        key in used and not callable(use.value)
        for _, usage in (_other_threads() if used else ())
        for key, use in usage.uses.items()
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
    # One that has records already, such as a replay buffer, serves as it is at the fork.
    is_empty = use.value is None or (_is_container(use) and not graph.size(use.value))
    return (is_empty and dataset.ignores_key) or _waits_in_a_loop(dataset, use)


def _waits_in_a_loop(dataset: AnalysedDataset, use: AttributeUse) -> bool:
    name = use.label.rpartition(".")[2]
    return any(
        name in body and not body.isdisjoint({"sleep", "wait"})
        for code in dataset.usage.codes
        for body in bytecode.loops(code)
    )


def _other_threads() -> Iterator[tuple[str, CodeUsage]]:
    """What each thread is running, or is about to. It need not be stored on the dataset."""
    for thread in threading.enumerate():
        if thread is not threading.current_thread():
            usage = CodeUsage()
            for function in methods(thread, "run"):
                usage.follow(function, thread, "thread")
            _follow_target(usage, vars(thread).get("_target"), vars(thread).get("_args", ()))
            usage.follow_callable(vars(thread).get("function"), "thread")  # a Timer's
            _follow_stack(usage, sys._current_frames().get(thread.ident or 0))
            yield thread.name, usage


def _follow_target(usage: CodeUsage, target: Any, arguments: Any) -> None:
    usage.follow_callable(target, "thread")
    function = getattr(target, "__func__", target)
    if isinstance(function, types.FunctionType) and graph.is_users(function):
        names = function.__code__.co_varnames[function is not target :]
        usage.follow_code(function.__code__, dict(zip(names, arguments, strict=False)), {}, "")


def _follow_stack(usage: CodeUsage, frame: types.FrameType | None) -> None:
    while frame is not None:
        if frame.f_code.co_name != "<module>":
            usage.follow_frame(frame)
        frame = frame.f_back
