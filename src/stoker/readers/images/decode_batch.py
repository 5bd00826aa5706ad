"""JPEGs that travel as bytes and are decoded a batch at a time, by nvJPEG on a GPU.

A packet is a header, the image's name, and either a JPEG or finished pixels. It is plain bytes,
which any loader collates and leaves on the CPU, where nvJPEG wants them.
"""

from __future__ import annotations

import importlib.util
import io
import os
import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.nn.functional import interpolate

from stoker.errors import log, warn
from stoker.readers.errors import cause, reading
from stoker.readers.extras import require
from stoker.readers.images import decoding
from stoker.readers.images.batches import map_leaves
from stoker.readers.images.geometry import CropOptions, CropPlan

_MAGIC = b"stoker-image"
_HEADER = struct.Struct("<12s4d2I4?2I")
# Whole images are decoded before they are cropped, so this bounds the memory on the device.
MAX_PIXELS_AT_ONCE = 128 << 20
MAX_TRIAL_ERROR = 8  # of 255: decoders round differently

_Decoder = Callable[[list[torch.Tensor], torch.device], Any]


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
    plain = source.as_plain_jpeg()
    is_jpeg = plain is not None
    data = plain or source.render(plan).numpy().tobytes()
    title = os.fsencode(name)
    pixels = source.size[0] * source.size[1]
    return _HEADER.pack(_MAGIC, *plan.box, *plan[1:], is_jpeg, pixels, len(title)) + title + data


def _unpack(packet: bytes) -> _Packet:
    _, left, top, right, bottom, *rest, is_jpeg, pixels, length = _HEADER.unpack_from(packet)
    start = _HEADER.size + length
    data = torch.frombuffer(bytearray(memoryview(packet)[start:]), dtype=torch.uint8)
    plan = CropPlan((left, top, right, bottom), *rest)
    return _Packet(os.fsdecode(packet[_HEADER.size : start]), plan, is_jpeg, pixels, data)


def _is_packets(node: Any) -> bool:
    if not isinstance(node, list | tuple) or not node:
        return False
    return all(isinstance(item, bytes) and item.startswith(_MAGIC) for item in node)


class DecodeBatch:
    """A batch transform that turns the images of `Images(...).encoded()` into one uint8 tensor."""

    def __init__(self, device: torch.device | str | int = "cuda") -> None:
        if importlib.util.find_spec("torchcodec") is None:
            require("torchvision", "nvjpeg")
        self.device = torch.device(device)
        if self.device.type not in ("cuda", "cpu"):
            raise ValueError(f"JPEGs are decoded on a CUDA device or the CPU, not on {device!r}.")
        if self.device.type == "cuda" and not torch.cuda.is_available():
            raise RuntimeError("DecodeBatch found no CUDA device. Use Images without encoded().")
        self._decoder: _Decoder | None = None  # None after the trial: the workers' way, on the CPU
        self._is_tried = False
        self._has_warned = False

    def __call__(self, batch: Any) -> Any:
        problem = "DecodeBatch found no encoded images. Give the loader Images(...).encoded()."
        return map_leaves(batch, _is_packets, self._decode, problem)

    def _decode(self, raw: Sequence[bytes]) -> torch.Tensor:
        if not self._is_tried:
            self._decoder = self._choose_decoder()
            self._is_tried = True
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

    def _choose_decoder(self) -> _Decoder | None:
        """The first that decodes a known image rightly on the device."""
        colour = (200, 90, 30)
        file = io.BytesIO()
        require("PIL.Image", "images").new("RGB", (64, 48), colour).save(file, "JPEG")
        data = torch.frombuffer(bytearray(file.getvalue()), dtype=torch.uint8)
        expected = torch.tensor(colour, device="cpu").view(3, 1, 1).expand(3, 48, 64)
        failures = []
        for name, decoder in (
            ("TorchCodec", _by_torchcodec),
            ("torchvision", _by_torchvision),
            ("torchvision, one file at a time", _by_torchvision_singly),
        ):
            self._wait_for_queued_kernels()
            try:
                (image,) = decoder([data], self.device)
                if (image.cpu() - expected).abs().max() > MAX_TRIAL_ERROR:
                    raise RuntimeError("it gives wrong pixels")
                return decoder
            except torch.cuda.OutOfMemoryError:
                raise
            except Exception as error:  # an absent or mismatched library fails in its own way
                failures.append(f"{name}: {cause(error):.200}")
                log.info("DecodeBatch cannot use %s", failures[-1])
        warn(
            f"DecodeBatch found no working JPEG decoder for {self.device} ({'; '.join(failures)}), "
            "so it decodes on one CPU core of the training process. Use Images without encoded(), "
            "whose workers decode, or install a build of TorchCodec or torchvision with nvJPEG."
        )
        return None

    def _wait_for_queued_kernels(self) -> None:
        """nvJPEG writes on a stream of its own, into memory that the caller's stream has freed.

        Kernels that are still queued there, such as the last step's, may be using that memory.
        """
        if self.device.type == "cuda":
            torch.cuda.current_stream(self.device).synchronize()

    def _fill(self, batch: torch.Tensor, group: dict[int, _Packet]) -> None:
        if self._decoder is None:
            for row, packet in group.items():
                batch[row] = _decode_on_cpu(packet)
            return
        self._wait_for_queued_kernels()
        try:
            images = self._decoder([packet.data for packet in group.values()], self.device)
        except torch.cuda.OutOfMemoryError:
            raise
        except (RuntimeError, ValueError) as error:
            reason = cause(error)
        else:
            for (row, packet), decoded in zip(group.items(), images, strict=True):
                batch[row] = _frame(decoded, packet.plan)
            return
        # One file fails the whole call, so the group is halved until that file is alone.
        rows = list(group)
        if len(rows) > 1:
            for half in (rows[: len(rows) // 2], rows[len(rows) // 2 :]):
                self._fill(batch, {row: group[row] for row in half})
            return
        packet = group[rows[0]]
        batch[rows[0]] = _decode_on_cpu(packet)
        if not self._has_warned:
            self._has_warned = True
            warn(
                f"DecodeBatch cannot decode {packet.name} on {self.device} ({reason}), so it "
                "decodes such files on the CPU, in the training process. If there are many, use "
                "Images without encoded()."
            )


def _by_torchcodec(files: list[torch.Tensor], device: torch.device) -> Any:
    """The successor of torchvision's decoder, which is deprecated."""
    return importlib.import_module("torchcodec.decoders").decode_jpeg(
        files, mode="RGB", device=device
    )


def _by_torchvision(files: list[torch.Tensor], device: torch.device) -> Any:
    images = require("torchvision.io", "nvjpeg")
    return images.decode_jpeg(files, mode=images.ImageReadMode.RGB, device=device)


def _by_torchvision_singly(files: list[torch.Tensor], device: torch.device) -> Any:
    """For torchvision 0.19, whose decoder takes no list."""
    images = require("torchvision.io", "nvjpeg")
    return [images.decode_jpeg(file, images.ImageReadMode.RGB, device) for file in files]


def _decode_on_cpu(packet: _Packet) -> torch.Tensor:
    """As a worker would, which reads more kinds of JPEG and names a bad one."""
    with reading(packet.name):
        return decoding.ImageFile(packet.data.numpy().tobytes()).render(packet.plan)


def _frame(image: torch.Tensor, plan: CropPlan) -> torch.Tensor:
    left, top, right, bottom = map(round, plan.box)
    left = min(left, image.shape[2] - 1)
    top = min(top, image.shape[1] - 1)
    region = image[None, :, top : max(bottom, top + 1), left : max(right, left + 1)].float()
    resized: torch.Tensor = interpolate(
        region, (plan.height, plan.width), mode="bilinear", antialias=True
    )[0]
    if plan.transpose:
        resized = resized.transpose(1, 2)
    axes = [axis for axis, wanted in ((1, plan.upside_down), (2, plan.mirror)) if wanted]
    return (resized.flip(axes) if axes else resized).round_()
