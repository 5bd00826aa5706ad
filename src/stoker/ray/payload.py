"""What a worker on another machine gets instead of a fork.

That is the fetch spec, as one pickle that holds everything by value, and the process's environment.
"""

from __future__ import annotations

import contextlib
import importlib
import io
import os
import pickle
import sys
import types
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
import threadpoolctl
import torch

from stoker import errors
from stoker.cache.host import CacheSpec
from stoker.compat import torch_private
from stoker.errors import add_note, warn
from stoker.fetch import diagnosis, rng_state
from stoker.fetch.spec import FetchSpec
from stoker.inspect import discovery, graph
from stoker.safety.advice import BUILD_PER_WORKER
from stoker.transport import by_value, packing
from stoker.transport.slab import Bytes
from stoker.worker.payload import MemoryReader

_PACKAGE = os.path.dirname(errors.__file__) + os.sep


def pack(spec: FetchSpec) -> tuple[Bytes, list[str]]:
    """The pickle, and the installed libraries that loading it will import."""
    named = [entry for entry in discovery.named_globals(spec) if _can_pickle(entry)]
    stream = io.BytesIO()
    pickler = _Pickler(stream)
    try:
        pickler.dump(spec)
    except MemoryError:
        raise
    except Exception as error:
        culprit = (diagnosis.innermost_refused(spec, "", _attempt) or "").lstrip(". ")
        raise TypeError(
            f"With executor='ray' the dataset, collate_fn and worker_init_fn reach the workers as "
            f"a pickle, but {culprit}, which cannot be pickled ({error}).\nFix: {BUILD_PER_WORKER}"
        ) from error
    if pickler.met_shared_memory:
        warn(
            "The dataset holds a tensor in shared memory. With executor='ray' each worker gets a "
            "copy when it starts, so later writes are not seen elsewhere.\nFix: If it is only "
            "read, hold a clone() of it. Otherwise send the changing values in the sampler's keys.",
            "stale",
        )
    pickler.dump(named)
    pickler.dump(dict(pickler.by_value))
    return np.frombuffer(stream.getbuffer(), np.uint8), _libraries(pickler.modules)


def unpack(data: Bytes, address: str) -> FetchSpec:
    unpickler = pickle.Unpickler(io.BufferedReader(MemoryReader(data.data)))
    try:
        spec: FetchSpec = unpickler.load()
        for module, name, value in unpickler.load():
            if module != "__main__":  # whose functions bring their globals along
                setattr(importlib.import_module(module), name, value)
    except ImportError as error:
        add_note(
            error,
            f"The dataset needs a module that the Ray node at {address} cannot import. Install it "
            "on every node, or send your own code with ray.init(runtime_env={'working_dir': '.'}).",
        )
        raise
    by_value.remember_received(unpickler.load())
    return spec


def self_contained(order: packing.Packed) -> packing.Packed:
    """A task's indices, with the definitions of any classes of the script that they use."""
    data = order.inline or b""
    if b"__main__" not in data and by_value.__name__.encode() not in data:
        return order
    keys = packing.unpack(order)
    stream = io.BytesIO()
    first_pass = _Pickler(io.BytesIO())
    first_pass.dump(keys)
    _Pickler(stream).dump(_WithDefinitions(first_pass.by_value, keys))
    return packing.Packed(stream.getvalue())


class _WithDefinitions:
    """A wrapper that unpickles to `value`, and lets that worker send those definitions back."""

    def __init__(self, definitions: dict[int, Any], value: Any) -> None:
        self._arguments = definitions, value

    def __reduce__(self) -> tuple[Any, ...]:
        return _register_definitions, self._arguments


def _register_definitions(definitions: dict[int, Any], value: Any) -> Any:
    by_value.remember_received(definitions)
    return value


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """A cloudpickle pickler that copies storages once, and records the modules that it meets."""

    def __init__(self, stream: io.BytesIO) -> None:
        super().__init__(stream, pickle.HIGHEST_PROTOCOL)
        self.by_value: dict[int, Any] = {}
        self.met_shared_memory = False
        self.modules: set[str] = set()

    def reducer_override(self, value: Any) -> Any:
        if type(value) is types.CodeType:
            return by_value.reduce_code(value)
        if reduced := rng_state.reduce_global(value):
            return reduced
        # torch's own reduction would copy a whole storage for each of its views.
        if type(value) is torch.TypedStorage and torch_private.untyped(value).device.type == "cpu":
            return torch_private.typed, (torch_private.untyped(value), value.dtype)
        if type(value) is torch.UntypedStorage and value.device.type == "cpu":
            self.met_shared_memory |= value.is_shared()
            return packing.reduce_storage(value)
        if (module := _module_of(value)) is None:
            return NotImplemented
        reduced = super().reducer_override(value)
        if reduced is NotImplemented:
            self.modules.add(module)
        else:
            self.by_value[by_value.remember_sent(value)] = value
        return reduced


def _attempt(value: Any) -> None:
    _Pickler(io.BytesIO()).dump(value)


def _can_pickle(value: Any) -> bool:
    try:
        _attempt(value)
    except Exception:
        return False
    return True


def _module_of(value: Any) -> str | None:
    if graph.is_a(value, types.ModuleType):
        return str(graph.attributes(value).get("__name__"))
    return str(value.__module__) if graph.is_a(value, (type, types.FunctionType)) else None


def _libraries(names: set[str]) -> list[str]:
    """The installed modules in `names`, and those that the user's modules among them import."""
    found = []
    seen = {"__main__", None}
    pending = list[str | None](names)
    while pending:
        name = pending.pop()
        if name not in seen and (module := sys.modules.get(name or "")) is not None:
            seen.add(name)
            if graph.is_users_module(module):
                pending += map(_module_of, list(vars(module).values()))
            else:
                found.append(str(name))
    return sorted(found)


class ProcessEnv(NamedTuple):
    """What a forked worker would inherit from the training process, apart from the dataset.

    Environment variables are left out: they describe one machine, and may hold secrets.
    """

    early_path: list[str]  # what comes before the standard library
    late_path: list[str]
    folder: str | None
    package: str  # where stoker lies
    libraries: list[str]
    default_dtype: str
    blas_threads: int
    cache: CacheSpec | None = None  # the host opens the store, so that it outlives each worker

    @classmethod
    def capture(cls, libraries: list[str], *, caps_blas: bool, ray_sends_code: bool) -> ProcessEnv:
        """This process's. A working directory that Ray sends must not be hidden by a node's own."""
        folder = None
        path = [entry for entry in sys.path if os.path.isabs(entry)]
        with contextlib.suppress(OSError):
            folder = os.getcwd()
            path = list(map(os.path.abspath, sys.path))
        standard = os.path.dirname(os.__file__)
        early = path.index(standard) if standard in path else 0
        if ray_sends_code:
            folder = None
            early = 0
        pools = threadpoolctl.ThreadpoolController().select(user_api="blas").info()
        threads = 1 if caps_blas else max((pool["num_threads"] for pool in pools), default=1)
        dtype = str(torch.get_default_dtype()).removeprefix("torch.")
        return cls(path[:early], path[early:], folder, _PACKAGE, libraries, dtype, threads)

    def import_libraries(self) -> None:
        """Import in the host, so that only its first worker waits. The worker reports errors."""
        for name in self.libraries:
            with contextlib.suppress(Exception):
                importlib.import_module(name)

    def apply(self) -> None:
        """Set up the worker. Paths that its machine lacks are skipped."""
        if self.folder is not None:
            with contextlib.suppress(OSError):
                os.chdir(self.folder)
        sys.path[:] = dict.fromkeys([*self.early_path, *sys.path, *self.late_path])
        importlib.invalidate_caches()
        torch.set_default_dtype(getattr(torch, self.default_dtype))

    def match_blas(self) -> None:
        """Set BLAS's thread count. Ray leaves an actor one, which changes the last bits of sums.

        Best done before the fork, and only once: setting the count starts threads, which spin.
        """
        wanted = min(self.blas_threads, os.cpu_count() or 1)
        pools = threadpoolctl.ThreadpoolController().select(user_api="blas")
        if any(pool["num_threads"] != wanted for pool in pools.info()):
            pools.limit(limits=wanted)

    def translate(self, dump: str) -> str:
        """A stack dump with the training machine's path to stoker, by which reports filter."""
        return dump.replace(f'File "{_PACKAGE}', f'File "{self.package}')
