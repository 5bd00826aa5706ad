"""Finds the tensors in a batch, however it is nested."""

from __future__ import annotations

import copy
import types
from collections import deque
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import torch

from stoker.errors import add_note
from stoker.fetch.diagnosis import lacks_bottom
from stoker.inspect import graph

_LEAVES: tuple[type, ...] = (*graph.ATOMS, type, types.FunctionType, types.ModuleType)


def can_pin(tensor: torch.Tensor) -> bool:
    return tensor.is_cpu and tensor.layout is torch.strided and not tensor.is_nested


def tensors_in(batch: Any) -> list[torch.Tensor]:
    found: list[torch.Tensor] = []

    def note(tensor: torch.Tensor) -> torch.Tensor:
        found.append(tensor)
        return tensor

    map_tensors(batch, note)
    return found


def map_tensors(
    batch: Any,
    change: Callable[[torch.Tensor], Any],
    change_holder: Callable[[Any], Any] | None = None,
) -> Any:
    """The batch with its tensors changed. A container that holds none is not copied.

    `change_holder` gets each object with a `to` method, which knows best what of it should move.
    """
    done: dict[int, tuple[Any, Any]] = {}  # holds each original, lest its id be reused

    def visit(value: Any) -> Any:
        if isinstance(value, _LEAVES):
            return value
        if id(value) not in done:
            done[id(value)] = value, value  # what a reference back to it finds meanwhile
            if isinstance(value, torch.Tensor):
                result = change(value)
            elif change_holder is not None and callable(getattr(type(value), "to", None)):
                result = change_holder(value)
            else:
                result = _rebuild(value, visit)
            done[id(value)] = value, result
        return done[id(value)][1]

    try:
        return visit(batch)
    except RecursionError as error:
        add_note(error, f"On the way to the device: {lacks_bottom(batch, 'batch') or 'see above.'}")
        raise
    finally:
        done.clear()  # `visit` is in a reference cycle, which would keep the batch's buffer


def _rebuild(value: Any, visit: Callable[[Any], Any]) -> Any:
    is_sequence = isinstance(value, list | tuple | deque)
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
