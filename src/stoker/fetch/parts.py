"""A batch that several workers load: each writes its rows in place, and sends the small rest.

Every part derives the same layout from its own first sample. If they turn out to disagree, or
anything else is irregular, the batch is loaded again whole, for torch's own result or error.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from stoker.compat import torch_private
from stoker.fetch import rows
from stoker.system.shared_file import round_up_to_page
from stoker.transport.packing import Span
from stoker.transport.slab import Bytes

Path = tuple[Any, ...]
# Given the size of the whole batch and the spans that this part will write, the batch's memory.
OpenBatch = Callable[[int, list[Span]], Bytes]


class Irregular(Exception):
    """The parts do not fit together."""


class Column(NamedTuple):
    """One large field of all the samples of a batch, and where it lies in the slab."""

    path: Path
    dtype: torch.dtype
    row_shape: tuple[int, ...]
    span: Span

    def tensor(self, data: Bytes) -> torch.Tensor:
        return torch.from_numpy(data).view(self.dtype).view(-1, *self.row_shape)


class _Row:
    """A placeholder in a sample for a field that lies in the batch."""

    __slots__ = ("column", "row")

    def __init__(self, column: int, row: int) -> None:
        self.column = column
        self.row = row

    def __reduce__(self) -> tuple[Any, ...]:
        return _Row, (self.column, self.row)


class Part(NamedTuple):
    """One worker's samples of a batch that is split."""

    keys: Sequence[Any]
    samples: list[Any]
    columns: tuple[Column, ...] | None  # None: it has no sample to tell


def _map_fields(value: Any, change: Callable[[Any, Path], Any], path: Path = ()) -> Any:
    """Rebuilds the containers, which the dataset may still hold."""
    kind = type(value)
    if kind is torch.Tensor or kind is np.ndarray or kind is _Row:
        return change(value, path)
    if issubclass(kind, torch.Tensor):
        alias = rows.image_as_plain(value)
        return value if rows.row_type(alias) is None else change(alias, path)
    if not rows.is_record(kind) or len(path) == rows.MAX_DEPTH or len(value) > rows.MAX_FIELDS:
        return value
    if kind in (dict, OrderedDict):
        return kind({key: _map_fields(field, change, (*path, key)) for key, field in value.items()})
    fields = [_map_fields(field, change, (*path, place)) for place, field in enumerate(value)]
    return fields if kind is list else tuple.__new__(kind, fields)


class PartWriter:
    """The `RowWriter` for a part of a batch, whose slab other workers write to as well."""

    def __init__(self, batch_size: int, part: range, open_batch: OpenBatch) -> None:
        self._batch_size = batch_size
        self._part = part
        self._open_batch = open_batch
        self.columns: tuple[Column, ...] | None = None
        self._targets: dict[Path, tuple[int, torch.Tensor]] = {}

    def add(self, samples: list[Any], index: int, row: int) -> bool:
        if self.columns is None:
            self._lay_out(samples[index])
        if self._targets:
            samples[index] = _map_fields(samples[index], lambda v, path: self._write(v, path, row))
        return bool(self._targets)

    def with_rows(self, samples: list[Any]) -> Iterator[Any]:
        """The samples, each with its large fields back in it."""
        columns = dict(self._targets.values())

        def restore(value: Any, _: Path) -> Any:
            return columns[value.column][value.row] if type(value) is _Row else value

        return (_map_fields(sample, restore) for sample in samples)

    def _lay_out(self, sample: Any) -> None:
        columns: list[Column] = []
        end = 0

        def measure(value: Any, path: Path) -> None:
            nonlocal end
            if (dtype := rows.row_type(value)) is not None:
                span = Span(end, self._batch_size * value.nbytes)
                columns.append(Column(path, dtype, tuple(value.shape), span))
                end += round_up_to_page(span.size)

        _map_fields(sample, measure)
        self.columns = tuple(columns)
        if columns:
            data = self._open_batch(end, [self._own_span(column.span) for column in columns])
            for number, column in enumerate(columns):
                offset, size = column.span
                self._targets[column.path] = number, column.tensor(data[offset : offset + size])

    def _own_span(self, column: Span) -> Span:
        step = column.size // self._batch_size
        last = self._part.stop == self._batch_size
        start = self._part.start * step
        stop = round_up_to_page(column.size) if last else self._part.stop * step
        return Span(column.offset + start, stop - start)

    def _write(self, value: Any, path: Path, row: int) -> Any:
        number, column = self._targets.get(path, (0, None))
        if column is None or not rows.fits(value, column):
            return value
        rows.copy_row(column[row], value)
        return _Row(number, row)


def common_columns(parts: Sequence[Part]) -> tuple[Column, ...]:
    layouts = [part.columns for part in parts if part.columns is not None]
    if not layouts or any(layout != layouts[0] for layout in layouts):
        raise Irregular
    return layouts[0]


def assemble(parts: Sequence[Part], contents: Sequence[Bytes]) -> Any:
    """default_collate's result. `contents` holds the bytes of each common column."""
    tensors = [c.tensor(data) for c, data in zip(common_columns(parts), contents, strict=True)]

    def gather(fields: Sequence[_Row], *, collate_fn_map: Any = None) -> torch.Tensor:
        column = tensors[fields[0].column]
        written = [field.row for field in fields if field.column == fields[0].column]
        if len(written) != len(fields):
            raise Irregular
        return column if len(written) == len(column) else column[written]

    rules = {**torch_private.collate_rules(), _Row: gather}
    try:
        return torch_private.collate_with([s for part in parts for s in part.samples], rules)
    except Exception as error:
        raise Irregular from error


def extent(spans: Sequence[Span]) -> int:
    return round_up_to_page(max(offset + size for offset, size in spans))
