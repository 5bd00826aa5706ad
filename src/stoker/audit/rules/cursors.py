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

from stoker.audit import bytecode
from stoker.audit.graph import is_a
from stoker.audit.key_use import KeyUse
from stoker.audit.rules import SPLIT_BY_WORKER
from stoker.audit.scene import Finding, Hazard, Limit, Reader, Scene
from stoker.audit.trace import FOLLOWED, Touch, Trace, methods

TAKING = frozenset({"get", "get_nowait", "pop", "popleft", "popitem"})
GIVING = frozenset({"put", "put_nowait", "append", "appendleft", "extend", "insert", "add"})
QUEUES = (queue.Queue, queue.SimpleQueue)

_READING_ON = frozenset({"read", "readline", "readinto", "retrieve", bytecode.NEXT})
STEPPING = _READING_ON | {"next", "__next__", "fetchone", "fetchmany", "grab"}
_POSITIONING = frozenset({"seek", "set", "set_key", "set_range", "execute", "open", "fileno"})
_NAMES_A_SEED = re.compile("rng|rand|seed|gen")


def check(scene: Scene) -> Iterator[Finding]:
    for reader, touch in find(scene):
        if not _is_split_by_worker(scene, reader, touch):
            how = "__iter__ reads on" if reader.is_stream else "__getitem__ takes what is next"
            problem = f"{how} from {touch.label}, so each worker would repeat the same records"
            yield Hazard(Limit.ONE_WORKER, problem, SPLIT_BY_WORKER)


def find(scene: Scene) -> Iterator[tuple[Reader, Touch]]:
    for reader in scene.readers:
        for touch in reader.trace.touches.values():
            if _is_handle(touch.value):
                in_turn = _reads_handle_in_turn(scene, reader, touch)
            else:
                in_turn = reader.key_use < KeyUse.SELECTS and _is_cursor(reader, touch)
            if in_turn:
                yield reader, touch


def steps_through_something(scene: Scene) -> bool:
    """Wider than `find`: also where the key has a say. Such a worker cannot be replaced."""
    return next(find(scene), None) is not None or any(
        bytecode.NEXT in touch.verbs and _is_cursor(reader, touch)
        for reader in scene.readers
        for touch in reader.trace.touches.values()
    )


def _is_split_by_worker(scene: Scene, reader: Reader, touch: Touch) -> bool:
    """Asking for the worker's id is not enough in worker_init_fn, where it is mostly for a seed."""
    own, init = reader.trace.names, scene.init_trace.names
    if "get_worker_info" in own and not own.isdisjoint({"id", "num_workers"}):
        return True
    for set_up in scene.init_trace.touches.values():  # as in: dataset.worker = worker_id
        name = set_up.label.rpartition(".")[2]
        is_read = name in own and set_up.owner is reader.node.value
        if is_read and bytecode.STORE in set_up.verbs and not _NAMES_A_SEED.search(name):
            return True
    attribute = touch.label.rpartition(".")[2].partition("[")[0]
    calls_dataset = any(methods(reader.node.value, name) for name in init if "seed" not in name)
    return "get_worker_info" in init and (calls_dataset or bool(init & {"num_workers", attribute}))


def _is_handle(value: object) -> bool:
    kind = type(value)
    is_csv = kind.__module__ in ("csv", "_csv") and hasattr(kind, "__next__")
    wrappers = ("VideoCapture", "_TemporaryFileWrapper")
    return is_a(value, io.IOBase) or is_csv or kind.__name__ in wrappers


def _reads_handle_in_turn(scene: Scene, reader: Reader, touch: Touch) -> bool:
    """Reading an open file without seeking ignores the index, whatever else the index is for."""
    verbs = touch.verbs | scene.verbs_on(touch.value)
    if _is_device(touch.value) or bytecode.STORE in verbs:
        return False
    handed_on = bytecode.ARGUMENT in verbs and FOLLOWED not in verbs and _is_readable(touch.value)
    if reader.is_stream:
        # One that rewinds first is an ordinary unsplit stream, which is reported as such.
        reads = handed_on or not verbs.isdisjoint(_READING_ON | {bytecode.LOOP})
        return reads and "seek" not in reader.trace.names and verbs.isdisjoint(_POSITIONING)
    if reader.key_use < KeyUse.SELECTS and not reader.trace.draws_at_random:
        # Nothing is there to seek to but the start, once the end is reached.
        return handed_on or not verbs.isdisjoint(_READING_ON)
    return not verbs.isdisjoint(_READING_ON) and not handed_on and verbs.isdisjoint(_POSITIONING)


def _is_readable(handle: object) -> bool:
    return not isinstance(handle, io.IOBase) or (not handle.closed and handle.readable())


def _is_device(handle: object) -> bool:
    try:
        return isinstance(handle, io.IOBase) and stat.S_ISCHR(os.fstat(handle.fileno()).st_mode)
    except (OSError, ValueError, AttributeError):
        return False


def _is_cursor(reader: Reader, touch: Touch) -> bool:
    """A source that makes up its samples is none: it differs between workers, as their seeds do."""
    value, verbs, at_random = touch.value, touch.verbs, reader.trace.draws_at_random
    if is_a(value, QUEUES):
        return bool(verbs & TAKING) and not verbs & GIVING  # one that gives back is a pool
    if type(value) is int or is_a(value, (itertools.count, itertools.cycle)):
        counts = bytecode.NEXT in verbs or {bytecode.ADVANCE, bytecode.ARGUMENT} <= verbs
        return counts and reader.ignores_key and not at_random
    if is_a(value, (list, deque, set, dict)):
        refilled = not verbs.isdisjoint(GIVING | {bytecode.STORE, "__setitem__"})
        return bool(verbs & (TAKING - {"get"})) and not (refilled and at_random)
    if is_a(value, types.GeneratorType) and value.gi_frame is not None:
        inside = Trace()
        inside.follow_frame(value.gi_frame)
        if inside.draws_at_random:
            return False
    # With arguments, read() looks something up.
    steps = verbs & STEPPING - (touch.asked & {"read"})
    return bool(steps) and verbs.isdisjoint(_POSITIONING)
