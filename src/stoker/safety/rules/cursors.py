"""A dataset that hands out "the next record", and so gives the same ones from each of its copies.

Only a cursor that is certain costs workers. Any other is a suspicion, which the workers' first
samples confirm or not: see `scheduling.repeats`.
"""

from __future__ import annotations

import gc
import io
import itertools
import mmap
import os
import queue
import re
import stat
import sys
import types
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from stoker.inspect import graph
from stoker.inspect.graph import is_a
from stoker.safety import advice, bytecode
from stoker.safety.analysis import AnalysedDataset, DatasetAnalysis, Finding, Hazard
from stoker.safety.usage import FOLLOWED, AttributeUse, CodeUsage, KeyUse, methods
from stoker.scheduling.repeats import Suspicion
from stoker.system import connections

TAKING = frozenset({"get", "get_nowait", "pop", "popleft", "popitem"})
GIVING = frozenset({"put", "put_nowait", "append", "appendleft", "extend", "insert", "add"})
QUEUES = (queue.Queue, queue.SimpleQueue)
_READING_ON = frozenset({"read", "readline", "readinto", "retrieve", bytecode.NEXT})
_STEPPING = _READING_ON | {"next", "__next__", "fetchone", "fetchmany", "grab"}
_BY_LINE = frozenset({"readline", bytecode.NEXT, bytecode.LOOP})
_POSITIONING = frozenset({"seek", "set", "set_key", "set_range", "execute", "open", "fileno"})
_REFILLING = GIVING | {bytecode.STORE, "__setitem__"}
_NAMES_A_SEED = re.compile("rng|rand|seed|gen")
_ENDLESS = (itertools.count, itertools.cycle, itertools.repeat)
_DATA = (*graph.ATOMS, *graph.CONTAINERS, np.ndarray, torch.Tensor)
_MIN_RECORDS = 8
_MAX_WRAPPERS = 4

Cursor = tuple[AnalysedDataset, AttributeUse]


def check(
    analysis: DatasetAnalysis, *, persistent: bool, batch_size: int | None
) -> Iterator[Finding]:
    for dataset, use in certain(analysis):
        if not _is_split_by_worker(analysis, dataset, use):
            how = "__iter__ reads on" if dataset.is_iterable else "__getitem__ takes what is next"
            problem = (
                f"{dataset.class_name}.{how} from {use.label}, so each worker would repeat the "
                "same records"
            )
            if not persistent:
                problem += ". Every epoch has a new worker, which restarts at the first record"
            yield Hazard(1, problem, advice.for_cursor(analysis, dataset, use, batch_size))


def certain(analysis: DatasetAnalysis) -> Iterator[Cursor]:
    for dataset, use in _candidates(analysis):
        if _is_handle(use.value):
            if not _is_shared_under_lock(analysis, use):
                yield dataset, use
        elif dataset.key_use < KeyUse.SELECTS:
            is_counter = type(use.value) is int or is_a(use.value, _ENDLESS)
            has_records = not is_counter and _has_records(use)
            if has_records or (dataset.ignores_key and _is_deterministic(dataset.usage)):
                yield dataset, use


def through_records(analysis: DatasetAnalysis) -> Iterator[Cursor]:
    """Wider than `certain`: also where the index has a say. A new copy would repeat records."""
    yield from certain(analysis)
    for dataset, use in _candidates(analysis):
        if _has_records(use) or _is_a_librarys_iterator(use.value):
            yield dataset, use


def suspicion(analysis: DatasetAnalysis) -> Suspicion:
    uses = (
        use for each in analysis.datasets if each.is_iterable for use in each.usage.uses.values()
    )
    if any(through_records(analysis)) or any(map(_is_loop_over_records, uses)):
        return Suspicion.READS_RECORDS
    if any(_candidates(analysis)) or any(dataset.ignores_key for dataset in analysis.datasets):
        return Suspicion.POSSIBLE
    return Suspicion.NONE


def reads_a_file_in_turn(analysis: DatasetAnalysis) -> bool:
    by_descriptor = analysis.code_names("read") and any(
        type(use.value) is int and use.value > 2 and bytecode.ARGUMENT in use.methods_called
        for dataset in analysis.datasets
        if "os" in dataset.usage.names
        for use in dataset.usage.uses.values()
    )
    return by_descriptor or any(_is_handle(use.value) for _, use in _candidates(analysis))


def uses_process_lock(analysis: DatasetAnalysis) -> bool:
    return any(
        graph.package_of(type(use.value)) in ("multiprocessing", "filelock")
        and hasattr(type(use.value), "__enter__")
        for dataset in analysis.datasets
        for use in dataset.usage.uses.values()
    )


def _candidates(analysis: DatasetAnalysis) -> Iterator[Cursor]:
    for dataset in analysis.datasets:
        for use in dataset.usage.uses.values():
            if _is_handle(use.value):
                is_candidate = _reads_handle_in_turn(analysis, dataset, use)
            else:
                is_candidate = _is_stepped(dataset, use)
            if is_candidate:
                yield dataset, use


def _is_shared_under_lock(analysis: DatasetAnalysis, use: AttributeUse) -> bool:
    """Workers may take turns at one file, unless their buffers would tear its lines apart."""
    if not is_a(use.value, io.IOBase) or not uses_process_lock(analysis):
        return False
    if is_a(use.value, io.RawIOBase) or use.methods_called.isdisjoint(_BY_LINE):
        return True
    try:
        return os.fstat(use.value.fileno()).st_size <= io.DEFAULT_BUFFER_SIZE
    except (OSError, ValueError):
        return False


def _is_split_by_worker(
    analysis: DatasetAnalysis, dataset: AnalysedDataset, use: AttributeUse
) -> bool:
    """Asking for the worker's id is not enough in worker_init_fn, where it is mostly for a seed."""
    own = dataset.usage.names
    init = analysis.init_usage.names
    if "get_worker_info" in own and not own.isdisjoint({"id", "num_workers"}):
        return True
    for set_up in analysis.init_usage.uses.values():  # as in: dataset.worker = worker_id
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
    if bytecode.WRAPS in methods_called and bytecode.SEEKS not in methods_called:
        methods_called -= {"seek"}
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
            reads
            and bytecode.SEEKS not in dataset.usage.names
            and methods_called.isdisjoint(_POSITIONING)
        )
    if dataset.key_use < KeyUse.SELECTS and not dataset.usage.draws_at_random:
        # Nothing is there to seek to but the start, once the end is reached.
        return handed_on or not methods_called.isdisjoint(_READING_ON)
    return (
        not methods_called.isdisjoint(_READING_ON)
        and not handed_on
        and methods_called.isdisjoint(_POSITIONING)
    )


def _is_readable(handle: Any) -> bool:
    return not is_a(handle, io.IOBase) or (not handle.closed and handle.readable())


def _is_device(handle: Any) -> bool:
    """Or a connection, whose records come once however many copies of it there are."""
    with graph.best_effort():
        if is_a(handle, io.IOBase):
            mode = os.fstat(descriptor := handle.fileno()).st_mode
            is_pipe = stat.S_ISFIFO(mode) and connections.find([descriptor], parent=os.getpid())
            return stat.S_ISCHR(mode) or stat.S_ISSOCK(mode) or bool(is_pipe)
    return False


def _is_stepped(dataset: AnalysedDataset, use: AttributeUse) -> bool:
    """Whether each sample moves it on. It may still be no more than a source of noise."""
    value = use.value
    called = use.methods_called
    in_turn = dataset.key_use < KeyUse.SELECTS
    if is_a(value, QUEUES):  # one that is given back to is a pool
        return in_turn and bool(called & TAKING) and not called & GIVING
    if type(value) is int:
        is_read = bytecode.SUBSCRIPT in called or (in_turn and bytecode.ARGUMENT in called)
        return bytecode.ADVANCE in called and is_read
    if is_a(value, (list, deque, set, dict)):
        return in_turn and bool(called & (TAKING - {"get"}))
    steps = called & _STEPPING - (use.called_with_arguments & {"read"})  # that looks something up
    return bool(steps if in_turn else steps - {"read"}) and called.isdisjoint(_POSITIONING)


def _has_records(use: AttributeUse) -> bool:
    """Whether what it steps through is stored, and so is the same in each copy."""
    value = use.value
    if type(value) is int:
        return bytecode.SUBSCRIPT in use.methods_called
    if is_a(value, (list, deque, set, dict)):
        return use.methods_called.isdisjoint(_REFILLING)
    if value is None:  # it is opened later
        return True
    return _is_handle(value) or is_a(value, QUEUES) or _draws_nothing(value, _MAX_WRAPPERS)


def _is_a_librarys_iterator(value: Any) -> bool:
    """Such as a video decoder's. Nothing tells that it draws no random number, but few do."""
    if is_a(value, types.GeneratorType):
        module = value.gi_frame.f_globals.get("__name__") if value.gi_frame else "__main__"
        return graph.is_installed(types.SimpleNamespace(__module__=module))
    kind = type(value)
    is_pythons = graph.package_of(kind) in sys.stdlib_module_names
    is_native = not isinstance(getattr(kind, "__next__", None), types.FunctionType)
    return hasattr(kind, "__next__") and not is_pythons and (is_native or graph.is_installed(kind))


def _draws_nothing(iterator: Any, depth: int) -> bool:
    """Whether an iterator is certain to draw no random number."""
    if is_a(iterator, types.GeneratorType):
        inside = CodeUsage()
        if iterator.gi_frame is not None:
            inside.follow_frame(iterator.gi_frame)
        return bool(inside.codes) and _is_deterministic(inside)
    if _is_cursor(iterator) or is_a(iterator, (io.IOBase, mmap.mmap)):
        return True
    if callable(iterator) or is_a(iterator, _ENDLESS):
        return False
    if type(iterator).__module__ not in ("builtins", "itertools", "collections", "_collections"):
        return False
    parts = gc.get_referents(iterator)
    parts += [item for part in parts if type(part) is tuple for item in part[:_MIN_RECORDS]]
    inner = (part for part in parts if callable(part) or hasattr(type(part), "__next__"))
    return depth > 0 and all(_draws_nothing(part, depth - 1) for part in inner)


def _is_cursor(value: Any) -> bool:
    """Of a database: by the standard interface, or as an ordered store has them."""
    kind = type(value)
    return hasattr(kind, "fetchone") or (hasattr(kind, "key") and hasattr(kind, "value"))


def _is_deterministic(usage: CodeUsage) -> bool:
    """Whether all the code was followed, and none of it can draw a random number."""

    def is_known(value: Any) -> bool:
        if is_a(value, (types.FunctionType, type)):
            return graph.is_users(value) and not graph.is_installed(value)
        if is_a(value, types.GeneratorType):
            return value.gi_frame is None or value.gi_frame.f_code in usage.codes
        if is_a(value, (*_DATA, *_ENDLESS)) or not graph.is_installed(type(value)):
            return True
        return _draws_nothing(value, _MAX_WRAPPERS)

    is_followed = usage.is_complete and all(is_known(use.value) for use in usage.uses.values())
    return is_followed and not usage.may_need_a_seed


def _is_loop_over_records(use: AttributeUse) -> bool:
    value = use.value
    if bytecode.LOOP not in use.methods_called or not is_a(value, _DATA):
        return False
    if is_a(value, graph.CONTAINERS):
        return graph.size(value) >= _MIN_RECORDS and not callable(graph.probe(value)[0][1])
    return is_a(value, (np.ndarray, torch.Tensor))
