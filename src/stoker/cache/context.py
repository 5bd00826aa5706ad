"""The context that loading code runs in under `cache=`, with the patches that it needs."""

from __future__ import annotations

import importlib
import sys
import threading
from collections.abc import Callable
from contextvars import Token
from typing import Any, NamedTuple

from stoker.cache import session
from stoker.cache.host import CacheSpec
from stoker.cache.session import CacheSession, Fingerprint
from stoker.images import FastImages
from stoker.images.counts import thread
from stoker.system.forks import ProcessLock

_ABSENT = object()
# A library is patched only once the user's code has imported it.
_LIBRARIES = {"PIL.Image": "stoker.cache.pillow", "cv2": "stoker.cache.opencv"}


class Hook(NamedTuple):
    """A function to stand in a class or a module. It must pass on calls that have no session."""

    owner: Any
    name: str
    function: Callable[..., Any]
    replaces: Any = _ABSENT  # it is left out if anything else stands there


class _Patches:
    """The cache's patches, in place while any thread of the process is loading with a cache."""

    def __init__(self) -> None:
        self._lock = ProcessLock()
        self._hooks: dict[str, list[Hook]] = {}
        self._applied: list[Hook] = []
        self._users = 0

    def acquire(self, *, looks_again: bool) -> None:
        with self._lock.get():
            if not self._users:
                for library, module in _LIBRARIES.items():
                    if (looks_again or library not in self._hooks) and _is_imported(library):
                        found = importlib.import_module(module).hooks()
                        self._hooks[library] = [Hook(*each) for each in found]
                hooks = (hook for group in self._hooks.values() for hook in group)
                self._applied = [
                    h for h in hooks if vars(h.owner).get(h.name, _ABSENT) is h.replaces
                ]
                for hook in self._applied:
                    setattr(hook.owner, hook.name, hook.function)
            self._users += 1

    def release(self) -> None:
        with self._lock.get():
            self._users -= 1
            for owner, name, function, replaced in () if self._users else self._applied:
                if vars(owner).get(name) is not function:
                    continue
                if replaced is _ABSENT:
                    delattr(owner, name)
                else:
                    setattr(owner, name, replaced)


class _Entries(threading.local):
    """A thread's record of what to put back, for each `with` that it is inside."""

    def __init__(self) -> None:
        self.stack: list[tuple[Token[CacheSession | None], Any]] = []


_patches = _Patches()
_entries = _Entries()


def _is_imported(name: str) -> bool:
    module = sys.modules.get(name)
    return module is not None and not getattr(module.__spec__, "_initializing", False)


def preload() -> None:
    """Imports what caching needs, so that forked workers do not each have to."""
    _patches.acquire(looks_again=False)
    _patches.release()
    if "stoker.images.installer" in sys.modules:
        importlib.import_module("stoker.cache.recipes")


class Caching:
    """The context in which this thread's images and `cached` functions use the store.

    It enters the fast image path too. It can be entered again, and by several threads.
    """

    def __init__(
        self,
        spec: CacheSpec,
        fast_images: FastImages,
        fingerprint: Fingerprint,
        *,
        has_threads: bool,
    ) -> None:
        self.session = CacheSession(spec.open(), fingerprint, has_threads=has_threads)
        self._fast_images = fast_images
        self._is_new = True

    def start_epoch(self) -> None:
        self.session.memo.clear()

    def __enter__(self) -> None:
        self._fast_images.__enter__()
        _patches.acquire(looks_again=self._is_new)
        self._is_new = False
        _entries.stack.append((session.current.set(self.session), thread.load_cached))
        thread.load_cached = getattr(sys.modules.get("stoker.cache.pillow"), "load_cached", None)

    def __exit__(self, *error: object) -> None:
        token, thread.load_cached = _entries.stack.pop()
        session.current.reset(token)
        _patches.release()
        self._fast_images.__exit__()
