"""A bounded set of open handles that threads share."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from typing import Generic, TypeVar

_T = TypeVar("_T")


class _Slot(Generic[_T]):
    def __init__(self) -> None:
        self.opening = threading.Lock()
        self.handle: _T | None = None


class Handles(Generic[_T]):
    """The most recently used handles, by shard. One closes when its last user lets go of it."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._lock = threading.Lock()
        self._slots: OrderedDict[int, _Slot[_T]] = OrderedDict()

    def __len__(self) -> int:
        return len(self._slots)

    def get(self, shard: int, open_shard: Callable[[int], _T]) -> _T:
        return self._fill(self._slot(shard), shard, open_shard)

    def open_ahead(self, shard: int, open_shard: Callable[[int], _T]) -> None:
        def try_to_open(slot: _Slot[_T]) -> None:
            with suppress(Exception):  # whoever needs the shard tries again, and reports
                self._fill(slot, shard, open_shard)

        if shard not in self._slots:
            threading.Thread(
                target=try_to_open, args=(self._slot(shard),), name="stoker-open-ahead", daemon=True
            ).start()

    def _slot(self, shard: int) -> _Slot[_T]:
        with self._lock:
            slot = self._slots.get(shard)
            if slot is None:
                slot = self._slots[shard] = _Slot()
                if len(self._slots) > self._limit:
                    self._slots.popitem(last=False)
            self._slots.move_to_end(shard)
            return slot

    @staticmethod
    def _fill(slot: _Slot[_T], shard: int, open_shard: Callable[[int], _T]) -> _T:
        with slot.opening:
            if slot.handle is None:
                slot.handle = open_shard(shard)
            return slot.handle
