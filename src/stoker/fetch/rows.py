"""default_collate without the second copy: large fields move into the batch as they are made.

torch's own collate still decides the batch's structure and raises its own errors. This module
only swaps a sample's large tensors and arrays for equal rows of the batch, and later notices that
those rows are already stacked.

A field moves early only if nothing else can reach it. A dataset that returns the same buffer
each time therefore gives torch's result, and one that returns views of its data is copied once.
"""

from __future__ import annotations

import contextlib
import math
import operator
import sys
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from stoker.compat import torch_private
from stoker.compat.plain_tensors import is_plain
from stoker.transport import packing
from stoker.transport.slab import LEND_FROM

Allocate = Callable[[int], torch.UntypedStorage]

_MIN_ROW = 16 << 10
MAX_DEPTH = 4
WIDEST = 64
_FORM = operator.attrgetter("dtype", "shape", "strides")


def _references(holder: Any, key: Any) -> int:
    return sys.getrefcount(holder[key])


def _base_references(array: Any) -> int:
    return sys.getrefcount(array.base)


# Measured, because what the interpreter itself holds differs between versions.
_ONLY_HOLDER = _references([[]], 0)
_ONLY_VIEW = _base_references(np.zeros(2)[1:])


def empty(allocate: Allocate, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    size = math.prod(shape) * dtype.itemsize
    if size < LEND_FROM:
        return torch.empty(shape, dtype=dtype, device="cpu")
    return torch.empty(0, dtype=dtype, device="cpu").set_(allocate(size)).view(shape)


def allocate_privately(size: int) -> torch.UntypedStorage:
    """numpy asks for huge pages, which are far cheaper to fill than torch's small ones."""
    return torch.from_numpy(np.empty(size, np.uint8)).untyped_storage()


def is_record(kind: type) -> bool:
    """Whether a container of this type can be rebuilt from its fields alone."""
    named = kind.__bases__ == (tuple,) and hasattr(kind, "_fields")
    return named or kind in (dict, OrderedDict, list, tuple)


def row_type(value: Any) -> torch.dtype | None:
    """The dtype of the batch's column, if this field is worth one."""
    if type(value) is np.ndarray:
        # torch refuses negative strides, and so must we.
        usable = value.nbytes >= _MIN_ROW and min(value.strides) >= 0
        return packing.TORCH_TYPES.get(value.dtype) if usable else None
    return value.dtype if is_plain(value) and value.nbytes >= _MIN_ROW else None


def fits(value: Any, column: torch.Tensor) -> bool:
    """copy_ would broadcast and convert where torch.stack raises."""
    return row_type(value) == column.dtype and value.shape == column.shape[1:]


def copy_row(target: torch.Tensor, value: Any) -> Any:
    """Returns the row, as the kind of object that `value` is."""
    if type(value) is not np.ndarray:
        return target.copy_(value)
    array = target.numpy()
    np.copyto(array, value)
    return array


class InPlaceCollator:
    """The large fields of one batch of at most `capacity` samples.

    `promotes`: mixed dtypes combine as they do without workers, rather than to the first's.
    """

    def __init__(self, capacity: int, allocate: Allocate, *, promotes: bool) -> None:
        self._capacity = capacity
        self._allocate = allocate
        self._promotes = promotes
        self._columns: dict[tuple[Any, ...], torch.Tensor] = {}
        self._column_of_row: dict[int, torch.Tensor] = {}
        self._allocating = threading.Lock()

    def add(self, samples: list[Any], index: int, row: int) -> bool:
        self._visit(samples, index, (), row)
        return bool(self._columns)

    def filled_by(self, read_into: Callable[..., Any]) -> Callable[[Any], Any]:
        """Reads samples in order, each writing its uint8 pixels straight into its row."""
        free: list[torch.Tensor] = []

        def next_row(shape: tuple[int, ...]) -> torch.Tensor:
            if not free:
                column = empty(self._allocate, (self._capacity, *shape), torch.uint8)
                self._column_of_row[column.data_ptr()] = column
                free.extend(reversed(column.unbind()))
            row = free.pop()
            return row if row.shape == shape else row.new_empty(shape)

        return lambda key: read_into(key, next_row)

    def _visit(self, holder: Any, key: Any, path: tuple[Any, ...], row: int) -> None:
        if _references(holder, key) != _ONLY_HOLDER:
            return
        kind = type(holder[key])
        if kind is torch.Tensor or kind is np.ndarray:
            holder[key] = self._move(holder[key], path, row)
        elif len(path) == MAX_DEPTH:
            return
        elif kind in (dict, OrderedDict, list):
            self._visit_fields(holder[key], path, row)
        elif is_record(kind):
            holder[key] = list(holder[key])
            self._visit_fields(holder[key], path, row)
            holder[key] = tuple.__new__(kind, holder[key])

    def _visit_fields(self, fields: Any, path: tuple[Any, ...], row: int) -> None:
        if len(fields) <= WIDEST:
            for key in range(len(fields)) if type(fields) is list else list(fields):
                self._visit(fields, key, (*path, key), row)

    def _move(self, value: Any, path: tuple[Any, ...], row: int) -> Any:
        dtype = row_type(value)
        unshared = _is_unshared if type(value) is np.ndarray else torch_private.owns_its_memory
        if dtype is None or weakref.getweakrefcount(value) or not unshared(value):
            return value
        with self._allocating:
            if path not in self._columns:
                self._columns[path] = empty(self._allocate, (self._capacity, *value.shape), dtype)
        column = self._columns[path]
        if not fits(value, column):
            return value
        target = column[row]
        self._column_of_row[target.data_ptr()] = column
        return copy_row(target, value)

    def collate(self, samples: list[Any]) -> Any:
        rules = torch_private.collate_rules()
        if rules.get(torch.Tensor) is torch_private.stack_tensors:
            rules = {**rules, torch.Tensor: self._stack}
            if rules.get(np.ndarray) is torch_private.stack_arrays:
                rules[np.ndarray] = self._stack_arrays
        return torch_private.collate_with(samples, rules)

    def _stack_arrays(self, arrays: Sequence[Any], *, collate_fn_map: Any = None) -> Any:
        """Small arrays in one call, where torch would make a tensor of each."""
        first = arrays[0]
        if set(map(type, arrays)) == {np.ndarray} and first.ndim and first.nbytes < _MIN_ROW:
            dtype, forms = packing.TORCH_TYPES.get(first.dtype), set(map(_FORM, arrays))
            if dtype is not None and len(forms) == 1 and first.size and first.flags.c_contiguous:
                out = empty(self._allocate, (len(arrays), *first.shape), dtype)
                np.concatenate(arrays, out=out.numpy().reshape(-1, *first.shape[1:]))
                return out
        return torch_private.stack_arrays(arrays, collate_fn_map=collate_fn_map)

    def _stack(self, tensors: Sequence[Any], *, collate_fn_map: Any = None) -> Any:
        first = tensors[0]
        if self._promotes and len({getattr(tensor, "dtype", None) for tensor in tensors}) > 1:
            return torch.stack(list(tensors))
        if is_plain(first) and not first.is_conj():
            # For a sample that is no tensor, torch's own rule is left to raise its own error.
            with contextlib.suppress(TypeError):
                return self._stack_plain(tensors)
        return torch_private.stack_tensors(tensors, collate_fn_map=collate_fn_map)

    def _stack_plain(self, tensors: Sequence[Any]) -> torch.Tensor:
        first = tensors[0]
        column = self._column_of_row.get(first.data_ptr())
        if column is None or not all(
            is_plain(tensor) and fits(tensor, column) for tensor in tensors
        ):
            out = empty(self._allocate, (len(tensors), *first.shape), first.dtype)
            return torch.stack(tensors, out=out)  # type: ignore[arg-type]
        start, step = column.data_ptr(), first.nbytes
        for row, tensor in enumerate(tensors):
            if tensor.data_ptr() != start + row * step:
                column[row].copy_(tensor)
        return column[: len(tensors)]


def _is_unshared(array: Any) -> bool:
    if array.base is None:
        return bool(array.flags.owndata)
    only_view = type(array.base) is np.ndarray and _base_references(array) == _ONLY_VIEW
    return only_view and bool(array.base.flags.owndata)
