"""What a fetcher tells the training process about the cache."""

from __future__ import annotations

from typing import NamedTuple


class CacheCounts(NamedTuple):
    """The lookups over some period of loading, and the store's bytes at its end."""

    hits: int = 0
    misses: int = 0
    capacity: int = 0
    used: int = 0
    needed: int = 0
    # Where there is no store, for the doctor: the bytes and the seconds of what could be cached.
    offered_bytes: int = 0
    offered_seconds: float = 0.0
    warnings: tuple[str, ...] = ()

    def then(self, later: CacheCounts) -> CacheCounts:
        # Workers' reports can pass each other, and the store only grows.
        store = later if later.used >= self.used else self
        return CacheCounts(
            self.hits + later.hits,
            self.misses + later.misses,
            store.capacity,
            store.used,
            store.needed,
            self.offered_bytes + later.offered_bytes,
            self.offered_seconds + later.offered_seconds,
            tuple(dict.fromkeys(self.warnings + later.warnings)),
        )
