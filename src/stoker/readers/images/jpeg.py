"""JPEGs through libjpeg-turbo, at a reduced scale and no further down than needed."""

from __future__ import annotations

import math
import re
import struct
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stoker import images
from stoker.readers.errors import CorruptData
from stoker.readers.images.geometry import Box

END = b"\xff\xd9"
_SEQUENTIAL_FRAMES = (0xC0, 0xC1)
_PROGRESSIVE_FRAME = 0xC2
_METADATA = 0xE1
_COMMENT = 0xFE
_START_OF_SCAN = 0xDA
_BLOCK_ROWS = 16
MIN_REDUCED_SIDE = 16

# libjpeg only warns of these, and fills what it lost with grey.
_DAMAGE = re.compile(r"premature end|bad huffman|bad arithmetic|instead of RST", re.IGNORECASE)
_EXTRA_BYTES = re.compile(r"(\d+) extraneous bytes before marker 0x(d[0-79])")
MAX_HARMLESS_EXTRA_BYTES = 32  # bytes


class Header(NamedTuple):
    """What is known of a JPEG before it is decoded."""

    size: tuple[int, int]
    height_offset: int | None  # None if the rows do not come in order
    metadata: tuple[int, ...]  # the offsets of EXIF and XMP, which may hold an orientation


def read_header(data: bytes) -> Header | None:
    """None for all but ordinary 8-bit grey and colour JPEGs. It is much cheaper than Pillow's.

    Segments are walked, not searched, because a thumbnail has a frame header too.
    """
    offset = 2
    frame = 0
    metadata: tuple[int, ...] = ()
    while data.startswith(b"\xff\xd8") and offset + 10 < len(data) and data[offset] == 0xFF:
        marker = data[offset + 1]
        if marker == _START_OF_SCAN and frame:
            bits, height, width, channels = struct.unpack_from(">BHHB", data, frame + 4)
            if bits != 8 or channels not in (1, 3) or not width * height:
                break
            in_order = data[frame + 1] in _SEQUENTIAL_FRAMES
            return Header((width, height), frame + 5 if in_order else None, metadata)
        if marker in _SEQUENTIAL_FRAMES or marker == _PROGRESSIVE_FRAME:
            frame = offset
        if marker == _METADATA:
            metadata += (offset,)
        offset += 1 if marker == 0xFF else 2 + (data[offset + 2] << 8 | data[offset + 3])
    return None


def without_metadata(data: bytes, header: Header) -> bytes:
    """The file with its metadata marked as comments, so that no decoder applies an orientation."""
    changed = bytearray(data)
    for offset in header.metadata:
        changed[offset + 1] = _COMMENT
    return bytes(changed)


def reduction(shrinkage: float, stored: tuple[int, int]) -> int:
    """The scales between these have no SIMD code, and are slower than the full one."""
    max_factor = min(shrinkage, min(stored) / MIN_REDUCED_SIDE)
    return next((factor for factor in (8, 4, 2) if factor <= max_factor), 1)


def decode_region(
    data: bytes, header: Header, factor: int, box: Box
) -> tuple[NDArray[np.uint8], int, int] | None:
    """What `decode` gives round `box`, sooner, and its origin. None leaves the file to `decode`."""
    width, height = (-(-side // factor) for side in header.size)
    left = int(box[0] / factor)
    top = int(box[1] / factor)
    right = min(math.ceil(box[2] / factor), width)
    bottom = math.ceil(box[3] / factor)
    if _rows_to_decode(math.ceil(box[3]), factor) >= header.size[1]:
        bottom = height  # overwritten bytes may show only at the end
    pixels = images.decode_rgb(data, (left, top, right, bottom), factor)
    return None if pixels is None else (pixels, left, top)


def _rows_to_decode(rows: int, factor: int) -> int:
    """With spare rows, since chroma is interpolated from the row below."""
    return -(-(rows + 2 * factor) // _BLOCK_ROWS) * _BLOCK_ROWS


def decode(data: bytes, header: Header, factor: int, rows: int) -> NDArray[np.uint8] | None:
    """HWC RGB pixels of at least the first `rows` stored rows. None leaves the file to Pillow."""
    width, height = header.size
    offset = header.height_offset
    rows = _rows_to_decode(rows, factor)
    if offset is not None and rows < height and data.endswith(END):
        # libjpeg-turbo's bindings have no cropping, but it stops at the height in the header.
        shorter = bytearray(data)
        shorter[offset : offset + 2] = rows.to_bytes(2, "big")
        pixels, warning = _run(shorter, width, rows, factor)
        if not warning or _EXTRA_BYTES.search(warning):
            return pixels
    pixels, warning = _run(data, width, height, factor)
    if not warning:
        return pixels
    if _DAMAGE.search(warning) or _ends_too_early(data, warning):
        raise CorruptData(f"the JPEG is truncated or corrupt ({warning})")
    return None


def _run(data: Any, width: int, height: int, factor: int) -> tuple[NDArray[np.uint8], str]:
    """The pixels are written even if libjpeg warns. It reports only its first warning."""
    import simplejpeg

    width = -(-width // factor)
    height = -(-height // factor)
    pixels = np.empty((height, width, 3), np.uint8)
    scale = {"min_width": width, "min_height": height} if factor > 1 else {}
    try:
        # Alone first, so that a warning about the header is not taken for one about the end.
        if simplejpeg.decode_jpeg_header(data, **scale)[:2] != (height, width):
            return pixels, "unexpected size"
    except (ValueError, KeyError):
        return pixels, "unusual header"
    try:
        simplejpeg.decode_jpeg(data, buffer=pixels, **scale)
    except ValueError as error:
        return pixels, str(error)
    return pixels, ""


def _ends_too_early(data: bytes, warning: str) -> bool:
    """Whether the picture was complete with real data unread, as after overwritten bytes."""
    found = _EXTRA_BYTES.search(warning)
    if found is None or found[2] != "d9" or int(found[1]) <= MAX_HARMLESS_EXTRA_BYTES:
        return False
    end = data.rfind(END)
    is_padding = len(set(data[end - MAX_HARMLESS_EXTRA_BYTES : end])) == 1
    return not is_padding
