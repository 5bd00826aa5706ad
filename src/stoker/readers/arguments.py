"""Checks of the arguments that several readers take."""

from __future__ import annotations

from typing import Any

from stoker.samplers.base import whole_number

Size = int | tuple[int, int] | list[int]


def height_and_width(size: Any) -> tuple[int, int] | None:
    if size is None:
        return None
    sides = tuple(size) if isinstance(size, tuple | list) else (size, size)
    if len(sides) != 2:
        raise ValueError(f"size must be a number or (height, width), but it is {size!r}.")
    return whole_number("size", sides[0], 1), whole_number("size", sides[1], 1)


def optional_function(name: str, value: Any) -> Any:
    if value is not None and not callable(value):
        raise TypeError(f"{name} must be a function or None, but it is {value!r}.")
    return value
