"""Results as bytes, and back. What comes back shares no writable memory with the store."""

from __future__ import annotations

import io
import pickle
import struct
import weakref
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from stoker.cache.store import ALIGNMENT, Buffer, Entry, Store
from stoker.compat import torch_private
from stoker.compat.plain_tensors import is_plain
from stoker.system import on_linux_route
from stoker.system.shared_file import PAGE, Mapping
from stoker.transport.slab import Lease

MIN_SEPARATE_BYTES = 64 << 10  # a buffer of this size is stored outside the pickle
# From here on a buffer is mapped copy-on-write, so a crop of a volume reads only its own pages.
MIN_MAPPED_BYTES = 1 << 20
MAX_MAPPINGS = 4096  # the kernel allows a process 65,530

# An entry's first byte. Small values have short forms, as a pickle could be most of their size.
_PICKLE, _PICKLE_WITH_BUFFERS, _BYTES, _ARRAY, _TENSOR = range(5)
_DTYPES = [np.dtype(code) for code in "?bBhHiIlLqQefd"]
_DTYPE_NUMBERS = {dtype.char: number for number, dtype in enumerate(_DTYPES)}
_TORCH_DTYPES = {
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.float16, torch.float32, torch.float64),
}
_mappings: weakref.WeakSet[Mapping] = weakref.WeakSet()


def encode(value: Any) -> list[Buffer]:
    """Large arrays are not copied, so the parts must be used before the value changes."""
    if type(value) is bytes:
        return [bytes([_BYTES]), value]
    is_tensor = _is_bare(value) and value.dtype in _TORCH_DTYPES
    array = value.numpy() if is_tensor else value
    if type(array) is np.ndarray and _has_short_form(array):
        kind = _TENSOR if is_tensor else _ARRAY
        dtype = _DTYPE_NUMBERS[array.dtype.char]
        head = struct.pack(f"<3B{array.ndim}H", kind, dtype, array.ndim, *array.shape)
        return [head, array.tobytes()]
    pickler = _Pickler()
    pickler.dump(value)
    data = pickler.stream.getvalue()
    if not pickler.buffers:
        # Without the frame's header, which is optional.
        is_one_frame = data[2:3] == pickle.FRAME and len(data) < MIN_SEPARATE_BYTES
        return [bytes([_PICKLE]), data[11:] if is_one_frame else data]
    sizes = [len(data), *map(len, pickler.buffers)]
    parts: list[Buffer] = [
        struct.pack(f"<BI{len(sizes)}Q", _PICKLE_WITH_BUFFERS, len(sizes), *sizes)
    ]
    for part in (memoryview(data), *pickler.buffers):
        parts += bytes(-len(parts[-1]) % ALIGNMENT), part
    return parts


def decode(store: Store, entry: Entry) -> Any:
    kind = entry.head[0]
    if kind == _BYTES:
        is_whole = len(entry.head) == entry.size
        return entry.head[1:] if is_whole else store.read(entry.offset + 1, entry.size - 1)
    if kind != _PICKLE_WITH_BUFFERS:
        data = store.whole(entry)
        if kind == _PICKLE:
            return pickle.loads(memoryview(data)[1:])
        shape = struct.unpack_from(f"<{data[2]}H", data, 3)
        array = (
            np.frombuffer(data, _DTYPES[data[1]], offset=3 + 2 * len(shape)).reshape(shape).copy()
        )
        return torch.from_numpy(array) if kind == _TENSOR else array
    (count,) = struct.unpack_from("<I", entry.head, 1)
    position = 5 + 8 * count
    buffers = []
    for size in struct.unpack_from(f"<{count}Q", store.read(entry.offset, position), 5):
        position += -position % ALIGNMENT
        buffers.append(_private_copy(store, entry.offset + position, size))
        position += size
    return pickle.loads(buffers[0].data, buffers=buffers[1:])


def _private_copy(store: Store, offset: int, size: int) -> NDArray[np.uint8]:
    if size < MIN_MAPPED_BYTES or len(_mappings) >= MAX_MAPPINGS or not on_linux_route():
        return store.read_array(offset, size)
    lead = offset % PAGE
    mapping = Mapping(store.file, lead + size, private=True, offset=offset - lead)
    _mappings.add(mapping)
    return Lease(mapping, lead, size).array()


def _is_bare(value: Any) -> bool:
    """Whether it is a tensor with nothing to it but its elements."""
    return is_plain(value) and not (value.is_conj() or value.is_neg() or vars(value))


def _has_short_form(array: NDArray[Any]) -> bool:
    dtype = array.dtype
    is_usual = dtype.char in _DTYPE_NUMBERS and dtype.isnative and dtype.metadata is None
    is_small = 0 < array.nbytes < MIN_SEPARATE_BYTES
    return is_usual and is_small and array.flags.writeable and _has_c_strides(array)


def _has_c_strides(array: NDArray[Any]) -> bool:
    """Also on axes of size 1, whose strides tell torch whether an image is channels-last."""
    return array.flags.c_contiguous and (
        1 not in array.shape or array.strides == np.empty(array.shape, array.dtype).strides
    )


def _axes_by_stride(strides: tuple[int, ...]) -> list[int]:
    return sorted(range(len(strides)), key=lambda axis: -abs(strides[axis]))


def _inverse(axes: list[int]) -> list[int]:
    return sorted(range(len(axes)), key=axes.__getitem__)


class _Pickler(pickle.Pickler):
    """A pickler that stores only a view's elements, and keeps the order of its axes in memory."""

    def __init__(self) -> None:
        self.stream = io.BytesIO()
        self.buffers: list[memoryview] = []
        buffers = self.buffers

        def stays_inside(buffer: pickle.PickleBuffer) -> bool:
            data = buffer.raw()
            if len(data) >= MIN_SEPARATE_BYTES:
                buffers.append(data)
            return len(data) < MIN_SEPARATE_BYTES

        super().__init__(self.stream, 5, buffer_callback=stays_inside)

    def reducer_override(self, value: Any) -> Any:
        if type(value) is np.ndarray and value.size and value.ndim and value.dtype.kind in "biufc":
            axes = _axes_by_stride(value.strides)
            dense = np.ascontiguousarray(value.transpose(axes))
            strides = value.strides if value.transpose(axes).flags.c_contiguous else None
            strides = strides or dense.transpose(_inverse(axes)).strides
            data = pickle.PickleBuffer(dense.reshape(-1).view(np.uint8).data)
            return _array, (data, value.dtype.str, value.shape, strides, value.flags.writeable)
        if _is_bare(value) and value.numel() and value.ndim:
            axes = _axes_by_stride(value.stride())
            packed = value.permute(axes).contiguous()
            layout = (
                value if packed.data_ptr() == value.data_ptr() else packed.permute(_inverse(axes))
            )
            flat = packed.as_strided((value.numel(),), (1,))
            data = pickle.PickleBuffer(flat.view(torch.uint8).numpy())
            return _tensor, (data, value.dtype, tuple(value.shape), layout.stride())
        # What torch reduces a subclass to. Its own way would copy the storage three times.
        if type(value) is torch.TypedStorage:
            raw = torch_private.untyped(value)
            if raw.device.type != "cpu":
                raise pickle.PicklingError(f"it holds a tensor on {raw.device}")
            whole = torch.empty(0, dtype=torch.uint8, device="cpu").set_(raw)
            return _storage, (pickle.PickleBuffer(whole.numpy().data), value.dtype)
        return NotImplemented


def _array(data: Any, dtype: str, shape: Any, strides: Any, is_writeable: bool) -> NDArray[Any]:
    raw = np.frombuffer(data, np.uint8)
    if is_writeable and not raw.flags.writeable:
        raw = raw.copy()
    array: NDArray[Any] = np.ndarray(shape, dtype, raw, strides=strides)
    array.flags.writeable = is_writeable
    return array


def _untyped(data: Any) -> torch.UntypedStorage:
    if not len(data):
        return torch.UntypedStorage(0)
    return torch.from_numpy(np.frombuffer(data, np.uint8)).untyped_storage()


def _tensor(data: Any, dtype: torch.dtype, shape: Any, strides: Any) -> torch.Tensor:
    return torch.empty(0, dtype=dtype, device="cpu").set_(_untyped(data), 0, shape, strides)


def _storage(data: Any, dtype: torch.dtype) -> torch.TypedStorage:
    return torch_private.typed(_untyped(data), dtype)
