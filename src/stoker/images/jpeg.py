"""Regions of JPEG files, by the libjpeg-turbo that Pillow has loaded."""

from __future__ import annotations

import re
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from stoker.images import _kernels

Box = tuple[int, int, int, int]

# Older versions skip rows wrongly. Newer ones keep their own entropy decoder, since standing in
# for it relies on an internal structure.
MIN_LIBJPEG = (2, 1)
MAX_KNOWN_LIBJPEG = (3, 2)


def _bind() -> bool:
    core = vars(Image)["core"]
    version = getattr(core, "libjpeg_turbo_version", None) or "0.0"
    release = tuple(map(int, re.findall(r"\d+", version)[:2]))
    library = getattr(core, "__file__", "")
    return release >= MIN_LIBJPEG and _kernels.bind_libjpeg(library, release <= MAX_KNOWN_LIBJPEG)


IS_AVAILABLE = _bind()


def decode_region(
    data: bytes, dtype: Any, width: int, box: Box, reduction: int = 1, checks_end: bool = False
) -> NDArray[Any] | None:
    """The pixels that a whole decode has in `box`, or None if the file is damaged up to there."""
    left, top, right, bottom = box
    # Chroma is interpolated from its neighbors, so the region needs a margin. libjpeg starts at a
    # block's edge, and interpolates in another way if the region is very narrow.
    start = max(min(left - 2, width - 32), 0) // 16 * 16
    stop = min(max(right + 2, start + 32), width)
    # Into an aligned row libjpeg would write past the cache, which the next step then misses.
    padded = np.empty((bottom - top, (stop - start) // 16 * 16 + 32), dtype)
    region = padded[:, 1 : 1 + stop - start]
    if not _kernels.decode_jpeg(data, region, start, top, reduction, checks_end):
        return None
    return region[:, left - start : right - start]


def decode_rgb(data: bytes, box: Box, reduction: int) -> NDArray[np.uint8] | None:
    found = _kernels.inspect_jpeg(data)
    if isinstance(found, str) or found[1] != 3:
        return None
    width = -(-found[0][0] // reduction)
    region = decode_region(data, np.uint32, width, box, reduction, checks_end=True)
    if region is None:
        return None
    return np.frombuffer(_kernels.to_bytes(region), np.uint8).reshape(*region.shape, 3)
