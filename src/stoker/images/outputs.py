"""How an image's tensor gets into the batch: at best it is made in a row that is lent to it."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from typing import Any

import torch

from stoker.images.counts import thread

Shape = tuple[int, ...]
# Given a shape, strides and a dtype: a row of the batch, or None if its rows are not like that.
Lender = Callable[[Shape, Shape, torch.dtype], "torch.Tensor | None"]

_CPU = torch.device("cpu")


class _Sample:
    """The image tensors of the sample that a thread is loading."""

    def __init__(self) -> None:
        self.lender: Lender | None = None
        self.made = 0
        self.made_before = 0  # by the previous sample
        self.last_address = 0


class _ThreadState(threading.local):
    """What a thread knows of the sample that it is loading."""

    def __init__(self) -> None:
        self.sample = _Sample()


_thread = _ThreadState()


def offer(lender: Lender | None) -> None:
    """Begins a sample in this thread. Its last tensor is asked of `lender`.

    Which one is the last is guessed from the sample before.
    """
    sample = _thread.sample
    sample.lender = lender
    sample.made_before = sample.made
    sample.made = 0


def is_last_made(tensor: torch.Tensor) -> bool:
    sample = _thread.sample
    return sample.made > 0 and sample.last_address == tensor.data_ptr()


def allocate(shape: Shape, strides: Shape, dtype: torch.dtype, is_plain: bool) -> torch.Tensor:
    sample = _thread.sample
    sample.made += 1
    out = None
    if sample.lender is not None and sample.made == sample.made_before and is_plain:
        out = sample.lender(shape, strides, dtype)
    if out is None:
        out = torch.empty_strided(shape, strides, dtype=dtype, device=_CPU)
    sample.last_address = out.data_ptr()
    return out


def as_plain(value: Any) -> torch.Tensor | None:
    """A plain alias of torchvision's Image tensor, if stacking such images gives a plain tensor."""
    tv_tensors = sys.modules.get("torchvision.tv_tensors")
    if thread.counts is None or type(value) is not getattr(tv_tensors, "Image", None):
        return None
    alias = value[...]
    return alias if type(alias) is torch.Tensor else None


def copy_planes(target: torch.Tensor, value: torch.Tensor) -> bool:
    """Copies v2's channels-last image into a row, which torch does slowly. False: not one."""
    if thread.counts is None or value.dtype != torch.float32 or value.ndim != 3 or value.is_neg():
        return False
    if value.shape[0] != 3 or value.stride() != (1, 3 * value.shape[2], 3):
        return False
    if target.shape != value.shape or target.dtype != value.dtype or not target.is_contiguous():
        return False
    kernels = sys.modules["stoker.images._kernels"]
    kernels.deinterleave((value.data_ptr(), value.nbytes), (target.data_ptr(), target.nbytes))
    return True
