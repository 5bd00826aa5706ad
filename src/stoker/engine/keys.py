"""What a sampler yields, in a form that can be kept and counted through."""

from __future__ import annotations

import copy
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from stoker.fetch.spec import ListedKeys

_REFILLABLE = (list, np.ndarray, dict, deque, bytearray)
_POSITIONAL = (list, tuple, range, np.ndarray, torch.Tensor)


def hold(pulled: Any, *, batched: bool) -> Sequence[Any]:
    if not batched:
        return [_snapshot(pulled)]
    if isinstance(pulled, _POSITIONAL):
        keys: Sequence[Any] = _snapshot(pulled)
        return keys
    if isinstance(pulled, Iterator):
        return list(pulled)
    listed = ListedKeys(_each_of(pulled))
    listed.as_given = _snapshot(pulled)
    return listed


def _each_of(batch: Any) -> Iterable[Any]:
    """What only __getitems__ can take apart, such as a slice, counts as one key."""
    try:
        return iter(batch)  # type: ignore[no-any-return]
    except TypeError:
        return [batch]


def _snapshot(value: Any) -> Any:
    """A sampler may refill the same object for its next batch."""
    if type(value) is int:
        return value
    if isinstance(value, torch.Tensor):
        return value.clone()
    return copy.copy(value) if isinstance(value, _REFILLABLE) else value
