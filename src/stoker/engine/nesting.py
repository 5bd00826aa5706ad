"""Finds the tensors in a batch, however it is nested.

Nothing here makes a reference cycle: one would keep a batch on its device, and its shared buffer
on loan, until the cycle collector runs.
"""

from __future__ import annotations

import copy
import enum
import struct
import sys
import types
import weakref
from collections import Counter, deque
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np
import torch

from stoker.compat import torch_private
from stoker.errors import add_note
from stoker.fetch.diagnosis import lacks_bottom
from stoker.inspect import graph

_LEAVES: tuple[type, ...] = (
    *graph.ATOMS,
    *(type, types.FunctionType, types.ModuleType, weakref.ref, enum.Enum, PurePath),
    *(np.ndarray, np.generic, np.dtype, torch.dtype, torch.device),
)
_ATOM_IDS = frozenset(map(id, graph.ATOMS))  # a metaclass can make its classes unhashable
_POINTER = struct.calcsize("P")


class Contents(NamedTuple):
    """The tensors that an object holds, and whether it can hold no others."""

    tensors: list[torch.Tensor]
    is_complete: bool


def contents(batch: Any) -> Contents:
    tensors = []
    is_complete = True
    seen: dict[int, Any] = {}  # holds each object, lest its id be reused
    pending = [batch]
    while pending:
        value = pending.pop()
        if isinstance(value, _LEAVES) or id(value) in seen:
            continue
        seen[id(value)] = value
        if isinstance(value, torch.Tensor):
            tensors.append(value)
            continue
        pending += graph.attributes(value).values()
        if isinstance(value, graph.CONTAINERS):
            items = value.values() if isinstance(value, dict) else value
            pending += () if _are_atoms(items) else items
        elif _has_native_state(type(value)):
            is_complete = False
    return Contents(tensors, is_complete)


def is_unshared(holder: list[Any]) -> bool:
    """Whether nothing else can reach, and so overwrite, any part of what this list holds."""
    yardstick = len(holder)
    holder.append([])  # referred to once, whatever else this Python counts
    try:
        parts, references = _mutable_parts(holder)
        others = {key: sys.getrefcount(parts[key]) - references[key] for key in parts}
        usual = others[id(holder[yardstick])]
    finally:
        holder.pop()
    return all(count == usual and _owns_its_memory(parts[key]) for key, count in others.items())


def _mutable_parts(holder: list[Any]) -> tuple[dict[int, Any], Counter[int]]:
    """By id: each part, and how often the others refer to it."""
    parts: dict[int, Any] = {}
    references: Counter[int] = Counter()
    pending = list(holder)
    while pending:
        value = pending.pop()
        is_fixed = isinstance(value, _LEAVES) and not isinstance(value, np.ndarray)
        if is_fixed or (isinstance(value, tuple) and _are_atoms(value)):
            continue
        references[id(value)] += 1
        if id(value) not in parts:
            parts[id(value)] = value
            pending += graph.attributes(value).values()
            if isinstance(value, graph.CONTAINERS):
                items = value.values() if isinstance(value, dict) else value
                pending += () if _are_atoms(items) else items
    return parts, references


def _owns_its_memory(part: Any) -> bool:
    if isinstance(part, torch.Tensor):
        is_dense = part.layout is torch.strided and not part.is_nested
        return is_dense and type(part) is torch.Tensor and torch_private.owns_its_memory(part)
    if isinstance(part, np.ndarray):
        return part.base is None and not part.dtype.hasobject
    return isinstance(part, graph.CONTAINERS) or not _has_native_state(type(part))


def _are_atoms(items: Iterable[Any]) -> bool:
    """Ten times quicker than a visit to each, for a batch of token ids in lists."""
    return _ATOM_IDS.issuperset(map(id, map(type, items)))


def _has_native_state(kind: type) -> bool:
    """Whether its instances are larger than their Python attributes explain."""
    slots = sum(
        isinstance(member, types.MemberDescriptorType)
        for base in kind.__mro__
        if "__slots__" in vars(base)
        for member in vars(base).values()
    )
    pointers = slots + (kind.__dictoffset__ > 0) + (kind.__weakrefoffset__ > 0)
    return kind.__basicsize__ > object.__basicsize__ + _POINTER * pointers


def map_tensors(
    batch: Any, change: Callable[[torch.Tensor], Any], change_holder: Callable[[Any], Any]
) -> Any:
    """The batch with its tensors changed. A container that holds none is not copied.

    `change_holder` gets each object with a `to` method, which knows best what of it should move.
    """
    try:
        return _Walk(change, change_holder).visit(batch)
    except RecursionError as error:
        add_note(error, f"On the way to the device: {lacks_bottom(batch, 'batch') or 'see above.'}")
        raise


class _Walk:
    """One pass of `map_tensors`. What is reached twice is changed once."""

    def __init__(
        self, change: Callable[[torch.Tensor], Any], change_holder: Callable[[Any], Any]
    ) -> None:
        self._change = change
        self._change_holder = change_holder
        self._done: dict[int, tuple[Any, Any]] = {}  # holds each original, lest its id be reused

    def visit(self, value: Any) -> Any:
        if isinstance(value, _LEAVES):
            return value
        if id(value) not in self._done:
            self._done[id(value)] = value, value  # what a reference back to it finds meanwhile
            if isinstance(value, torch.Tensor):
                result = self._change(value)
            elif callable(getattr(type(value), "to", None)):
                result = self._change_holder(value)
            else:
                result = _rebuild(value, self.visit)
            self._done[id(value)] = value, result
        return self._done[id(value)][1]


def _rebuild(value: Any, visit: Callable[[Any], Any]) -> Any:
    is_sequence = isinstance(value, list | tuple | deque)
    if is_sequence and _are_atoms(value):
        return value
    if is_sequence or isinstance(value, Mapping):
        before: dict[Any, Any] = dict(enumerate(value) if is_sequence else value)
    else:
        before = graph.attributes(value)
    after = {key: visit(field) for key, field in before.items()}
    if all(after[key] is field for key, field in before.items()):
        return value
    if isinstance(value, tuple):
        fields = after.values()
        return type(value)(*fields) if hasattr(value, "_fields") else type(value)(fields)
    if isinstance(value, Mapping) and not isinstance(value, MutableMapping):
        try:
            return type(value)(after)  # type: ignore[call-arg]
        except TypeError:
            return after
    clone = copy.copy(value)
    if isinstance(value, Mapping) and not isinstance(value, dict):
        for name, store in graph.attributes(clone).items():
            if isinstance(store, dict):  # which the shallow copy still shares with the original
                object.__setattr__(clone, name, copy.copy(store))
    for key, field in after.items():
        if is_sequence or isinstance(value, Mapping):
            clone[key] = field
        else:
            object.__setattr__(clone, key, field)  # also for a frozen dataclass
    return clone
