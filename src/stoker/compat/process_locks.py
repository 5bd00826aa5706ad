"""multiprocessing's locks and semaphores in this process, by way of its private names."""

from __future__ import annotations

import sys
from multiprocessing import util
from typing import Any

from stoker.errors import log


def known_locks() -> list[Any]:
    """None of them, if multiprocessing keeps them elsewhere than it did."""
    module = sys.modules.get("multiprocessing.synchronize")
    if module is None:
        return []
    try:
        registered = list(vars(util)["_afterfork_registry"].values())
        locks = [each for each in registered if issubclass(type(each), module.SemLock)]
        is_any_held(locks)
    except (KeyError, AttributeError, RuntimeError):
        log.debug("multiprocessing's locks cannot be listed.", exc_info=True)
        return []
    return locks


def is_any_held(locks: list[Any]) -> bool:
    """By a thread of this process."""
    return any(lock._semlock._count() > 0 for lock in locks)
