"""Notices that a dataset was changed after persistent workers copied it."""

from __future__ import annotations

import enum
import functools
import inspect
import types
from pathlib import PurePath
from typing import Any

import numpy as np
import torch

from stoker.compat import torch_private
from stoker.fetch.rng_state import is_generator
from stoker.inspect import graph
from stoker.safety import bytecode
from stoker.safety.rules.cursors import GIVING, TAKING
from stoker.safety.usage import BY_KEY, STREAMING, TRANSFORMING, CodeUsage, methods

_ENTRY_POINTS = (*BY_KEY, *STREAMING, *TRANSFORMING)
_CHANGING = GIVING | (TAKING - {"get"}) | {bytecode.STORE, "__setitem__", "setdefault", "update"}
_VALUES_SAMPLED = 256
_MAX_MARKS = 2000
_MODULE_INTERNALS = frozenset(vars(torch.nn.Module())) - {"training", "_parameters", "_buffers"}
_CONFIGURATION_PACKAGES = frozenset(
    {"builtins", "collections", "types", "argparse"}
    | {"torch", "torchvision", "torchaudio", "albumentations"}
)


class Fingerprint:
    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        self._marks = {key: mark for key, (mark, _) in _take(dataset).items()}

    def changed_attribute(self) -> str | None:
        """The path of an attribute that differs now, and that loading reads."""
        for path, (mark, node) in _take(self._dataset).items():
            with graph.best_effort():
                is_new = path not in self._marks and self._shadows_a_default(node)
                if (is_new or self._marks.get(path, mark) != mark) and _matters(node):
                    return path
        return None

    def _shadows_a_default(self, node: graph.Node) -> bool:
        owner = getattr(node.parent, "value", None)
        default = inspect.getattr_static(type(owner), str(node.step)[1:], property())
        is_data = not hasattr(type(default), "__get__")
        return (
            is_data and len(self._marks) < _MAX_MARKS and _mark(default, 2) != _mark(node.value, 2)
        )


def _take(dataset: Any) -> dict[str, tuple[object, graph.Node]]:
    marks: dict[str, tuple[object, graph.Node]] = {}
    configuration = set()
    for node in graph.walk({"dataset": dataset}):
        if (node.parent is None or id(node.parent) in configuration) and _is_configuration(node):
            configuration.add(id(node))
            path = node.path
            for name, value in graph.attributes(node.value).items():
                if len(marks) < _MAX_MARKS and name not in _MODULE_INTERNALS:
                    with graph.best_effort():
                        mark = _mark(value, depth=2)
                        marks[f"{path}.{name}"] = mark, graph.Node(value, node, f".{name}", True)
    return marks


def _is_configuration(node: graph.Node) -> bool:
    """The dataset, its wrappers and its transforms, rather than the insides of a client or lock."""
    kind = type(node.value)
    known = graph.package_of(kind) in _CONFIGURATION_PACKAGES
    return node.held and (known or graph.is_users(kind)) and not is_generator(node.value)


def _mark(value: Any, depth: int) -> object:
    """Something small that changes when the value does, as far as a cheap look can tell."""
    if graph.is_atom(value):
        return repr(value) if isinstance(value, float | complex) else value  # NaN equals itself
    if graph.is_a(value, (np.generic, PurePath, torch.dtype, enum.Enum)):
        return repr(value)
    if graph.is_a(value, functools.partial):
        return _mark([value.func, value.args, value.keywords], depth)
    if graph.is_a(value, types.FunctionType):
        cells = graph.variables(value) if depth else {}
        settings = [cells.get(name) for name in value.__code__.co_freevars]
        return value.__code__, [_mark(setting, 0) for setting in settings if graph.is_atom(setting)]
    if graph.is_a(value, torch.Tensor):
        return torch_private.edit_count(value)
    if type(value) is np.ndarray:
        owner = value.base if type(value.base) is np.ndarray else value
        if not owner.flags.owndata:  # perhaps memory that the workers share
            return value.shape
        step = max(1, value.size // _VALUES_SAMPLED)
        return value.shape, value.flat[::step].tobytes()
    if graph.is_a(value, graph.CONTAINERS):
        items = graph.probe(value)[: 64 if depth == 2 else 3 * depth]
        return graph.size(value), [(_mark(key, 0), _mark(item, depth - 1)) for key, item in items]
    return id(type(value))


def _matters(node: graph.Node) -> bool:
    """Not if loading never reads it, or changes it itself, as it does a cache or a counter."""
    attribute = id(getattr(node.parent, "value", None)), str(node.step)[1:]
    for child in (node, *node.ancestors()):
        owner = None if child.parent is None else child.parent.value
        if isinstance(child.step, str) and any(methods(owner, name) for name in _ENTRY_POINTS):
            trace = CodeUsage.of_methods(owner, "", *_ENTRY_POINTS)
            use = trace.uses.get((id(owner), child.step[1:]))
            if use is None:
                # A library base class may read it where the trace cannot follow.
                if trace.names.isdisjoint({"super", *_ENTRY_POINTS}):
                    return False
            elif use.methods_called & _CHANGING:
                return False
            changed = trace.uses.get(attribute)
            if changed is not None and changed.methods_called & _CHANGING:
                return False
    return True
