"""Divides what is left of an epoch among another number of ranks, or into other batches."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

# A rank of those that began the epoch, and the start and stop of some positions in its order.
IndexRange = tuple[int, int, int]
# What one rank is to load: these ranges, one after another.
RankShard = list[IndexRange]


@dataclass(frozen=True)
class ShardPlan:
    """All that fixes every rank's order in one epoch of one of stoker's samplers."""

    seed: int
    epoch: int
    offset: int  # in each rank's order, if the sampler itself was resumed
    ranks: int  # that began the epoch
    settings: dict[str, int]  # whatever else the order depends on
    shards: list[RankShard] | None = None  # by rank, once the epoch has been resharded


def size(shard: RankShard) -> int:
    return sum(stop - start for _, start, stop in shard)


def cut(shard: RankShard, first: int, last: int) -> RankShard:
    """Positions `first` up to `last` of the ranges laid end to end."""
    kept = []
    for rank, start, stop in shard:
        if max(first, 0) < min(last, stop - start):
            kept.append((rank, start + max(first, 0), min(stop, start + last)))
        first -= stop - start
        last -= stop - start
    return kept


class Batching(NamedTuple):
    """How the ranks cut their shards into batches."""

    batch_size: int
    drop_last: bool
    even: bool  # every rank must get the same number of batches

    def counts(self, sizes: Sequence[int]) -> list[int]:
        """How many batches each rank makes of its shard."""
        if self.drop_last:
            counts = [held // self.batch_size for held in sizes]
            return [min(counts)] * len(counts) if self.even else counts
        counts = [-(-held // self.batch_size) for held in sizes]
        return [max(counts)] * len(counts) if self.even else counts

    def taken(self, held: int, count: int, batches: int) -> int:
        """The samples in the first `batches` of `count`.

        A rank that is a sample short keeps one back for each batch to come, and repeats none.
        """
        batches = min(batches, count)
        return min(batches * self.batch_size, held - (count - batches))

    def sizes(self, held: int, count: int, first: int) -> Iterator[int]:
        for batch in range(first, count):
            yield self.taken(held, count, batch + 1) - self.taken(held, count, batch)


def remaining(shards: Sequence[RankShard], batching: Batching, batches: int) -> RankShard:
    """What no rank has loaded once each has had that many batches."""
    sizes = list(map(size, shards))
    return [
        index_range
        for shard, held, count in zip(shards, sizes, batching.counts(sizes), strict=True)
        for index_range in cut(shard, batching.taken(held, count, batches), held)
    ]


def reshard(rest: RankShard, ranks: int, batching: Batching) -> list[RankShard]:
    """A shard for each rank. Only one with fewer samples than batches repeats a sample."""
    share, extra = divmod(size(rest), ranks)
    edges = [rank * share + min(rank, extra) for rank in range(ranks + 1)]
    shards = [cut(rest, edges[rank], edges[rank + 1]) for rank in range(ranks)]
    for shard, count in zip(shards, batching.counts(list(map(size, shards))), strict=True):
        if size(shard) < count:
            shard += cut(rest, 0, 1)
    return shards
