"""default_collate without the second copy: large fields move into the batch as they are made.

torch's own collate still decides the batch's structure and raises its own errors. This module
only swaps a sample's large tensors and arrays for equal rows of the batch, and later notices that
those rows are already stacked.

A field moves early only if nothing else can reach it. A dataset that returns the same buffer
each time therefore gives torch's result, and one that returns views of its data is copied once.
"""

from __future__ import annotations

import sys
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from stoker import torch_private

Allocate = Callable[[int], torch.UntypedStorage]

_SMALLEST_ROW = 16 << 10
_DEEPEST = 4
_WIDEST = 64
_ARRAY_TYPES = {
    np.dtype(name): getattr(torch, name)
    for name in "bool uint8 int8 int16 int32 int64 float16 float32 float64".split()  # noqa: SIM905
}


def _references(holder: Any, key: Any) -> int:
    return sys.getrefcount(holder[key])


def _base_references(array: Any) -> int:
    return sys.getrefcount(array.base)


# Measured, because what the interpreter itself holds differs between versions.
_ONLY_HOLDER = _references([[]], 0)
_ONLY_VIEW = _base_references(np.zeros(2)[1:])


def is_plain(value: Any) -> bool:
    return (
        type(value) is torch.Tensor
        and value.is_cpu
        and value.layout is torch.strided
        and not (value.requires_grad or value.is_quantized or value.is_nested)
    )


def empty(allocate: Allocate, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    storage = allocate(torch.Size(shape).numel() * dtype.itemsize)
    return torch.empty(0, dtype=dtype, device="cpu").set_(storage, 0, shape)


class Rows:
    """The large fields of one batch of at most `capacity` samples."""

    def __init__(self, capacity: int, allocate: Allocate) -> None:
        self._capacity = capacity
        self._allocate = allocate
        self._columns: dict[tuple[Any, ...], torch.Tensor] = {}
        self._column_of_row: dict[int, torch.Tensor] = {}

    def absorb(self, samples: list[Any], row: int) -> bool:
        """Move what can be moved of samples[row], and tell whether later samples are worth it."""
        self._visit(samples, row, (), row)
        return bool(self._columns)

    def _visit(self, holder: Any, key: Any, path: tuple[Any, ...], row: int) -> None:
        if _references(holder, key) != _ONLY_HOLDER:
            return
        kind = type(holder[key])
        if kind is torch.Tensor or kind is np.ndarray:
            holder[key] = self._move(holder[key], path, row)
        elif len(path) == _DEEPEST:
            return
        elif kind in (dict, OrderedDict, list):
            self._visit_fields(holder[key], path, row)
        elif kind is tuple or (kind.__bases__ == (tuple,) and hasattr(kind, "_fields")):
            holder[key] = list(holder[key])
            self._visit_fields(holder[key], path, row)
            holder[key] = tuple.__new__(kind, holder[key])

    def _visit_fields(self, fields: Any, path: tuple[Any, ...], row: int) -> None:
        if len(fields) <= _WIDEST:
            for key in range(len(fields)) if type(fields) is list else list(fields):
                self._visit(fields, key, (*path, key), row)

    def _move(self, value: Any, path: tuple[Any, ...], row: int) -> Any:
        is_array = type(value) is np.ndarray
        if not (is_array or is_plain(value)) or value.nbytes < _SMALLEST_ROW:
            return value
        dtype = _ARRAY_TYPES.get(value.dtype) if is_array else value.dtype
        if dtype is None or not (_is_unshared if is_array else torch_private.owns_its_memory)(
            value
        ):
            return value
        column = self._columns.get(path)
        if column is None and row == 0:
            column = empty(self._allocate, (self._capacity, *value.shape), dtype)
            self._columns[path] = column
        # copy_ would broadcast and convert where torch.stack raises.
        if column is None or column.dtype != dtype or column.shape[1:] != value.shape:
            return value
        target = column[row]
        self._column_of_row[target.data_ptr()] = column
        if not is_array:
            return target.copy_(value)
        array = target.numpy()
        np.copyto(array, value)
        return array

    def collate(self, samples: list[Any]) -> Any:
        rules = torch_private.collate_rules()
        if rules.get(torch.Tensor) is torch_private.stack_tensors:
            rules = {**rules, torch.Tensor: self._stack}
        return torch_private.collate_with(samples, rules)

    def _stack(self, tensors: Sequence[Any], *, collate_fn_map: Any = None) -> Any:
        first = tensors[0]
        column = self._column_of_row.get(first.data_ptr()) if is_plain(first) else None
        if column is None or not all(
            is_plain(tensor) and tensor.dtype == first.dtype and tensor.shape == first.shape
            for tensor in tensors
        ):
            return torch_private.stack_tensors(tensors, collate_fn_map=collate_fn_map)
        start, step = column.data_ptr(), first.nbytes
        for row, tensor in enumerate(tensors):
            if tensor.data_ptr() != start + row * step:
                column[row].copy_(tensor)
        return column[: len(tensors)]


def _is_unshared(array: Any) -> bool:
    if min(array.strides) < 0:  # torch refuses these, and so must we
        return False
    if array.base is None:
        return bool(array.flags.owndata)
    only_view = type(array.base) is np.ndarray and _base_references(array) == _ONLY_VIEW
    return only_view and bool(array.base.flags.owndata)
