"""From decoded frames to an upright uint8 tensor."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from stoker.readers.errors import CorruptData
from stoker.readers.extras import require

Allocate = Callable[[tuple[int, ...]], torch.Tensor]  # gives contiguous uint8 memory

# FFmpeg converts these straight to planes, with the very values of its packed RGB.
# It leaves the last columns unwritten, though, unless the width is a multiple of 16.
_DIRECT = ("yuv420p", "yuvj420p")
_PLANES_IN_RGB_ORDER = {"gray": (0,), "gbrp": (2, 0, 1)}


class _Orientation(NamedTuple):
    """The steps that make a frame upright, in their order."""

    transpose: bool = False
    mirror: bool = False
    upside_down: bool = False


class _Conversion(NamedTuple):
    """How frames of one size and pixel format are converted."""

    width: int
    height: int
    layout: str
    orientation: _Orientation
    shape: tuple[int, int, int]  # of the upright result


class ConvertedFrame(NamedTuple):
    """A frame in its final colours and size, still in FFmpeg's memory."""

    planes: tuple[Any, ...]
    conversion: _Conversion

    def copy_to(self, address: int) -> None:
        width, height, layout, orientation, shape = self.conversion
        order = _PLANES_IN_RGB_ORDER.get(layout)
        area = width * height
        if order and self.planes[0].line_size == width and not any(orientation):
            for channel, plane_number in enumerate(order):
                ctypes.memmove(address + channel * area, self.planes[plane_number].buffer_ptr, area)
            return
        memory = memoryview((ctypes.c_uint8 * (shape[0] * area)).from_address(address))
        for channel, target in enumerate(np.frombuffer(memory, np.uint8).reshape(shape)):
            plane = self.planes[order[channel] if order else 0]
            rows = np.frombuffer(plane, np.uint8).reshape(height, -1)
            rows = rows[::-1] if plane.line_size < 0 else rows
            source = rows[:, :width] if order else rows[:, channel : 3 * width : 3]
            source = source.T if orientation.transpose else source
            np.copyto(
                target,
                source[:: -1 if orientation.upside_down else 1, :: -1 if orientation.mirror else 1],
            )


class Converter:
    """The scaler of one video. It keeps tables between frames, so serves a thread at a time."""

    def __init__(self, size: tuple[int, int] | None, gray: bool) -> None:
        self._size = size
        self._gray = gray
        self._scaler = require("av.video.reformatter", "video").VideoReformatter()
        self._conversions: dict[tuple[Any, ...], _Conversion] = {}

    def convert(self, frame: Any) -> ConvertedFrame:
        form = frame.width, frame.height, frame.format.name, frame.rotation
        conversion = self._conversions.get(form) or self._conversions.setdefault(
            form, self._plan(frame)
        )
        return ConvertedFrame(
            self._scaler.reformat(frame, *conversion[:3], threads=1).planes, conversion
        )

    def _plan(self, frame: Any) -> _Conversion:
        orientation = _orientation_of(frame)
        height = frame.height
        width = frame.width
        if self._size is not None:
            height, width = self._size[::-1] if orientation.transpose else self._size
        unscaled = (height, width) == (frame.height, frame.width)
        is_direct = unscaled and frame.format.name in _DIRECT and not (width % 16 or height % 2)
        layout = "gray" if self._gray else "gbrp" if is_direct else "rgb24"
        sides = (width, height) if orientation.transpose else (height, width)
        return _Conversion(width, height, layout, orientation, (1 if self._gray else 3, *sides))


def _orientation_of(frame: Any) -> _Orientation:
    """From the matrix, since `frame.rotation` takes a mirror image for a half turn."""
    # Not frame.side_data, which ties the frame in a cycle.
    found = require("av.sidedata.sidedata", "video").SideDataContainer(frame)
    matrix = found.get("DISPLAYMATRIX")
    if matrix is None:
        return _Orientation()
    # A stored pixel (x, y) is shown at (a x + c y, b x + d y).
    a, b, _, c, d = struct.unpack_from("5i", bytes(matrix))
    if abs(b) + abs(c) > abs(a) + abs(d):
        return _Orientation(True, c < 0, b < 0)
    return _Orientation(False, a < 0, d < 0)


def private_memory(shape: tuple[int, ...]) -> torch.Tensor:
    return torch.empty(shape, dtype=torch.uint8, device="cpu")


def join(frames: list[ConvertedFrame], allocate: Allocate) -> torch.Tensor:
    """CHW for one picture, TCHW for more."""
    shape = frames[0].conversion.shape
    whole = (len(frames), *shape) if len(frames) > 1 else shape
    pixels = allocate(whole)
    # Not through pixels.numpy(), after which the loader could no longer tell that nothing else
    # holds this memory, and would keep every frame until the batch is full.
    address = pixels.data_ptr()
    for frame in frames:
        if frame.conversion.shape != shape:
            raise CorruptData("the video changes its size within the clip; give Video a size")
        frame.copy_to(address)
        address += shape[0] * shape[1] * shape[2]
    return pixels
