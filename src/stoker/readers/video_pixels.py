"""From a decoded frame to upright uint8 planes."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.readers.extras import require

Planes = list[NDArray[np.uint8]]

# FFmpeg converts these straight to planes, with the very values of its packed RGB.
# It leaves the last columns unwritten, though, unless the width is a multiple of 16.
_DIRECT = ("yuv420p", "yuvj420p")


class Converter:
    """Keeps the scaler's tables between frames, so it serves one thread at a time."""

    def __init__(self, size: tuple[int, int] | None, gray: bool) -> None:
        self._size, self._gray = size, gray
        self._scaler = require("av.video.reformatter", "video").VideoReformatter()

    def planes(self, frame: Any) -> Planes:
        turns = round(frame.rotation / 90) % 4
        height, width = frame.height, frame.width
        if self._size is not None:
            height, width = self._size[::-1] if turns % 2 else self._size
        unscaled = (height, width) == (frame.height, frame.width)
        is_direct = unscaled and frame.format.name in _DIRECT and not (width % 16 or height % 2)
        layout = "gray" if self._gray else "gbrp" if is_direct else "rgb24"
        converted = self._scaler.reformat(frame, width, height, layout, threads=1)
        planes = [
            np.frombuffer(plane, np.uint8, height * plane.line_size).reshape(height, -1)
            for plane in converted.planes
        ]
        if layout == "rgb24":
            planes = [planes[0][:, channel : 3 * width : 3] for channel in range(3)]
        else:
            planes = [planes[place][:, :width] for place in ((0,) if self._gray else (2, 0, 1))]
        return [np.rot90(plane, turns) for plane in planes] if turns else planes
