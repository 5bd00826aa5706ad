"""Decides from digests of their first samples whether workers give the same records."""

from __future__ import annotations

_ENOUGH = 8


class Repeats:
    def __init__(self, workers: int) -> None:
        self._digests: list[list[int]] = [[] for _ in range(workers)]
        self._ended: set[int] = set()

    def add(self, worker: int, digests: list[int], *, ended: bool) -> bool:
        """Whether it is now beyond doubt. Data with few distinct values proves nothing."""
        self._digests[worker] += digests
        if ended:
            self._ended.add(worker)
        if len(self._digests) < 2:
            return False
        common = min(map(len, self._digests))
        whole = len(self._ended) == len(self._digests) and common == max(map(len, self._digests))
        starts = [digests[:common] for digests in self._digests]
        if 2 * len(set(starts[0])) <= common or common < (2 if whole else _ENOUGH):
            return False
        if whole and common >= _ENOUGH:  # each worker may have shuffled
            starts = [sorted(start) for start in starts]
        return all(start == starts[0] for start in starts)
