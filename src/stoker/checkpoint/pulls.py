"""One pass over the sampler. It leaves a trail, from which another process can go on."""

from __future__ import annotations

import copy
import zlib
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from torch.utils.data import BatchSampler

from stoker.checkpoint import deals, json_codec
from stoker.checkpoint.copying import copy_of
from stoker.checkpoint.sampler_state import SamplerInfo
from stoker.checkpoint.state import Deal, SamplerPosition, SamplerStartState
from stoker.fetch import stateful
from stoker.fetch.spec import BatchRequest, ListedKeys
from stoker.samplers.base import RankSampler


@dataclass
class Trail:
    """Holds no iterator, so a checkpoint can be taken after that has been dropped."""

    opening: SamplerStartState
    so_far: SamplerPosition = field(default_factory=SamplerPosition)
    pending: dict[int, BatchRequest] = field(default_factory=dict)
    anchors: deque[tuple[int, stateful.SavedState]] = field(default_factory=deque)

    @property
    def is_spent(self) -> bool:
        return self.so_far.ended and not self.pending

    def delivered(self, order: BatchRequest) -> None:
        self.pending.pop(order.number, None)
        while len(self.anchors) > 1 and self.anchors[1][0] < self._oldest:
            self.anchors.popleft()

    @property
    def _oldest(self) -> int:
        return next(iter(self.pending), self.so_far.given)

    def save(self, *, with_keys: bool, with_anchor: bool) -> SamplerPosition:
        """Keys are needed if the sampler may draw from a generator that the loop draws from too.

        The anchor is a batch behind, so that resuming always runs the start of __iter__.
        """
        anchors = [(given, *taken) for given, taken in self.anchors if given < self._oldest]
        pending = {
            number: (order.place, _storable(order.keys) if with_keys else None)
            for number, order in self.pending.items()
        }
        return replace(
            self.so_far, pending=pending, anchor=anchors[-1] if anchors and with_anchor else None
        )


def _storable(keys: Any) -> Any:
    return json_codec.storable(list(keys) if isinstance(keys, ListedKeys) else keys)


def digest(pulled: Any) -> int | None:
    encoder = json_codec.Encoder()
    text = ascii(encoder.encode(pulled))
    return None if encoder.objects or "set'" in text else zlib.crc32(text.encode())


class _Lazily:
    def __init__(self, make: Callable[[], Iterator[Any]]) -> None:
        self._make = make

    def __iter__(self) -> Iterator[Any]:
        return self._make()


class _Batching:
    """Stands for a BatchSampler, which would keep its sampler's iterator to itself."""

    def __init__(self, original: BatchSampler, open_core: Callable[[], Iterator[Any]]) -> None:
        self._original, self.sampler = original, _Lazily(open_core)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)  # a script may change batch_size in mid-epoch


class Pulls:
    """What the sampler yields: batches of keys or, without batching, keys."""

    def __init__(
        self, sampling: SamplerInfo, resumed: Trail | None = None, *, may_be_spent: bool = False
    ) -> None:
        """A state from the end of a pass leaves some samplers at that end for one more."""
        self._sampling = sampling
        self.trail = resumed or Trail(sampling.opening())
        self._may_be_spent = may_be_spent
        self._snapshots = stateful.StateSaver(copy_of)
        self._opened: list[Iterator[Any]] = []  # the innermost iterator, once there is one
        self._is_new, self._is_stateful, self._resumed = True, False, resumed is not None
        self.count = 0
        self.first_keys: int | None = None
        if resumed is None:
            self._note_deal()
            self._iterator = self._open()
        else:
            self._iterator = self._reopen(resumed)

    def _open(self, saved: stateful.SavedState | None = None) -> Iterator[Any]:
        sampling, opened = self._sampling, self._opened
        if sampling.is_known:
            known: Iterator[Any] = iter(sampling.sampler)
            return known

        def open_core() -> Iterator[Any]:
            core = sampling.core
            opened[:] = [iter(core) if saved is None else stateful.reopen(core, saved, {})[0]]
            return opened[0]

        if not sampling.batches_core:
            return open_core()
        batching: Any = _Batching(sampling.sampler, open_core)
        return BatchSampler.__iter__(batching)

    def _reopen(self, trail: Trail) -> Iterator[Any]:
        sampling, saved = self._sampling, trail.so_far
        if saved.deal is not None:
            self.count = min(saved.pending, default=saved.given)
            return deals.dealt(sampling, saved.deal, self.count)
        sampling.set_epochs(trail.opening.epochs)
        sampling.set_orders(trail.opening.orders)
        sampling.set_draws(trail.opening.draws)
        if saved.anchor is None:
            sampling.load_states(trail.opening.states)
            self._may_be_spent = bool(trail.opening.states)
            iterator = self._open()
            sampling.set_draws(saved.first_draws or {})
            return iterator
        self.count, snapshot = saved.anchor[0], stateful.SavedState(*saved.anchor[1:])
        trail.anchors.append((self.count, snapshot))
        sampling.set_draws(saved.first_draws or {})  # first, as its own state has the last word
        return self._open(copy.deepcopy(snapshot))

    def _note_deal(self) -> None:
        if self._sampling.can_deal:
            core = self._sampling.core
            epoch, offset = core._upcoming()
            self.trail.so_far.deal = Deal(
                core.seed, epoch, offset, core.num_replicas, core._shape()
            )

    def __iter__(self) -> Pulls:
        return self

    def __next__(self) -> Any:
        pulled = self._first_pull() if self._is_new else next(self._iterator)
        self.count += 1
        if self._is_stateful:
            self._anchor(pulled)
        return pulled

    def _first_pull(self) -> Any:
        self._is_new = False
        sampling, so_far = self._sampling, self.trail.so_far
        if so_far.first_draws is None:
            so_far.first_draws = sampling.draws()
            if not self._resumed:
                self._note_deal()  # set_epoch() may have come since iter()
        try:
            pulled = next(self._iterator)
        except StopIteration:
            if not self._may_be_spent:
                raise
            self._iterator = self._open()
            pulled = next(self._iterator)
        if self.count == 0 and so_far.deal is None and not sampling.is_iterable:
            self.first_keys = digest(pulled)
            so_far.first_keys = so_far.first_keys if self._resumed else self.first_keys
        self._is_stateful = not isinstance(sampling.core, RankSampler) and any(
            map(stateful.is_stateful, (sampling.core, *self._opened) if self._opened else ())
        )
        return pulled

    def _anchor(self, pulled: Any) -> None:
        sampling = self._sampling
        # A short batch has seen the sampler's end, where its state may have started over.
        if not sampling.batches_core or len(pulled) == sampling.sampler.batch_size:
            taken = self._snapshots.take(sampling.core, self._opened[0])
            if taken is not None:
                self.trail.anchors.append((self.count, taken))
