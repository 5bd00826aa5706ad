"""Notices that a dataset was changed after persistent workers copied it."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from stoker import torch_private
from stoker.audit import bytecode, graph
from stoker.audit.rules.cursors import GIVING, TAKING
from stoker.audit.trace import Trace, methods
from stoker.fetching.random_state import is_generator

_ENTRY_POINTS = ("__getitem__", "__getitems__", "__iter__", "__next__", "__call__", "forward")
_CHANGING = GIVING | (TAKING - {"get"}) | {bytecode.STORE, "__setitem__", "setdefault", "update"}
_VALUES_SAMPLED = 256


class Fingerprint:
    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        self._marks = {key: mark for key, (mark, _) in _take(dataset).items()}

    def changed_attribute(self) -> str | None:
        """The path of an attribute that differs now, and that loading reads."""
        for path, (mark, node) in _take(self._dataset).items():
            if self._marks.get(path, mark) != mark and _matters(node):
                return path
        return None


def _take(dataset: Any) -> dict[str, tuple[object, graph.Node]]:
    marks: dict[str, tuple[object, graph.Node]] = {}
    for node in graph.walk({"dataset": dataset}):
        if _is_configuration(node):
            for name, value in graph.attributes(node.value).items():
                child = graph.Node(value, node, f".{name}")
                marks[child.path] = _mark(value, depth=2), child
    return marks


def _is_configuration(node: graph.Node) -> bool:
    """The dataset, its wrappers and its transforms, rather than the insides of a client or lock."""
    for above in (node, *node.ancestors()):
        kind = type(above.value)
        if above.parent is not None and not above.step.startswith((".", "[")):
            return False
        library = str(kind.__module__).partition(".")[0]
        plain = library in ("builtins", "collections", "types", "argparse") and kind is not type
        transforms = library in ("torch", "torchvision", "torchaudio", "albumentations")
        if graph.is_a(above.value, type) or not (plain or transforms or graph.is_users(kind)):
            return False
    return not is_generator(node.value) and not graph.is_a(node.value, (np.ndarray, torch.Tensor))


def _mark(value: Any, depth: int) -> object:
    if type(value) in graph.ATOMS:
        return repr(value) if isinstance(value, float | complex) else value  # NaN equals itself
    if graph.is_a(value, torch.Tensor):
        return None if value.is_shared() else (id(value), torch_private.edit_count(value))
    if type(value) is np.ndarray and value.flags.owndata and not value.dtype.hasobject:
        step = max(1, value.size // _VALUES_SAMPLED)
        return value.shape, value.flat[::step].tobytes()
    if graph.is_a(value, (list, tuple, dict, set, frozenset)):
        items = graph.probe(value) if depth else []
        return len(value), [(_mark(key, 0), _mark(item, depth - 1)) for key, item in items]
    return getattr(value, "__code__", None) if callable(value) else None, id(type(value))


def _matters(node: graph.Node) -> bool:
    """Not if loading never reads it, or changes it itself, as it does a cache or a counter."""
    for child in (node, *node.ancestors()):
        owner = None if child.parent is None else child.parent.value
        if child.step.startswith(".") and any(methods(owner, name) for name in _ENTRY_POINTS):
            trace = Trace.of_methods(owner, "", *_ENTRY_POINTS)
            touch = trace.touches.get((id(owner), child.step[1:]))
            if touch is None:
                # A library base class may read it where the trace cannot follow.
                if "super" not in trace.names:
                    return False
            elif touch.verbs & _CHANGING:
                return False
            changed = trace.touches.get((id(getattr(node.parent, "value", None)), node.step[1:]))
            if changed is not None and changed.verbs & _CHANGING:
                return False
    return True
