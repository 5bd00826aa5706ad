"""How an image's tensor gets into the batch: at best it is made in a row that is lent to it."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from typing import Any

import torch

from stoker.images.counts import thread

Shape = tuple[int, ...]
# Gives a contiguous tensor that lies in the batch, or None if the row has another shape or dtype.
Lender = Callable[[Shape, torch.dtype], "torch.Tensor | None"]


class _ThreadState(threading.local):
    """`made` counts the tensors since `offer`, and `address` is the last one's."""

    lender: Lender | None = None
    made = 0
    address = 0


_thread = _ThreadState()


def offer(lender: Lender | None) -> None:
    """Begins a sample in this thread. Its first image tensor is asked of `lender`."""
    _thread.lender = lender
    _thread.made = 0


def is_only_output(tensor: torch.Tensor) -> bool:
    """Whether this is the one image tensor that this thread has made since `offer`."""
    return _thread.made == 1 and _thread.address == tensor.data_ptr()


def allocate(shape: Shape, strides: Shape, dtype: torch.dtype, is_plain: bool) -> torch.Tensor:
    lender = _thread.lender
    _thread.lender = None
    out = lender(shape, dtype) if lender is not None and is_plain and strides[2] == 1 else None
    if out is None or out.stride() != strides:
        out = torch.empty_strided(shape, strides, dtype=dtype, device="cpu")
    _thread.made += 1
    _thread.address = out.data_ptr()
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
