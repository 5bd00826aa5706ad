"""What stoker's samplers share: an epoch that moves on by itself, and a shard for each rank."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from torch.utils.data import Sampler

from stoker.samplers import ranks as job_ranks
from stoker.samplers import resharding
from stoker.samplers.resharding import Batching, RankShard, ShardPlan

# A loader's batch_size and drop_last. The size is None if the loader does not make the batches.
LoaderBatching = tuple[int | None, bool]


def whole_number(name: str, value: Any, minimum: int) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be a whole number, but it is {value!r}.")
    if value < minimum:
        raise ValueError(f"{name} must be at least {minimum}, but it is {value!r}.")
    return operator.index(value)


class RankSampler(Sampler[Any]):
    """The base of stoker's samplers, whose order for any rank any process can compute.

    That lets a checkpoint be a few numbers, a `ShardPlan`, and the rest of an epoch be resharded.
    The loader does so through `_plan`, `_count_batches`, `_resume` and `_reshard`, which have
    underscores only to keep them out of the public samplers' surface.
    """

    num_replicas: int
    rank: int
    seed: int
    _gives_batches = False  # it is a batch sampler
    _epoch = 0
    _position = 0
    _begun = False
    _passes = 0
    _assumed_alone = False  # it was built before there was a process group

    @property
    def epoch(self) -> int:
        return self._epoch

    @epoch.setter
    def epoch(self, epoch: int) -> None:
        RankSampler.set_epoch(self, epoch)  # a subclass's may assign the attribute

    def __len__(self) -> int:
        return self._length(self.num_replicas, self.rank)

    def _length(self, ranks: int, rank: int) -> int:
        raise NotImplementedError

    def _order(self, seed: int, epoch: int, ranks: int, rank: int, start: int) -> Iterator[Any]:
        """One rank's indices, or batches of them, from `start` on."""
        raise NotImplementedError

    def _shape(self) -> dict[str, int]:
        """What the order depends on, besides the arguments of `_order`."""
        raise NotImplementedError

    def _all_indices(self) -> range | None:
        """Every index that it can give, if they are a range."""
        return range(self._shape()["records"])

    def _unpadded_length(self, ranks: int, rank: int) -> int:
        """Without the padding, where that is known."""
        return self._length(ranks, rank)

    @property
    def _evens_ranks(self) -> bool:
        return True

    def set_epoch(self, epoch: int) -> None:
        # Training loops set the epoch that they have just resumed, which must keep its position.
        if self._begun or epoch != self.epoch:
            self._move_to(whole_number("epoch", epoch, 0), 0)

    def state_dict(self) -> dict[str, int]:
        """The position after the last index given out, which is ahead of a loader's last batch."""
        ended = self._begun and self._position == len(self)
        epoch, position = (self.epoch + 1, 0) if ended else (self.epoch, self._position)
        return {"seed": self.seed, "epoch": epoch, "position": position, **self._settings()}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        missing = sorted(self.state_dict().keys() - state.keys())
        if missing:
            raise ValueError(f"This is not the state of such a sampler: it lacks {missing}.")
        for name, value in self._settings().items():
            if state["position"] and state[name] != value:
                raise ValueError(
                    f"The state was saved within an epoch with {name}={state[name]}, but this "
                    f"sampler has {name}={value}, so records would be lost or repeated. Use the "
                    "same settings, or start the epoch again with set_epoch()."
                )
        self.seed = state["seed"]
        self._move_to(state["epoch"], state["position"])

    def __iter__(self) -> Iterator[Any]:
        # A generator, because loaders make iterators that they never start.
        self._move_to(*self._upcoming())
        self._begun = True
        this_pass = self._passes
        ranks = self.num_replicas, self.rank
        for index in self._order(self.seed, self.epoch, *ranks, self._position):
            if self._passes == this_pass:
                self._position += 1
            yield index

    def _upcoming(self) -> tuple[int, int]:
        """The epoch and position at which the next pass will start."""
        return (self.epoch + 1, 0) if self._begun else (self.epoch, self._position)

    def _move_to(self, epoch: int, position: int) -> None:
        self._epoch = epoch
        self._position = position
        self._begun = False
        self._passes += 1

    def _use_up(self, epoch: int) -> None:
        """A resumed loader serves the rest of this epoch by itself."""
        self._move_to(epoch, len(self))
        self._begun = True

    def _settings(self) -> dict[str, int]:
        return {**self._shape(), "num_replicas": self.num_replicas}

    def _plan(self) -> ShardPlan:
        """The plan of the next pass."""
        epoch, offset = self._upcoming()
        return ShardPlan(self.seed, epoch, offset, self.num_replicas, self._shape())

    def _count_batches(self, plan: ShardPlan, batching: LoaderBatching) -> int:
        """The most batches that any rank has under a plan."""
        sizes = list(map(resharding.size, self._shards(plan)))
        return max(self._batching(batching).counts(sizes))

    def _resume(self, plan: ShardPlan, batching: LoaderBatching, first: int) -> Iterator[Any]:
        """This rank's batches from the `first` on, without going through those before."""
        batches = self._batching(batching)
        shards = self._shards(plan)
        sizes = list(map(resharding.size, shards))
        held = sizes[self.rank]
        count = batches.counts(sizes)[self.rank]
        rest = resharding.cut(shards[self.rank], batches.taken(held, count, first), held)
        indices = itertools.chain.from_iterable(
            itertools.islice(
                self._order(plan.seed, plan.epoch, plan.ranks, rank, start), stop - start
            )
            for rank, start, stop in rest
        )
        for size in batches.sizes(held, count, first):
            yield next(indices) if batching[0] is None else list(itertools.islice(indices, size))

    def _reshard(
        self, plan: ShardPlan, delivered: int, before: LoaderBatching, after: LoaderBatching
    ) -> ShardPlan:
        """A plan, for this sampler's ranks, of what is left after `delivered` batches a rank."""
        left = resharding.remaining(self._shards(plan), self._batching(before), delivered)
        rest = [
            (rank, start, max(start, min(stop, self._unpadded_length(plan.ranks, rank))))
            for rank, start, stop in left
        ]
        shards = resharding.reshard(rest, self.num_replicas, self._batching(after))
        return replace(plan, shards=shards)

    def _shards(self, plan: ShardPlan) -> list[RankShard]:
        return plan.shards or [
            [(rank, plan.offset, self._length(plan.ranks, rank))] for rank in range(plan.ranks)
        ]

    def _batching(self, batching: LoaderBatching) -> Batching:
        batch_size, drop_last = batching
        return Batching(batch_size or 1, drop_last, self._evens_ranks)


class LaunchedSampler(RankSampler):
    """A `RankSampler` that, unless it is told, asks the job for its ranks each time it is used.

    It may thus be built before torch.distributed is initialised.
    """

    def __init__(self, seed: int, num_replicas: int | None, rank: int | None) -> None:
        self.seed = whole_number("seed", seed, -(2**63))
        self.epoch = 0
        self._ranks = (
            None if num_replicas is None else whole_number("num_replicas", num_replicas, 1)
        )
        self._rank = None if rank is None else whole_number("rank", rank, 0)
        if num_replicas is not None and rank is not None:
            self._check_rank()

    @property
    def num_replicas(self) -> int:
        return job_ranks.current().total if self._ranks is None else self._ranks

    @num_replicas.setter
    def num_replicas(self, value: int) -> None:
        self._ranks = value

    @property
    def rank(self) -> int:
        if self._rank is not None:
            return self._rank
        own, total = job_ranks.current()
        if total == 1 < self.num_replicas:
            raise ValueError("num_replicas needs a rank: torch.distributed is not initialised.")
        return own if self.num_replicas > 1 else 0

    @rank.setter
    def rank(self, value: int) -> None:
        self._rank = value

    def __len__(self) -> int:
        self._check_rank()
        return super().__len__()

    def __iter__(self) -> Iterator[Any]:
        self._check_rank()
        return super().__iter__()

    def _check_rank(self) -> None:
        if self.rank >= self.num_replicas:
            raise ValueError(
                f"Invalid rank {self.rank}: it must be below num_replicas, {self.num_replicas}."
            )
