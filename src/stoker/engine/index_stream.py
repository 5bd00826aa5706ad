"""One epoch's pass over the sampler, which a checkpoint can save and another process replay."""

from __future__ import annotations

import copy
import dataclasses
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import BatchSampler

from stoker.checkpoint import json_codec
from stoker.checkpoint.copying import copy_of
from stoker.checkpoint.sampler_state import digest
from stoker.checkpoint.state import SamplerPosition, SamplerStartState
from stoker.engine.config import LoaderConfig
from stoker.engine.watchdog import Watchdog
from stoker.fetch import stateful
from stoker.fetch.spec import ListedKeys, length_of
from stoker.samplers.base import RankSampler
from stoker.scheduling.request import BatchRequest

_MAX_RECENT_KEYS = 256
_MIN_SPARE_KEYS = 32
_REFILLABLE = (list, np.ndarray, dict, deque, bytearray)
_POSITIONAL = (list, tuple, range, np.ndarray, torch.Tensor)


class IndexStream:
    """The sampler's iterator, with its look-ahead, its numbering of batches, and its state.

    The sampler runs on the loop's thread, and when torch would run it. Its errors are raised at
    their turn, and it is then asked again.
    """

    def __init__(self, config: LoaderConfig, watchdog: Watchdog) -> None:
        self._spec = config.spec
        self._sampler = config.sampler
        # Those of torch and stoker wait for nothing.
        self._watchdog = None if config.sampler.is_replayable else watchdog
        self._iterator: Iterator[Any] = iter(())
        self._core_iterator: list[Iterator[Any]] = []  # under a BatchSampler, made lazily
        self._position = SamplerPosition()
        self._is_resumed = False
        self._is_first_pull = True
        self._may_be_spent = False
        self._first_keys: list[Any] = []
        self._saver: stateful.StateSaver | None = None
        self._snapshots: deque[tuple[int, stateful.SavedState]] = deque()
        self._looked_at: deque[Sequence[Any]] = deque()
        self._needs_spares = self._spec.on_error != "raise" and not self._spec.is_iterable
        self._all_keys = self._sampler.all_keys() if self._needs_spares else None
        self._recent_keys: deque[Any] = deque(maxlen=_MAX_RECENT_KEYS)
        self.returned: deque[BatchRequest] = deque()
        """Requests to give again before any new one: from a checkpoint, or from failed workers."""
        self.seed = 0
        """The epoch's. torch draws it after iter(sampler), so it is set after `open`."""

    # Starting.

    def open(self, *, may_be_spent: bool) -> None:
        """`may_be_spent`: a state_dict from a pass's end may make the next pass empty."""
        self.start: SamplerStartState = self._watched(self._sampler.start_state)
        self._may_be_spent = may_be_spent
        self._note_shard_plan()
        self._iterator = self._watched(self._new_iterator)

    def open_again(self) -> None:
        """torch drops its first iterator once workers have started, which an eager sampler sees."""
        self.open(may_be_spent=self._may_be_spent)

    def resume(self, start: SamplerStartState, saved: SamplerPosition) -> bool:
        """Pull as far as the checkpointed run had. False if the sampler gives another order."""
        self.start = start
        self._is_resumed = True
        self._position = position = dataclasses.replace(saved, pending={}, ended=False)
        self._iterator = self._watched(lambda: self._reopen(saved.first_pending))
        if self._spec.is_iterable:
            position.pulled = saved.pulled
            return True
        position.requested = position.pulled
        is_whole = True
        while is_whole and position.requested < saved.requested:
            request = self._new_request()
            is_whole = request is not None
            if request is not None and request.number in saved.pending:
                offset, keys = saved.pending[request.number]
                keys = request.keys if keys is None else keys
                self.returned.append(request._replace(offset=offset, keys=keys))
        for _ in range(saved.pulled - position.pulled + saved.ended):
            self.look_ahead()
        position.ended = saved.ended
        position.next_offset = saved.next_offset
        digests = saved.first_digest, self._first_digest()
        return is_whole and (None in digests or digests[0] == digests[1])

    def go_on_with(
        self,
        iterator: Iterator[Any],
        shuffled_from: bytes | None,
        first_keys: list[int] | None,
        batches: int,
        samples: int,
    ) -> None:
        """After `open`: take over a plain sampler's iterator, which has given so much already.

        `shuffled_from` is the state of torch's global generator at its first pull, if it shuffles.
        """
        self._iterator = iterator
        if first_keys is not None:
            self._is_first_pull = False
            self._first_keys = [first_keys]
            states = self.start.rng_states
            self._position.first_rng_states = {
                name: shuffled_from or states[name] for name in states
            }
            self._position.pulled = self._position.requested = batches
            self._position.next_offset = samples

    def request_for(self, keys: Sequence[Any]) -> BatchRequest:
        """For keys that were pulled from the iterator before `go_on_with`, and not counted."""
        self._position.pulled += 1
        self._looked_at.append(keys)
        request = self._new_request()
        assert request is not None
        return request

    def _reopen(self, delivered: int) -> Iterator[Any]:
        sampler = self._sampler
        position = self._position
        start = self.start
        if position.shard_plan is not None:
            position.pulled = delivered
            rest: Iterator[Any] = sampler.core._resume(
                position.shard_plan, sampler.batching, delivered
            )
            return rest
        sampler.set_counters(start.counters)
        sampler.set_shuffled_lists(start.shuffled_lists)
        sampler.set_rng_states(start.rng_states)
        if position.snapshot is None:
            position.pulled = 0
            sampler.load_state_dicts(start.state_dicts)
            self._may_be_spent = bool(start.state_dicts)
            iterator = self._new_iterator()
            sampler.set_rng_states(position.first_rng_states or {})
            return iterator
        position.pulled, *states = position.snapshot
        saved = stateful.SavedState(*states)
        self._snapshots.append((position.pulled, saved))
        # First, as the sampler's own state has the last word.
        sampler.set_rng_states(position.first_rng_states or {})
        return self._new_iterator(copy_of(saved))

    def _new_iterator(self, saved: stateful.SavedState | None = None) -> Iterator[Any]:
        sampler = self._sampler
        if sampler.is_replayable:
            known: Iterator[Any] = iter(sampler.sampler)
            return known
        core = sampler.core
        made = self._core_iterator

        def open_core() -> Iterator[Any]:
            made[:] = [iter(core) if saved is None else stateful.reopen(core, saved, {})[0]]
            return made[0]

        if not sampler.batches_core:
            return open_core()
        batching: Any = _OpenBatchSampler(sampler.sampler, open_core)
        return BatchSampler.__iter__(batching)

    def _note_shard_plan(self) -> None:
        if self._sampler.can_reshard:
            self._position.shard_plan = self._sampler.core._plan()

    def _watched(self, function: Callable[[], Any]) -> Any:
        return function() if self._watchdog is None else self._watchdog.call_sampler(function)

    # Pulling.

    @property
    def is_untouched(self) -> bool:
        return not self._position.pulled

    @property
    def has_ended(self) -> bool:
        return self._position.ended

    def next_request(self) -> BatchRequest | None:
        """None at the sampler's end."""
        return self.returned.popleft() if self.returned else self._new_request()

    def look_ahead(self) -> bool:
        """Pull now what a later request will use. False at the sampler's end."""
        if (keys := self._pull()) is not None:
            self._looked_at.append(keys)
        return keys is not None

    def _new_request(self) -> BatchRequest | None:
        position = self._position
        keys = self._looked_at.popleft() if self._looked_at else self._pull()
        position.ended = keys is None
        if keys is None:
            return None
        spares = self._spare_keys() if self._needs_spares else ()
        request = BatchRequest(keys, position.next_offset, self.seed, position.requested, spares)
        position.requested += 1
        position.next_offset += len(keys)
        return request

    def _spare_keys(self) -> Sequence[Any]:
        """Only keys that the sampler gives: others may be the validation set."""
        while self._all_keys is None and len(self._recent_keys) < _MIN_SPARE_KEYS:
            if not self.look_ahead():
                break
        return self._all_keys or list(self._recent_keys)

    def _pull(self) -> Sequence[Any] | None:
        try:
            if self._is_first_pull:
                pulled = self._watched(self._first_pull)
            elif self._watchdog is None:
                pulled = next(self._iterator)
            else:
                pulled = self._watchdog.call_sampler(self._iterator.__next__)
        except StopIteration:
            return None
        self._position.pulled += 1
        if self._saver is not None:
            self._take_snapshot(self._saver, pulled)
        keys = _hold(pulled, self._spec.batched)
        if self._needs_spares and self._all_keys is None:
            self._recent_keys.extend(keys)
        return keys

    def _first_pull(self) -> Any:
        self._is_first_pull = False
        sampler = self._sampler
        position = self._position
        if position.first_rng_states is None:
            position.first_rng_states = sampler.rng_states()
            if not self._is_resumed:
                self._note_shard_plan()  # set_epoch() may have come since iter()
        try:
            pulled = next(self._iterator)
        except StopIteration:
            if not self._may_be_spent:
                raise
            self._iterator = self._new_iterator()
            pulled = next(self._iterator)
        if not position.pulled and position.shard_plan is None and not sampler.is_iterable:
            self._first_keys = [pulled if sampler.is_plain else _by_value(pulled)]
        if self._core_iterator and not isinstance(sampler.core, RankSampler):
            is_stateful = any(map(stateful.is_stateful, (sampler.core, *self._core_iterator)))
            self._saver = stateful.StateSaver(copy_of) if is_stateful else None
        return pulled

    def pass_number(self, request: BatchRequest) -> int:
        """0 within an epoch. Under an endless sampler, the passes over the dataset so far."""
        if self._spec.is_iterable or request.number < (length_of(self._sampler.sampler) or 0):
            return 0
        return request.offset // (length_of(self._spec.dataset) or request.offset + 1)

    # Its state.

    def _take_snapshot(self, saver: stateful.StateSaver, pulled: Any) -> None:
        sampler = self._sampler
        # A short batch has seen the sampler's end, where its state may have started over.
        is_full = not sampler.batches_core or len(pulled) == sampler.sampler.batch_size
        if is_full and (taken := saver.take(sampler.core, self._core_iterator[0])) is not None:
            self._snapshots.append((self._position.pulled, taken))

    @property
    def has_old_snapshots(self) -> bool:
        return len(self._snapshots) > 1

    def forget_snapshots(self, pending: Sequence[BatchRequest]) -> None:
        """Drop those that no checkpoint can need any more."""
        oldest = min((request.number for request in pending), default=self._position.requested)
        while len(self._snapshots) > 1 and self._snapshots[1][0] < oldest:
            self._snapshots.popleft()

    def _first_digest(self) -> int | None:
        return digest(self._first_keys[0]) if self._first_keys else None

    @property
    def first_digest(self) -> int | None:
        """Of the first batch's keys."""
        return self._position.first_digest if self._is_resumed else self._first_digest()

    def state_dict(self, pending: Sequence[BatchRequest]) -> SamplerPosition:
        """`pending` are the requests that the loop has yet to get."""
        # A sampler of the user's may draw from a generator that the loop draws from too.
        with_keys = not self._sampler.is_replayable
        position = dataclasses.replace(
            self._position, first_digest=self.first_digest, snapshot=None
        )
        position.pending = {
            request.number: (request.offset, _storable(request.keys) if with_keys else None)
            for request in sorted(pending, key=lambda request: request.number)
        }
        # A snapshot is a batch behind, so that resuming always runs the start of __iter__. Under
        # on_error there is none, as the spare keys come from the batches before it too.
        for count, saved in self._snapshots if self._spec.on_error == "raise" else ():
            if count < position.first_pending:
                position.snapshot = (count, *saved)
        return position

    def close(self) -> None:
        """Let go of the sampler's iterator. The state can still be saved."""
        self._iterator = iter(())
        self._core_iterator.clear()
        self._watchdog = None


class _OpenBatchSampler:
    """A stand-in for a BatchSampler, which would keep its sampler's iterator to itself."""

    def __init__(self, original: BatchSampler, open_core: Callable[[], Iterator[Any]]) -> None:
        self._original = original
        self.sampler = _Reiterable(open_core)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)  # a script may change batch_size in mid-epoch


class _Reiterable:
    """An iterable whose iterator a function makes."""

    def __init__(self, make: Callable[[], Iterator[Any]]) -> None:
        self._make = make

    def __iter__(self) -> Iterator[Any]:
        return self._make()


def _hold(pulled: Any, batched: bool) -> Sequence[Any]:
    """What a sampler yields, in a form that can be kept and counted through."""
    if not batched:
        return [pulled if type(pulled) is int else _by_value(pulled)]
    if isinstance(pulled, _POSITIONAL):
        keys: Sequence[Any] = _by_value(pulled)
        return keys
    if isinstance(pulled, Iterator):
        return list(pulled)
    listed = ListedKeys(_each_of(pulled))
    listed.as_given = _by_value(pulled)
    return listed


def _each_of(batch: Any) -> Iterable[Any]:
    """What only __getitems__ can take apart, such as a slice, counts as one key."""
    try:
        return iter(batch)  # type: ignore[no-any-return]
    except TypeError:
        return [batch]


def _by_value(value: Any) -> Any:
    """A sampler may refill the same object for its next batch."""
    if type(value) is list:
        return value.copy()
    if isinstance(value, torch.Tensor):
        return value.clone()
    return copy.copy(value) if isinstance(value, _REFILLABLE) else value


def _storable(keys: Any) -> Any:
    return json_codec.storable(list(keys) if isinstance(keys, ListedKeys) else keys)
