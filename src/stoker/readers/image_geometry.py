"""Which part of an image is wanted, at what size, and which way up."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from stoker.readers.sampler import whole_number

Size = int | tuple[int, int] | list[int]
Box = tuple[float, float, float, float]  # left, top, right, bottom

# RandomResizedCrop's defaults.
_LEAST_AREA = 0.08
_WIDEST = 4 / 3
_ATTEMPTS = 10

# What makes each EXIF orientation upright: transpose, then mirror, then turn upside down.
_TURNS = {
    2: (False, True, False),
    3: (False, True, True),
    4: (False, False, True),
    5: (True, False, False),
    6: (True, True, False),
    7: (True, True, True),
    8: (True, False, True),
}


def height_and_width(size: Any) -> tuple[int, int] | None:
    if size is None:
        return None
    sides = tuple(size) if isinstance(size, tuple | list) else (size, size)
    if len(sides) != 2:
        raise ValueError(f"size must be a number or (height, width), but it is {size!r}.")
    return whole_number("size", sides[0], 1), whole_number("size", sides[1], 1)


class Plan(NamedTuple):
    """Resize `box` of the stored pixels to `width` and `height`, then turn the result."""

    box: Box
    width: int
    height: int
    transpose: bool
    mirror: bool
    upside_down: bool

    @property
    def shrinkage(self) -> float:
        left, top, right, bottom = self.box
        return min((right - left) / self.width, (bottom - top) / self.height)


@dataclass(frozen=True)
class Framing:
    size: tuple[int, int] | None
    crop: str | None
    flip: bool

    @classmethod
    def checked(cls, size: Size | None, crop: str | None, flip: bool) -> Framing:
        if crop not in (None, "random", "center"):
            raise ValueError(f'crop must be "random", "center" or None, but it is {crop!r}.')
        if crop is not None and size is None:
            raise ValueError(f"crop={crop!r} needs a size, such as size=224.")
        if flip not in (True, False):
            raise TypeError(f"flip must be True or False, but it is {flip!r}.")
        return cls(height_and_width(size), crop, bool(flip))

    @property
    def is_random(self) -> bool:
        return self.flip or self.crop == "random"

    def plan(
        self, stored: tuple[int, int], orientation: int, draws: np.random.Generator | None
    ) -> Plan:
        transpose, mirror, upside_down = _TURNS.get(orientation, (False, False, False))
        width, height = stored[::-1] if transpose else stored
        out_height, out_width = self.size or (height, width)
        box: Box = (0, 0, width, height)
        if self.crop == "center":
            box = _central_box(width, height, out_width, out_height)
        elif self.crop == "random" and draws is not None:
            box = _random_box(width, height, draws)
        left, top, right, bottom = box
        if mirror:
            left, right = width - right, width - left
        if upside_down:
            top, bottom = height - bottom, height - top
        if self.flip and draws is not None and draws.random() < 0.5:
            mirror = not mirror
        if transpose:
            left, top, right, bottom = top, left, bottom, right
            out_width, out_height = out_height, out_width
        return Plan(
            (left, top, right, bottom), out_width, out_height, transpose, mirror, upside_down
        )


def _central_box(width: int, height: int, out_width: int, out_height: int) -> Box:
    """Rounded as Resize followed by CenterCrop rounds."""
    resized_width = max(out_width, out_height * width // height)
    resized_height = max(out_height, out_width * height // width)
    left, top = round((resized_width - out_width) / 2), round((resized_height - out_height) / 2)
    return (
        left * width / resized_width,
        top * height / resized_height,
        (left + out_width) * width / resized_width,
        (top + out_height) * height / resized_height,
    )


def _random_box(width: int, height: int, draws: np.random.Generator) -> Box:
    for _ in range(_ATTEMPTS):
        share, shape, across, down = draws.random(4).tolist()
        area = width * height * (_LEAST_AREA + share * (1 - _LEAST_AREA))
        ratio = _WIDEST ** (2 * shape - 1)
        wide, high = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
        if 0 < wide <= width and 0 < high <= height:
            left, top = int(across * (width - wide + 1)), int(down * (height - high + 1))
            return left, top, left + wide, top + high
    wide, high = min(width, round(height * _WIDEST)), min(height, round(width * _WIDEST))
    left, top = (width - wide) // 2, (height - high) // 2
    return left, top, left + wide, top + high
