"""Pillow images that hold a recipe where their pixels would be.

Such an image has Pillow's own class and attributes. Whatever touches its pixels, in any thread
and at any time, has them computed first, and from then on it is an ordinary image.
"""

from __future__ import annotations

import io
import sys
import threading
from typing import Any

from PIL import Image, ImageFile

from stoker.images import _kernels, checks, jpeg, recipes
from stoker.images.counts import thread
from stoker.images.patches import count_fast
from stoker.images.recipes import Decode, Recipe

MAX_SIDE = _kernels.MAX_SIDE
MAX_PIXELS = 64 << 20
MAX_FILE_BYTES = 32 << 20

# The attribute with the pixels. Pillow 11 made `im` a property over `_im`.
CORE = "_im" if isinstance(vars(Image.Image).get("im"), property) else "im"
# Formats whose size and mode are final before they are loaded, and which override no operation.
_FORMATS = {"JpegImageFile", "MpoImageFile", "PngImageFile", "WebPImageFile", "BmpImageFile"}
_BLANK = vars(Image.Image())


def _materialize(image: Image.Image) -> Any:
    fields = vars(image)
    recipe = fields[CORE]
    if type(recipe) is Recipe:
        core = recipes.to_core(recipe.mode, recipe.evaluate())
        # Of two threads, the first one's copy stands: it may have been drawn on since.
        if fields[CORE] is recipe:
            fields[CORE] = core
        _count_library_call(recipe.size)
    return fields[CORE]


def _count_library_call(size: tuple[int, int]) -> None:
    counts = thread.counts
    if counts is None:
        return
    frame: Any = sys._getframe(2)
    cause = "direct use of the pixels"
    while frame is not None and frame.f_globals.get("__name__", "").startswith("PIL."):
        cause = f"{frame.f_globals['__name__']}'s {frame.f_code.co_name}"
        frame = frame.f_back
    # A call that was declined has been counted.
    if frame is None or not frame.f_globals.get("__name__", "").startswith("stoker.images"):
        counts.add_slow(cause, size[0] * size[1])


def admit_recipes() -> None:
    """Once for a process, since deferred images can outlive the loading that made them."""
    if CORE not in vars(Image.Image):
        setattr(Image.Image, CORE, _kernels.LazyAttribute(CORE, Recipe, _materialize))


def is_usual_size(width: int, height: int) -> bool:
    return 0 < width <= MAX_SIDE and 0 < height <= MAX_SIDE and width * height <= MAX_PIXELS


def is_usual(image: Any) -> bool:
    """Whether this is one of Pillow's own images, in a mode and size that the kernels take."""
    kind = type(image)
    return (
        (kind is Image.Image or (kind.__name__ in _FORMATS and kind.__module__.startswith("PIL.")))
        and image._mode in recipes.DTYPES
        and image.palette is None
        and is_usual_size(*image._size)
    )


def recipe_in(image: Any) -> Recipe | None:
    """The image's recipe, if it has one or is a JPEG file whose decode can be put off."""
    fields = getattr(image, "__dict__", {})
    core = fields.get(CORE)
    if core is None and "tile" in fields and thread.load_cached is not None:
        thread.load_cached(image)
        core = fields.get(CORE)
    if type(core) is Recipe:
        agrees = fields["_mode"] == core.mode and fields["_size"] == core.size
        # Tiles are left to load if a file has been turned to another frame.
        is_loaded = type(image) is Image.Image or (is_usual(image) and not image.tile)
        return core if agrees and is_loaded else None
    if core is None and "tile" in fields and is_usual(image) and checks.ready("crop"):
        found = defer_decode(image)
        if isinstance(found, Recipe):
            return found
        if (counts := thread.counts) is not None and not _counted.holds(image):
            counts.add_slow(f"decoding {found}", image.width * image.height)
    return None


def recipe_for(image: Any) -> Recipe | None:
    """The image's recipe, or one made from a copy of its pixels. It loads the image."""
    recipe = recipe_in(image)
    if recipe is not None or not is_usual(image):
        return recipe
    with checks.counting_in(None):
        image.load()
    core = image.im
    if core.mode != image.mode or core.size != image.size or not is_usual(image):
        return None
    return Recipe.of(image.mode, recipes.pixels_of(image))


def image_of(recipe: Recipe, like: Any = None) -> Any:
    """A new image, which takes its `info` from `like` as the results of Pillow's methods do."""
    size = recipe.size
    if (counts := thread.counts) is not None:
        counts.fast += size[0] * size[1]
    if like is not None and like.info:
        return like._new(recipe)
    image = object.__new__(Image.Image)
    image.__dict__ = {**_BLANK, CORE: recipe, "_mode": recipe.mode, "_size": size, "info": {}}
    return image


def defer_decode(image: Any) -> Recipe | str:
    """Does all that ImageFile.load does but decode, if the decode is certain to succeed.

    Otherwise it says what kind of file this is.
    """
    found = _read_jpeg(image)
    if isinstance(found, str):
        return found
    recipe = Recipe(image.mode, image.size, Decode(found))
    recipe.hold(len(found))
    image.map = None
    image.im = recipe
    image.tile = []
    image.readonly = 0
    if image._exclusive_fp and image._close_exclusive_fp_after_loading:
        image.fp.close()
    image.fp = None
    count_fast(image.width * image.height, len(found) / 300 - 20)
    return recipe


class _LastFile(threading.local):
    """The list of tiles of the file that was last refused, which Pillow then goes on to load."""

    tiles: object = None

    def holds(self, image: Any) -> bool:
        held = self.tiles is image.tile
        self.tiles = image.tile
        return held


_counted = _LastFile()


def _read_jpeg(image: Any) -> bytes | str:
    """The file's bytes, or else what kind of file it is."""
    if type(image).__name__ != "JpegImageFile":
        return f"a {image.format} file"
    if recipes.held.size > recipes.MAX_HELD_BYTES:
        return "while many images are kept"
    if not jpeg.IS_AVAILABLE or "jpeg" in Image.DECODERS or not checks.ready("decode"):
        return "without Pillow's libjpeg-turbo"
    whole = [("jpeg", (0, 0, *image.size), 0, (image.mode, ""))]
    if image.tile != whole or image.decoderconfig not in ((), (1, 0)):
        return "a JPEG after draft()"
    file = image.fp
    on_disk = type(file) is io.BufferedReader and type(file.raw) is io.FileIO
    if not (on_disk or type(file) is io.BytesIO) or file.closed:
        return f"from a {type(file).__name__}"
    try:
        size = file.seek(0, io.SEEK_END)
        file.seek(0)
        data = file.read(size) if size <= MAX_FILE_BYTES else b""
    except OSError:
        return "a file that cannot be read"  # Pillow reads it again, and raises
    found = _kernels.inspect_jpeg(data)
    if isinstance(found, str):
        return found
    dimensions, channels, length = found
    if dimensions != image.size or channels != (1 if image.mode == "L" else 3):
        return "a JPEG after draft()"
    if not image._exclusive_fp:  # where Pillow, which reads in blocks, would leave it
        block = getattr(image, "decodermaxblock", ImageFile.MAXBLOCK)
        file.seek(min(-(-length // block) * block, size))
    return bytes(data[:length])
