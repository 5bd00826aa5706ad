"""An order that keeps neighbours close: shuffled blocks, then a shuffle within a window of them."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch.distributed
from numpy.typing import NDArray
from torch.utils.data import DistributedSampler

from stoker.samplers.base import RankSampler, whole_number

MAX_UPCOMING_BLOCKS = 8

Span = tuple[int, int]


class Layout(NamedTuple):
    """The blocks of a reader's records. Block b is the indices from edges[b] to edges[b + 1]."""

    edges: NDArray[np.int64]
    window: int  # blocks mixed at a time, unless the user says otherwise
    forward_only: bool = False  # going back inside a block is costly
    opens_ahead: bool = True


class IndexWithUpcoming(int):
    """An index that also names a record of each upcoming block, for workers to open ahead."""

    upcoming: tuple[int, ...] = ()


class BlockSampler(RankSampler):
    """The sampler that `Reader.sampler` gives."""

    def __init__(
        self,
        layout: Layout,
        *,
        shuffle: bool,
        seed: int,
        window: int | None,
        num_replicas: int | None,
        rank: int | None,
        drop_last: bool,
        batch_size: int | None,
        num_workers: int | None,
    ) -> None:
        distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        self._assumed_alone = num_replicas is None and not distributed
        if num_replicas is None:
            num_replicas = torch.distributed.get_world_size() if distributed else 1
        self.num_replicas = whole_number("num_replicas", num_replicas, 1)
        if rank is None and self.num_replicas > 1:
            if not distributed:
                raise ValueError("num_replicas needs a rank: torch.distributed is not initialised.")
            rank = torch.distributed.get_rank()
        self.rank = whole_number("rank", rank or 0, 0)
        if self.rank >= self.num_replicas:
            raise ValueError(f"rank must be below num_replicas, {num_replicas}, but it is {rank}.")
        if (batch_size is None) != (num_workers is None):
            raise ValueError("Give both batch_size and num_workers, as in the loader, or neither.")
        self.shuffle = bool(shuffle)
        self.drop_last = bool(drop_last)
        self.seed = whole_number("seed", seed, 0)
        self.epoch = 0
        self._layout = layout
        self._window = layout.window if window is None else whole_number("window", window, 1)
        self._workers = max(1, whole_number("num_workers", num_workers or 0, 0))
        self._batch_size = 1 if batch_size is None else whole_number("batch_size", batch_size, 1)
        if self.num_replicas > 1:
            self.__class__ = SplitBlockSampler

    def _length(self, ranks: int, rank: int) -> int:
        share, rest = divmod(int(self._layout.edges[-1]), ranks)
        return share + (rest > 0 and not self.drop_last)

    def _shape(self) -> dict[str, int]:
        return {
            "records": int(self._layout.edges[-1]),
            "shuffle": self.shuffle,
            "window": self._window,
            "drop_last": self.drop_last,
            "num_workers": self._workers,
            "batch_size": self._batch_size,
        }

    def _order(self, seed: int, epoch: int, ranks: int, rank: int, start: int) -> Iterator[int]:
        return itertools.islice(self._whole_order(seed, epoch, ranks, rank), start, None)

    def _whole_order(self, seed: int, epoch: int, ranks: int, rank: int) -> Iterator[int]:
        """Each rank has one range of the epoch's blocks, and each worker a range within that."""
        blocks = np.arange(len(self._layout.edges) - 1)
        share = self._length(ranks, rank)
        if self.shuffle:
            np.random.default_rng([seed, epoch]).shuffle(blocks)
        rounds, rest = divmod(share, self._batch_size * self._workers)
        start = rank * share
        by_worker = []
        for worker in range(self._workers):
            length = rounds * self._batch_size + min(
                max(rest - worker * self._batch_size, 0), self._batch_size
            )
            rng = np.random.default_rng([seed, epoch, rank + 1, worker + 1])
            by_worker.append(self._mix(self._spans(blocks, start, length), rng))
            start += length
        if self._workers == 1:
            yield from by_worker[0]
            return
        for _ in range(rounds + 1):
            for indices in by_worker:
                yield from itertools.islice(indices, self._batch_size)

    def _spans(self, blocks: NDArray[Any], start: int, length: int) -> Iterator[Span]:
        """A range of the blocks laid end to end. Past the end, it starts again."""
        edges = self._layout.edges
        ends = np.cumsum(np.diff(edges)[blocks])
        while length:
            start %= int(ends[-1])
            position = int(ends.searchsorted(start, "right"))
            left = int(ends[position]) - start
            first = int(edges[blocks[position] + 1]) - left
            taken = min(left, length)
            yield first, first + taken
            start = start + taken
            length = length - taken

    def _mix(self, spans: Iterator[Span], rng: np.random.Generator) -> Iterator[int]:
        width = self._window if self.shuffle else 1
        queued = list(itertools.islice(spans, width + MAX_UPCOMING_BLOCKS))
        while queued:
            window = queued[:width]
            queued = queued[width:]
            queued += itertools.islice(spans, width)
            indices = self._shuffled(window, rng) if self.shuffle else range(*window[0])
            if not self._layout.opens_ahead:
                yield from indices
                continue
            upcoming = tuple(first for first, _ in window + queued)
            for index in map(IndexWithUpcoming, indices):
                index.upcoming = upcoming
                yield index

    def _shuffled(self, window: list[Span], rng: np.random.Generator) -> Iterator[int]:
        indices = np.concatenate([np.arange(*span) for span in window])
        positions = rng.permutation(len(indices))
        if self._layout.forward_only:
            cuts = np.cumsum([stop - first for first, stop in window])
            for own in np.split(positions, cuts[:-1]):
                own.sort()
        mixed = np.empty_like(indices)
        mixed[positions] = indices
        return map(int, mixed)


class SplitBlockSampler(BlockSampler, DistributedSampler[int]):
    """A `BlockSampler` of several ranks. Frameworks split all but a DistributedSampler again."""
