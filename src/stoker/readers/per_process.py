"""State that must stay in the process that made it: handles, connections, locks and threads."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from typing import Any, Generic, TypeVar
from weakref import WeakKeyDictionary

_T = TypeVar("_T")

# Values live here and not on their holders, so a pickled or copied reader has none.
_values: WeakKeyDictionary[PerProcess[Any], Any] = WeakKeyDictionary()
_lock = threading.RLock()
# Never finalised: that could wait for threads that the child lacks, or end the parent's sessions.
_inherited: list[Any] = []


class PerProcess(Generic[_T]):
    """`make()`'s result, made anew in each process and dropped with this holder."""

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


def _start_afresh() -> None:
    global _lock
    _lock = threading.RLock()
    _inherited.extend(_values.values())
    _values.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_afresh)
