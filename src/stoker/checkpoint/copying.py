"""A deep copy that is quick for what samplers hold: long lists of indices, or of batches."""

from __future__ import annotations

import copy
from typing import Any

import numpy as np

from stoker.fetch.stateful import SavedState

_IMMUTABLE = frozenset({type(None), bool, int, float, str, np.int32, np.int64})
_MANY = 1000


def copy_of(value: Any) -> Any:
    kind = type(value)
    if kind is SavedState:
        return SavedState(*map(copy_of, value))
    if kind is dict and len(value) < _MANY:
        return {key: copy_of(field) for key, field in value.items()}
    if kind is not list:
        return copy.deepcopy(value)
    kinds = set(map(type, value))
    if kinds <= _IMMUTABLE:
        return value.copy()
    # A look at every index of every batch would take longer than the copy.
    if kinds == {list} and len(value) >= _MANY and all(map(_is_flat, value[:: len(value) // 16])):
        return list(map(list.copy, value))
    # Only one call of deepcopy copies a storage once for all the tensors that view it.
    return (
        list(map(copy_of, value))
        if kinds <= {list, dict} and len(value) < _MANY
        else copy.deepcopy(value)
    )


def _is_flat(items: list[Any]) -> bool:
    return bool(items) and _IMMUTABLE.issuperset(map(type, items))
