"""Keeps the bytes of the batches in flight within memory_limit."""

from __future__ import annotations

from collections import deque


class Budget:
    """A batch starts with an allowance, and must ask before it outgrows it.

    The oldest batch is never refused, so one that is larger than the limit still gets through.
    """

    def __init__(self, limit: int, window: int) -> None:
        self._limit = limit
        self._share = limit // window
        self._recent: deque[int] = deque([0], maxlen=8)
        self._reserved: dict[int, int] = {}
        self._certain: set[int] = set()

    def admit(self, batch: int) -> int | None:
        """The batch's allowance, or None if it must wait. Called in the batches' order."""
        allowance = max(self._share, *self._recent)
        if self._reserved and sum(self._reserved.values()) + allowance > self._limit:
            return None
        self._reserved[batch] = allowance
        return allowance

    def extend(self, batch: int, size: int) -> bool:
        # Others with a smaller allowance are taken to be alike, and so to be waiting as well.
        others = sum(
            reserved
            for other, reserved in self._reserved.items()
            if other != batch and (other in self._certain or reserved >= size)
        )
        if batch != next(iter(self._reserved), batch) and others + size > self._limit:
            return False
        if batch in self._reserved:
            self._reserved[batch] = max(size, self._reserved[batch])
            self._certain.add(batch)
        return True

    def settle(self, batch: int, size: int) -> None:
        self._recent.append(size)
        self._reserved[batch] = size
        self._certain.add(batch)

    def release(self, batch: int) -> None:
        self._reserved.pop(batch, None)
        self._certain.discard(batch)
