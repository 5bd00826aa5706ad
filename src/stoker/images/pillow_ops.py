"""The fast versions of Pillow's functions. Each takes the usual arguments and declines the rest.

Geometry is recorded, so that only the region in use is decoded and resized. Color is computed at
once. No function may raise where Pillow's would not, nor before it has seen to its arguments.
"""

from __future__ import annotations

import dis
import functools
import math
import operator
import platform
import sys
from types import FrameType
from typing import Any

import numpy as np
from PIL import Image, ImageFile, ImageFilter, ImageOps

from stoker.images import _kernels, checks, recipes
from stoker.images.deferred import CORE, image_of, is_usual, is_usual_size, recipe_for, recipe_in
from stoker.images.patches import UNCOUNTED, Declined, Patch, count_fast
from stoker.images.recipes import Crop, Recipe, Resize, Transpose

# Some versions of Pillow swap the passes of a resize when the image is 100 times as high as wide.
MAX_ASPECT = 50
# Below this, before and after together, the copies from and to Pillow cost what the kernel saves.
MIN_RESIZE_PIXELS = 8000
MAX_FACTOR = 1e4
MAX_OFFSET = 1 << 20
# Elsewhere compilers fuse multiplies and adds in Pillow's own code, each in its own way.
HAS_PLAIN_FLOATS = platform.machine().lower() in ("x86_64", "amd64")

_LANCZOS = 1
_BILINEAR = 2
_BICUBIC = 3
_BOX = 4
_ORIENTATION = 0x0112
_INTEGERS = frozenset({int, np.int32, np.int64})
_NUMBERS = frozenset({int, float, np.int32, np.int64, np.float32, np.float64})
_CONVERSIONS = {("RGB", "L"): _kernels.RGB_TO_GRAY, ("L", "RGB"): _kernels.GRAY_TO_RGB}
if HAS_PLAIN_FLOATS:
    _CONVERSIONS |= {("RGB", "HSV"): _kernels.RGB_TO_HSV, ("HSV", "RGB"): _kernels.HSV_TO_RGB}
_POP_TOP = dis.opmap["POP_TOP"]

pass_order = recipes.PASS_ORDERS[0]  # the self-test finds the installed Pillow's


def _decline(image: Any, cause: str) -> Declined:
    if not isinstance(image, Image.Image):
        return UNCOUNTED
    if not is_usual(image):
        cause = f"{cause.split()[0]} of a {type(image).__name__} in mode {image.mode}"
    return Declined(cause, image.width * image.height)


def _are(types: frozenset[type], values: Any, count: int) -> bool:
    is_sequence = type(values) is tuple or type(values) is list
    return is_sequence and len(values) == count and types.issuperset(map(type, values))


def _is_member(value: Any, enumeration: type, members: Any) -> bool:
    return (type(value) is enumeration or type(value) is int) and value in members


def _is_moderate(values: Any, count: int) -> bool:
    return _are(_NUMBERS, values, count) and all(abs(value) <= MAX_FACTOR for value in values)


def _ink(mode: str, color: Any) -> int | None:
    """The pixel that Image.new fills with."""
    is_plain = type(color) is int or (type(color) is tuple and _are(_INTEGERS, color, 3))
    return _plain_ink(mode, color) if is_plain else None


@functools.lru_cache(256)
def _plain_ink(mode: str, color: Any) -> int | None:
    try:
        return int(recipes.pixels_of(Image.new(mode, (1, 1), color))[0, 0])
    except (TypeError, ValueError, OverflowError):
        return None  # Pillow raises it again


def load(self: Any) -> Declined | None:
    """Puts the decode off, if the caller does not take the pixel access object that is returned."""
    core = self.__dict__.get(CORE)
    if core is not None and type(core) is not Recipe:
        return UNCOUNTED
    return None if discards_result(sys._getframe(2)) and recipe_in(self) is not None else UNCOUNTED


def discards_result(caller: FrameType) -> bool:
    """Of the call to `load` that this frame is making."""
    code = caller.f_code
    # The instructions that follow the call, less the inline caches, which are zero.
    following = code.co_code[caller.f_lasti + 2 : caller.f_lasti + 32 : 2].lstrip(b"\0")
    return bool(following) and following[0] == _POP_TOP and "load" in code.co_names


def copy(self: Any) -> Any:
    recipe = recipe_in(self)
    return UNCOUNTED if recipe is None else self._new(recipe)


def convert(self: Any, mode: Any = None) -> Any:
    if type(mode) is not str or mode == self.mode:
        return copy(self) if mode is None or type(mode) is str else UNCOUNTED
    conversion = _CONVERSIONS.get((self.mode, mode))
    is_hsv = "HSV" in (self.mode, mode)
    if conversion is not None and not is_hsv and recipe_in(self) is None:
        return UNCOUNTED  # the copies would cost more than the conversion
    if conversion is None or not checks.ready("convert"):
        return _decline(self, f"convert to {mode}")
    if (recipe := recipe_for(self)) is None or "transparency" in self.info:
        return _decline(self, "convert with transparency")
    out = recipes.empty(mode, recipe.size)
    _kernels.convert(recipe.evaluate(), out, conversion)
    count_fast(0, out.size / 100 if is_hsv else 0)
    result = image_of(Recipe.of(mode, out), self)
    if checks.is_due("convert"):  # not by the hook: a plain copy would have to be decoded whole
        return checks.compare("convert", result, lambda: self._new(recipe).convert(mode))
    return result


def exif_transpose(image: Any) -> Any:
    """Pillow's own function is fast on a file. On an image in memory it computes the pixels."""
    if type(image) is not Image.Image or recipe_in(image) is None:
        return UNCOUNTED
    return copy(image) if image.getexif().get(_ORIENTATION, 1) == 1 else UNCOUNTED


def crop(self: Any, box: Any = None) -> Any:
    if type(box) not in (tuple, list) or len(box) != 4:
        return UNCOUNTED
    left, top, right, bottom = box
    if not (type(left) is type(top) is type(right) is type(bottom) is int):
        return crop(self, [round(float(edge)) for edge in box]) if _is_ordered(box) else UNCOUNTED
    width = right - left
    height = bottom - top
    limit = Image.MAX_IMAGE_PIXELS
    if not is_usual_size(width, height) or (limit is not None and width * height > limit):
        return UNCOUNTED
    if abs(left) + abs(top) > MAX_OFFSET or (recipe := recipe_in(self)) is None:
        return UNCOUNTED
    return image_of(recipe.then(Crop(recipe, left, top), (width, height)), self)


def _is_ordered(box: Any) -> bool:
    is_finite = _are(_NUMBERS, box, 4) and all(map(math.isfinite, box))
    return is_finite and box[0] <= box[2] and box[1] <= box[3]


def expand(image: Any, border: Any = 0, fill: Any = 0) -> Any:
    if type(border) is int:
        left = top = right = bottom = border
    elif type(border) is tuple and (_are(_INTEGERS, border, 2) or _are(_INTEGERS, border, 4)):
        left, top, right, bottom = map(int, (border * 2)[:4])
    else:
        return UNCOUNTED
    if not is_usual(image) or "transparency" in image.info or abs(left) + abs(top) > MAX_OFFSET:
        return UNCOUNTED
    width, height = image._size
    size = left + width + right, top + height + bottom
    ink = _ink(image._mode, fill)
    if ink is None or not is_usual_size(*size) or (recipe := recipe_in(image)) is None:
        return UNCOUNTED
    return image_of(recipe.then(Crop(recipe, -left, -top, ink), size))


def transpose(self: Any, method: Any) -> Any:
    if not _is_member(method, Image.Transpose, recipes.TRANSPOSES):
        return UNCOUNTED
    if (recipe := recipe_in(self)) is None:
        return UNCOUNTED
    size = recipe.size[::-1] if recipes.TRANSPOSES[method][0] else recipe.size
    return image_of(recipe.then(Transpose(recipe, method), size), self)


def resize(
    self: Any, size: Any, resample: Any = None, box: Any = None, reducing_gap: Any = None
) -> Any:
    resample = _BICUBIC if resample is None else resample
    if box is not None or reducing_gap is not None:
        return _decline(self, "resize with box or reducing_gap")
    if not _is_member(resample, Image.Resampling, (_LANCZOS, _BILINEAR, _BICUBIC, _BOX)):
        return _decline(self, "resize with this filter")
    if not _are(_INTEGERS, size, 2) or not is_usual_size(*map(int, size)):
        return _decline(self, "resize to this size")
    size = tuple(map(operator.index, size))
    width, height = self.size
    if size == (width, height):
        return copy(self)
    pixels = width * height + size[0] * size[1]
    if pixels < MIN_RESIZE_PIXELS and recipe_in(self) is None:
        return UNCOUNTED
    if height > MAX_ASPECT * width or not checks.ready("resize"):
        return _decline(self, "resize of a very narrow image")
    if (recipe := recipe_for(self)) is None:
        return _decline(self, "resize")
    count_fast(width * height, pixels / 300 - 25)
    step = Resize(recipe, int(resample), pass_order(width - size[0], height - size[1]))
    return image_of(recipe.then(step, size), self)


def fromarray(obj: Any) -> Any:
    """Only RGB. Pillow shares a gray array's memory, which costs nothing."""
    if type(obj) is not np.ndarray or obj.dtype != np.uint8 or obj.shape[2:] != (3,):
        return UNCOUNTED
    size = obj.shape[1], obj.shape[0]
    if not is_usual_size(*size) or not checks.ready("crop"):
        return UNCOUNTED
    out = recipes.empty("RGB", size)
    _kernels.add_padding(np.ascontiguousarray(obj), out)
    return image_of(Recipe.of("RGB", out))


def tobytes(self: Any) -> Any:
    """This is also how numpy gets at the pixels."""
    if (recipe := recipe_in(self)) is None:
        return UNCOUNTED
    pixels = recipe.size[0] * recipe.size[1]
    count_fast(pixels, pixels / 2000)
    return _kernels.to_bytes(recipe.evaluate())


def blend(im1: Any, im2: Any, alpha: Any) -> Any:
    usual = is_usual(im1) and is_usual(im2) and (im1.mode, im1.size) == (im2.mode, im2.size)
    if not (usual and _is_moderate((alpha,), 1) and checks.ready("blend")):
        return _decline(im1, "blend")
    if recipe_in(im1) is None and recipe_in(im2) is None:
        return UNCOUNTED  # the copies would cost more than the blend
    if (first := recipe_for(im1)) is None or (second := recipe_for(im2)) is None:
        return _decline(im1, "blend")
    out = recipes.empty(first.mode, first.size)
    _kernels.blend(first.evaluate(), second.evaluate(), out, alpha)
    return image_of(Recipe.of(first.mode, out), im1)


def apply_filter(self: Any, filter: Any) -> Any:
    """Only the filter behind ImageEnhance.Sharpness."""
    if filter is not ImageFilter.SMOOTH or self.mode != "RGB" or min(self.size) < 3:
        return _decline(self, "filter other than SMOOTH")
    if not checks.ready("filter") or (recipe := recipe_for(self)) is None:
        return _decline(self, "filter")
    _, divisor, offset, weights = filter.filterargs
    out = recipes.empty("RGB", recipe.size)
    _kernels.convolve(recipe.evaluate(), out, weights, divisor, offset)
    count_fast(0, out.size / 100 - 20)
    return image_of(Recipe.of("RGB", out), self)


def transform(
    self: Any,
    size: Any,
    method: Any,
    data: Any = None,
    resample: Any = 0,
    fill: Any = 1,
    fillcolor: Any = None,
) -> Any:
    if not _is_member(method, Image.Transform, (Image.Transform.AFFINE,)):
        return _decline(self, "transform that is not affine")
    if not _is_member(resample, Image.Resampling, (_BILINEAR, _BICUBIC)):
        return _decline(self, "transform with this filter")
    usual = self.mode == "RGB" and _is_moderate(data, 6) and _are(_INTEGERS, size, 2)
    ink = 0 if fillcolor is None else _ink("RGB", fillcolor)
    if not (usual and is_usual_size(*map(int, size)) and type(size) is tuple) or ink is None:
        return _decline(self, "transform with these arguments")
    if vars(self).get(CORE) is None and (self.format != "JPEG" or recipe_in(self) is None):
        return UNCOUNTED  # Pillow copies `info` first, and loading a file can add to it
    if not checks.ready("transform") or (recipe := recipe_for(self)) is None:
        return _decline(self, "transform")
    out = recipes.empty("RGB", size)
    _kernels.affine(recipe.evaluate(), out, tuple(data), resample, ink)
    count_fast(0, out.size / 60 - 20)
    return image_of(Recipe.of("RGB", out), self)


def make_patches() -> list[Patch]:
    patches = [
        Patch(ImageFile.ImageFile, "load", load),
        Patch(Image.Image, "load", None),
        Patch(Image.Image, "copy", copy),
        Patch(Image.Image, "convert", convert),
        Patch(Image.Image, "crop", crop),
        Patch(Image.Image, "transpose", transpose),
        Patch(Image.Image, "resize", resize),
        Patch(Image.Image, "tobytes", tobytes),
        Patch(Image, "fromarray", fromarray, checked=True),
        Patch(ImageOps, "expand", expand),
        Patch(ImageOps, "exif_transpose", exif_transpose),
    ]
    if HAS_PLAIN_FLOATS:
        patches += [
            Patch(Image, "blend", blend, checked=True),
            Patch(Image.Image, "filter", apply_filter, checked=True),
            Patch(Image.Image, "transform", transform, checked=True),
        ]
    return patches
