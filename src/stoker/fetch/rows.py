"""default_collate without the second copy: large fields move into the batch as they are made.

torch's own collate still decides the batch's structure and raises its own errors. This module
only swaps a sample's large tensors and arrays for equal rows of the batch, and later notices that
those rows are already stacked.

A field moves early only if nothing else can reach it. A dataset that returns the same buffer
each time therefore gives torch's result, and one that returns views of its data is copied once.

An image needs no copy at all. Once a sample's image tensor has moved, the next one is made in its
row. If anything but the sample keeps that tensor, the batch gives up the column to it.
"""

from __future__ import annotations

import contextlib
import functools
import math
import operator
import sys
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from stoker.compat import torch_private
from stoker.compat.plain_tensors import is_plain
from stoker.images import outputs
from stoker.images.outputs import Shape
from stoker.transport import packing
from stoker.transport.slab import LEND_FROM

Allocate = Callable[[int], torch.UntypedStorage]

_MIN_ROW = 16 << 10
MAX_DEPTH = 4
MAX_FIELDS = 64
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
        return target if outputs.copy_planes(target, value) else target.copy_(value)
    array = target.numpy()
    np.copyto(array, value)
    return array


def image_as_plain(value: Any) -> torch.Tensor | None:
    """The plain tensor that collates just as this one of torchvision's does, if there is one."""
    alias = outputs.as_plain(value)
    return None if alias is None or type(value) in torch_private.collate_rules() else alias


class _Loan(NamedTuple):
    """A row that a sample's code holds as its image."""

    path: tuple[Any, ...]
    row: int
    memory: weakref.ref[Any]  # lives as long as any tensor or array over the row


class InPlaceCollator:
    """The large fields of one batch of at most `capacity` samples.

    `promotes`: mixed dtypes combine as they do without workers, rather than to the first's.
    """

    _lends = True  # until this process has lost a column to a loan

    def __init__(self, capacity: int, allocate: Allocate, *, promotes: bool) -> None:
        self._capacity = capacity
        self._allocate = allocate
        self._promotes = promotes
        self._columns: dict[tuple[Any, ...], torch.Tensor] = {}
        self._column_of_row: dict[int, torch.Tensor] = {}
        self._allocating = threading.Lock()
        self._thread = threading.get_ident()
        self._rows_begun = 0
        self._image_path: tuple[Any, ...] | None = None
        self._loan: _Loan | None = None
        outputs.offer(None)

    def add(self, samples: list[Any], index: int, row: int) -> bool:
        with self._allocating:
            self._rows_begun = max(self._rows_begun, row + 1)
            loan = self._loan
            self._loan = None
            if loan is not None and loan.row != row:
                self._end_loan(loan)
                loan = None
        self._image_path = None
        self._visit(samples, index, (), row, loan)
        if loan is not None:
            self._end_loan(loan)
        if self._columns and self._thread == threading.get_ident():
            path = self._image_path if self._lends else None
            outputs.offer(None if path is None else functools.partial(self._lend, path, row + 1))
        return bool(self._columns)

    def _lend(
        self, path: tuple[Any, ...], row: int, shape: Shape, strides: Shape, dtype: torch.dtype
    ) -> torch.Tensor | None:
        with self._allocating:
            column = self._columns.get(path)
            if column is None or not self._rows_begun <= row < self._capacity:
                return None
            if (column.shape[1:], column.stride()[1:], column.dtype) != (shape, strides, dtype):
                return None
            # Through numpy, so that the tensor has a storage of its own, as a new one would.
            memory = column.numpy()[row]
            self._loan = _Loan(path, row, weakref.ref(memory))
        return torch.from_numpy(memory)

    def _end_loan(self, loan: _Loan) -> None:
        if loan.memory() is not None:
            InPlaceCollator._lends = False
            self._columns.pop(loan.path, None)
            self._column_of_row.clear()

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

    def _visit(
        self, holder: Any, key: Any, path: tuple[Any, ...], row: int, loan: _Loan | None
    ) -> None:
        if _references(holder, key) != _ONLY_HOLDER:
            return
        kind = type(holder[key])
        if loan is not None and loan.path == path:
            holder[key] = self._take_back(holder[key], loan)
        elif kind is torch.Tensor or kind is np.ndarray:
            holder[key] = self._move(holder[key], path, row)
        elif issubclass(kind, torch.Tensor):
            holder[key] = self._move_image(holder[key], path, row)
        elif len(path) == MAX_DEPTH:
            return
        elif kind in (dict, OrderedDict, list):
            self._visit_fields(holder[key], path, row, loan)
        elif is_record(kind):
            holder[key] = list(holder[key])
            self._visit_fields(holder[key], path, row, loan)
            holder[key] = tuple.__new__(kind, holder[key])

    def _visit_fields(
        self, fields: Any, path: tuple[Any, ...], row: int, loan: _Loan | None
    ) -> None:
        if len(fields) <= MAX_FIELDS:
            for key in range(len(fields)) if type(fields) is list else list(fields):
                self._visit(fields, key, (*path, key), row, loan)

    def _take_back(self, value: Any, loan: _Loan) -> Any:
        """Anything but the very row stays as it is, and is copied when the batch is collated."""
        column = self._columns.get(loan.path)
        if column is None or not is_plain(value) or not fits(value, column):
            return value
        target = column[loan.row]
        if value.data_ptr() != target.data_ptr() or not value.is_contiguous() or value.is_neg():
            return value
        self._column_of_row[target.data_ptr()] = column
        self._image_path = loan.path
        return target

    def _move(self, value: Any, path: tuple[Any, ...], row: int) -> Any:
        unshared = _is_unshared if type(value) is np.ndarray else torch_private.owns_its_memory
        if row_type(value) is None or weakref.getweakrefcount(value) or not unshared(value):
            return value
        if type(value) is torch.Tensor and outputs.is_last_made(value):
            self._image_path = path
        return self._copy_in(value, path, row)

    def _move_image(self, value: torch.Tensor, path: tuple[Any, ...], row: int) -> Any:
        if weakref.getweakrefcount(value) or row_type(image_as_plain(value)) is None:
            return value
        if not torch_private.owns_its_memory(value):
            return value
        return self._copy_in(image_as_plain(value), path, row)

    def _copy_in(self, value: Any, path: tuple[Any, ...], row: int) -> Any:
        with self._allocating:
            column = self._columns.get(path)
            if column is None:
                dtype = row_type(value)
                assert dtype is not None
                column = empty(self._allocate, (self._capacity, *value.shape), dtype)
                self._columns[path] = column
        if not fits(value, column):
            return value
        target = column[row]
        self._column_of_row[target.data_ptr()] = column
        return copy_row(target, value)

    def collate(self, samples: list[Any]) -> Any:
        outputs.offer(None)
        if self._loan is not None:
            self._end_loan(self._loan)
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
            dtype = packing.TORCH_TYPES.get(first.dtype)
            forms = set(map(_FORM, arrays))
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
        start = column.data_ptr()
        step = first.nbytes
        for row, tensor in enumerate(tensors):
            if tensor.data_ptr() != start + row * step:
                column[row].copy_(tensor)
        return column[: len(tensors)]


def _is_unshared(array: Any) -> bool:
    if array.base is None:
        return bool(array.flags.owndata)
    only_view = type(array.base) is np.ndarray and _base_references(array) == _ONLY_VIEW
    return only_view and bool(array.base.flags.owndata)
