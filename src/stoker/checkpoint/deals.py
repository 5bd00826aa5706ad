"""The batches of one of stoker's samplers, from any place and for any number of ranks."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

from stoker.checkpoint.sampler_state import SamplerInfo
from stoker.checkpoint.state import Deal
from stoker.samplers import resharding
from stoker.samplers.base import RankSampler


def hands_of(core: RankSampler, deal: Deal) -> list[resharding.RankShard]:
    ranks = range(deal.ranks)
    return deal.hands or [[(rank, deal.offset, core._length(deal.ranks, rank))] for rank in ranks]


def batching_of(core: RankSampler, batch_size: int | None, drop_last: bool) -> resharding.Batching:
    return resharding.Batching(batch_size or 1, drop_last, core._evens_ranks)


def any_left(sampling: SamplerInfo, deal: Deal, batches: int) -> bool:
    batching = batching_of(sampling.core, sampling.batch_size, sampling.drop_last)
    return batches < max(batching.counts([*map(resharding.size, hands_of(sampling.core, deal))]))


def dealt(sampling: SamplerInfo, deal: Deal, first: int) -> Iterator[Any]:
    """This rank's batches from the `first` on, without going through those before."""
    core = sampling.core
    batching = batching_of(core, sampling.batch_size, sampling.drop_last)
    hands = hands_of(core, deal)
    sizes = list(map(resharding.size, hands))
    held, count = sizes[core.rank], batching.counts(sizes)[core.rank]
    rest = resharding.cut(hands[core.rank], batching.taken(held, count, first), held)
    keys = itertools.chain.from_iterable(
        itertools.islice(core._order(deal.seed, deal.epoch, deal.ranks, rank, start), stop - start)
        for rank, start, stop in rest
    )
    for size in batching.sizes(held, count, first):
        yield list(itertools.islice(keys, size)) if sampling.batched else next(keys)
