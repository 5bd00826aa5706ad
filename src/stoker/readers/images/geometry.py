"""Which part of an image is wanted, at what size, and which way up."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from stoker.readers.arguments import Size, height_and_width

Box = tuple[float, float, float, float]  # left, top, right, bottom

# RandomResizedCrop's defaults.
MIN_AREA = 0.08
MAX_ASPECT_RATIO = 4 / 3
MAX_ATTEMPTS = 10

# What makes each EXIF orientation upright: transpose, then mirror, then turn upside down.
_ORIENTATIONS = {
    2: (False, True, False),
    3: (False, True, True),
    4: (False, False, True),
    5: (True, False, False),
    6: (True, True, False),
    7: (True, True, True),
    8: (True, False, True),
}


class CropPlan(NamedTuple):
    """What to do to one image: resize `box` of its stored pixels, then orient the result."""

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
class CropOptions:
    """The `size`, `crop` and `flip` arguments of a reader."""

    size: tuple[int, int] | None
    crop: str | None
    flip: bool

    @classmethod
    def checked(cls, size: Size | None, crop: str | None, flip: bool) -> CropOptions:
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
        self, stored: tuple[int, int], orientation: int, rng: np.random.Generator | None
    ) -> CropPlan:
        transpose, mirror, upside_down = _ORIENTATIONS.get(orientation, (False, False, False))
        width, height = stored[::-1] if transpose else stored
        out_height, out_width = self.size or (height, width)
        box: Box = (0, 0, width, height)
        if self.crop == "center":
            box = _central_box(width, height, out_width, out_height)
        elif self.crop == "random" and rng is not None:
            box = _random_box(width, height, rng)
        left, top, right, bottom = box
        if mirror:
            left, right = width - right, width - left
        if upside_down:
            top, bottom = height - bottom, height - top
        if self.flip and rng is not None and rng.random() < 0.5:
            mirror = not mirror
        if transpose:
            left, top, right, bottom = top, left, bottom, right
            out_width, out_height = out_height, out_width
        return CropPlan(
            (left, top, right, bottom), out_width, out_height, transpose, mirror, upside_down
        )


def _central_box(width: int, height: int, out_width: int, out_height: int) -> Box:
    """Rounded as Resize followed by CenterCrop rounds."""
    resized_width = max(out_width, out_height * width // height)
    resized_height = max(out_height, out_width * height // width)
    left = round((resized_width - out_width) / 2)
    top = round((resized_height - out_height) / 2)
    return (
        left * width / resized_width,
        top * height / resized_height,
        (left + out_width) * width / resized_width,
        (top + out_height) * height / resized_height,
    )


def _random_box(width: int, height: int, rng: np.random.Generator) -> Box:
    for _ in range(MAX_ATTEMPTS):
        share, aspect, across, down = rng.random(4).tolist()
        area = width * height * (MIN_AREA + share * (1 - MIN_AREA))
        ratio = MAX_ASPECT_RATIO ** (2 * aspect - 1)
        wide = round(math.sqrt(area * ratio))
        high = round(math.sqrt(area / ratio))
        if 0 < wide <= width and 0 < high <= height:
            left = int(across * (width - wide + 1))
            top = int(down * (height - high + 1))
            return left, top, left + wide, top + high
    wide = min(width, round(height * MAX_ASPECT_RATIO))
    high = min(height, round(width * MAX_ASPECT_RATIO))
    left = (width - wide) // 2
    top = (height - high) // 2
    return left, top, left + wide, top + high
