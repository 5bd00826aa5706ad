"""From decoded frames to an upright uint8 tensor."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from stoker.readers.extras import require
from stoker.readers.faults import Damaged

Allocate = Callable[[tuple[int, ...]], torch.Tensor]  # gives contiguous uint8 memory

# FFmpeg converts these straight to planes, with the very values of its packed RGB.
# It leaves the last columns unwritten, though, unless the width is a multiple of 16.
_DIRECT = ("yuv420p", "yuvj420p")
_PLANES_IN_RGB_ORDER = {"gray": (0,), "gbrp": (2, 0, 1)}


class _Turn(NamedTuple):
    """What makes a frame upright, in this order."""

    transpose: bool = False
    mirror: bool = False
    upside_down: bool = False


class _Recipe(NamedTuple):
    width: int
    height: int
    layout: str
    turn: _Turn
    shape: tuple[int, int, int]  # of the upright result


class Picture(NamedTuple):
    """A frame in its final colours and size, still in FFmpeg's memory."""

    planes: tuple[Any, ...]
    recipe: _Recipe

    def copy_to(self, address: int) -> None:
        width, height, layout, turn, shape = self.recipe
        order, area = _PLANES_IN_RGB_ORDER.get(layout), width * height
        if order and self.planes[0].line_size == width and not any(turn):
            for channel, place in enumerate(order):
                ctypes.memmove(address + channel * area, self.planes[place].buffer_ptr, area)
            return
        memory = memoryview((ctypes.c_uint8 * (shape[0] * area)).from_address(address))
        for channel, target in enumerate(np.frombuffer(memory, np.uint8).reshape(shape)):
            plane = self.planes[order[channel] if order else 0]
            rows = np.frombuffer(plane, np.uint8).reshape(height, -1)
            rows = rows[::-1] if plane.line_size < 0 else rows
            source = rows[:, :width] if order else rows[:, channel : 3 * width : 3]
            source = source.T if turn.transpose else source
            np.copyto(target, source[:: -1 if turn.upside_down else 1, :: -1 if turn.mirror else 1])


class Converter:
    """For one video. It keeps the scaler's tables between frames, so serves a thread at a time."""

    def __init__(self, size: tuple[int, int] | None, gray: bool) -> None:
        self._size, self._gray = size, gray
        self._scaler = require("av.video.reformatter", "video").VideoReformatter()
        self._recipes: dict[tuple[Any, ...], _Recipe] = {}

    def convert(self, frame: Any) -> Picture:
        form = frame.width, frame.height, frame.format.name, frame.rotation
        recipe = self._recipes.get(form) or self._recipes.setdefault(form, self._plan(frame))
        return Picture(self._scaler.reformat(frame, *recipe[:3], threads=1).planes, recipe)

    def _plan(self, frame: Any) -> _Recipe:
        turn = _turn_of(frame)
        height, width = frame.height, frame.width
        if self._size is not None:
            height, width = self._size[::-1] if turn.transpose else self._size
        unscaled = (height, width) == (frame.height, frame.width)
        is_direct = unscaled and frame.format.name in _DIRECT and not (width % 16 or height % 2)
        layout = "gray" if self._gray else "gbrp" if is_direct else "rgb24"
        sides = (width, height) if turn.transpose else (height, width)
        return _Recipe(width, height, layout, turn, (1 if self._gray else 3, *sides))


def _turn_of(frame: Any) -> _Turn:
    """From the matrix, since `frame.rotation` takes a mirror image for a half turn."""
    # Not frame.side_data, which ties the frame in a cycle.
    found = require("av.sidedata.sidedata", "video").SideDataContainer(frame)
    matrix = found.get("DISPLAYMATRIX")
    if matrix is None:
        return _Turn()
    # A stored pixel (x, y) is shown at (a x + c y, b x + d y).
    a, b, _, c, d = struct.unpack_from("5i", bytes(matrix))
    if abs(b) + abs(c) > abs(a) + abs(d):
        return _Turn(True, c < 0, b < 0)
    return _Turn(False, a < 0, d < 0)


def private_memory(shape: tuple[int, ...]) -> torch.Tensor:
    return torch.empty(shape, dtype=torch.uint8, device="cpu")


def join(pictures: list[Picture], allocate: Allocate) -> torch.Tensor:
    """CHW for one picture, TCHW for more."""
    shape = pictures[0].recipe.shape
    whole = (len(pictures), *shape) if len(pictures) > 1 else shape
    pixels = allocate(whole)
    # Not through pixels.numpy(), after which the loader could no longer tell that nothing else
    # holds this memory, and would keep every frame until the batch is full.
    address = pixels.data_ptr()
    for picture in pictures:
        if picture.recipe.shape != shape:
            raise Damaged("the video changes its size within the clip; give Video a size")
        picture.copy_to(address)
        address += shape[0] * shape[1] * shape[2]
    return pixels
