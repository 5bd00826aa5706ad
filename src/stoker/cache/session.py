"""One fetcher's use of the store, and the context that its loading code runs in."""

from __future__ import annotations

import contextlib
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

from stoker.cache.counts import CacheCounts
from stoker.cache.store import Buffer, Entry, Store, Usage
from stoker.errors import show_bytes

# Changes whenever the generator that it is given draws.
Fingerprint = Callable[[Any], object]

current: ContextVar[CacheSession | None] = ContextVar("stoker.cache", default=None)
# Set while a result is computed that will be cached itself, so that its inputs need not be.
_is_inner: ContextVar[bool] = ContextVar("stoker.cache.inner", default=False)


class CacheSession:
    """One fetcher's use of the store: its counts, and what is worked out once in an epoch."""

    def __init__(self, store: Store | None, fingerprint: Fingerprint, *, has_threads: bool) -> None:
        """With no store it keeps nothing, and adds up what it is offered."""
        self.store = store
        self.fingerprint = fingerprint
        self.has_threads = has_threads
        self.memo: dict[Any, Any] = {}  # for the epoch
        self._lock = threading.Lock()
        self._counts = [0, 0]  # misses and hits
        self._offered_bytes = 0
        self._offered_seconds = 0.0
        self._warnings: list[str] = []
        self._warned: set[object] = set()

    def find(self, key: bytes) -> Entry | None:
        return None if self.store is None else self.store.find(key)

    def get(self, key: bytes) -> bytes | None:
        return None if self.store is None else self.store.get(key)

    def count(self, *, hit: bool) -> None:
        with self._lock:
            self._counts[hit] += 1

    def admits(self, key: bytes, size: int) -> bool:
        """Whether to make an entry. If it is wanted but has no room, its size is noted."""
        if self.store is None:
            self._offered_bytes += size
        elif self.store.has_room(size):
            return True
        else:
            with self._reporting_failure():
                self.store.note_refused(key, size)
        return False

    def put(self, key: bytes, *parts: Buffer) -> None:
        with self._reporting_failure():
            if self.store is not None:
                self.store.put(key, parts)

    def offer(self, key: bytes, parts: Sequence[Buffer]) -> None:
        if self.admits(key, sum(map(len, parts))):
            self.put(key, *parts)

    def spent(self, seconds: float) -> None:
        """Time that a hit would have saved."""
        self._offered_seconds += seconds

    @contextlib.contextmanager
    def _reporting_failure(self) -> Iterator[None]:
        try:
            yield
        except (OSError, MemoryError) as error:
            self.warn("write", f"The cache could not be written to ({error}). Loading goes on.")

    def warn(self, topic: object, message: str) -> None:
        """Once for each topic. The training process gives the warning."""
        if topic not in self._warned:
            self._warned.add(topic)
            self._warnings.append(re.sub(r" at 0x\w+", "", message))  # the same in every worker

    def take(self) -> CacheCounts:
        """What happened since the last call. Called after each batch."""
        usage = Usage() if self.store is None else self.store.usage()
        if usage.is_short_of_memory:
            self.warn(
                "memory",
                f"The cache stopped growing at {show_bytes(usage.capacity)}, as this machine or "
                "its cgroup is running out of memory. Lower cache= to leave more for the rest.",
            )
        with self._lock:
            misses, hits = self._counts
            self._counts = [0, 0]
        offered = self._offered_bytes, self._offered_seconds
        counts = CacheCounts(hits, misses, *usage[:3], *offered, tuple(self._warnings))
        self._offered_bytes = 0
        self._offered_seconds = 0.0
        self._warnings = []
        return counts


def is_inner() -> bool:
    return _is_inner.get()


@contextlib.contextmanager
def keeping_only_the_result() -> Iterator[None]:
    """Images that are decoded inside are looked up, but not added."""
    token = _is_inner.set(True)
    try:
        yield
    finally:
        _is_inner.reset(token)
