"""A dataset that hands out "the next record" gives the same records from each of its copies."""

from __future__ import annotations

import io
import itertools
import os
import queue
import re
import stat
import types
from collections import deque
from collections.abc import Iterator

from stoker.inspect.graph import is_a
from stoker.safety import bytecode
from stoker.safety.analysis import AnalysedDataset, DatasetAnalysis, Finding, Hazard
from stoker.safety.key_use import KeyUse
from stoker.safety.rules import SPLIT_BY_WORKER
from stoker.safety.usage import FOLLOWED, AttributeUse, CodeUsage, methods

TAKING = frozenset({"get", "get_nowait", "pop", "popleft", "popitem"})
GIVING = frozenset({"put", "put_nowait", "append", "appendleft", "extend", "insert", "add"})
QUEUES = (queue.Queue, queue.SimpleQueue)

_READING_ON = frozenset({"read", "readline", "readinto", "retrieve", bytecode.NEXT})
STEPPING = _READING_ON | {"next", "__next__", "fetchone", "fetchmany", "grab"}
_POSITIONING = frozenset({"seek", "set", "set_key", "set_range", "execute", "open", "fileno"})
_NAMES_A_SEED = re.compile("rng|rand|seed|gen")


def check(analysis: DatasetAnalysis) -> Iterator[Finding]:
    for dataset, use in find(analysis):
        if not _is_split_by_worker(analysis, dataset, use):
            how = "__iter__ reads on" if dataset.is_iterable else "__getitem__ takes what is next"
            problem = f"{how} from {use.label}, so each worker would repeat the same records"
            yield Hazard(1, problem, SPLIT_BY_WORKER)


def find(analysis: DatasetAnalysis) -> Iterator[tuple[AnalysedDataset, AttributeUse]]:
    for dataset in analysis.datasets:
        for use in dataset.trace.uses.values():
            if _is_handle(use.value):
                in_turn = _reads_handle_in_turn(analysis, dataset, use)
            else:
                in_turn = dataset.key_use < KeyUse.SELECTS and _is_cursor(dataset, use)
            if in_turn:
                yield dataset, use


def steps_through_something(analysis: DatasetAnalysis) -> bool:
    """Wider than `find`: also where the key has a say. Such a worker cannot be replaced."""
    return next(find(analysis), None) is not None or any(
        bytecode.NEXT in use.methods_called and _is_cursor(dataset, use)
        for dataset in analysis.datasets
        for use in dataset.trace.uses.values()
    )


def _is_split_by_worker(
    analysis: DatasetAnalysis, dataset: AnalysedDataset, use: AttributeUse
) -> bool:
    """Asking for the worker's id is not enough in worker_init_fn, where it is mostly for a seed."""
    own, init = dataset.trace.names, analysis.init_trace.names
    if "get_worker_info" in own and not own.isdisjoint({"id", "num_workers"}):
        return True
    for set_up in analysis.init_trace.uses.values():  # as in: dataset.worker = worker_id
        name = set_up.label.rpartition(".")[2]
        is_read = name in own and set_up.owner is dataset.node.value
        if is_read and bytecode.STORE in set_up.methods_called and not _NAMES_A_SEED.search(name):
            return True
    attribute = use.label.rpartition(".")[2].partition("[")[0]
    calls_dataset = any(methods(dataset.node.value, name) for name in init if "seed" not in name)
    return "get_worker_info" in init and (calls_dataset or bool(init & {"num_workers", attribute}))


def _is_handle(value: object) -> bool:
    kind = type(value)
    is_csv = kind.__module__ in ("csv", "_csv") and hasattr(kind, "__next__")
    wrappers = ("VideoCapture", "_TemporaryFileWrapper")
    return is_a(value, io.IOBase) or is_csv or kind.__name__ in wrappers


def _reads_handle_in_turn(
    analysis: DatasetAnalysis, dataset: AnalysedDataset, use: AttributeUse
) -> bool:
    """Reading an open file without seeking ignores the index, whatever else the index is for."""
    methods_called = use.methods_called | analysis.methods_called_on(use.value)
    if _is_device(use.value) or bytecode.STORE in methods_called:
        return False
    handed_on = (
        bytecode.ARGUMENT in methods_called
        and FOLLOWED not in methods_called
        and _is_readable(use.value)
    )
    if dataset.is_iterable:
        # One that rewinds first is an ordinary unsplit stream, which is reported as such.
        reads = handed_on or not methods_called.isdisjoint(_READING_ON | {bytecode.LOOP})
        return (
            reads and "seek" not in dataset.trace.names and methods_called.isdisjoint(_POSITIONING)
        )
    if dataset.key_use < KeyUse.SELECTS and not dataset.trace.draws_at_random:
        # Nothing is there to seek to but the start, once the end is reached.
        return handed_on or not methods_called.isdisjoint(_READING_ON)
    return (
        not methods_called.isdisjoint(_READING_ON)
        and not handed_on
        and methods_called.isdisjoint(_POSITIONING)
    )


def _is_readable(handle: object) -> bool:
    return not isinstance(handle, io.IOBase) or (not handle.closed and handle.readable())


def _is_device(handle: object) -> bool:
    try:
        return isinstance(handle, io.IOBase) and stat.S_ISCHR(os.fstat(handle.fileno()).st_mode)
    except (OSError, ValueError, AttributeError):
        return False


def _is_cursor(dataset: AnalysedDataset, use: AttributeUse) -> bool:
    """A source that makes up its samples is none: it differs between workers, as their seeds do."""
    value, methods_called, at_random = use.value, use.methods_called, dataset.trace.draws_at_random
    if is_a(value, QUEUES):
        return (
            bool(methods_called & TAKING) and not methods_called & GIVING
        )  # one that gives back is a pool
    if type(value) is int or is_a(value, (itertools.count, itertools.cycle)):
        counts = (
            bytecode.NEXT in methods_called
            or {bytecode.ADVANCE, bytecode.ARGUMENT} <= methods_called
        )
        return counts and dataset.ignores_key and not at_random
    if is_a(value, (list, deque, set, dict)):
        refilled = not methods_called.isdisjoint(GIVING | {bytecode.STORE, "__setitem__"})
        return bool(methods_called & (TAKING - {"get"})) and not (refilled and at_random)
    if is_a(value, types.GeneratorType) and value.gi_frame is not None:
        inside = CodeUsage()
        inside.follow_frame(value.gi_frame)
        if inside.draws_at_random:
            return False
    # With arguments, read() looks something up.
    steps = methods_called & STEPPING - (use.asked & {"read"})
    return bool(steps) and methods_called.isdisjoint(_POSITIONING)
