"""ToTensor's scaling and Normalize in one batch transform."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from stoker.readers.images.batches import map_leaves

MAX_VALUES_AT_ONCE = 1 << 16


class Normalize:
    """A batch transform that turns uint8 images into (pixels / 255 - mean) / std, on their device.

    Images are the uint8 tensors whose third dimension from the end has a channel for each value
    of `mean`, be they NCHW or NTCHW. Everything else is passed on. The defaults are ImageNet's.
    """

    def __init__(
        self,
        mean: float | Sequence[float] = (0.485, 0.456, 0.406),
        std: float | Sequence[float] = (0.229, 0.224, 0.225),
        dtype: torch.dtype = torch.float32,
    ) -> None:
        means, stds = (torch.as_tensor(x, dtype=torch.float64).view(-1, 1, 1) for x in (mean, std))
        if len(means) != len(stds) and 1 not in (len(means), len(stds)):
            raise ValueError(f"mean has {len(means)} values, but std has {len(stds)}.")
        if not (stds > 0).all():
            raise ValueError(f"std must be above 0, but it is {std!r}.")
        if not dtype.is_floating_point:
            raise ValueError(f"dtype must be a floating-point type, but it is {dtype}.")
        self._scale = 1 / (255 * stds)
        self._shift = -means / stds
        self._dtype = dtype
        self._on_device: dict[torch.device, tuple[torch.Tensor, torch.Tensor]] = {}

    def __call__(self, batch: Any) -> Any:
        return map_leaves(
            batch,
            self._is_images,
            self._normalize,
            f"Normalize found no uint8 images with {len(self._shift)} channels in the batch. For "
            "grey images give one mean and std; if a transform has made them floats, remove it.",
        )

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_on_device": {}}

    def _is_images(self, chunk: Any) -> bool:
        if not isinstance(chunk, torch.Tensor) or chunk.dtype != torch.uint8 or chunk.ndim < 3:
            return False
        return chunk.shape[-3] in ((1, 3) if len(self._shift) == 1 else (len(self._shift),))

    def _normalize(self, images: torch.Tensor) -> torch.Tensor:
        # Half precision is reached last, so that it rounds only once.
        exact = torch.promote_types(self._dtype, torch.float32)
        if images.device not in self._on_device:
            on_device = self._scale.to(images.device, exact), self._shift.to(images.device, exact)
            self._on_device[images.device] = on_device
        scale, shift = self._on_device[images.device]
        if images.is_cpu and exact == torch.float32 and images.is_contiguous():
            return _on_cpu(images, scale, shift).to(self._dtype)
        return images.to(exact).mul_(scale).add_(shift).to(self._dtype)


def _on_cpu(images: torch.Tensor, scale: torch.Tensor, shift: torch.Tensor) -> torch.Tensor:
    """A chunk at a time, while it is in the cache, and with no threads to compete with workers."""
    pixels = images.numpy().reshape(math.prod(images.shape[:-3]), *images.shape[-3:])
    # numpy asks for huge pages, and torch does not: faults would cost more than the arithmetic.
    floats = np.empty(pixels.shape, np.float32)
    step = max(1, MAX_VALUES_AT_ONCE // max(1, math.prod(pixels.shape[1:])))
    for start in range(0, len(pixels), step):
        chunk = floats[start : start + step]
        np.copyto(chunk, pixels[start : start + step])
        chunk *= scale.numpy()
        chunk += shift.numpy()
    return torch.from_numpy(floats).view(images.shape)
