"""pin_memory, as torch does it: in this process, and beside the loop when there are workers."""

from __future__ import annotations

import warnings
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch

from stoker import torch_private


def _accelerator() -> Any:
    return getattr(torch, "accelerator", torch.cuda)  # torch.accelerator came with 2.6


def will_pin(requested: bool, device: str) -> bool:
    if not requested:
        return False
    if device:
        _warn(f"pin_memory_device={device!r} is deprecated and ignored: the accelerator is used.")
    if not _accelerator().is_available():
        _warn("'pin_memory' is set, but no accelerator is found, so memory is not pinned.")
        return False
    if torch.backends.mps.is_available():
        _warn("'pin_memory' is set, but is not supported on MPS, so memory is not pinned.")
        return False
    return True


def _warn(message: str) -> None:
    warnings.warn(message, UserWarning, stacklevel=6)


class Pinner:
    """A thread bound to the device that is current now."""

    def __init__(self) -> None:
        module = _accelerator()
        new_names = hasattr(module, "set_device_index")
        self._thread = ThreadPoolExecutor(
            1,
            "stoker-pin",
            initializer=module.set_device_index if new_names else module.set_device,
            initargs=(module.current_device_index() if new_names else module.current_device(),),
        )

    def submit(self, batch: Any) -> Future[Any]:
        return self._thread.submit(torch_private.pin, batch)

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)
