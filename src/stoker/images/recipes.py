"""An image's pixels as a recipe: recorded steps, computed only for the region that is read.

Pixels are arrays of uint8 (mode L) or uint32 (three channels and Pillow's padding byte). They are
never written after they are made, so recipes, and the images that hold them, can share them.
Each step can also be replayed by Pillow, which is what a spot check compares with.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from stoker.images import _kernels, checks, jpeg
from stoker.images.counts import thread

Pixels = NDArray[Any]
Size = tuple[int, int]

DTYPES: dict[str, Any] = {"L": np.uint8, "RGB": np.uint32, "HSV": np.uint32}
# Past this much in a process, steps are computed at once, and so let go of their inputs.
MAX_HELD_BYTES = 64 << 20
MAX_DEPTH = 16
WHOLE_READS = 16

_core: Any = vars(Image)["core"]


class _Held:
    """The bytes of files and pixels that this process's recipes hold."""

    size = 0


class _Forecast:
    """How many of the next regions to compute whole, because an image was just read twice."""

    whole_reads = 0


held = _Held()
_forecast = _Forecast()


class Step(Protocol):
    """One operation, with its input."""

    def compute(self, recipe: Recipe, left: int, top: int, right: int, bottom: int) -> Pixels:
        """A region of the result, which `recipe` describes."""

    def replay(self, recipe: Recipe) -> Image.Image:
        """The whole result, by Pillow."""


class Origin(Protocol):
    """What `cache=` knows of where a recipe's pixels come from."""

    def derive(self, source: Recipe, made: Recipe) -> Recipe:
        """The recipe to use for `made`, which is `source` with one more step."""


class Recipe:
    """What stands where a Pillow image keeps its pixels: either a step, or the pixels.

    Threads may share one, so `step` is always read before `pixels`, and cleared after it is set.
    """

    __slots__ = ("depth", "held", "mode", "origin", "pixels", "size", "step", "was_read")

    def __init__(self, mode: str, size: Size, step: Step | None, depth: int = 0) -> None:
        self.mode = mode
        self.size = size
        self.step = step
        self.depth = depth
        self.pixels: Any = None
        self.held = 0
        self.was_read = False
        self.origin: Origin | None = None

    def __del__(self, total: _Held = held) -> None:
        total.size -= self.held

    @staticmethod
    def of(mode: str, pixels: Pixels) -> Recipe:
        recipe = Recipe(mode, pixels.shape[::-1], None)
        recipe.keep(pixels)
        return recipe

    def then(self, step: Step, size: Size) -> Recipe:
        recipe = Recipe(self.mode, size, step, self.depth + 1)
        if self.origin is not None:
            recipe = self.origin.derive(self, recipe)
        if recipe.depth > MAX_DEPTH or held.size > MAX_HELD_BYTES:
            recipe.evaluate()
        return recipe

    def hold(self, size: int) -> None:
        held.size += size - self.held
        self.held = size

    def keep(self, pixels: Pixels) -> None:
        if pixels.base is not None and pixels.base.nbytes > 2 * pixels.nbytes:
            pixels = pixels.copy()
        self.pixels = pixels
        self.step = None
        self.depth = 0
        self.hold(pixels.nbytes)

    def read(self, left: int, top: int, right: int, bottom: int) -> Pixels:
        """A region. A costly step that is read twice is computed whole, and kept."""
        step = self.step
        if step is not None:
            if type(step) not in _COSTLY:
                return step.compute(self, left, top, right, bottom)
            if (right - left, bottom - top) != self.size and self._is_read_once():
                return step.compute(self, left, top, right, bottom)
            self.keep(step.compute(self, 0, 0, *self.size))
        region: Pixels = self.pixels[top:bottom, left:right]
        return region

    def _is_read_once(self) -> bool:
        """A guess. Datasets that take several crops of each image do so from one to the next."""
        if self.was_read:
            if thread.counts is not None:  # or it is a spot check that reads again
                _forecast.whole_reads = WHOLE_READS
        elif _forecast.whole_reads > 0:
            _forecast.whole_reads -= 1
        else:
            self.was_read = True
            return True
        return False

    def evaluate(self) -> Pixels:
        """All the pixels, which are kept."""
        step = self.step
        if step is not None:
            name = type(step).__name__
            if checks.failure is not None:
                self.keep(pixels_of(self.replay()))
            elif checks.is_due(name):
                # The replay goes first, because computing discards the steps.
                theirs = self.replay()
                ours = to_image(self.mode, step.compute(self, 0, 0, *self.size))
                self.keep(pixels_of(checks.compare(name, ours, lambda: theirs)))
            else:
                self.keep(step.compute(self, 0, 0, *self.size))
        pixels: Pixels = self.pixels
        return pixels

    def replay(self) -> Image.Image:
        step = self.step
        if step is None:
            return to_image(self.mode, self.pixels)
        with checks.counting_in(None):
            return step.replay(self)


def empty(mode: str, size: Size) -> Pixels:
    return np.empty(size[::-1], DTYPES[mode])


def _mapped(mode: str, pixels: Pixels) -> Any:
    """Pillow's view of the array. Pasting to or from it copies rows, whatever Pillow's layout."""
    return _core.map_buffer(pixels, pixels.shape[::-1], "raw", 0, (mode, 0, 1))


def to_core(mode: str, pixels: Pixels) -> Any:
    """A copy, as the object that Pillow keeps pixels in."""
    size = pixels.shape[::-1]
    if not pixels.flags.c_contiguous:
        view = pixels
        pixels = np.empty_like(pixels, order="C")
        _kernels.copy(view, pixels)
    return _mapped(mode, pixels).crop((0, 0, *size))


def to_image(mode: str, pixels: Pixels) -> Image.Image:
    return Image.Image()._new(to_core(mode, pixels))


def pixels_of(image: Image.Image) -> Pixels:
    """A copy of a loaded image's pixels."""
    pixels = empty(image.mode, image.size)
    _mapped(image.mode, pixels).paste(image.im, (0, 0, *image.size))
    return pixels


class Decode(NamedTuple):
    """A JPEG file that is known to decode without an error."""

    data: bytes

    def compute(self, recipe: Recipe, left: int, top: int, right: int, bottom: int) -> Pixels:
        box = left, top, right, bottom
        region = jpeg.decode_region(self.data, DTYPES[recipe.mode], recipe.size[0], box)
        if region is None:
            recipe.keep(whole := pixels_of(recipe.replay()))
            return whole[top:bottom, left:right]
        return region

    def replay(self, recipe: Recipe) -> Image.Image:
        return Image.frombytes(recipe.mode, recipe.size, self.data, "jpeg", (recipe.mode, ""))


class Crop(NamedTuple):
    """The region at (left, top), which is `fill` wherever it lies outside the source."""

    source: Recipe
    left: int
    top: int
    fill: int = 0

    def compute(self, recipe: Recipe, left: int, top: int, right: int, bottom: int) -> Pixels:
        source, x, y, fill = self
        width, height = source.size
        left = left + x
        top = top + y
        right = right + x
        bottom = bottom + y
        if left >= 0 and top >= 0 and right <= width and bottom <= height:
            return source.read(left, top, right, bottom)
        out = empty(recipe.mode, (right - left, bottom - top))
        out.fill(fill)
        x0 = left if left > 0 else 0
        x1 = right if right < width else width
        y0 = top if top > 0 else 0
        y1 = bottom if bottom < height else height
        if x0 < x1 and y0 < y1:
            out[y0 - top : y1 - top, x0 - left : x1 - left] = source.read(x0, y0, x1, y1)
        return out

    def replay(self, recipe: Recipe) -> Image.Image:
        out = to_image(recipe.mode, np.full(recipe.size[::-1], self.fill, DTYPES[recipe.mode]))
        out.paste(self.source.replay(), (-self.left, -self.top))
        return out


# For each member of Image.Transpose: whether it swaps the axes, and which of the source's it flips.
TRANSPOSES = {
    0: (False, True, False),
    1: (False, False, True),
    2: (True, True, False),
    3: (False, True, True),
    4: (True, False, True),
    5: (True, False, False),
    6: (True, True, True),
}


class Transpose(NamedTuple):
    """A flip or a quarter turn. It only makes a view."""

    source: Recipe
    method: int

    def compute(self, recipe: Recipe, left: int, top: int, right: int, bottom: int) -> Pixels:
        swaps, flips_x, flips_y = TRANSPOSES[self.method]
        width, height = self.source.size
        if swaps:
            left, top, right, bottom = top, left, bottom, right
        if flips_x:
            left, right = width - right, width - left
        if flips_y:
            top, bottom = height - bottom, height - top
        region = self.source.read(left, top, right, bottom)
        view = region[:: -1 if flips_y else 1, :: -1 if flips_x else 1]
        return view.T if swaps else view

    def replay(self, recipe: Recipe) -> Image.Image:
        return self.source.replay().transpose(Image.Transpose(self.method))


# Given how much the width and the height shrink, whether Pillow resizes vertically first.
PassOrder = Callable[[int, int], bool]
PASS_ORDERS: tuple[PassOrder, ...] = (
    lambda narrower, lower: lower > max(2 * narrower, 0),  # since Pillow 13
    lambda narrower, lower: False,
)


class Resize(NamedTuple):
    """A resize in two passes. Their order matters, since the first is rounded to 8 bits."""

    source: Recipe
    filter: int
    vertical_first: bool

    def compute(self, recipe: Recipe, left: int, top: int, right: int, bottom: int) -> Pixels:
        width, height = self.source.size
        across = self.filter, width, recipe.size[0]
        down = self.filter, height, recipe.size[1]
        x0, x1 = (left, right) if width == across[2] else _kernels.support(across, left, right)
        y0, y1 = (top, bottom) if height == down[2] else _kernels.support(down, top, bottom)
        pixels = self.source.read(x0, y0, x1, y1)
        for vertical in (self.vertical_first, not self.vertical_first):
            if vertical and height != down[2]:
                out = empty(recipe.mode, (pixels.shape[1], bottom - top))
                _kernels.resample(pixels, out, True, down, y0, top)
                pixels = out
            elif not vertical and width != across[2]:
                out = empty(recipe.mode, (right - left, pixels.shape[0]))
                _kernels.resample(pixels, out, False, across, x0, left)
                pixels = out
        return pixels

    def replay(self, recipe: Recipe) -> Image.Image:
        return self.source.replay().resize(recipe.size, self.filter)


_COSTLY = (Decode, Resize)
