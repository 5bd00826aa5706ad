"""One copy of a dataset for each process and thread that reads it."""

from __future__ import annotations

import functools
import os
import threading
from typing import Any

from stoker.fetch import rng_state
from stoker.system.forks import ProcessLock

_building = ProcessLock()


class PerThreadCopies:
    """The copies of a PerWorker dataset, each built by the thread that reads it."""

    in_use = False  # whether this process has any, and so must look for them

    def __init__(self, factory: functools.partial[Any]) -> None:
        PerThreadCopies.in_use = True
        self._factory = factory
        self._rng_states = rng_state.get_global_states()
        self._draws = True  # until a build shows otherwise
        self._assigned: dict[str, Any] = {}
        # Those of other processes are never dropped: finalising an inherited handle can hang.
        self._built: dict[tuple[int, int], Any] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_built": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        PerThreadCopies.in_use = True
        vars(self).update(state)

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

    def assign(self, name: str, value: Any) -> None:
        """Set an attribute on this thread's copy, and on those that other threads build later."""
        setattr(self.get(), name, value)
        self._assigned[name] = value

    def _build(self) -> Any:
        copy = self._build_with_common_draws() if self._draws else self._factory()
        for name, value in self._assigned.items():
            setattr(copy, name, value)
        return copy

    def _build_with_common_draws(self) -> Any:
        """Or each copy would shuffle its index differently. Threads must take turns for this."""
        with _building.get():
            current = rng_state.get_global_states()
            rng_state.set_global_states(self._rng_states)
            try:
                copy = self._factory()
                self._draws = rng_state.get_global_states() != self._rng_states
                return copy
            finally:
                rng_state.set_global_states(current)

    @property
    def arguments(self) -> list[Any]:
        return [*self._factory.args, *self._factory.keywords.values()]
