"""JPEGs through libjpeg-turbo, at a reduced scale and no further down than needed."""

from __future__ import annotations

import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.readers.faults import Damaged

END = b"\xff\xd9"
_SEQUENTIAL_FRAMES = (0xC0, 0xC1)
_START_OF_SCAN = 0xDA
_BLOCK_ROWS = 16
_LEAST_SIDE_REDUCED = 16

# libjpeg only warns of these, and fills what it lost with grey.
_DAMAGE = re.compile(r"premature end|bad huffman|bad arithmetic|instead of RST", re.IGNORECASE)
_LEFT_OVER = re.compile(r"(\d+) extraneous bytes before marker 0x(d[0-79])")
_HARMLESS_LEFT_OVER = 32


def reduction(shrinkage: float, stored: tuple[int, int]) -> int:
    """The scales between these have no SIMD code, and are slower than the full one."""
    most = min(shrinkage, min(stored) / _LEAST_SIDE_REDUCED)
    return next((factor for factor in (8, 4, 2) if factor <= most), 1)


def decode(
    data: bytes, stored: tuple[int, int], factor: int, rows: int
) -> NDArray[np.uint8] | None:
    """HWC RGB pixels of at least the first `rows` stored rows. None leaves the file to Pillow."""
    width, height = stored
    # A spare block, since chroma is interpolated from the row below.
    rows = (rows // _BLOCK_ROWS + 2) * _BLOCK_ROWS
    place = _place_of_height(data) if rows < height and data.endswith(END) else None
    if place is not None:
        # libjpeg-turbo's bindings have no cropping, but it stops at the height that it is told.
        shorter = bytearray(data)
        shorter[place : place + 2] = rows.to_bytes(2, "big")
        pixels, complaint = _run(shorter, width, rows, factor)
        if not complaint or _LEFT_OVER.search(complaint):
            return pixels
    pixels, complaint = _run(data, width, height, factor)
    if not complaint:
        return pixels
    if _DAMAGE.search(complaint) or _ends_too_early(data, complaint):
        raise Damaged(f"the JPEG is truncated or corrupt ({complaint})")
    return None


def _run(data: Any, width: int, height: int, factor: int) -> tuple[NDArray[np.uint8], str]:
    """The pixels are written even if libjpeg complains. Only its first complaint is told."""
    import simplejpeg

    width, height = -(-width // factor), -(-height // factor)
    pixels = np.empty((height, width, 3), np.uint8)
    least = {"min_width": width, "min_height": height} if factor > 1 else {}
    try:
        # Alone first, so that a complaint about the header is not taken for one about the end.
        if simplejpeg.decode_jpeg_header(data, **least)[:2] != (height, width):
            return pixels, "unexpected size"
    except (ValueError, KeyError):
        return pixels, "unusual header"
    try:
        simplejpeg.decode_jpeg(data, buffer=pixels, **least)
    except ValueError as error:
        return pixels, str(error)
    return pixels, ""


def _ends_too_early(data: bytes, complaint: str) -> bool:
    """Whether the picture was complete with real data unread, as after overwritten bytes."""
    found = _LEFT_OVER.search(complaint)
    if found is None or found[2] != "d9" or int(found[1]) <= _HARMLESS_LEFT_OVER:
        return False
    end = data.rfind(END)
    is_padding = len(set(data[end - _HARMLESS_LEFT_OVER : end])) == 1
    return not is_padding


def _place_of_height(data: bytes) -> int | None:
    """Segments are walked, not searched, because a thumbnail has a frame header too."""
    place = 2
    while place + 9 < len(data) and data[place] == 0xFF and data[place + 1] != _START_OF_SCAN:
        if data[place + 1] in _SEQUENTIAL_FRAMES:
            return place + 5
        place += 2 + int.from_bytes(data[place + 2 : place + 4], "big")
    return None
