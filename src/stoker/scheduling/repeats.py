"""Decides from digests of their first samples whether workers give the same records.

Equal samples are plain. With only one field equal, or with values that are merely close, it
depends on the field. One that is irregular cannot agree by chance. One that runs like a counter
agrees in any healthy dataset that counts its steps, and so needs a cursor to be suspected too.
"""

from __future__ import annotations

import enum
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

_MIN_SAMPLES = 8
_MIN_SAMPLES_IF_CLOSE = 16
_MIN_LABEL_CHANGES = 16
_MIN_BATCH_SIZE = 4  # below it, neighbouring samples that share a field look like repeats
_MIN_SIGMAS = 6.0
_CLOSE = 0.25  # of the spread
_MAX_LAG = 32

_Levels = NDArray[np.float64]


class SampleDigest(NamedTuple):
    """A sample in a few numbers."""

    key: int  # a hash of its index
    hashes: tuple[int, ...]  # of each field
    levels: tuple[float, ...]  # each field's mean, or NaN


class Suspicion(enum.IntEnum):
    """What a reading of the dataset's code suggests."""

    NONE = 0
    POSSIBLE = 1  # it steps through something, or ignores its index
    READS_RECORDS = 2  # one after another


class Repeat(NamedTuple):
    """What the workers' first samples have in common."""

    samples: int
    field: int | None  # None: all of them
    is_exact: bool = True


class RepeatDetector:
    """The first samples of each worker of a pool, and the judgement of them."""

    def __init__(self, workers: int, *, is_iterable: bool) -> None:
        self._is_iterable = is_iterable
        self._samples: list[list[SampleDigest]] = [[] for _ in range(workers)]
        self._batches = [0] * workers
        self._ended: set[int] = set()
        self._judged = 0, False
        self._divides = False  # a copy has asked how many workers there are
        self.splits = False
        """Whether a worker's copy has asked which worker it is."""

    @property
    def has_judged(self) -> bool:
        return self._judged[0] >= 2 * _MIN_SAMPLES_IF_CLOSE

    def add(
        self,
        worker: int,
        batch: list[SampleDigest],
        *,
        splits: bool = False,
        divides: bool = False,
        ended: bool = False,
        suspicion: Suspicion = Suspicion.NONE,
    ) -> Repeat | None:
        self._samples[worker] += batch
        self._batches[worker] += bool(batch)
        self.splits |= splits
        self._divides |= divides
        if ended:
            self._ended.add(worker)
        workers = len(self._samples)
        common = min(map(len, self._samples))
        whole = len(self._ended) == workers and common == max(map(len, self._samples))
        # Judging anew for every sample would cost more than loading small ones.
        is_due = common > 1.2 * self._judged[0] or whole != self._judged[1]
        if workers < 2 or common < (2 if whole else _MIN_SAMPLES) or not is_due:
            return None
        starts = [samples[:common] for samples in self._samples]
        if not self._is_iterable and not self._can_tell(starts, suspicion):
            return None
        self._judged = common, whole
        return self._judge(starts, suspicion, whole=whole)

    def _can_tell(self, starts: list[list[SampleDigest]], suspicion: Suspicion) -> bool:
        """Equal indices rightly give equal samples, as does data with the period of a batch."""
        same_keys = sum(a.key == b.key for a, b in zip(starts[0], starts[1], strict=True))
        if 2 * same_keys > len(starts[0]):
            return False
        size = len(self._samples[0]) / self._batches[0]
        return bool(suspicion) or (size >= _MIN_BATCH_SIZE and len(starts[0]) >= 2 * size)

    def _judge(
        self, starts: list[list[SampleDigest]], suspicion: Suspicion, *, whole: bool
    ) -> Repeat | None:
        count = len(starts[0])
        hashes = [[sample.hashes for sample in start] for start in starts]
        if _alike(hashes) and _is_varied(hashes[0]):
            return Repeat(count, None)
        if self._divides and self._is_iterable:  # such as the same places in different images
            return None
        reads_records = suspicion is Suspicion.READS_RECORDS and not self.splits
        for field in range(min(len(sample) for start in hashes for sample in start)):
            column = [[sample[field] for sample in start] for start in hashes]
            if _alike(column):
                first = np.array([sample.levels[field] for sample in starts[0]])
                counts = reads_records or not _is_regular(first)
                if (_is_varied(column[0]) and counts) or _are_ragged_labels(column[0]):
                    return Repeat(count, field)
            elif self.splits and self._is_iterable:
                continue
            elif whole and _overlap(column):  # each worker has shuffled the same records
                return Repeat(count, field)
            elif (suspicion or self._is_iterable) and count >= _MIN_SAMPLES_IF_CLOSE:
                levels = np.array([[sample.levels[field] for sample in s] for s in starts])
                if _is_varied(column[0]) and _are_close(levels, reads_records=reads_records):
                    return Repeat(count, field, is_exact=False)
        return None


def _alike(sequences: Sequence[Sequence[object]]) -> bool:
    return all(sequence == sequences[0] for sequence in sequences)


def _is_varied(values: Sequence[object]) -> bool:
    """Data with few distinct values proves nothing."""
    return 2 * len(set(values)) > len(values)


def _are_ragged_labels(labels: Sequence[object]) -> bool:
    """Few values, in an order too ragged to come from a counter and too long to agree by chance."""
    changes = sum(before != after for before, after in itertools.pairwise(labels))
    periods = range(1, len(labels) // 2 + 1)
    is_ragged = changes >= _MIN_LABEL_CHANGES and all(labels[n:] != labels[:-n] for n in periods)
    return is_ragged and not _is_varied(labels) and _returns_often(labels)


def _returns_often(labels: Sequence[object]) -> bool:
    """A counter that is divided changes often too, but never goes back to an earlier value."""
    runs = [label for label, _ in itertools.groupby(labels)]
    return not _is_varied(runs)


def _overlap(sequences: Sequence[Sequence[object]]) -> bool:
    """Each has no value twice, as draws with replacement would, yet they have many in common."""
    sets = [set(sequence) for sequence in sequences]
    distinct = all(len(found) == len(sequences[0]) for found in sets)
    return distinct and all(len(found & sets[0]) >= _MIN_SAMPLES for found in sets)


def _spread(levels: _Levels) -> float:
    half = len(levels) // 2
    return float(np.median(np.abs(levels[half : 2 * half] - levels[:half])))


def _is_regular(levels: _Levels) -> bool:
    """Whether they could be computed from a step's number: a count, a grid or a schedule."""
    if not np.isfinite(levels).all():
        return False
    steps = np.diff(levels)
    is_monotonic = (steps >= 0).all() or (steps <= 0).all()
    has_few_steps = len(np.unique(steps.astype(np.float32))) <= max(2, len(steps) // 4)
    scale = max(_spread(levels), float(np.ptp(levels)) / 2)
    is_smooth = np.abs(np.diff(steps)).max(initial=0) < _CLOSE * scale
    is_a_trend = np.median(np.abs(steps)) < _CLOSE * _spread(levels)
    return bool(is_monotonic or has_few_steps or is_smooth or is_a_trend)


def _are_close(levels: _Levels, *, reads_records: bool) -> bool:
    """Whether each worker's row is the first one's, but for noise."""
    if not (np.abs(levels) < 1e30).all():
        return False
    first, *others = levels
    if not _is_regular(first):
        return all(_move_together(first, other) for other in others)
    return reads_records and all(_differ_by_noise(first, other) for other in others)


def _differ_by_noise(first: _Levels, second: _Levels) -> bool:
    """Sorted data that is rightly split differs by little too, but always in one direction."""
    gaps = first - second
    both_ways = min((gaps > 0).sum(), (gaps < 0).sum()) >= max(2, len(gaps) // 10)
    return bool(both_ways and np.median(np.abs(gaps)) < _CLOSE * _spread(first))


def _move_together(first: _Levels, second: _Levels) -> bool:
    """By the rank correlation of their changes. A periodic schedule correlates at a lag too."""
    a, b = (_standard_ranks(np.diff(levels)) for levels in (first, second))
    correlation = min(float(a @ b) / len(a), 1 - 1e-9)
    # Successive changes share a value, which makes them worth two thirds as many.
    if correlation <= 0 or math.atanh(correlation) * math.sqrt((len(a) - 3) / 1.5) < _MIN_SIGMAS:
        return False
    lags = range(1, min(_MAX_LAG, len(a) // 2) + 1)
    return all(float(a[lag:] @ b[:-lag]) / (len(a) - lag) < 0.8 * correlation for lag in lags)


def _standard_ranks(values: _Levels) -> _Levels:
    ranks = np.searchsorted(np.sort(values), values).astype(np.float64)
    standard: _Levels = (ranks - ranks.mean()) / (ranks.std() or 1.0)
    return standard
