"""Batches of samples of like length, so that little of a padded batch is padding.

Lengths fall into buckets that are 6% wide. With the samples laid out bucket by bucket, the ends of
the batches depend on the lengths alone, so every epoch has the same number of batches. Each epoch
shuffles the samples within each bucket, and then the steps: sets of batches of like cost, one
for each rank.
"""

from __future__ import annotations

import itertools
import zlib
from collections.abc import Iterable, Iterator, Mapping, Set, Sized
from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from stoker.errors import warn
from stoker.samplers.base import LaunchedSampler, LoaderBatching, whole_number
from stoker.samplers.resharding import ShardPlan

# A row for each batch: where it starts and stops among the samples, which are laid out by bucket.
Batches = NDArray[np.int64]

MAX_SAMPLES = 2**31 - 1
MAX_LENGTH = 2**31 - 1
_BUCKET_RATIO = 1.06
# The least length of each bucket. Whole numbers, so that all machines agree on them.
_EDGES = np.unique([0, *(int(_BUCKET_RATIO**power) for power in range(400))])
_CHUNK = 1 << 18
_RULE = f"Each length must be a whole number from 0 to {MAX_LENGTH:,}."


class BucketSampler(LaunchedSampler):
    """A batch sampler that batches samples of like length. Each pass over it is the next epoch.

    Args:
        lengths: Each sample's length, in tokens or frames.
        batch_size: The most samples in a batch.
        max_tokens: The most that a batch's size times its greatest length may be.
        shuffle: False gives the same batches in each epoch, the costliest first.
        seed: Must be the same on every rank.
        num_replicas: The number of ranks. None: as torch.distributed or the launcher says when
            the sampler is used, and otherwise 1.
        rank: This process's. None: likewise.
    """

    _gives_batches = True

    def __init__(
        self,
        lengths: Iterable[int],
        batch_size: int | None = None,
        *,
        max_tokens: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
        num_replicas: int | None = None,
        rank: int | None = None,
    ) -> None:
        if batch_size is None and max_tokens is None:
            raise ValueError("BucketSampler needs batch_size, max_tokens, or both.")
        self._batch_size = None if batch_size is None else whole_number("batch_size", batch_size, 1)
        self._max_tokens = None if max_tokens is None else whole_number("max_tokens", max_tokens, 1)
        self._shuffle = bool(shuffle)
        super().__init__(seed, num_replicas, rank)
        checked = _checked(lengths)
        self._checksum = zlib.crc32(checked.data)
        edges = _EDGES
        if max_tokens is not None and (over := checked > min(max_tokens, MAX_LENGTH)).any():
            edges = np.union1d(edges, [max_tokens + 1])
            first = int(over.argmax())
            warn(
                f"{np.count_nonzero(over):,} samples are longer than max_tokens={max_tokens}, such "
                f"as sample {first}, of length {checked[first]}. Each gets a batch of its own, "
                "which is over the budget. Truncate them, or raise max_tokens."
            )
        self._samples, self._bucket_stops, self._longest = _into_buckets(checked, edges)
        self._batches = self._cut()
        self._counted: tuple[ShardPlan, int] | None = None  # the steps of a resharded plan

    @property
    def batch_size(self) -> int | None:
        return self._batch_size

    @property
    def max_tokens(self) -> int | None:
        return self._max_tokens

    def _cut(self) -> Batches:
        """A batch's last sample is in its longest bucket, which therefore decides its size."""
        stop = len(self._samples)
        stops = [np.array([stop])]
        if self._batch_size is not None and self._max_tokens is None and stop % self._batch_size:
            # The short batch is of the longest samples, where it saves the most padding.
            stop -= stop % self._batch_size
            stops.append(np.array([stop]))
        starts = [0, *self._bucket_stops[:-1].tolist()]
        for start, longest in zip(starts[::-1], self._longest[::-1].tolist(), strict=False):
            size = min(self._batch_size or MAX_SAMPLES, MAX_SAMPLES)
            if self._max_tokens is not None:
                size = min(size, max(1, self._max_tokens // max(1, longest)))
            if stop > start:
                stops.append(np.arange(stop - size, start - size, -size).clip(0))
                stop = int(stops[-1][-1])
        edges = np.concatenate(stops)[::-1]
        return np.stack([edges[:-1], edges[1:]], axis=1)

    def _costs(self, batches: Batches) -> NDArray[np.int64]:
        """Padded tokens, at most."""
        longest = self._longest[self._bucket_stops.searchsorted(batches[:, 1])]
        return np.asarray((batches[:, 1] - batches[:, 0]) * longest)

    def _steps(self, batches: Batches, ranks: int, rng: np.random.Generator) -> Batches:
        """The batches by step and by rank."""
        while missing := -len(batches) % ranks:
            batches = self._with_more(batches, missing)
        # Among like costs, like lengths: attention costs more than the number of tokens says.
        order = np.lexsort((batches[:, 1], _EDGES.searchsorted(self._costs(batches), "right")))
        steps = order[::-1].reshape(-1, ranks)
        if self._shuffle:
            steps = rng.permuted(steps[rng.permutation(len(steps))], axis=1)
        return batches[steps]

    def _with_more(self, batches: Batches, missing: int) -> Batches:
        """Halves the costliest. Only if each is a single sample are the cheapest repeated."""
        by_cost = np.argsort(self._costs(batches), kind="stable")
        chosen = by_cost[(batches[:, 1] - batches[:, 0])[by_cost] > 1][-missing:]
        if not len(chosen):
            return np.concatenate([batches, batches[np.resize(by_cost, missing)]])
        upper = batches[chosen]
        upper[:, 0] = (upper.sum(axis=1) + 1) // 2
        more = np.concatenate([batches, upper])
        more[chosen, 1] = upper[:, 0]
        return more

    def _steps_of(self, plan: ShardPlan) -> Batches:
        """A plan's settings list each resharding: the steps before it, and the ranks after."""
        rng = np.random.default_rng([plan.seed % 2**64, plan.epoch, 1])
        steps = self._steps(self._batches, plan.ranks, rng)
        done = plan.offset
        for number in range(_reshardings(plan)):
            done += plan.settings[f"steps before resharding {number}"]
            left = steps[done:].reshape(-1, 2)
            _, once = np.unique(left[:, 0], return_index=True)  # without the ranks' repeats
            left = left[once][~np.isin(left[once, 0], steps[:done, :, 0])]
            steps = self._steps(left, plan.settings[f"ranks after resharding {number}"], rng)
            done = 0
        return steps[done:]

    def _batches_of(self, plan: ShardPlan, rank: int, first: int) -> Iterator[list[int]]:
        own = self._steps_of(plan)[first:, rank].copy()
        samples = self._samples
        if self._shuffle:
            samples = samples.copy()
            rng = np.random.default_rng([plan.seed % 2**64, plan.epoch, 2])
            for start, stop in itertools.pairwise([0, *self._bucket_stops.tolist()]):
                rng.shuffle(samples[start:stop])
        for chunk in range(0, len(own), 1024):
            for start, stop in own[chunk : chunk + 1024].tolist():
                yield samples[start:stop].tolist()

    def _length(self, ranks: int, rank: int) -> int:
        return -(-len(self._batches) // ranks)

    def _order(self, seed: int, epoch: int, ranks: int, rank: int, start: int) -> Iterator[Any]:
        return self._batches_of(ShardPlan(seed, epoch, start, ranks, {}), rank, 0)

    def _shape(self) -> dict[str, int]:
        return {
            "records": len(self._samples),
            "checksum of lengths": self._checksum,
            "batch_size": self._batch_size or 0,
            "max_tokens": self._max_tokens or 0,
            "shuffle": self._shuffle,
        }

    def _count_batches(self, plan: ShardPlan, batching: LoaderBatching) -> int:
        # A checkpoint may ask after every batch, so the usual answer must be cheap.
        if not _reshardings(plan):
            return self._length(plan.ranks, 0) - plan.offset
        if self._counted is None or self._counted[0] != plan:
            self._counted = plan, len(self._steps_of(plan))
        return self._counted[1]

    def _resume(self, plan: ShardPlan, batching: LoaderBatching, first: int) -> Iterator[Any]:
        return self._batches_of(plan, self.rank, first)

    def _reshard(
        self, plan: ShardPlan, delivered: int, before: LoaderBatching, after: LoaderBatching
    ) -> ShardPlan:
        number = _reshardings(plan)
        added = {
            f"steps before resharding {number}": delivered,
            f"ranks after resharding {number}": self.num_replicas,
        }
        return replace(plan, settings={**plan.settings, **added})


def _reshardings(plan: ShardPlan) -> int:
    return sum(name.startswith("ranks after resharding") for name in plan.settings)


def _checked(lengths: Any) -> NDArray[np.int32]:
    if isinstance(lengths, torch.Tensor):
        lengths = lengths.detach().cpu()
    elif not isinstance(lengths, Iterable):
        raise TypeError(f"lengths must hold a length for each sample, but it is {lengths!r}.")
    if isinstance(lengths, Sized) and len(lengths) > MAX_SAMPLES:
        raise ValueError(f"lengths has {len(lengths):,} entries; the limit is {MAX_SAMPLES:,}.")
    if isinstance(lengths, Mapping | Set):
        raise TypeError("lengths must be in the order of the samples, not in a dict or a set.")
    items = lengths if hasattr(lengths, "__array__") or isinstance(lengths, list) else [*lengths]
    try:
        values = np.asarray(items)
    except ValueError:  # entries of several shapes
        values = np.empty(1, object)
    if values.ndim != 1 or values.dtype.kind not in "iuf":
        wrong = next(
            (f"lengths[{at}] is {x!r:.80}" for at, x in enumerate(items) if not _is_length(x)),
            f"it is an array of {values.dtype}",
        )
        raise ValueError(f"{_RULE} But {wrong}.")
    for start in range(0, len(values), _CHUNK):
        chunk = values[start : start + _CHUNK].astype(np.float64)
        is_valid = (chunk >= 0) & (chunk <= MAX_LENGTH) & (chunk == np.floor(chunk))
        if not is_valid.all():
            at = start + int(is_valid.argmin())
            raise ValueError(f"{_RULE} But lengths[{at}] is {values[at]}.")
    return values.astype("<i4")


def _is_length(value: Any) -> bool:
    return (
        isinstance(value, Real) and not isinstance(value, bool) and 0 <= float(value) <= MAX_LENGTH
    )


def _into_buckets(
    lengths: NDArray[np.int32], edges: NDArray[np.int64]
) -> tuple[NDArray[np.int32], NDArray[np.int64], NDArray[np.int64]]:
    """The samples by length; where each bucket that has any stops; and its greatest length."""
    # With its index in each key there are no ties, whose order would depend on the processor.
    keys = lengths.astype(np.int64)
    keys <<= 32
    for start in range(0, len(keys), _CHUNK):
        keys[start : start + _CHUNK] += np.arange(start, min(start + _CHUNK, len(keys)))
    keys.sort()
    stops = np.union1d(keys.searchsorted(edges[edges <= MAX_LENGTH] << 32), [len(keys)])[1:]
    return keys.astype(np.int32), stops, keys[stops - 1] >> 32
