"""Turns any batch into a small pickle plus raw spans of a slab, and back."""

from __future__ import annotations

import io
import pickle
from collections.abc import Callable, Sequence
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple

import numpy as np
import torch

from stoker.compat import torch_private
from stoker.compat.plain_tensors import is_plain
from stoker.transport import by_value, sparse
from stoker.transport.arena import Arena
from stoker.transport.slab import LEND_FROM, Bytes

# A longer pickle goes through the slab, lest it fill the socket and hold up its worker.
_MAX_INLINE = 80 << 10

_NUMPY_TYPES: dict[torch.dtype, str] = {
    getattr(torch, name): np.dtype(name).str
    for name in "bool uint8 int8 int16 int32 int64 float16 float32 float64".split()  # noqa: SIM905
}
TORCH_TYPES = {np.dtype(code): dtype for dtype, code in _NUMPY_TYPES.items()}
_out_of_band: Callable[[Any], pickle.PickleBuffer] = pickle.PickleBuffer


class Span(NamedTuple):
    """A range of bytes in a slab."""

    offset: int
    size: int


class Packed(NamedTuple):
    """A value as it is sent: a pickle, and the spans of the slab that it refers to."""

    inline: bytes | None  # None: the pickle is the last span
    spans: Sequence[Span] = ()

    @property
    def size(self) -> int:
        return len(self.inline or b"") + sum(span.size for span in self.spans)


def pack(value: object, arena: Arena | None = None) -> Packed:
    """Without an arena, everything goes into the pickle."""
    spans: list[Span] = []

    def stays_in_pickle(buffer: pickle.PickleBuffer) -> bool:
        raw = buffer.raw()
        if arena is None or raw.nbytes < LEND_FROM:
            return True
        span = Span(arena.place(np.frombuffer(raw, np.uint8)), raw.nbytes)
        spans.append(span)
        return False

    stream = io.BytesIO()
    _Packer(stream, 5, buffer_callback=stays_in_pickle).dump(value)
    if stream.tell() > _MAX_INLINE and arena is not None:
        data = np.frombuffer(stream.getbuffer(), np.uint8)
        return Packed(None, [*spans, Span(arena.place(data), data.size)])
    return Packed(stream.getvalue(), spans)


def unpack(packed: Packed, contents: Sequence[Bytes] = ()) -> Any:
    """`contents` holds the bytes of each span."""
    if packed.inline is None:
        return pickle.loads(contents[-1].data, buffers=contents[:-1])
    return pickle.loads(packed.inline, buffers=contents)


class _Packer(pickle.Pickler):
    """A pickler that leaves large tensors and arrays in the slab."""

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if is_plain(value):
            return _reduce_tensor(value)
        if kind is np.ndarray:
            return _reduce_array(value)
        if kind is torch.UntypedStorage and value.device.type == "cpu":
            return reduce_storage(value)
        if kind is torch.TypedStorage:
            return torch_private.typed, (torch_private.untyped(value), value.dtype)
        if isinstance(value, torch.Tensor) and value.is_cpu:
            if value.requires_grad and not value.is_leaf:
                raise RuntimeError(
                    "A tensor that is part of an autograd graph cannot leave its process. "
                    "Call detach() on it, or make it under torch.no_grad()."
                )
            if kind is torch.Tensor and sparse.is_sparse(value):
                return sparse.reduce(value)
            return NotImplemented  # its own reduction leads to the storages above
        if (reduction := by_value.reduce(value)) is not None:
            return reduction
        # What only multiprocessing can send: CUDA tensors, connections.
        reducer = ForkingPickler._extra_reducers.get(kind)  # type: ignore[attr-defined]
        return NotImplemented if reducer is None else reducer(value)


def _reduce_tensor(tensor: torch.Tensor) -> tuple[Any, ...]:
    if tensor.is_conj() or tensor.is_neg():
        tensor = tensor.resolve_conj().resolve_neg()
    count = tensor.numel()
    shape = tuple(tensor.shape)
    code = _NUMPY_TYPES.get(tensor.dtype)
    if code is not None and count and tensor.is_contiguous():
        return _rebuild_contiguous, (_out_of_band(tensor.numpy()), code, shape)
    if not count:
        return _rebuild_empty, (tensor.dtype, shape)
    extent = 1 + sum((size - 1) * step for size, step in zip(shape, tensor.stride(), strict=True))
    if extent > 2 * count:  # a thin slice: its gaps would outweigh it
        return _reduce_tensor(tensor.contiguous())
    data = tensor.as_strided((extent,), (1,)).view(torch.uint8).numpy()
    return _rebuild_strided, (_out_of_band(data), tensor.dtype, shape, tensor.stride())


def _rebuild_contiguous(data: Any, code: str, shape: tuple[int, ...]) -> torch.Tensor:
    return torch.from_numpy(np.ndarray(shape, code, data))


def _rebuild_empty(dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device="cpu")


def _rebuild_strided(
    data: Any, dtype: torch.dtype, shape: tuple[int, ...], strides: tuple[int, ...]
) -> torch.Tensor:
    storage = _rebuild_storage(data)
    return torch.empty(0, dtype=dtype, device="cpu").set_(storage, 0, shape, strides)


def reduce_storage(storage: torch.UntypedStorage) -> tuple[Any, ...]:
    if not storage.size():
        return torch.UntypedStorage, (0,)
    data = torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage).numpy()
    return _rebuild_storage, (_out_of_band(data),)


def _rebuild_storage(data: Any) -> torch.UntypedStorage:
    return torch.from_numpy(np.frombuffer(data, np.uint8)).untyped_storage()


def _reduce_array(array: np.ndarray[Any, Any]) -> Any:
    if not array.dtype.isnative:
        # As under torch: the protocol decides whether it keeps its byte order.
        return array.__reduce_ex__(pickle.DEFAULT_PROTOCOL)
    if array.nbytes < LEND_FROM or array.dtype.hasobject:
        return array.__reduce__()  # unlike protocol 5's, always arrives writable
    transposed = array.flags.f_contiguous and not array.flags.c_contiguous
    flat = np.ascontiguousarray(array.T if transposed else array).reshape(-1).view(np.uint8)
    data = flat if flat.flags.writeable else flat.copy()
    order = "F" if transposed else "C"
    return np.ndarray, (array.shape, array.dtype, _out_of_band(data), 0, None, order)
