"""Reads a whole batch of a TensorDataset with one indexing operation per tensor."""

from __future__ import annotations

import array
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import Subset, TensorDataset, default_collate

from stoker.compat import torch_private
from stoker.compat.plain_tensors import is_plain
from stoker.fetch import rows
from stoker.fetch.spec import FetchSpec


def is_plain_subset(dataset: Any) -> bool:
    """Whether this is a Subset that reads as Subset does."""
    return isinstance(dataset, Subset) and all(
        getattr(getattr(dataset, name), "__func__", None) is getattr(Subset, name)
        for name in ("__getitem__", "__getitems__")
    )


def applies_to(spec: FetchSpec) -> bool:
    return spec.batched and can_select(spec.dataset, spec.collate_fn)


def can_select(dataset: Any, collate_fn: Any) -> bool:
    """Whether indexing its tensors gives what collating its samples would."""
    while is_plain_subset(dataset):
        dataset = dataset.dataset
    rules = torch_private.collate_rules()
    return (
        collate_fn is default_collate
        and isinstance(dataset, TensorDataset)
        and type(dataset).__getitem__ is TensorDataset.__getitem__
        and not hasattr(dataset, "__getitems__")
        and rules.get(torch.Tensor) is torch_private.stack_tensors
        and not any(issubclass(tuple, kind) for kind in rules)
    )


def read_batch(
    dataset: Any, keys: Sequence[Any], allocate: rows.Allocate | None
) -> list[torch.Tensor] | None:
    """The collated batch, or None if only reading sample by sample gives torch's outcome."""
    positions = _as_positions(keys)
    while positions is not None and isinstance(dataset, Subset):
        positions = _look_up(dataset.indices, positions)
        dataset = dataset.dataset
    if positions is None or not all(map(_stacks_as_it_selects, dataset.tensors)):
        return None
    try:
        return _select(dataset.tensors, positions, allocate)
    except (IndexError, RuntimeError):  # a position is negative, or out of range
        lengths = {len(tensor) for tensor in dataset.tensors}
    length = max(lengths)
    if len(lengths) != 1 or positions.min() < -length or positions.max() >= length:
        return None
    return _select(dataset.tensors, positions % length, allocate)


def _select(
    tensors: Sequence[torch.Tensor], positions: np.ndarray[Any, Any], allocate: rows.Allocate | None
) -> list[torch.Tensor] | None:
    index = torch.from_numpy(positions)
    batch = []
    for tensor in tensors:
        if allocate is None:
            batch.append(tensor.index_select(0, index))
        else:
            out = rows.empty(allocate, (len(index), *tensor.shape[1:]), tensor.dtype)
            batch.append(torch.index_select(tensor, 0, index, out=out))
    return batch or None


def _stacks_as_it_selects(tensor: Any) -> bool:
    # Stacked rows of a permuted tensor can come out channels-last.
    plain = is_plain(tensor) and not (tensor.is_conj() or tensor.is_neg())
    plain = plain and tensor.numel() > 0 and tensor.dim() > 0  # or no position would be refused
    return plain and (tensor.dim() <= 3 or tensor.is_contiguous()) and tensor.dtype not in _UNSIGNED


_UNSIGNED = (torch.uint16, torch.uint32, torch.uint64)  # index_select lacks them


def _as_positions(keys: Any) -> np.ndarray[Any, Any] | None:
    if isinstance(keys, torch.Tensor):
        keys = [] if keys.dtype is torch.uint8 else keys.tolist()  # which index as masks
    elif isinstance(keys, np.ndarray):
        return keys.astype(np.int64) if keys.dtype.kind == "i" and keys.ndim == 1 else None
    if not len(keys) or not set(map(type, keys)) <= {int, np.int64, np.int32}:
        return None
    try:
        return np.frombuffer(array.array("q", keys), np.int64)
    except OverflowError:
        return None


def _look_up(indices: Any, positions: np.ndarray[Any, Any]) -> np.ndarray[Any, Any] | None:
    try:
        if isinstance(indices, np.ndarray | torch.Tensor):
            return _as_positions(indices[positions])
        return _as_positions([indices[position] for position in positions.tolist()])
    except LookupError:
        return None
