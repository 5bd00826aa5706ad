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

from stoker.readers import jpeg
from stoker.readers.extras import require
from stoker.readers.faults import Damaged, cause, reading
from stoker.readers.image_geometry import Box, Framing, Plan, Size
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
        return decode(bytes(data), Framing.checked(size, crop, flip))


@functools.cache
def require_decoders() -> None:
    for module in ("PIL.Image", "simplejpeg", "cykooz_resizer"):
        require(module, "images")


def decode(data: bytes, framing: Framing) -> torch.Tensor:
    image, plan = prepare(data, framing)
    return render(data, image, plan)


def prepare(data: bytes, framing: Framing) -> tuple[Image, Plan]:
    """Reads only the header, where the format allows, and makes the sample's random draws."""
    image = open_image(data)
    with _as_damage():
        if image.format == "PNG":
            # Decoding alone checks no checksum.
            image.verify()
            image = open_image(data)
        if not is_plain_jpeg(image):
            # Some formats keep the orientation after the pixels, and some apply it as they load.
            image.load()
    orientation = 1
    with suppress(Exception):  # the pixels are none the worse for broken metadata
        orientation = int(image.getexif().get(_ORIENTATION, 1))
    return image, framing.plan(image.size, orientation, rng() if framing.is_random else None)


def open_image(data: bytes) -> Image:
    from PIL import Image, UnidentifiedImageError

    if not data:
        raise Damaged("the file is empty")
    try:
        image = Image.open(io.BytesIO(data))
    except UnidentifiedImageError:
        raise Damaged(f"it is corrupt or no image; it starts with {data[:16]!r}") from None
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        raise _too_large(cause(error).partition(" exceeds")[0].lower()) from None
    except Exception as error:
        raise Damaged(f"the image is truncated or corrupt ({cause(error)})") from error
    if image.width * image.height > (Image.MAX_IMAGE_PIXELS or math.inf):
        raise _too_large(f"its size, {image.width}x{image.height},")
    return image


def _too_large(size: str) -> Damaged:
    from PIL import Image

    return Damaged(
        f"{size} is past the limit of {Image.MAX_IMAGE_PIXELS:,} pixels. "
        "If you trust the file, raise PIL.Image.MAX_IMAGE_PIXELS"
    )


def is_plain_jpeg(image: Image) -> bool:
    return image.format in ("JPEG", "MPO") and image.mode in ("RGB", "L")


def render(data: bytes, image: Image, plan: Plan) -> torch.Tensor:
    from PIL import ImageFile

    pixels, factor = None, 1
    if is_plain_jpeg(image) and not ImageFile.LOAD_TRUNCATED_IMAGES:
        factor = jpeg.reduction(plan.shrinkage, image.size)
        pixels = jpeg.decode(data, image.size, factor, math.ceil(plan.box[3]))
    if pixels is None:
        with _as_damage():
            pixels, factor = _rgb(image), 1
    left, top, right, bottom = (edge / factor for edge in plan.box)
    pixels = _resize(pixels, (left, top, right, bottom), plan.width, plan.height)
    planes = pixels.transpose(2, 1, 0) if plan.transpose else pixels.transpose(2, 0, 1)
    planes = planes[:, :: -1 if plan.upside_down else 1, :: -1 if plan.mirror else 1]
    # Memory of torch's own lets the loader move it straight into the batch.
    result = torch.empty(planes.shape, dtype=torch.uint8, device="cpu")
    np.copyto(result.numpy(), planes)
    return result


@contextmanager
def _as_damage() -> Iterator[None]:
    """Pillow's plugins raise nearly every type of exception on bad bytes."""
    try:
        yield
    except (MemoryError, Damaged):
        raise
    except Exception as error:
        raise Damaged(f"the image is truncated or corrupt ({cause(error)})") from error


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
    x, y = int(left), int(top)
    pixels = pixels[y : math.ceil(bottom), x : math.ceil(right)]
    rows, columns, _ = pixels.shape
    if (right - left, bottom - top) == (columns, rows) == (width, height):
        return pixels
    left, top = left - x, top - y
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
