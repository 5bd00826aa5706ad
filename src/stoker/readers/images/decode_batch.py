"""JPEGs that travel as bytes and are decoded a batch at a time, by nvJPEG on a GPU.

A packet is a header, the image's name, and either a JPEG or finished pixels. It is plain bytes,
which any loader collates and leaves on the CPU, where nvJPEG wants them.
"""

from __future__ import annotations

import os
import struct
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.nn.functional import interpolate

from stoker.readers.errors import reading
from stoker.readers.extras import require
from stoker.readers.images import decoding, jpeg
from stoker.readers.images.batches import map_leaves
from stoker.readers.images.geometry import CropOptions, CropPlan

_MAGIC = b"stoker-image"
_HEADER = struct.Struct("<12s4d2I4?2I")
# Whole images are decoded before they are cropped, so this bounds the memory on the device.
MAX_PIXELS_AT_ONCE = 128 << 20


class _Packet(NamedTuple):
    """One image of a batch, unpacked."""

    name: str
    plan: CropPlan
    is_jpeg: bool
    pixels: int
    data: torch.Tensor


def pack(data: bytes, options: CropOptions, name: str) -> bytes:
    """Whatever is unusual is decoded here in the worker, where its errors obey `on_error`."""
    source = decoding.ImageFile(data)
    plan = source.plan(options)
    is_jpeg = source.is_plain_jpeg and data.endswith(jpeg.END)
    if not is_jpeg:
        data = source.render(plan).numpy().tobytes()
    title = os.fsencode(name)
    pixels = source.size[0] * source.size[1]
    return _HEADER.pack(_MAGIC, *plan.box, *plan[1:], is_jpeg, pixels, len(title)) + title + data


def _unpack(packet: bytes) -> _Packet:
    _, left, top, right, bottom, *rest, is_jpeg, pixels, length = _HEADER.unpack_from(packet)
    start = _HEADER.size + length
    data = torch.frombuffer(bytearray(memoryview(packet)[start:]), dtype=torch.uint8)
    plan = CropPlan((left, top, right, bottom), *rest)
    return _Packet(os.fsdecode(packet[_HEADER.size : start]), plan, is_jpeg, pixels, data)


def _is_packets(part: Any) -> bool:
    if not isinstance(part, list | tuple) or not part:
        return False
    return all(isinstance(item, bytes) and item.startswith(_MAGIC) for item in part)


class DecodeBatch:
    """A batch transform that turns the images of `Images(...).encoded()` into one uint8 tensor."""

    def __init__(self, device: torch.device | str | int = "cuda") -> None:
        require("torchvision", "nvjpeg")
        self.device = torch.device(device)
        if self.device.type not in ("cuda", "cpu"):
            raise ValueError(f"JPEGs are decoded on a CUDA device or the CPU, not on {device!r}.")
        if self.device.type == "cuda" and not torch.cuda.is_available():
            raise RuntimeError("DecodeBatch found no CUDA device. Use Images without encoded().")

    def __call__(self, batch: Any) -> Any:
        problem = "DecodeBatch found no encoded images. Give the loader Images(...).encoded()."
        return map_leaves(batch, _is_packets, self._decode, problem)

    def _decode(self, raw: Sequence[bytes]) -> torch.Tensor:
        packets = list(map(_unpack, raw))
        plan = packets[0].plan
        sides = (plan.width, plan.height) if plan.transpose else (plan.height, plan.width)
        batch = torch.empty((len(packets), 3, *sides), dtype=torch.uint8, device=self.device)
        group: dict[int, _Packet] = {}
        pixels = 0
        for row, packet in enumerate(packets):
            if not packet.is_jpeg:
                batch[row] = packet.data.view(3, *sides)
                continue
            group[row] = packet
            pixels += packet.pixels
            if pixels >= MAX_PIXELS_AT_ONCE:
                self._fill(batch, group)
                group = {}
                pixels = 0
        if group:
            self._fill(batch, group)
        return batch

    def _fill(self, batch: torch.Tensor, group: dict[int, _Packet]) -> None:
        try:
            images = self._decode_jpegs([packet.data for packet in group.values()])
        except torch.cuda.OutOfMemoryError:
            raise
        except RuntimeError:
            # One file fails the whole call. The CPU reads more kinds, and names a bad one.
            for row, packet in group.items():
                data = packet.data.numpy().tobytes()
                with reading(packet.name):
                    batch[row] = decoding.ImageFile(data).render(packet.plan)
            return
        for (row, packet), decoded in zip(group.items(), images, strict=True):
            batch[row] = _frame(decoded, packet.plan)

    def _decode_jpegs(self, files: list[torch.Tensor]) -> Any:
        io = require("torchvision.io", "nvjpeg")
        with warnings.catch_warnings():
            # Nothing that the user can act on.
            warnings.filterwarnings("ignore", "The image decoding", DeprecationWarning)
            return io.decode_jpeg(files, mode=io.ImageReadMode.RGB, device=self.device)


def _frame(image: torch.Tensor, plan: CropPlan) -> torch.Tensor:
    left, top, right, bottom = map(round, plan.box)
    left, top = min(left, image.shape[2] - 1), min(top, image.shape[1] - 1)
    region = image[None, :, top : max(bottom, top + 1), left : max(right, left + 1)].float()
    resized: torch.Tensor = interpolate(
        region, (plan.height, plan.width), mode="bilinear", antialias=True
    )[0]
    if plan.transpose:
        resized = resized.transpose(1, 2)
    axes = [axis for axis, wanted in ((1, plan.upside_down), (2, plan.mirror)) if wanted]
    return (resized.flip(axes) if axes else resized).round_()
