"""The fetch spec as spawned workers get it: pickled once, into a file that all of them read."""

from __future__ import annotations

import contextlib
import importlib
import io
import os
import pickle
import sys
import types
from collections import ChainMap
from collections.abc import Iterator
from multiprocessing import context, reduction
from typing import Any, ClassVar, NamedTuple

import cloudpickle
import numpy as np
import torch

from stoker.errors import log
from stoker.fetch import diagnosis, rng_state
from stoker.fetch.spec import FetchSpec
from stoker.inspect import discovery
from stoker.system import WINDOWS
from stoker.system.shared_file import Mapping, SharedFile
from stoker.transport import by_value, packing
from stoker.transport.blocks import Blocks
from stoker.transport.slab import Lease
from stoker.worker import main_module
from stoker.worker.main_module import MainModule

_received_descriptors: list[int] = []


def received_descriptors() -> list[int]:
    """Those that came with this worker's pickled dataset."""
    return list(_received_descriptors)


class Unpicklable(Exception):
    """The error for a dataset that cannot reach a spawned worker. Its cause is pickle's own."""


class _Written(NamedTuple):
    """A pickled fetch spec in its files."""

    file: SharedFile
    size: int
    blocks: Blocks


class Payload:
    """The pickled fetch spec. Among the arguments of a process, it arrives as a PickledSpec."""

    def __init__(self, spec: FetchSpec, *, in_place_of_fork: bool) -> None:
        self._spec = spec
        self._main = main_module.describe()
        self._as_torch = not (in_place_of_fork or spec.by_sample)
        # A fork would have seen the globals as they are now, not as an import leaves them.
        found: list[tuple[Any, str, Any]] = []
        if in_place_of_fork:
            found = [*discovery.named_globals(spec), *discovery.class_settings(spec)]
        self._default_dtype = torch.get_default_dtype() if in_place_of_fork else None
        self._globals = [entry for entry in found if self._can_pickle(entry)]
        self._environment = dict(os.environ) if in_place_of_fork else None
        self._collector = _Collector()
        self._failure: Exception | None = None
        # Windows copies handles for one process at a time, so there each start pickles.
        self._written = None if WINDOWS else self._write_collecting()
        self.raise_if_unpicklable()

    def raise_if_unpicklable(self) -> None:
        """On Windows, that is known only once a worker has been started."""
        if (error := self._failure) is None:
            return
        self._failure = None
        self._collector.close()
        if isinstance(error, MemoryError):
            raise error
        raise Unpicklable(f"{self._culprit()}, which cannot be pickled ({error})") from error

    def _write_collecting(self) -> _Written | None:
        with _spawning(self._collector):
            return self._try_to_write()

    def _try_to_write(self) -> _Written | None:
        try:
            return None if self._failure else self._write()
        except Exception as error:
            self._failure = error
            return None

    def _write(self) -> _Written:
        file = SharedFile.create("payload")
        blocks = Blocks()
        with open(file.descriptor, "wb", closefd=False) as stream:
            pickler = _SpecPickler(stream, self._main, blocks, as_torch=self._as_torch)
            pickler.dump(self._spec)
            pickler.dump((self._globals, self._default_dtype))
            pickler.dump(dict(pickler.by_value))
            return _Written(file, stream.tell(), blocks)

    def _attempt(self, value: Any) -> None:
        with contextlib.closing(_Collector()) as collector, _spawning(collector):
            _SpecPickler(io.BytesIO(), self._main).dump(value)

    def _can_pickle(self, setting: tuple[Any, str, Any]) -> bool:
        try:
            self._attempt(setting)
        except Exception as error:
            log.info("Spawned workers have %s as their import leaves it: %s", setting[1], error)
            return False
        return True

    def _culprit(self) -> str:
        found = diagnosis.innermost_refused(self._spec, "", self._attempt) or ""
        return found.lstrip(". ")

    def __reduce__(self) -> tuple[Any, ...]:
        if (written := self._written or self._try_to_write()) is None:
            return os._exit, (0,)  # the process exists already, and would report a cut-off pickle
        duplicates = [reduction.DupFd(descriptor) for descriptor in self._collector.descriptors]
        return PickledSpec, (written, duplicates, self._main, self._environment)

    def close(self) -> None:
        self._collector.close()
        if self._written is not None:
            self._written.file.close()
            self._written.blocks.close()


class PickledSpec:
    """The fetch spec as a worker that was not forked gets it."""

    def __init__(
        self,
        written: _Written,
        duplicates: list[Any],
        main: MainModule | None,
        environment: dict[str, str] | None,
    ) -> None:
        self._written = written
        self._duplicates = duplicates
        self._main = main
        self._environment = environment

    def open(self) -> FetchSpec:
        if self._environment is not None:  # a fork server has that of its own start
            for name in os.environ.keys() - self._environment.keys():
                del os.environ[name]
            os.environ.update(self._environment)
        if self._main is not None:
            self._main.load()
        _received_descriptors[:] = [duplicate.detach() for duplicate in self._duplicates]
        # Mapped, because every worker's descriptor shares one offset.
        file, size, blocks = self._written
        data = Lease(Mapping(file, size), 0, size).array()
        file.close()
        stream = io.BufferedReader(MemoryReader(data.data))
        unpickler = pickle.Unpickler(stream, buffers=blocks.open())
        spec: FetchSpec = unpickler.load()
        settings, default_dtype = unpickler.load()
        for owner, name, value in settings:
            setattr(
                importlib.import_module(owner) if isinstance(owner, str) else owner, name, value
            )
        if default_dtype is not None:
            torch.set_default_dtype(default_dtype)
        by_value.remember_received(unpickler.load())
        return spec


class MemoryReader(io.RawIOBase):
    """A file over a memoryview. BytesIO would copy the whole payload first."""

    def __init__(self, data: memoryview) -> None:
        self._rest = data

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        size = min(len(buffer), len(self._rest))
        buffer[:size] = self._rest[:size]
        self._rest = self._rest[size:]
        return size


class _Descriptor:
    """A placeholder for a descriptor that is sent beside the pickle."""

    def __init__(self, place: int) -> None:
        self._place = place

    def detach(self) -> int:
        return _received_descriptors[self._place]


class _Collector:
    """A stand-in for the starting process, to which shared tensors and locks hand descriptors."""

    DupFd = _Descriptor

    def __init__(self) -> None:
        self.descriptors: list[int] = []

    def duplicate_for_child(self, descriptor: int) -> int:
        if WINDOWS:  # where this is a handle, and the pickle only a trial
            return descriptor
        self.descriptors.append(os.dup(descriptor))
        return len(self.descriptors) - 1

    def close(self) -> None:
        while self.descriptors:
            os.close(self.descriptors.pop())


@contextlib.contextmanager
def _spawning(collector: Any) -> Iterator[None]:
    context.set_spawning_popen(collector)
    try:
        yield
    finally:
        context.set_spawning_popen(None)


class _SpecPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """A cloudpickle that keeps shared tensors shared, and takes multiprocessing's objects."""

    dispatch_table: ClassVar[ChainMap[Any, Any]] = ChainMap(
        reduction.ForkingPickler._extra_reducers,  # type: ignore[attr-defined]
        cloudpickle.Pickler.dispatch_table,
    )

    def __init__(
        self,
        stream: Any,
        main: MainModule | None,
        blocks: Blocks | None = None,
        *,
        as_torch: bool = False,
    ) -> None:
        """Without `blocks` it only tries, and copies no buffer."""
        super().__init__(
            stream, pickle.HIGHEST_PROTOCOL, blocks.stays_in_pickle if blocks else _leave_out
        )
        self._importable = frozenset() if main is None else main.definitions
        self._as_torch = as_torch
        self.by_value: dict[int, Any] = {}

    def reducer_override(self, value: Any) -> Any:
        if type(value) is types.CodeType:
            return by_value.reduce_code(value)
        # torch would move it to shared memory, where workers overwrite each other's scratch space.
        if type(value) is torch.UntypedStorage and not self._as_torch and _is_private(value):
            return packing.reduce_storage(value)
        if self._as_torch and type(value) is np.ndarray and not _is_usual(value):
            return value.__reduce_ex__(pickle.DEFAULT_PROTOCOL)  # which may make it so
        # torch's own reduction forgets these two flags, and with them a sign.
        if type(value) is torch.Tensor and (value.is_conj() or value.is_neg()):
            return torch.detach, (value.resolve_conj().resolve_neg(),)
        # torch's workers would get a copy, but only of a spec that plain pickle can send.
        if (self.by_value or not self._as_torch) and (reduced := rng_state.reduce_global(value)):
            return reduced
        if not isinstance(value, type | types.FunctionType):
            return NotImplemented
        name = value.__qualname__
        in_script = value.__module__ == "__main__" and name in self._importable
        if in_script and getattr(sys.modules["__main__"], name, None) is value:
            return NotImplemented
        reduced = super().reducer_override(value)
        if reduced is not NotImplemented:
            self.by_value[by_value.remember_sent(value)] = value
        return reduced


def _leave_out(buffer: pickle.PickleBuffer) -> bool:
    return False


def _is_usual(array: np.ndarray[Any, Any]) -> bool:
    return bool(array.dtype.isnative and array.flags.writeable)


def _is_private(storage: torch.UntypedStorage) -> bool:
    return storage.device.type == "cpu" and not storage.is_shared()
