"""An order that keeps neighbours close: shuffled blocks, then a shuffle within a window of them."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch.distributed
from numpy.typing import NDArray
from torch.utils.data import Sampler

_BLOCKS_ANNOUNCED = 8

Span = tuple[int, int]


class Layout(NamedTuple):
    """How a reader's records lie. Block b holds the indices from edges[b] up to edges[b + 1]."""

    edges: NDArray[np.int64]
    window: int  # blocks mixed at a time, unless the user says otherwise
    forward_only: bool = False  # going back inside a block is costly
    opens_ahead: bool = True


class Announcing(int):
    """An index that names a record of each coming block. Only indices travel to workers."""

    coming: tuple[int, ...] = ()


def whole_number(name: str, value: Any, least: int) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be a whole number, but it is {value!r}.")
    if value < least:
        raise ValueError(f"{name} must be at least {least}, but it is {value!r}.")
    return operator.index(value)


class BlockSampler(Sampler[int]):
    """See `Reader.sampler`."""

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
        self.shuffle, self.drop_last = bool(shuffle), bool(drop_last)
        self.seed = whole_number("seed", seed, 0)
        self.epoch = 0
        self._layout = layout
        self._window = layout.window if window is None else whole_number("window", window, 1)
        self._lanes = max(1, whole_number("num_workers", num_workers or 0, 0))
        self._turn = 1 if batch_size is None else whole_number("batch_size", batch_size, 1)
        self._position = 0
        self._begun = False
        self._passes = 0

    def __len__(self) -> int:
        share, rest = divmod(int(self._layout.edges[-1]), self.num_replicas)
        return share + (rest > 0 and not self.drop_last)

    def set_epoch(self, epoch: int) -> None:
        # Training loops set the epoch that they have just resumed, which must keep its place.
        if self._begun or epoch != self.epoch:
            self._move_to(whole_number("epoch", epoch, 0), 0)

    def state_dict(self) -> dict[str, int]:
        """The place after the last index given out, which is ahead of a loader's last batch."""
        ended = self._begun and self._position == len(self)
        epoch, position = (self.epoch + 1, 0) if ended else (self.epoch, self._position)
        return {"seed": self.seed, "epoch": epoch, "position": position, **self._shape()}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        missing = sorted(self.state_dict().keys() - state.keys())
        if missing:
            raise ValueError(f"This is not the state of a reader's sampler: it lacks {missing}.")
        for name, value in self._shape().items():
            if state["position"] and state[name] != value:
                raise ValueError(
                    f"The state was saved within an epoch with {name}={state[name]}, but this "
                    f"sampler has {name}={value}, so records would be lost or repeated. Use the "
                    "same settings, or start the epoch again with set_epoch()."
                )
        self.seed = state["seed"]
        self._move_to(state["epoch"], state["position"])

    def __iter__(self) -> Iterator[int]:
        # A generator, because loaders make iterators that they never start.
        if self._begun:
            self._move_to(self.epoch + 1, 0)
        self._begun = True
        self._passes += 1
        this_pass = self._passes
        for index in itertools.islice(self._order(self.seed, self.epoch), self._position, None):
            if self._passes == this_pass:
                self._position += 1
            yield index

    def _move_to(self, epoch: int, position: int) -> None:
        self.epoch, self._position, self._begun = epoch, position, False
        self._passes += 1

    def _shape(self) -> dict[str, int]:
        return {
            "records": int(self._layout.edges[-1]),
            "shuffle": self.shuffle,
            "window": self._window,
            "num_replicas": self.num_replicas,
            "drop_last": self.drop_last,
            "num_workers": self._lanes,
            "batch_size": self._turn,
        }

    def _order(self, seed: int, epoch: int) -> Iterator[int]:
        """Each rank has one stretch of the epoch's blocks, and each lane a stretch of that."""
        blocks = np.arange(len(self._layout.edges) - 1)
        if self.shuffle:
            np.random.default_rng([seed, epoch]).shuffle(blocks)
        rounds, rest = divmod(len(self), self._turn * self._lanes)
        start, lanes = self.rank * len(self), []
        for lane in range(self._lanes):
            length = rounds * self._turn + min(max(rest - lane * self._turn, 0), self._turn)
            draws = np.random.default_rng([seed, epoch, self.rank + 1, lane + 1])
            lanes.append(self._mix(self._spans(blocks, start, length), draws))
            start += length
        if self._lanes == 1:
            yield from lanes[0]
            return
        for _ in range(rounds + 1):
            for indices in lanes:
                yield from itertools.islice(indices, self._turn)

    def _spans(self, blocks: NDArray[Any], start: int, length: int) -> Iterator[Span]:
        """A stretch of the blocks laid end to end. Past the end, it starts again."""
        edges = self._layout.edges
        ends = np.cumsum(np.diff(edges)[blocks])
        while length:
            start %= int(ends[-1])
            place = int(ends.searchsorted(start, "right"))
            left = int(ends[place]) - start
            first, taken = int(edges[blocks[place] + 1]) - left, min(left, length)
            yield first, first + taken
            start, length = start + taken, length - taken

    def _mix(self, spans: Iterator[Span], draws: np.random.Generator) -> Iterator[int]:
        width = self._window if self.shuffle else 1
        queued = list(itertools.islice(spans, width + _BLOCKS_ANNOUNCED))
        while queued:
            window, queued = queued[:width], queued[width:]
            queued += itertools.islice(spans, width)
            indices = self._shuffled(window, draws) if self.shuffle else range(*window[0])
            if not self._layout.opens_ahead:
                yield from indices
                continue
            coming = tuple(first for first, _ in window + queued)
            for index in map(Announcing, indices):
                index.coming = coming
                yield index

    def _shuffled(self, window: list[Span], draws: np.random.Generator) -> Iterator[int]:
        indices = np.concatenate([np.arange(*span) for span in window])
        places = draws.permutation(len(indices))
        if self._layout.forward_only:
            cuts = np.cumsum([stop - first for first, stop in window])
            for own in np.split(places, cuts[:-1]):
                own.sort()
        mixed = np.empty_like(indices)
        mixed[places] = indices
        return map(int, mixed)
