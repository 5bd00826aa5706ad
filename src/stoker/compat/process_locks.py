"""multiprocessing's locks in a worker, by way of its private names."""

from __future__ import annotations

import sys
from multiprocessing import util
from typing import Any

from stoker.errors import log


class ProcessLocks:
    """The locks that this process shares with others. None, if their private names have moved."""

    def __init__(self) -> None:
        self._semaphores: list[Any] = []
        self._held_at_managers = 0
        self.exist = False
        try:
            self._find()
        except (KeyError, AttributeError, RuntimeError):
            log.debug("multiprocessing's locks cannot be listed.", exc_info=True)
            self._semaphores = []

    def _find(self) -> None:
        registered = list(vars(util)["_afterfork_registry"].values())
        if (module := sys.modules.get("multiprocessing.synchronize")) is not None:
            self._semaphores = [one for one in registered if issubclass(type(one), module.SemLock)]
            self.is_any_held()
        self.exist = bool(self._semaphores)
        proxy_class = getattr(sys.modules.get("multiprocessing.managers"), "AcquirerProxy", ())
        if any(issubclass(type(one), proxy_class) for one in registered):
            self._count_calls(proxy_class)
            self.exist = True

    def _count_calls(self, proxy_class: Any) -> None:
        """A Manager's lock keeps no state on this side."""
        call = proxy_class._callmethod

        def counting(proxy: Any, name: str, *args: Any, **kwargs: Any) -> Any:
            self._held_at_managers -= name == "release"
            result = call(proxy, name, *args, **kwargs)
            self._held_at_managers += name == "acquire" and bool(result)
            return result

        proxy_class._callmethod = counting

    def is_any_held(self) -> bool:
        """By a thread of this process."""
        is_held = (lock._semlock._count() > 0 for lock in self._semaphores)
        return self._held_at_managers > 0 or any(is_held)
