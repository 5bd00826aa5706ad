"""Finds the first difference between two runs' batches."""

from __future__ import annotations

import itertools
import reprlib
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from stoker.cli.verify.records import Digest, Field


class Difference(NamedTuple):
    """Where two runs first differ, and by how much."""

    batch: int  # from 0
    field: str
    size: str

    def __str__(self) -> str:
        return f"batch {self.batch}{f', {self.field}' if self.field else ''}: {self.size}"


def first_difference(
    batches: tuple[Iterable[list[Field]], Iterable[list[Field]]], names: tuple[str, str]
) -> Difference | None:
    """`names` are those of the two runs, for the message."""
    for number, (first, second) in enumerate(itertools.zip_longest(*batches)):
        if first is None or second is None:
            has, lacks = names[::-1] if first is None else names
            return Difference(number, "", f"{has} gives it, and {lacks} does not")
        # A container comes before its parts and tells their number, so neither list ends early.
        for one, other in zip(first, second, strict=False):
            if size := _size_of_difference(one, other, names):
                return Difference(number, one.path, size)
    return None


def _size_of_difference(one: Field, other: Field, names: tuple[str, str]) -> str | None:
    def both(first: object, second: object) -> str:
        return f"{first!s} from {names[0]}, {second!s} from {names[1]}"

    if one.path != other.path:
        return f"{names[1]} has {other.path} in its place"
    if one.kind != other.kind:
        return both(one.kind, other.kind)
    if isinstance(one.value, np.ndarray) and isinstance(other.value, np.ndarray):
        return _between_arrays(one.value, other.value, both)
    if isinstance(one.value, Digest) or isinstance(other.value, Digest):
        is_same = type(one.value) is type(other.value) and one.value == other.value
        return None if is_same else "its bits differ; it came too late to be stored whole"
    if repr(one.value) == repr(other.value):  # which tells -0.0 from 0.0, and takes nan for itself
        return None
    printer = reprlib.Repr()
    printer.maxstring = printer.maxother = 120
    return both(printer.repr(one.value), printer.repr(other.value))


def _between_arrays(one: Any, other: Any, both: Any) -> str | None:
    if one.tobytes() == other.tobytes():
        return None
    bits = (
        np.frombuffer(array.tobytes(), np.uint8).reshape(one.size, -1) for array in (one, other)
    )
    places = np.flatnonzero(np.not_equal(*bits).any(axis=1))
    ours = one.reshape(-1)[places]
    theirs = other.reshape(-1)[places]
    size = f"{len(places):,} of {one.size:,} values differ"
    if one.dtype.kind in "iu":
        high, low = (pick(ours, theirs).astype(np.uint64) for pick in (np.maximum, np.minimum))
        size += f", by up to {(high - low).max():,}"
    elif one.dtype.kind in "fc":
        wide = np.result_type(one.dtype, np.float64)
        with np.errstate(all="ignore"):
            size += f", by up to {np.abs(ours.astype(wide) - theirs.astype(wide)).max():.3g}"
    index = [int(at) for at in np.unravel_index(places[0], one.shape)] if one.shape else ""
    return f"{size}; first {f'at {index}, ' if index else ''}{both(ours[0], theirs[0])}"
