"""The calls on devices and streams, from torch.accelerator or, before torch 2.8, their module."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch


class DeviceApi(NamedTuple):
    """One kind of device's functions. The current device and stream are per thread."""

    current_device: Callable[[], int]
    set_device: Callable[[int], None]
    # Unlike set_device, leaving it makes no context on the device that was current before.
    using_device: Callable[[int], AbstractContextManager[Any]]
    current_stream: Callable[[int], Any]
    set_stream: Callable[[Any], None]


def available_kind() -> str | None:
    """The type of the device that pinned memory is for."""
    neutral = getattr(torch, "accelerator", None)  # it came with 2.6
    if neutral is None:
        return "cuda" if torch.cuda.is_available() else None
    return str(neutral.current_accelerator().type) if neutral.is_available() else None


def api_for(kind: str) -> DeviceApi:
    neutral: Any = getattr(torch, "accelerator", None)
    if hasattr(neutral, "device_index") and available_kind() == kind:
        return DeviceApi(
            neutral.current_device_index,
            neutral.set_device_index,
            neutral.device_index,
            neutral.current_stream,
            neutral.set_stream,
        )
    own = getattr(torch, kind)
    return DeviceApi(
        own.current_device, own.set_device, own.device, own.current_stream, own.set_stream
    )
