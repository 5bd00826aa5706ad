"""Open files and connections: kept by one process, shared by its threads, and bounded."""

from __future__ import annotations

import os
import threading
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Generic, TypeVar
from weakref import WeakKeyDictionary

_T = TypeVar("_T")

# Values live here and not on their holders, so a pickled or copied reader has none.
_values: WeakKeyDictionary[PerProcess[Any], Any] = WeakKeyDictionary()
_lock = threading.RLock()
# Never finalised: that could wait for threads that the child lacks, or end the parent's sessions.
_inherited: list[Any] = []


class PerProcess(Generic[_T]):
    """A holder of `make()`'s result, which each process makes for itself on first use."""

    def __init__(self, make: Callable[[], _T]) -> None:
        self._make = make

    def get(self) -> _T:
        value: _T | None = _values.get(self)
        if value is None:
            with _lock:
                value = _values.get(self)
                if value is None:
                    value = _values[self] = self._make()
        return value


def _reset_in_child() -> None:
    global _lock
    _lock = threading.RLock()
    _inherited.extend(_values.values())
    _values.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_in_child)


class _Entry(Generic[_T]):
    """One shard's handle, and the lock that is held while it is opened."""

    def __init__(self) -> None:
        self.opening = threading.Lock()
        self.handle: _T | None = None


class HandleCache(Generic[_T]):
    """The most recently used handles, by shard. One closes when nothing refers to it."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._lock = threading.Lock()
        self._entries: OrderedDict[int, _Entry[_T]] = OrderedDict()

    def __len__(self) -> int:
        return len(self._entries)

    def get(self, shard: int, open_shard: Callable[[int], _T]) -> _T:
        return self._fill(self._entry(shard), shard, open_shard)

    def open_ahead(self, shard: int, open_shard: Callable[[int], _T]) -> None:
        def try_to_open(entry: _Entry[_T]) -> None:
            with suppress(Exception):  # whoever needs the shard tries again, and reports
                self._fill(entry, shard, open_shard)

        if shard not in self._entries:
            threading.Thread(
                target=try_to_open,
                args=(self._entry(shard),),
                name="stoker-open-ahead",
                daemon=True,
            ).start()

    def _entry(self, shard: int) -> _Entry[_T]:
        with self._lock:
            entry = self._entries.get(shard)
            if entry is None:
                entry = self._entries[shard] = _Entry()
                if len(self._entries) > self._limit:
                    self._entries.popitem(last=False)
            self._entries.move_to_end(shard)
            return entry

    @staticmethod
    def _fill(entry: _Entry[_T], shard: int, open_shard: Callable[[int], _T]) -> _T:
        with entry.opening:
            if entry.handle is None:
                entry.handle = open_shard(shard)
            return entry.handle
