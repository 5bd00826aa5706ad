"""From the bytes of an image file to an upright, cropped and resized uint8 CHW RGB tensor."""

from __future__ import annotations

import functools
import io
import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import NDArray

from stoker.readers.arguments import Size
from stoker.readers.errors import CorruptData, cause, reading
from stoker.readers.extras import require
from stoker.readers.images import jpeg
from stoker.readers.images.geometry import Box, CropOptions, CropPlan
from stoker.sample_rng import rng

if TYPE_CHECKING:
    from PIL.Image import Image

Pixels = NDArray[np.uint8]

_ORIENTATION = 0x0112


def decode_image(
    data: bytes | bytearray | memoryview,
    size: Size | None = None,
    crop: str | None = None,
    flip: bool = False,
) -> torch.Tensor:
    """Decode the bytes of an image file as `Images` does, for use in a shard reader's `decode`."""
    if not isinstance(data, bytes | bytearray | memoryview):
        raise TypeError(f"decode_image takes a file's bytes, but got {type(data).__name__}.")
    require_decoders()
    with reading("the image"):
        return decode(bytes(data), CropOptions.checked(size, crop, flip))


@functools.cache
def require_decoders() -> None:
    for module in ("PIL.Image", "simplejpeg", "cykooz_resizer"):
        require(module, "images")


def decode(data: bytes, options: CropOptions) -> torch.Tensor:
    source = ImageFile(data)
    return source.render(source.plan(options))


class ImageFile:
    """An image file. Of an ordinary JPEG only the header is read until it is rendered."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        self._header = jpeg.read_header(data)
        self._image: Image | None = None
        self._orientation = 1
        if self._header is None or self._header.metadata:
            self._image = self._open()
            with suppress(Exception):  # the pixels are none the worse for broken metadata
                self._orientation = int(self._image.getexif().get(_ORIENTATION, 1))
        self.size = self._header.size if self._header else self._opened().size
        _check_size(*self.size)

    def as_plain_jpeg(self) -> bytes | None:
        """The file for another decoder, with no orientation. None unless it is an ordinary JPEG."""
        if self._header is None or not self._data.endswith(jpeg.END):
            return None
        return jpeg.without_metadata(self._data, self._header)

    def plan(self, options: CropOptions) -> CropPlan:
        """Chooses the crop and the flip, with the sample's RNG."""
        return options.plan(self.size, self._orientation, rng() if options.is_random else None)

    def render(self, plan: CropPlan) -> torch.Tensor:
        pixels = None
        factor = 1
        x = y = 0  # where `pixels` begin
        if self._header and not _pillow("ImageFile").LOAD_TRUNCATED_IMAGES:
            factor = jpeg.reduction(plan.shrinkage, self.size)
            if found := jpeg.decode_region(self._data, self._header, factor, plan.box):
                pixels, x, y = found
            else:
                pixels = jpeg.decode(self._data, self._header, factor, math.ceil(plan.box[3]))
        if pixels is None:
            with _as_corrupt_data():
                pixels = _rgb(self._opened())
                factor = 1
        left, top, right, bottom = plan.box
        box = left / factor - x, top / factor - y, right / factor - x, bottom / factor - y
        pixels = _resize(pixels, box, plan.width, plan.height)
        planes = pixels.transpose(2, 1, 0) if plan.transpose else pixels.transpose(2, 0, 1)
        planes = planes[:, :: -1 if plan.upside_down else 1, :: -1 if plan.mirror else 1]
        # Memory of torch's own lets the loader move it straight into the batch.
        result = torch.empty(planes.shape, dtype=torch.uint8, device="cpu")
        np.copyto(result.numpy(), planes)
        return result

    def _opened(self) -> Image:
        return self._open() if self._image is None else self._image

    def _open(self) -> Image:
        image = _identify(self._data)
        with _as_corrupt_data():
            if image.format == "PNG":
                # Decoding alone checks no checksum.
                image.verify()
                image = _identify(self._data)
            if self._header is None:
                # Some formats keep the orientation after the pixels; some apply it as they load.
                image.load()
        return image


@functools.cache
def _pillow(module: str) -> Any:
    return require(f"PIL.{module}", "images")


def _identify(data: bytes) -> Image:
    from PIL import Image, UnidentifiedImageError

    if not data:
        raise CorruptData("the file is empty")
    try:
        image = Image.open(io.BytesIO(data))
    except UnidentifiedImageError:
        raise CorruptData(f"it is corrupt or no image; it starts with {data[:16]!r}") from None
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        raise _too_large(cause(error).partition(" exceeds")[0].lower()) from None
    except Exception as error:
        raise CorruptData(f"the image is truncated or corrupt ({cause(error)})") from error
    _check_size(*image.size)
    return image


def _check_size(width: int, height: int) -> None:
    if width * height > (_pillow("Image").MAX_IMAGE_PIXELS or math.inf):
        raise _too_large(f"its size, {width}x{height},")


def _too_large(size: str) -> CorruptData:
    return CorruptData(
        f"{size} is past the limit of {_pillow('Image').MAX_IMAGE_PIXELS:,} pixels. "
        "If you trust the file, raise PIL.Image.MAX_IMAGE_PIXELS"
    )


@contextmanager
def _as_corrupt_data() -> Iterator[None]:
    """Pillow's plugins raise nearly every type of exception on bad bytes."""
    try:
        yield
    except (MemoryError, CorruptData):
        raise
    except Exception as error:
        raise CorruptData(f"the image is truncated or corrupt ({cause(error)})") from error


def _rgb(image: Image) -> Pixels:
    if image.mode.startswith(("I", "F")):
        # Pillow's own conversion clips these at 255.
        values: Any = np.asarray(image)
        if image.mode == "F":
            values = np.nan_to_num(values)
            values = np.rint(values * 255 if values.max() <= 1 else values)
        else:
            values = values >> 8
        grey = values.clip(0, 255).astype(np.uint8)
        return np.broadcast_to(grey[..., None], (*grey.shape, 3))
    # Alpha is dropped in any case, and Pillow warns of a palette's.
    image.info.pop("transparency", None)
    return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))


def _resize(pixels: Pixels, box: Box, width: int, height: int) -> Pixels:
    """Pillow's antialiased bilinear filter in SIMD. At a reduced scale, a box cuts pixels."""
    import cykooz_resizer as resizer

    left, top, right, bottom = box
    x = int(left)
    y = int(top)
    pixels = pixels[y : math.ceil(bottom), x : math.ceil(right)]
    rows, columns, _ = pixels.shape
    if (right - left, bottom - top) == (columns, rows) == (width, height):
        return pixels
    left = left - x
    top = top - y
    kind = resizer.PixelType.U8x3
    target = resizer.ImageData(width, height, kind)
    options = resizer.ResizeOptions(
        resize_alg=resizer.ResizeAlg.convolution(resizer.FilterType.bilinear),
        crop_box=resizer.CropBox(
            left, top, min(right - x, columns) - left, min(bottom - y, rows) - top
        ),
    )
    source = resizer.ImageData(columns, rows, kind, pixels.tobytes())
    resizer.Resizer().resize(source, target, options)
    return np.frombuffer(target.get_buffer(), np.uint8).reshape(height, width, 3)
