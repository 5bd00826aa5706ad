"""Notices that the training process has changed something that its workers' loading reads."""

from __future__ import annotations

import enum
import functools
import types
from collections import deque
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import Dataset

from stoker.compat import torch_private
from stoker.fetch.rng_state import is_generator
from stoker.fetch.spec import FetchSpec
from stoker.inspect import graph
from stoker.safety import bytecode
from stoker.safety.analysis import DatasetAnalysis
from stoker.safety.rules.cursors import GIVING, TAKING
from stoker.safety.usage import (
    BY_KEY,
    STREAMING,
    TRANSFORMING,
    AttributeUse,
    CodeUsage,
    current_value,
    methods,
)

_ENTRY_POINTS = (*BY_KEY, *STREAMING, *TRANSFORMING)
_CHANGING = GIVING | (TAKING - {"get"}) | {bytecode.STORE, "__setitem__", "setdefault", "update"}
_VALUES_SAMPLED = 256
_MAX_WATCHED = 160  # nearest first, at some microseconds each
_MODULE_INTERNALS = frozenset(vars(torch.nn.Module())) - {
    *("training", "_parameters", "_buffers", "_modules")
}
_CONFIGURATION_PACKAGES = frozenset(
    {"builtins", "collections", "types", "argparse"}
    | {"torch", "torchvision", "torchaudio", "albumentations"}
)


class _Watched(NamedTuple):
    """A value that loading reads, as it was."""

    use: AttributeUse
    identity: int
    summary: object

    @classmethod
    def now(cls, use: AttributeUse) -> _Watched:
        value = current_value(use)
        summary = _summary(value, 2) if use.is_used_whole else id(type(value))
        return cls(use, 0 if graph.is_atom(value) else id(value), summary)


class DatasetSnapshot:
    """A summary of what loading reads from the dataset, collate_fn and globals, at one moment.

    Of an object whose code cannot be followed, every attribute counts as read.
    """

    def __init__(self, analysis: DatasetAnalysis) -> None:
        self._spec = analysis.spec
        self._watched = _Finder(analysis.spec, analysis).found

    def changed(self) -> str | None:
        """The path of a value that differs now."""
        with graph.best_effort():
            if all(_Watched.now(each.use) == each for each in self._watched.values()):
                return None
        # Something was changed or replaced, perhaps by its equal: the paths decide.
        now = _Finder(self._spec, None).found
        for path, before in self._watched.items():
            if path in now and now[path].summary != before.summary:
                return path
        self._watched = now
        return None


class _Finder:
    """A breadth-first search for the values that loading reads."""

    def __init__(self, spec: FetchSpec, analysis: DatasetAnalysis | None) -> None:
        self.found: dict[str, _Watched] = {}
        self._known = {
            id(each.node.value): each.usage for each in getattr(analysis, "datasets", ())
        }
        self._seen: set[int] = set()
        self._queue = deque([("dataset", spec.dataset), ("collate_fn", spec.collate_fn)])
        while self._queue and len(self.found) < _MAX_WATCHED:
            path, value = self._queue.popleft()
            if id(value) not in self._seen and not graph.is_atom(value):
                self._seen.add(id(value))
                with graph.best_effort():
                    self._enter(path, value)

    def _enter(self, path: str, value: Any) -> None:
        usage = CodeUsage()
        if graph.is_a(value, (types.FunctionType, types.MethodType, functools.partial)):
            usage.follow_callable(value, path)
            self._watch_uses(usage)
            if graph.is_a(value, functools.partial):
                self._queue += [(f"{path}.args", value.args), (f"{path}.keywords", value.keywords)]
        elif type(value) in graph.CONTAINERS or graph.package_of(type(value)) == "collections":
            items = graph.probe(value) if graph.is_a(value, graph.CONTAINERS) else []
            self._queue += [(f"{path}[{key!r}]", item) for key, item in items if _has_parts(item)]
        elif _is_configuration(value):
            is_followed = _is_dataset_or_own(value) and any(
                methods(value, n) for n in _ENTRY_POINTS
            )
            if is_followed:
                known = self._known.get(id(value)) if path == "dataset" else None
                usage = known or CodeUsage.of_methods(value, path, *_ENTRY_POINTS)
                self._watch_uses(usage)
            if not is_followed or id(value) in usage.escaped:
                self._watch_attributes(path, value, usage)

    def _watch_uses(self, usage: CodeUsage) -> None:
        for use in usage.uses.values():
            if use.name != bytecode.ITEM and not use.methods_called & _CHANGING:
                use.has_unknown_use |= id(use.value) in usage.escaped
                self._watch(use)

    def _watch_attributes(self, path: str, owner: Any, usage: CodeUsage) -> None:
        is_open = _is_dataset_or_own(owner) or graph.is_a(owner, torch.nn.Module)
        for name, value in graph.attributes(owner).items():
            is_internal = name in _MODULE_INTERNALS or (name.startswith("_") and not is_open)
            if not is_internal and (id(owner), name) not in usage.uses:
                self._watch(AttributeUse(f"{path}.{name}", value, owner, name))

    def _watch(self, use: AttributeUse) -> None:
        if len(self.found) < _MAX_WATCHED and use.label not in self.found:
            if use.is_used_whole and _has_parts(use.value):
                self._queue.append((use.label, use.value))
            # Without the value, which the script may want to replace and free.
            bare = AttributeUse(use.label, None, use.owner, use.name, use.function)
            bare.has_known_parts = not use.is_used_whole
            with graph.best_effort():
                self.found[use.label] = _Watched.now(bare)


def _has_parts(value: Any) -> bool:
    if type(value) is tuple:  # mostly a record, of which there are many
        return not all(map(graph.is_atom, value[:8]))
    return not graph.is_atom(value) and not graph.is_a(value, (np.ndarray, torch.Tensor, type))


def _is_dataset_or_own(value: Any) -> bool:
    return graph.is_a(value, Dataset) or not graph.is_installed(type(value))


def _is_configuration(value: Any) -> bool:
    """The dataset, its wrappers and its transforms, rather than the insides of a client or lock."""
    kind = type(value)
    known = graph.package_of(kind) in _CONFIGURATION_PACKAGES or not graph.is_installed(kind)
    is_loading = graph.is_users(kind) and (callable(value) or graph.is_a(value, Dataset))
    return (known or is_loading) and not is_generator(value)


def _summary(value: Any, depth: int) -> object:
    """Something small that changes when the value does, as far as a cheap look can tell."""
    if graph.is_atom(value):
        return repr(value) if isinstance(value, float | complex) else value  # NaN equals itself
    if graph.is_a(value, (np.generic, PurePath, torch.dtype, enum.Enum)):
        return repr(value)
    if graph.is_a(value, functools.partial):
        return _summary([value.func, value.args, value.keywords], depth)
    if graph.is_a(value, types.FunctionType):
        cells = graph.variables(value) if depth and value.__closure__ else {}
        settings = [cells.get(name) for name in value.__code__.co_freevars]
        return value.__code__, [_summary(each, 0) for each in settings if graph.is_atom(each)]
    if graph.is_a(value, torch.Tensor):
        return torch_private.edit_count(value)
    if type(value) is np.ndarray:
        owner = value.base if type(value.base) is np.ndarray else value
        if not owner.flags.owndata:  # perhaps memory that the workers share
            return value.shape
        step = max(1, value.size // _VALUES_SAMPLED)
        return value.shape, value.flat[::step].tobytes()
    if graph.is_a(value, graph.CONTAINERS):
        items = graph.probe(value)[: 64 if depth == 2 else 3 * depth] if depth > 0 else []
        parts = [(_summary(key, 0), _summary(item, depth - 1)) for key, item in items]
        return graph.size(value), parts
    # An object that is looked into may be replaced by its equal. Of any other, nothing can be told.
    is_looked_into = _is_configuration(value) and not graph.is_a(value, type)
    return id(type(value)) if is_looked_into else id(value)
