"""device=: copies batches to a device, by the quickest route that has proved right on it."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch

from stoker.compat import accelerator
from stoker.engine import nesting
from stoker.engine.staging import Incoming, Pin, Stage
from stoker.errors import log
from stoker.scheduling.device_route import DeviceRoute, Route
from stoker.system.shared_file import Mapping

if TYPE_CHECKING:
    from stoker.engine.loader_state import LoaderState

_WITH_STREAMS = ("cuda", "xpu")
_NOT_ON_MPS = (torch.float64, torch.complex128)
_PORTABLE = 1  # cudaHostRegisterPortable


def stage_for(device: torch.device | None, state: LoaderState, *, pin: bool) -> Stage | None:
    if device is None or (device.type == "cpu" and pin):
        return Pin() if pin else None
    if device.type in _WITH_STREAMS:
        return StreamCopy(device, state)
    state.metrics.device_route = DeviceRoute(device, Route.PLAIN)
    return Copy(device)


class Copy(Stage):
    """The stage that calls `to(device)` on the loop's thread. MPS crashes if two threads use it."""

    runs_ahead = False

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def prepare(self, incoming: Incoming) -> Any:
        return nesting.map_tensors(incoming.take(), self._move, self._move_holder)

    def _move(self, tensor: torch.Tensor) -> torch.Tensor:
        if self._device.type == "mps" and tensor.dtype in _NOT_ON_MPS:
            return tensor  # Python's floats collate to these, and the loop may not need them there
        return tensor.to(self._device)

    def _move_holder(self, holder: Any) -> Any:
        moved = holder.to(self._device)
        return holder if moved is None else moved


class _Prepared:
    """A batch after its copies on the side stream."""

    def __init__(self) -> None:
        self.value: Any = None
        self.copies: list[torch.Tensor] = []  # whose memory belongs to the side stream
        self.moved_holders: set[int] = set()
        self.has_more_to_move = False


class StreamCopy(Copy):
    """The stage that copies on a side stream while the step runs. Three rules keep that safe.

    1. The stream is synchronised before the shared buffer is released, since torch guards only its
       own pinned blocks against reuse.
    2. Each copy is recorded on the loop's stream. What cannot be recorded moves on that stream.
    3. The loop never sees registered memory, from which its own copies would be asynchronous.
    """

    runs_ahead = True

    def __init__(self, device: torch.device, state: LoaderState) -> None:
        self._api = accelerator.api_for(device.type)
        self._index = self._api.current_device() if device.index is None else device.index
        super().__init__(torch.device(device.type, self._index))
        with self._api.using_device(self._index):
            self._stream = _side_stream(self._device)
        self._warnings = state.warnings
        route = state.metrics.device_route
        if route is None or route.device != self._device:
            best = Route.REGISTERED if device.type == "cuda" else Route.PINNED
            route = state.metrics.device_route = DeviceRoute(self._device, best)
        self._route = route
        self.registers_buffers = route.best is Route.REGISTERED

    def bind_thread(self) -> None:
        self._api.set_device(self._index)
        torch.set_num_threads(1)  # or each copy starts a team of threads beside the workers

    def prepare(self, incoming: Incoming) -> _Prepared:
        memory = incoming.memory
        with self._on_side_stream():
            prepared = self._upload_batch(incoming.take(), memory)
        if not incoming.release() and memory is not None and memory.pinned:
            memory.unpin()
            self._route.fall_back(Route.PINNED, "A large field of the batch stays on the CPU.")
        return prepared

    def hand_over(self, prepared: _Prepared) -> Any:
        stream = self._api.current_stream(self._index)
        for tensor in prepared.copies:
            tensor.record_stream(stream)
        if self._route.fault:
            self._warnings.warn_once("device", self._route.fault)
        if not prepared.has_more_to_move:
            return prepared.value
        moved = prepared.moved_holders
        return nesting.map_tensors(
            prepared.value,
            self._move,
            lambda one: one if id(one) in moved else self._move_holder(one),
        )

    @contextlib.contextmanager
    def _on_side_stream(self) -> Iterator[None]:
        with self._api.using_device(self._index):
            before = self._api.current_stream(self._index)
            self._api.set_stream(self._stream)
            try:
                yield
            finally:
                self._api.set_stream(before)
                self._stream.synchronize()

    def _upload_batch(self, batch: Any, memory: Mapping | None) -> _Prepared:
        is_reused = memory is not None and memory.pinned > 0
        self._suit_route(memory)
        is_registered = memory is not None and memory.pinned > 0
        checked = {}
        if self._route.needs_check(is_registered=is_registered, is_reused=is_reused):
            checked = self._upload_and_compare(batch, memory)
        prepared = _Prepared()
        may_stream = self._route.best is not Route.PLAIN

        def upload(tensor: torch.Tensor) -> torch.Tensor:
            if not (may_stream and _can_stream(tensor)):
                prepared.has_more_to_move = True
                return tensor
            prepared.copies.append(
                checked[id(tensor)] if id(tensor) in checked else self._upload(tensor)
            )
            return prepared.copies[-1]

        def upload_holder(holder: Any) -> Any:
            tensors, is_complete = nesting.contents(holder)
            if not (may_stream and is_complete and tensors and all(map(_can_stream, tensors))):
                prepared.has_more_to_move = True
                return holder
            moved = self._move_holder(holder)
            found = nesting.contents(moved).tensors
            prepared.copies += [one for one in found if one.device == self._device]
            prepared.moved_holders.add(id(moved))
            return moved

        prepared.value = nesting.map_tensors(batch, upload, upload_holder)
        return prepared

    def _upload(self, tensor: torch.Tensor) -> torch.Tensor:
        if _is_worth_pinning(tensor) and not tensor.is_pinned():
            tensor = tensor.pin_memory()
        return tensor.to(self._device, non_blocking=True)

    def _upload_and_compare(self, batch: Any, memory: Mapping | None) -> dict[int, torch.Tensor]:
        """Copies that have been read back, by their source's id. Falls back until they match."""
        sources = list(filter(_can_stream, nesting.contents(batch).tensors))
        while self._route.best is not Route.PLAIN:
            copies = {id(source): self._upload(source) for source in sources}
            if all(_same_bits(copies[id(source)].cpu(), source) for source in sources):
                return copies
            self._route.found_mismatch(is_registered=memory is not None and memory.pinned > 0)
            self._suit_route(memory)
        return {}

    def _suit_route(self, memory: Mapping | None) -> None:
        """Register a shared buffer, or undo that, as the route now requires."""
        if memory is None:
            return
        if self._route.best is not Route.REGISTERED:
            memory.unpin()
            return
        try:
            memory.pin(_register, functools.partial(_unregister, self._api, self._index))
        except (RuntimeError, AttributeError) as error:  # the latter from a build without the call
            self._route.was_refused(str(error))
            with contextlib.suppress(RuntimeError):
                torch.ones(1, device=self._device)  # takes up the error that CUDA has kept


@functools.cache
def _side_stream(device: torch.device) -> Any:
    """One for all epochs, as torch keeps the memory that a stream has freed for that stream."""
    return getattr(torch, device.type).Stream(device)


def _register(address: int, size: int) -> None:
    if code := int(torch.cuda.cudart().cudaHostRegister(address, size, _PORTABLE)):
        raise RuntimeError(f"cudaHostRegister gave error {code}")


def _unregister(api: accelerator.DeviceApi, index: int, address: int) -> None:
    with api.using_device(index):  # a finaliser's thread may be set to another
        if code := int(torch.cuda.cudart().cudaHostUnregister(address)):
            log.info("cudaHostUnregister gave error %d.", code)


def _can_stream(tensor: torch.Tensor) -> bool:
    """Whether its copy is one block of memory, made from data that no other stream is writing."""
    is_wrapper = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    is_special = is_wrapper or tensor.is_nested or tensor.is_quantized or tensor.requires_grad
    return tensor.is_cpu and tensor.layout is torch.strided and not is_special


def _is_worth_pinning(tensor: torch.Tensor) -> bool:
    """pin_memory() keeps the strides, refuses an expanded tensor, and may drop a subclass."""
    steps = tensor.stride()
    extent = 1 + sum((size - 1) * step for size, step in zip(tensor.shape, steps, strict=True))
    return type(tensor) is torch.Tensor and 0 not in steps and 0 < tensor.numel() == extent


def _same_bits(first: torch.Tensor, second: torch.Tensor) -> bool:
    """As bytes, so that a NaN equals itself."""
    return first.shape == second.shape and torch.equal(_as_bytes(first), _as_bytes(second))


def _as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    plain = tensor.as_subclass(torch.Tensor).resolve_conj().resolve_neg()
    # contiguous() would leave any stride on a dimension of size 1, which view() may refuse.
    return plain.clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)
