"""Which tensors can be copied as raw memory."""

from __future__ import annotations

from typing import Any

import torch


def is_plain(value: Any) -> bool:
    """Whether this is a CPU tensor that its bytes, dtype, shape and strides describe in full."""
    return (
        type(value) is torch.Tensor
        and value.is_cpu
        and value.layout is torch.strided
        and not (value.requires_grad or value.is_quantized or value.is_nested)
    )
