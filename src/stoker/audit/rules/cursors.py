"""A dataset that hands out "the next record" gives the same records from each of its copies."""

from __future__ import annotations

import io
import queue
import types
from collections import deque
from collections.abc import Iterator

from stoker.audit import bytecode
from stoker.audit.graph import is_a
from stoker.audit.rules import SPLIT_BY_WORKER
from stoker.audit.scene import Finding, Hazard, Limit, Reader, Scene
from stoker.audit.trace import Touch

TAKING = frozenset({"get", "get_nowait", "pop", "popleft", "popitem"})
GIVING = frozenset({"put", "put_nowait", "append", "appendleft", "extend", "insert", "add"})
QUEUES = (queue.Queue, queue.SimpleQueue)

_READING_ON = frozenset({"read", "readline", "readinto", "retrieve", bytecode.NEXT})
_STEPPING = _READING_ON | {"next", "__next__", "fetchone", "fetchmany", "grab"}
_POSITIONING = frozenset(
    {"seek", "set", "set_key", "set_range", "execute", "open", "fileno", bytecode.ARGUMENT}
)
_DRAWING = frozenset(
    {"random", "rand", "randn", "randint", "randrange", "choice", "integers", "uniform", "normal"}
)


def check(scene: Scene) -> Iterator[Finding]:
    for reader, touch in () if _splits_by_worker(scene) else find(scene):
        how = "__iter__ reads on" if reader.is_stream else "__getitem__ takes what is next"
        problem = f"{how} from {touch.label}, so each worker would repeat the same records"
        yield Hazard(Limit.ONE_WORKER, problem, SPLIT_BY_WORKER)


def find(scene: Scene) -> Iterator[tuple[Reader, Touch]]:
    for reader in scene.readers:
        for touch in reader.trace.touches.values():
            in_turn = _reads_handle_in_turn(scene, reader, touch)
            if in_turn or (reader.ignores_key and _is_cursor(reader, touch)):
                yield reader, touch


def _splits_by_worker(scene: Scene) -> bool:
    if {"get_worker_info", "dataset"} <= scene.init_trace.names:
        return True
    return any(
        "get_worker_info" in trace.names and trace.names & {"id", "num_workers"}
        for trace in scene.traces
    )


def _is_handle(value: object) -> bool:
    kind = type(value)
    return is_a(value, io.IOBase) or kind.__name__ in ("VideoCapture", "_TemporaryFileWrapper")


def _reads_handle_in_turn(scene: Scene, reader: Reader, touch: Touch) -> bool:
    """Reading an open file without seeking ignores the index, whatever else the index is for."""
    if not _is_handle(touch.value):
        return False
    if reader.is_stream:
        # One that rewinds first is an ordinary unsplit stream, which is reported as such.
        reads = touch.verbs & (_READING_ON | {bytecode.LOOP})
    else:
        reads = touch.verbs & _READING_ON
    moved = (touch.verbs | scene.verbs_on(touch.value)) & (_POSITIONING | {bytecode.STORE})
    return bool(reads) and not moved


def _is_cursor(reader: Reader, touch: Touch) -> bool:
    value, verbs = touch.value, touch.verbs
    if is_a(value, QUEUES):
        return bool(verbs & TAKING) and not verbs & GIVING  # one that gives back is a pool
    if type(value) is int:
        return {bytecode.ADVANCE, bytecode.ARGUMENT} <= verbs
    # A source that makes up its samples differs between workers, as their seeds do.
    if is_a(value, (list, deque, set, dict)):
        made_up = not value and not reader.trace.names.isdisjoint(_DRAWING)
        return bool(verbs & (TAKING - {"get"})) and not made_up
    if is_a(value, types.GeneratorType) and not _DRAWING.isdisjoint(value.gi_code.co_names):
        return False
    return bool(verbs & _STEPPING) and not verbs & (_POSITIONING - {bytecode.ARGUMENT})
