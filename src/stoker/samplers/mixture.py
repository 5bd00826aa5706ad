"""Draws from several datasets by weight, without replacement, in constant memory.

Each dataset has a fixed quota in every epoch, and is read through one shuffled pass after another,
across epochs. The epoch is one sequence, in which the datasets are evenly interleaved. It is
computed a chunk at a time, and each rank has one range of it.
"""

from __future__ import annotations

import itertools
import math
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set, Sized
from fractions import Fraction
from numbers import Real
from typing import Any

import numpy as np
import torch.utils.data
from numpy.typing import NDArray

from stoker.errors import warn
from stoker.samplers.base import LaunchedSampler, whole_number
from stoker.samplers.permutation import Permutation

MAX_SAMPLES = 2**62
_CHUNK = 1 << 15
_SHUFFLED_TOGETHER = 16  # neighbours, so that the datasets do not come in a fixed pattern


class MixtureSampler(LaunchedSampler, torch.utils.data.DistributedSampler[int]):
    """A sampler of a ConcatDataset that mixes its datasets by weight. Each pass is the next epoch.

    It is a DistributedSampler so that frameworks do not split it by rank again.

    Args:
        datasets_or_sizes: The ConcatDataset, or its datasets or their sizes, in its order.
        weights: Each dataset's share of the samples. They need not add up to 1.
        num_samples: The samples in an epoch, over all ranks. None: the sum of the sizes.
        seed: Must be the same on every rank.
        num_replicas: The number of ranks. None: as torch.distributed or the launcher says when
            the sampler is used, and otherwise 1.
        rank: This process's. None: likewise.
    """

    shuffle = True
    drop_last = False

    def __init__(
        self,
        datasets_or_sizes: torch.utils.data.ConcatDataset[Any] | Iterable[Sized | int],
        weights: Iterable[float],
        *,
        num_samples: int | None = None,
        seed: int = 0,
        num_replicas: int | None = None,
        rank: int | None = None,
    ) -> None:
        super().__init__(seed, num_replicas, rank)
        self._sizes = _sizes(datasets_or_sizes)
        shares = _shares(_as_list("weights", weights), self._sizes)
        self._offsets = list(itertools.accumulate(self._sizes, initial=0))
        total = self._offsets[-1] if num_samples is None else num_samples
        self._total = whole_number("num_samples", total, 1)
        if max(self._total, self._offsets[-1]) > MAX_SAMPLES:
            raise ValueError(
                f"num_samples and the sum of the sizes are limited to {MAX_SAMPLES:,}."
            )
        self._quotas = _quotas(shares, self._total)
        if never := [n for n, share in enumerate(shares) if share and not self._quotas[n]]:
            warn(
                f"The weights of datasets {never} come to less than one of an epoch's "
                f"{self._total:,} samples, so they are never drawn. Raise them, or num_samples."
            )

    def _start_of(self, ranks: int, rank: int) -> int:
        share, extra = divmod(self._total, ranks)
        return rank * share + min(rank, extra)

    def _length(self, ranks: int, rank: int) -> int:
        return -(-self._total // ranks)

    def _unpadded_length(self, ranks: int, rank: int) -> int:
        return self._start_of(ranks, rank + 1) - self._start_of(ranks, rank)

    def _all_indices(self) -> range | None:
        drawn = (quota or not size for quota, size in zip(self._quotas, self._sizes, strict=True))
        return super()._all_indices() if all(drawn) else None

    def _shape(self) -> dict[str, int]:
        return {
            "records": self._offsets[-1],
            "num_samples": self._total,
            "checksum of sizes and weights": zlib.crc32(repr((self._sizes, self._quotas)).encode()),
        }

    def _order(self, seed: int, epoch: int, ranks: int, rank: int, start: int) -> Iterator[int]:
        # A rank whose range is one short ends with the first sample of the next.
        position = self._start_of(ranks, rank) + start
        left = self._length(ranks, rank) - start
        while left > 0:
            chunk, within = divmod(position % self._total, _CHUNK)
            indices = self._chunk(seed, epoch, chunk)[within:][:left]
            yield from indices.tolist()
            position += len(indices)
            left -= len(indices)

    def _chunk(self, seed: int, epoch: int, chunk: int) -> NDArray[np.int64]:
        before = _drawn(self._quotas, chunk * _CHUNK)
        after = _drawn(self._quotas, min((chunk + 1) * _CHUNK, self._total))
        counts = {n: after[n] - before[n] for n in range(len(before)) if after[n] > before[n]}
        rng = np.random.default_rng([seed % 2**64, epoch, chunk])
        # Each dataset's draws are evenly spaced over the chunk.
        times = np.concatenate([(np.arange(n) + rng.random()) / n for n in counts.values()])
        datasets = np.repeat(list(counts), list(counts.values()))[np.argsort(times, kind="stable")]
        whole = len(datasets) - len(datasets) % _SHUFFLED_TOGETHER
        groups = datasets[:whole].reshape(-1, _SHUFFLED_TOGETHER)
        rng.permuted(groups, axis=1, out=groups)
        rng.shuffle(datasets[whole:])
        draws = [
            self._draws(seed, dataset, epoch * self._quotas[dataset] + before[dataset], count)
            for dataset, count in counts.items()
        ]
        indices = np.empty(len(datasets), np.int64)
        indices[np.argsort(datasets, kind="stable")] = np.concatenate(draws)
        return indices

    def _draws(self, seed: int, dataset: int, first: int, count: int) -> NDArray[np.int64]:
        """Indices of a dataset's draws from the `first` on, counted over all epochs."""
        size = self._sizes[dataset]
        passes_before, start = divmod(first, size)
        passes, positions = np.divmod(np.arange(start, start + count, dtype=np.int64), size)
        variants = passes.astype(np.uint64) + np.uint64(passes_before % 2**64)
        within = Permutation(size, seed, dataset).at(positions, variants)
        return within.astype(np.int64) + self._offsets[dataset]


def _drawn(quotas: Sequence[int], position: int) -> list[int]:
    """Each dataset's draws among the epoch's first `position`.

    Halving the list keeps each count within a few of its share, and never lets one decrease.
    """
    if len(quotas) == 1:
        return [position]
    left = quotas[: len(quotas) // 2]
    right = quotas[len(quotas) // 2 :]
    from_left = position and position * sum(left) // sum(quotas)
    return _drawn(left, from_left) + _drawn(right, position - from_left)


def _quotas(shares: list[Fraction], total: int) -> list[int]:
    """Whole numbers that add up to `total`, by the largest remainders."""
    quotas = [math.floor(share * total) for share in shares]
    by_remainder = sorted(range(len(shares)), key=lambda n: quotas[n] - shares[n] * total)
    for dataset in by_remainder[: total - sum(quotas)]:
        quotas[dataset] += 1
    return quotas


def _as_list(name: str, given: Any) -> list[Any]:
    is_unfit = isinstance(given, Mapping | Set | torch.utils.data.Dataset)
    if is_unfit or not isinstance(given, Iterable):
        raise TypeError(
            f"{name} must be a list with an entry for each dataset, not {type(given).__name__}."
        )
    return list(given.tolist() if hasattr(given, "tolist") else given)


def _sizes(given: Any) -> list[int]:
    is_joined = isinstance(given, torch.utils.data.ConcatDataset)
    sizes = []
    for number, each in enumerate(
        given.datasets if is_joined else _as_list("datasets_or_sizes", given)
    ):
        name = f"datasets_or_sizes[{number}]"
        if isinstance(each, Sized):
            sizes.append(len(each))
        elif not hasattr(each, "__float__"):
            raise TypeError(
                f"{name} must be a size or have len(), which {type(each).__name__} lacks."
            )
        elif each >= 0 and each % 1 == 0:
            sizes.append(int(each))
        else:
            raise ValueError(f"{name} must be a whole number of at least 0, but it is {each!r}.")
    return sizes


def _shares(weights: list[Any], sizes: list[int]) -> list[Fraction]:
    if len(weights) != len(sizes):
        raise ValueError(f"There are {len(weights)} weights for {len(sizes)} datasets.")
    exact = []
    for number, weight in enumerate(weights):
        if isinstance(weight, torch.Tensor) and weight.ndim == 0:
            weight = weight.item()
        if not isinstance(weight, Real) or not 0 <= float(weight) < math.inf:
            raise ValueError(
                f"weights[{number}] must be a finite number of at least 0, but it is {weight!r}."
            )
        if weight and not sizes[number]:
            raise ValueError(f"weights[{number}] is {weight!r}, but dataset {number} is empty.")
        exact.append(Fraction(float(weight)))
    total = sum(exact)
    if not total:
        raise ValueError(f"At least one of the weights must be above 0, but they are {weights}.")
    return [weight / total for weight in exact]
