"""Pins batches, or copies them to a device, on a thread beside the loop."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch

from stoker.compat import torch_private
from stoker.engine import nesting
from stoker.system.shared_file import Mapping


def _accelerator() -> Any:
    return getattr(torch, "accelerator", torch.cuda)  # torch.accelerator came with 2.6


def will_pin(device: str) -> bool:
    """Whether pin_memory=True has an effect here."""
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


class Stage:
    """What happens to a batch between its arrival and the loop."""

    def bind_thread(self) -> None:
        """Called first on the thread that runs `prepare`."""

    def prepare(self, batch: Any, memory: Mapping | None) -> Any:
        """Must be done with `batch` when it returns: its buffer is then free to be reused."""
        raise NotImplementedError

    def hand_over(self, prepared: Any) -> Any:
        """Called on the loop's thread."""
        return prepared


class Pin(Stage):
    """pin_memory, bound to the device that is current now."""

    def __init__(self) -> None:
        module = _accelerator()
        new_names = hasattr(module, "set_device_index")
        self._set_device = module.set_device_index if new_names else module.set_device
        self._device = module.current_device_index() if new_names else module.current_device()

    def bind_thread(self) -> None:
        self._set_device(self._device)
        torch.set_num_threads(1)  # or each copy starts a team of threads beside the workers

    def prepare(self, batch: Any, memory: Mapping | None) -> Any:
        return torch_private.pin(batch)


class Copy(Stage):
    """To a device that has no streams to overlap on."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def prepare(self, batch: Any, memory: Mapping | None) -> Any:
        return nesting.map_tensors(batch, self._move, lambda holder: holder.to(self._device))

    def _move(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(self._device)


@functools.cache
def _side_stream(index: int) -> torch.cuda.Stream:
    """One for all epochs, as torch keeps the memory that a stream has freed for that stream."""
    return torch.cuda.Stream(torch.device("cuda", index))


def _is_dense(tensor: torch.Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.is_nested


def _is_transparent(holder: Any) -> bool:
    tensors = nesting.tensors_in(holder)
    return bool(tensors) and all(map(_is_dense, tensors))


class CudaCopy(Copy):
    """Straight from the shared buffer, which is registered with CUDA once, on a side stream."""

    def __init__(self, device: torch.device) -> None:
        index = torch.cuda.current_device() if device.index is None else device.index
        super().__init__(torch.device("cuda", index))
        self._stream = _side_stream(index)
        self._registers = True

    def bind_thread(self) -> None:
        torch.cuda.set_device(self._device)
        torch.set_num_threads(1)

    def prepare(self, batch: Any, memory: Mapping | None) -> Any:
        """Moves only what record_stream can guard. The rest is left to the loop's stream."""
        if memory is not None and (self._registers or memory.is_pinned):
            self._register(memory)
        with self._on_side_stream():
            return nesting.map_tensors(
                batch, self._move, lambda one: one.to(self._device) if _is_transparent(one) else one
            )

    @contextlib.contextmanager
    def _on_side_stream(self) -> Iterator[None]:
        try:
            with torch.cuda.stream(self._stream):
                yield
        finally:
            self._stream.synchronize()  # torch guards only its own pinned blocks against reuse

    def _move(self, tensor: torch.Tensor) -> torch.Tensor:
        if not _is_dense(tensor):
            return tensor
        if nesting.can_pin(tensor) and not tensor.is_pinned():
            tensor = tensor.pin_memory()
        return tensor.to(self._device, non_blocking=True)

    def _register(self, memory: Mapping) -> None:
        runtime = torch.cuda.cudart()

        def register(address: int, size: int) -> bool:
            return int(runtime.cudaHostRegister(address, size, 0)) == 0

        device = self._device

        def unregister(address: int) -> None:
            with torch.cuda.device(device):  # a finaliser's thread may be set to another
                runtime.cudaHostUnregister(address)

        if not memory.pin(register, unregister):
            self._registers = False  # batches go through torch's pinned allocator instead
            with contextlib.suppress(RuntimeError):
                torch.ones(1, device=self._device)  # takes up the error that CUDA has kept

    def hand_over(self, prepared: Any) -> Any:
        """The memory belongs to the side stream, which must not reuse it while a step reads it."""
        stream = torch.cuda.current_stream(self._device)
        for tensor in nesting.tensors_in(prepared):
            if tensor.is_cuda and _is_dense(tensor):
                tensor.record_stream(stream)
        return nesting.map_tensors(
            prepared,
            lambda tensor: tensor if _is_dense(tensor) else tensor.to(self._device),
            lambda holder: holder if _is_transparent(holder) else holder.to(self._device),
        )


def stage_for(device: torch.device | None, *, pin: bool) -> Stage | None:
    if device is None or (device.type == "cpu" and pin):
        return Pin() if pin else None
    return CudaCopy(device) if device.type == "cuda" else Copy(device)


class Stager:
    """The thread that runs a `Stage` on upcoming batches."""

    def __init__(self, stage: Stage) -> None:
        self._stage = stage
        self._thread = ThreadPoolExecutor(1, "stoker-stage", initializer=stage.bind_thread)

    def submit(self, batch: Any, memory: Mapping | None) -> Future[Any]:
        return self._thread.submit(self._stage.prepare, batch, memory)

    def finish(self, staged: Future[Any]) -> Any:
        return self._stage.hand_over(staged.result())

    def close(self) -> None:
        with contextlib.suppress(RuntimeError):  # a collection can run this on that very thread
            self._thread.shutdown(cancel_futures=True)
