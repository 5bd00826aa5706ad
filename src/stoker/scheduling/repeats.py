"""Decides from digests of their first samples whether workers give the same records."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

Digest = tuple[int, ...]  # one number for each field of a sample

_ENOUGH = 8
_ENOUGH_LABELS = 32


class Repeats:
    def __init__(self, workers: int) -> None:
        self._digests: list[list[Digest]] = [[] for _ in range(workers)]
        self._ended: set[int] = set()
        self.splits = False

    def add(self, worker: int, digests: list[Digest], *, splits: bool, ended: bool) -> bool:
        """Whether it is now beyond doubt. `splits`: the worker's copy has asked which it is."""
        self._digests[worker] += digests
        self.splits |= splits
        if ended:
            self._ended.add(worker)
        common = min(map(len, self._digests))
        whole = len(self._ended) == len(self._digests) and common == max(map(len, self._digests))
        if len(self._digests) < 2 or common < (2 if whole else _ENOUGH):
            return False
        starts = [digests[:common] for digests in self._digests]
        if _alike(starts) and _is_varied(starts[0]):
            return True
        if self.splits:
            return False
        # Random augmentation leaves some fields alone, and shuffling leaves the set of records.
        fields = zip(*(zip(*start, strict=False) for start in starts), strict=False)
        return any(
            (_alike(field) and (_is_varied(field[0]) or _is_irregular(field[0])))
            or (whole and _overlap(field))
            for field in fields
        )


def _alike(sequences: Sequence[Sequence[object]]) -> bool:
    return all(sequence == sequences[0] for sequence in sequences)


def _is_varied(values: Sequence[object]) -> bool:
    """Data with few distinct values proves nothing."""
    return 2 * len(set(values)) > len(values)


def _is_irregular(labels: Sequence[object]) -> bool:
    """Too ragged to come from a counter, and too long to agree by chance."""
    changes = sum(before != after for before, after in itertools.pairwise(labels))
    periods = range(1, len(labels) // 2 + 1)
    return changes >= _ENOUGH_LABELS // 2 and all(labels[n:] != labels[:-n] for n in periods)


def _overlap(sequences: Sequence[Sequence[object]]) -> bool:
    """Each has no value twice, as draws with replacement would, yet they have many in common."""
    sets = [set(sequence) for sequence in sequences]
    distinct = all(len(found) == len(sequences[0]) for found in sets)
    return distinct and all(len(found & sets[0]) >= _ENOUGH for found in sets)
