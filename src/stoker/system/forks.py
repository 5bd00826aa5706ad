"""Keeps one process's resources out of the processes that it forks."""

from __future__ import annotations

import contextlib
import os
import threading
import weakref
from collections.abc import Iterator
from dataclasses import dataclass


@dataclass(eq=False)
class Child:
    """A forked process, which sees whatever shared memory its parent had mapped."""

    alive: bool = True


# Nobody tells us when a process that someone else forked has ended.
STRANGER = Child()


class ProcessLock:
    """A new lock in each process, since a fork can copy one while it is held."""

    def __init__(self) -> None:
        self._locks: dict[int, threading.RLock] = {}

    def get(self) -> threading.RLock:
        pid = os.getpid()
        return self._locks.get(pid) or self._locks.setdefault(pid, threading.RLock())


class ForkAware:
    """The base of objects that must know of each fork, whoever calls it."""

    def __init__(self) -> None:
        _install_hooks()
        _aware[id(self)] = self

    def before_fork(self, child: Child) -> None:
        """Called in the parent."""

    def after_fork(self) -> None:
        """Called in the child, unless the object was meant for it."""


_aware: weakref.WeakValueDictionary[int, ForkAware] = weakref.WeakValueDictionary()
_forking = threading.local()
_hooked = False


@contextlib.contextmanager
def forking(child: Child, *handed_over: ForkAware) -> Iterator[None]:
    """Announce that this thread's next fork is `child`, and which objects it takes along."""
    _forking.child = child
    _forking.handed_over = handed_over
    try:
        yield
    finally:
        vars(_forking).clear()


def _install_hooks() -> None:
    global _hooked
    if not _hooked and hasattr(os, "register_at_fork"):
        _hooked = True
        os.register_at_fork(before=_before_fork, after_in_child=_after_fork)


def _all_aware() -> list[ForkAware]:
    return [item for reference in _aware.valuerefs() if (item := reference()) is not None]


def _before_fork() -> None:
    child = getattr(_forking, "child", STRANGER)
    for item in _all_aware():
        item.before_fork(child)


def _after_fork() -> None:
    kept = {id(item) for item in getattr(_forking, "handed_over", ())}
    vars(_forking).clear()
    for item in _all_aware():
        if id(item) not in kept:
            item.after_fork()
