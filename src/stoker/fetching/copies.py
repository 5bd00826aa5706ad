"""One copy of a dataset for each process and thread that reads it."""

from __future__ import annotations

import functools
import os
import threading
from typing import Any

from torch.utils.data import get_worker_info

from stoker.fetching import random_state
from stoker.system.forks import ProcessLock

_building = ProcessLock()


class Copies:
    def __init__(self, factory: functools.partial[Any]) -> None:
        self._factory = factory
        self._random_states = random_state.get_global_states()
        # Those of other processes are never dropped: finalising an inherited handle can hang.
        self._built: dict[tuple[int, int], Any] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_built": {}}

    def existing(self) -> Any:
        return self._built.get((os.getpid(), threading.get_ident()))

    def may_have(self, name: str) -> bool:
        """False if the factory is a class that lacks this attribute."""
        return not isinstance(self._factory.func, type) or hasattr(self._factory.func, name)

    def get(self) -> Any:
        found = self.existing()
        if found is None:
            found = self._built[os.getpid(), threading.get_ident()] = self._build()
        return found

    def _build(self) -> Any:
        """Every copy sees the same random draws, or each would shuffle its index differently."""
        with _building.get():
            current = random_state.get_global_states()
            random_state.set_global_states(self._random_states)
            try:
                return self._factory()
            finally:
                random_state.set_global_states(current)

    def in_reach(self) -> dict[str, Any]:
        """For the audit. A copy made in the training process is nothing that workers inherit."""
        copy = self.existing() if get_worker_info() is not None else None
        return {"copy": copy, "args": self._factory.args, "kwargs": self._factory.keywords}
