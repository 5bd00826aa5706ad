"""A simulated accelerator, on which code that would race or leak on a real one gives wrong data.

Work is queued on streams and runs late: when its stream is synchronised, or before that in a seeded
order. The allocator hands freed memory out again by the rules of torch's. Copies follow CUDA's:
pageable memory is read at once, and registered memory only when the copy's turn comes.
"""

import contextlib
import ctypes
import functools
import os
import random
import sys
import threading
import weakref
from collections import deque
from types import SimpleNamespace

import torch
from torch.utils._pytree import tree_leaves, tree_map

UNWRITTEN = 0x55  # each byte of new memory
CHANCE_TO_RUN = 0.2  # that some stream advances, whenever work is queued
HOST_READS = {"item", "tolist", "equal", "__bool__", "__float__", "__int__", "__repr__"}
FACTORIES = ("arange", "empty", "ones", "tensor", "zeros")
_to = torch.Tensor.to


class Stream:
    def __init__(self, gpu, index):
        self.gpu = gpu
        self.device = torch.device(gpu.kind, index)
        self.pending = deque()
        self.queued = 0
        self.is_busy = False  # with a long kernel, until it is synchronised
        self.freed = []  # (memory, how far each other stream must have got)

    @property
    def done(self):
        return self.queued - len(self.pending)

    def queue(self, work):
        with self.gpu.lock:
            self.gpu.threads.add(threading.current_thread())
            self.pending.append(work)
            self.queued += 1
            if self.gpu.rng.random() < CHANCE_TO_RUN:
                other = self.gpu.rng.choice(self.gpu.streams)
                if other.pending and not other.is_busy:
                    other.pending.popleft()()

    def drain(self):
        with self.gpu.lock:
            self.is_busy = False
            while self.pending:
                self.pending.popleft()()

    def synchronize(self):
        if "synchronize" not in self.gpu.ignores:
            self.drain()


class Allocation:
    """Device memory. It goes back to its stream when the last tensor that views it is dropped."""

    def __init__(self, stream, size):
        self.stream = stream
        self.recorded = set()
        gpu = stream.gpu
        with gpu.lock:
            gpu.contexts.add(stream.device.index)
            self.memory = self._reuse(size)
            if self.memory is None:
                self.memory = torch.full((size,), UNWRITTEN, dtype=torch.uint8)
            gpu.allocated += size
            gpu.peak = max(gpu.peak, gpu.allocated)
        weakref.finalize(self, self._free, stream, self.memory, self.recorded).atexit = False

    def _reuse(self, size):
        for at, (memory, waits) in reversed(list(enumerate(self.stream.freed))):
            if len(memory) == size and all(other.done >= count for other, count in waits):
                return self.stream.freed.pop(at)[0]
        return None

    @staticmethod
    def _free(stream, memory, recorded):
        with stream.gpu.lock:
            stream.gpu.allocated -= len(memory)
            stream.freed.append((memory, [(other, other.queued) for other in recorded]))


class DeviceTensor(torch.Tensor):
    """Queued work refers to its `memory` alone, and so does not keep it from being freed."""

    device = property(lambda self: self.allocation.stream.device)
    is_cuda = property(lambda self: self.device.type == "cuda")
    is_cpu = False

    @classmethod
    def over(cls, memory, allocation):
        tensor = memory.as_subclass(cls)
        tensor.memory = memory
        tensor.allocation = allocation
        return tensor

    def record_stream(self, stream):
        if "record_stream" not in stream.gpu.ignores:
            self.allocation.recorded.add(stream)

    def cpu(self):
        self.allocation.stream.gpu.current_stream(self.device).drain()
        return self.memory.clone()

    def __reduce_ex__(self, protocol):
        return self.cpu().__reduce_ex__(protocol)

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        inputs = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, DeviceTensor)]
        gpu, device, name = inputs[0].allocation.stream.gpu, inputs[0].device, function.__name__
        if os.getpid() != gpu.pid and name not in ("__get__", "__len__", "size", "dim"):
            raise RuntimeError("CUDA error: initialization error")
        plain, named = tree_map(_as_kernel_argument, (args, kwargs or {}))
        kernel = functools.partial(function, *plain, **named)
        stream = gpu.current_stream(device)
        if name in HOST_READS:
            stream.drain()
            return kernel()
        if name == "__setitem__" or (name.endswith("_") and not name.endswith("__")):
            stream.queue(kernel)
            return None if name == "__setitem__" else args[0]

        def place(result):
            if not isinstance(result, torch.Tensor):
                return result
            for source in inputs:
                if _storage_address(result) == _storage_address(source.memory):
                    return DeviceTensor.over(result, source.allocation)
            output = gpu.allocate_like(result, device)
            stream.queue(functools.partial(_store, output.memory, kernel))
            return output

        result = kernel()  # on whatever the memory holds now: only the shape is used
        return tuple(map(place, result)) if type(result) is tuple else place(result)


def _as_kernel_argument(value):
    if isinstance(value, DeviceTensor):
        return value.memory
    return value.clone() if isinstance(value, torch.Tensor) else value


def _store(memory, kernel):
    memory.copy_(kernel())


def _storage_address(tensor):
    return tensor.untyped_storage().data_ptr()


@functools.cache
def _device_class(kind):
    return DeviceTensor if kind is torch.Tensor else type(kind.__name__, (DeviceTensor, kind), {})


class Gpu:
    """Two devices of one kind, and the driver's and torch's functions for them."""

    def __init__(self, kind="cuda", seed=0):
        self.kind = kind
        self.rng = random.Random(seed)
        self.lock = threading.RLock()
        self.pid = os.getpid()
        self.streams = [Stream(self, 0), Stream(self, 1)]
        self._local = threading.local()
        self._pinned = set()  # the addresses of torch's own pinned blocks
        # What tests observe.
        self.allocated = 0
        self.peak = 0
        self.contexts = set()
        self.threads = set()
        self.registered = {}  # by address, the bytes that were there at the time
        self.registrations = 0
        self.unregistrations = 0
        # What tests break.
        self.ignores = set()  # the names of calls
        self.registrations_left = sys.maxsize
        self.has_stale_registrations = False
        self.corrupts = lambda source, stream: False

    def install(self, patch=setattr, *, with_accelerator=True):
        """`patch` is like setattr. Without torch.accelerator, it is as under torch 2.4."""
        shared = {
            "is_available": lambda: True,
            "device_count": lambda: 2,
            "current_stream": self.current_stream,
            "set_stream": self.set_stream,
            "synchronize": self.synchronize,
        }
        own = {
            "current_device": self.current_device,
            "set_device": self.set_device,
            "device": self.using_device,
            "stream": self.using_stream,
            "Stream": self.new_stream,
            "cudart": lambda: self,
            "_sleep": lambda cycles: setattr(self.current_stream(), "is_busy", True),
            "memory_allocated": lambda: self.allocated,
            "max_memory_allocated": lambda: self.peak,
            "reset_peak_memory_stats": lambda: setattr(self, "peak", self.allocated),
        }
        for name, function in (shared | own).items():
            patch(getattr(torch, self.kind), name, function)
        neutral = SimpleNamespace(
            **shared,
            current_accelerator=lambda: torch.device(self.kind),
            current_device_index=self.current_device,
            set_device_index=self.set_device,
            device_index=self.using_device,
        )
        patch(torch, "accelerator", neutral if with_accelerator else None)
        patch(torch._C, "_cuda_hasPrimaryContext", self.contexts.__contains__)
        for name in FACTORIES:
            patch(torch, name, functools.partial(self._make, getattr(torch, name)))
        for name in ("to", "is_pinned", "pin_memory"):
            patch(torch.Tensor, name, _as_method(getattr(self, name)))
        patch(torch.Tensor, "cuda", lambda tensor, **options: self.to(tensor, "cuda", **options))

    def install_nvjpeg(self, patch=setattr):
        """It takes memory on the caller's stream, and writes it at once on a stream of its own."""
        import torchvision.io

        on_cpu = torchvision.io.decode_jpeg

        def decode_jpeg(files, mode, device):
            if isinstance(files, torch.Tensor):
                return deliver([on_cpu(files, torchvision.io.ImageReadMode.RGB)], device)[0]
            return deliver(on_cpu(files, torchvision.io.ImageReadMode.RGB), device)

        def deliver(images, device):
            outputs = [self.allocate_like(image, device) for image in images]
            for output, image in zip(outputs, images, strict=True):
                output.memory.copy_(image)
            return outputs

        patch(torchvision.io, "decode_jpeg", decode_jpeg)

    # Devices and streams, which are current for one thread.

    def _index(self, device):
        index = device if isinstance(device, int | None) else torch.device(device).index
        return self.current_device() if index is None else index

    def current_device(self):
        return getattr(self._local, "device", 0)

    def set_device(self, device):
        self._local.device = self._index(device)
        self.contexts.add(self._local.device)

    @contextlib.contextmanager
    def using_device(self, device):
        before = self.current_device()
        self.set_device(device)
        try:
            yield
        finally:
            self._local.device = before  # with no new context

    def new_stream(self, device):
        self.streams.append(Stream(self, self._index(device)))
        return self.streams[-1]

    def current_stream(self, device=None):
        index = self._index(device)
        return getattr(self._local, f"stream_{index}", self.streams[index])

    def set_stream(self, stream):
        self.set_device(stream.device)
        setattr(self._local, f"stream_{stream.device.index}", stream)

    @contextlib.contextmanager
    def using_stream(self, stream):
        before = self.current_stream(stream.device), self.current_stream()
        self.set_stream(stream)
        try:
            yield
        finally:
            for earlier in before:
                self.set_stream(earlier)

    def synchronize(self):
        for stream in self.streams:
            stream.drain()

    # Memory.

    def allocate_like(self, tensor, device, kind=torch.Tensor):
        allocation = Allocation(self.current_stream(device), tensor.nbytes)
        memory = allocation.memory.view(tensor.dtype).view(tensor.shape)
        return _device_class(kind).over(memory, allocation)

    def cudaHostRegister(self, address, size, flags):
        assert address not in self.registered
        self.registrations += 1
        self.registrations_left -= 1
        if self.registrations_left < 0:
            return 2
        self.registered[address] = bytearray(ctypes.string_at(address, size))
        return 0

    def cudaHostUnregister(self, address):
        self.synchronize()
        self.unregistrations += 1
        del self.registered[address]
        return 0

    def _registration_of(self, tensor):
        for start, snapshot in list(self.registered.items()):
            if start <= tensor.data_ptr() <= start + len(snapshot) - tensor.nbytes:
                return start
        return None

    def is_registered(self, tensor):
        return self._registration_of(tensor) is not None

    def is_pinned(self, tensor):
        return _storage_address(tensor) in self._pinned or self.is_registered(tensor)

    def pin_memory(self, tensor, device=None):
        """As in ATen, the strides are kept. As in older torchvisions, a subclass is not."""
        plain = tensor.as_subclass(torch.Tensor)
        pinned = torch.empty_strided(plain.shape, plain.stride(), dtype=plain.dtype).copy_(plain)
        self._pinned.add(_storage_address(pinned))
        weakref.finalize(pinned, self._pinned.discard, _storage_address(pinned))
        return pinned

    # Copies.

    def _is_ours(self, device):
        return isinstance(device, str | torch.device) and torch.device(device).type == self.kind

    def _make(self, factory, *args, device=None, **options):
        if not self._is_ours(device):
            return factory(*args, device=device, **options)
        return self.to(factory(*args, **options), device, non_blocking=True)

    def to(self, tensor, *args, **options):
        if not args or not self._is_ours(args[0]):
            return _to(tensor, *args, **options)
        if isinstance(tensor, DeviceTensor):
            return tensor
        if self.kind == "mps" and tensor.dtype is torch.float64:
            raise TypeError("Cannot convert a MPS Tensor to float64 dtype")
        source = tensor.as_subclass(torch.Tensor)
        stream = self.current_stream(args[0])
        target = self.allocate_like(source, args[0], type(tensor))
        stream.queue(functools.partial(_store, target.memory, self._reader(source)))
        if self.corrupts(source, stream):
            stream.queue(target.memory.view(-1)[-1:].view(torch.uint8).bitwise_not_)
        if not options.get("non_blocking"):
            stream.drain()
        return target

    def _reader(self, source):
        """What gives the source's values when the copy runs."""
        start = self._registration_of(source)
        if start is None or not source.is_contiguous():
            # torch keeps its own pinned blocks from reuse until then.
            kept = source if _storage_address(source) in self._pinned else source.clone()
            return lambda: kept
        memory = (ctypes.c_char * source.nbytes).from_address(source.data_ptr())
        if self.has_stale_registrations:
            memory = self.registered[start][source.data_ptr() - start :][: source.nbytes]
        view = torch.frombuffer(memory, dtype=source.dtype).view(source.shape)
        return lambda: view


def _as_method(bound):
    return lambda tensor, *args, **options: bound(tensor, *args, **options)
