"""Deals what is left of an epoch out to another number of ranks."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

IndexRange = tuple[int, int, int]  # a rank of those that began the epoch, and a range of its places
RankShard = list[IndexRange]


def size(shard: RankShard) -> int:
    return sum(stop - start for _, start, stop in shard)


def cut(shard: RankShard, first: int, last: int) -> RankShard:
    """Places `first` up to `last` of the stretches laid end to end."""
    kept = []
    for rank, start, stop in shard:
        if max(first, 0) < min(last, stop - start):
            kept.append((rank, start + max(first, 0), min(stop, start + last)))
        first, last = first - (stop - start), last - (stop - start)
    return kept


class Batching(NamedTuple):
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
    sizes = list(map(size, shards))
    return [
        stretch
        for shard, held, count in zip(shards, sizes, batching.counts(sizes), strict=True)
        for stretch in cut(shard, batching.taken(held, count, batches), held)
    ]


def reshard(rest: RankShard, ranks: int, batching: Batching) -> list[RankShard]:
    """A sample is repeated only for a rank that would have fewer samples than batches."""
    share, extra = divmod(size(rest), ranks)
    edges = [rank * share + min(rank, extra) for rank in range(ranks + 1)]
    shards = [cut(rest, edges[rank], edges[rank + 1]) for rank in range(ranks)]
    for shard, count in zip(shards, batching.counts(list(map(size, shards))), strict=True):
        if size(shard) < count:
            shard += cut(rest, 0, 1)
    return shards
