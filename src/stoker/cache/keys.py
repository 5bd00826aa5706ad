"""The keys of one function's calls."""

from __future__ import annotations

import ctypes
import os
import random
import re
import stat
from collections.abc import Callable, Iterator
from multiprocessing import sharedctypes
from typing import Any, NamedTuple

import numpy as np
import torch

from stoker.cache import files, hashing
from stoker.cache.hashing import ATOMS, Hash, Unhashable
from stoker.cache.inputs import Input, Inputs
from stoker.cache.session import CacheSession

# An input of up to this size is hashed at each call. A larger one is hashed once in an epoch, and
# again when another object takes its place.
MAX_REHASHED_BYTES = 512
MAX_REMEMBERED = 4096
MAX_SEARCHED_ITEMS = 16  # of an argument that may hold paths
MIN_FILE_AGE = 0.02  # seconds. Within a tick of its clock a file can change and keep its times

_FILE_NAME = re.compile(r"[^\n\0]{1,1024}\.\w{1,8}")
_LOGS = (list, set, dict, bytearray)
_COUNTERS = (int, float, np.ndarray, torch.Tensor, sharedctypes.SynchronizedBase, ctypes.c_long)
_UNKNOWN = Hash(b"", 0)


class InputReading(NamedTuple):
    """An input's value at one moment."""

    value: Any
    hash: Hash
    problem: str = ""  # why it has no hash


class Call(NamedTuple):
    """What goes into the key of one call."""

    arguments: Hash
    stamps: tuple[Any, ...] | None  # of the files that they name. None: one is being written
    instance: Any
    readings: dict[str, InputReading]


class Keys:
    """The maker of keys for one function and one class of `self`, in one fetcher's epoch."""

    def __init__(
        self, cache: CacheSession, function: Any, owner: type | None, key: Callable[..., Any] | None
    ) -> None:
        self._cache = cache
        self._choose = key
        self._is_method = owner is not None
        inputs = Inputs(function, owner)
        self._increments = inputs.increments
        self._inputs = inputs.variables if key is None else {}
        self._outside_key = {} if key is None else inputs.variables
        self.code = hashing.of_value(inputs.code).digest
        self._large: dict[tuple[str, int], InputReading] = {}
        self._has_checked_large = False
        # What any process of the job has seen the function do to its inputs.
        self._counters = {label for label in self._inputs if self.is_marked("counter", label)}
        self._handles = {label for label in self._inputs if self.is_marked("handle", label)}

    def is_marked(self, *fact: str) -> bool:
        return self._cache.find(hashing.of_atoms((self.code, fact))) is not None

    def mark(self, *fact: str) -> None:
        self._cache.put(hashing.of_atoms((self.code, fact)), b"")

    def begin(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        instance = args[0] if self._is_method else None
        if self._choose is not None:
            given: tuple[Any, ...] = (self._choose(*args, **kwargs),)
            names: list[str] = []
        else:
            names = sorted(kwargs)
            given = (*args[self._is_method :], *(kwargs[name] for name in names))
        if ATOMS.issuperset(map(type, given)):
            arguments = Hash(hashing.of_atoms((given, *names)), 0)
        else:
            try:
                arguments = hashing.of_value((given, *names))
            except Unhashable as error:
                what = "an argument" if self._choose is None else "what its key= returns"
                raise Unhashable(f"{what} cannot be part of the key: {error}") from error
        readings = {
            label: self._read(each, instance, again=False)
            for label, each in self._inputs.items()
            if label not in self._counters
        }
        return Call(arguments, _stamps(given), instance, readings)

    def _read(self, source: Input, instance: Any, *, again: bool) -> InputReading:
        value = source.read(instance)
        if type(value) in (type(None), bool, int, float):
            return InputReading(value, Hash(repr(value).encode(), 0))
        place = source.label, id(value)
        if not again and (known := self._large.get(place)) is not None:
            return known
        try:
            reading = InputReading(value, hashing.of_value(value))
        except Unhashable as error:
            reading = InputReading(value, _UNKNOWN, str(error))
        if not again and (reading.problem or reading.hash.size > MAX_REHASHED_BYTES):
            self._remember(place, reading)
        return reading

    def _remember(self, place: tuple[str, int], reading: InputReading) -> None:
        """It holds the value, so that its id passes to no other. Those of large values must go."""
        size = (
            sum(each.hash.size for each in self._large.values()) if reading.hash.size >> 16 else 0
        )
        if len(self._large) >= MAX_REMEMBERED or size > hashing.MAX_HASHED_BYTES:
            self._large = {}
        self._large[place] = reading

    def generators(self, call: Call) -> list[Any]:
        """The random generators, other than the global ones, that the function may draw from."""
        hashes = call.arguments, *(reading.hash for reading in call.readings.values())
        found = [generator for each in hashes for generator in each.generators]
        for source in self._outside_key.values():
            value = source.read(call.instance)
            held = getattr(value, "__dict__", {}).values() if value is call.instance else [value]
            found += [each for each in held if _has_state(each)]
        return found

    def key(self, call: Call) -> bytes:
        parts = []
        for label, reading in call.readings.items():
            if label in self._counters:
                continue
            if label in self._handles and (reading.problem or reading.value is None):
                continue
            if reading.problem and not self._inputs[label].is_global:
                raise Unhashable(f"{label} cannot be part of the key: {reading.problem}")
            parts.append((label, reading.hash.digest))
        return hashing.of_atoms((self.code, call.arguments.digest, call.stamps, *parts))

    def changed_by(self, call: Call) -> list[str]:
        """After the function has run: the inputs that are now different, and still count.

        A counter or a log that it writes to is no input, and is left out from now on. So is a
        handle that it has opened, which can only follow from its other inputs.
        """
        changed = []
        checks_large = not self._has_checked_large
        self._has_checked_large = True
        for label, before in call.readings.items():
            is_large = before.hash.size > MAX_REHASHED_BYTES
            if before.problem or label in self._counters or (is_large and not checks_large):
                continue
            after = self._read(self._inputs[label], call.instance, again=True)
            if after.hash.digest == before.hash.digest:
                continue
            is_log = isinstance(before.value, _LOGS) and after.value is before.value
            if is_log or (self._increments and isinstance(before.value, _COUNTERS)):
                self._counters.add(label)
                self.mark("counter", label)
            elif before.value is None and after.problem:
                self._handles.add(label)
                self.mark("handle", label)
            elif not is_large:
                changed.append(label)
        return changed


def _has_state(value: Any) -> bool:
    return issubclass(type(value), hashing.GENERATORS) and type(value) is not random.SystemRandom


def _stamps(arguments: tuple[Any, ...]) -> tuple[Any, ...] | None:
    """Of the files that the arguments name, so that a file that changes is read again."""
    found = []
    for path in _paths(arguments):
        try:
            status = os.stat(path)
        except (OSError, ValueError):
            continue
        if stat.S_ISREG(status.st_mode):
            if abs(files.age(status)) < MIN_FILE_AGE:
                return None
            found.append(files.describe(status))
    return tuple(found)


def _paths(arguments: Any, depth: int = 2) -> Iterator[Any]:
    for value in arguments:
        if type(value) is int:
            continue
        if isinstance(value, str):
            if "://" not in value and _FILE_NAME.fullmatch(value):
                yield value
        elif isinstance(value, os.PathLike):
            yield value
        elif depth and isinstance(value, dict | list | tuple) and len(value) <= MAX_SEARCHED_ITEMS:
            yield from _paths(value.values() if isinstance(value, dict) else value, depth - 1)
