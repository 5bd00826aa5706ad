"""Hashes of values and of code, which are the same in every process of a job.

Values that differ never get the same hash. Equal ones may get different hashes, which costs a miss.
"""

from __future__ import annotations

import hashlib
import marshal
import os
import pickle
import random
import threading
import types
from collections.abc import Iterator
from multiprocessing import sharedctypes, synchronize
from typing import Any, NamedTuple

import numpy as np
import torch

MAX_HASHED_BYTES = 256 << 20

ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes})
GENERATORS = (
    random.Random,
    np.random.Generator,
    np.random.RandomState,
    np.random.BitGenerator,
    torch.Generator,
)
_LOCKS = (type(threading.Lock()), type(threading.RLock()), threading.Semaphore, synchronize.SemLock)
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


class Unhashable(Exception):
    """The value cannot be compared with one in another process."""


class Hash(NamedTuple):
    """A value's hash, with what was learnt on the way."""

    digest: bytes
    size: int  # the bytes that went into it
    generators: tuple[Any, ...] = ()  # the random generators inside the value


def of_atoms(values: tuple[Any, ...]) -> bytes:
    """Of atoms and tuples of them. Version 2 of the format knows nothing of their identities."""
    return hashlib.sha256(marshal.dumps(values, 2)).digest()[:16]


def of_value(value: Any) -> Hash:
    hasher = _Hasher()
    try:
        hasher.dump(value)
    except Unhashable:
        raise
    except Exception as error:  # a __reduce__ can raise anything
        raise Unhashable(f"it cannot be pickled ({error})") from error
    return Hash(hasher.sink.hash.digest()[:16], hasher.sink.size, tuple(hasher.generators))


def is_users(file: str | None) -> bool:
    """Whether code in this file can change while a job runs, as in a notebook."""
    installed = ("site-packages", "dist-packages", "<frozen ")
    if file is None or any(part in file for part in installed):
        return False
    return not file.startswith((_STANDARD_LIBRARY, _PACKAGE))


def undecorated(function: Any) -> Any:
    """The function behind `stoker.cached`, which gives the same results."""
    # Another decorator's functools.wraps copies the mark, but wraps something else.
    while type(function) is types.FunctionType:
        inner = vars(function).get("_stoker_cached")
        if inner is None or inner is not vars(function).get("__wrapped__"):
            break
        function = inner
    return function


def nested_code(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from nested_code(constant)


def name_of(value: Any) -> tuple[str, str]:
    module = str(value.__module__)
    return "__main__" if module == "__mp_main__" else module, value.__qualname__


def contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # not yet assigned
        return None


class _Sink:
    """A file-like object that hashes what is written to it."""

    def __init__(self) -> None:
        self.hash = hashlib.sha256()
        self.size = 0

    def write(self, data: Any) -> None:
        view = pickle.PickleBuffer(data).raw()
        self.expect(len(view))
        self.size += len(view)
        self.hash.update(view)

    def expect(self, size: int) -> None:
        if self.size + size > MAX_HASHED_BYTES:
            raise Unhashable(f"it is larger than {MAX_HASHED_BYTES >> 20} MiB")


class _Hasher(pickle.Pickler):
    """A pickler whose output leaves out addresses and the order of sets, and includes code."""

    def __init__(self) -> None:
        self.sink = _Sink()
        self.generators: list[Any] = []
        self._seen: dict[int, tuple[int, Any]] = {}
        super().__init__(self.sink, 5)
        self.fast = True  # no memo, by which equal strings would differ from identical ones

    def persistent_id(self, value: Any) -> Any:
        """What to pickle in place of the value. None: the value itself."""
        kind = type(value)
        if kind in ATOMS or kind is tuple or kind is pickle.PickleBuffer:
            return None
        if (seen := self._seen.get(id(value))) is not None:
            return seen[0]
        self._seen[id(value)] = len(self._seen), value
        if kind is list or kind is dict:
            return None
        if kind is set or kind is frozenset:
            return kind.__name__, *sorted(of_value(item).digest for item in value)
        if issubclass(kind, GENERATORS):
            self.generators.append(value)
            return ("generator", value.get_state()) if issubclass(kind, torch.Generator) else None
        if issubclass(kind, torch.Tensor):
            return self._describe_tensor(value)
        if issubclass(kind, np.ndarray):
            self.sink.expect(value.nbytes)
        if issubclass(kind, _LOCKS):
            return ("lock",)
        if issubclass(kind, sharedctypes.SynchronizedBase):
            return "shared", bytes(value.get_obj())
        return _describe_code(value)

    def _describe_tensor(self, tensor: torch.Tensor) -> tuple[Any, ...]:
        self.sink.expect(tensor.numel() * tensor.element_size())
        plain = tensor.as_subclass(torch.Tensor).detach().cpu().resolve_conj().resolve_neg()
        flat = plain.contiguous().as_strided((plain.numel(),), (1,)).view(torch.uint8)
        layout = str(plain.dtype), tuple(plain.shape), plain.stride(), str(tensor.device)
        return "tensor", type(tensor), layout, flat.numpy(), tuple(vars(tensor).items())


def _describe_code(value: Any) -> tuple[Any, ...] | None:
    kind = type(value)
    if kind is types.CodeType:
        arguments = value.co_argcount, value.co_kwonlyargcount, value.co_flags & 0x0C
        names = value.co_names, value.co_varnames, value.co_freevars
        handlers = getattr(value, "co_exceptiontable", b"")
        return "code", value.co_code, handlers, value.co_consts, names, arguments
    if kind is types.FunctionType:
        return _describe_function(undecorated(value))
    if issubclass(kind, types.ModuleType):
        return "module", value.__name__
    if issubclass(kind, type):
        members = (item for base in value.__mro__ for item in sorted(vars(base).items()))
        methods = ((name, undecorated(member)) for name, member in members)
        codes = [(name, f.__code__) for name, f in methods if type(f) is types.FunctionType]
        return "class", name_of(value), *(each for each in codes if is_users(each[1].co_filename))
    return None


def _describe_function(function: Any) -> tuple[Any, ...]:
    code = function.__code__
    cells = tuple(map(contents, function.__closure__ or ()))
    if not is_users(code.co_filename):
        is_made_by_a_call = "<locals>" in function.__qualname__
        wrapped = vars(function).get("__wrapped__")
        return "function", name_of(function), code, cells if is_made_by_a_call else (), wrapped
    names = dict.fromkeys(name for each in nested_code(code) for name in each.co_names)
    found = ((name, function.__globals__.get(name)) for name in names)
    simple = ATOMS | {types.FunctionType}
    constants = tuple(each for each in found if each[1] is not None and type(each[1]) in simple)
    defaults = function.__defaults__, function.__kwdefaults__
    return "function", name_of(function), code, defaults, cells, constants
