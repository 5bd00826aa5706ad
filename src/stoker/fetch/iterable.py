"""Fetches from an iterable dataset. A sample's key is its place in this copy's stream."""

from __future__ import annotations

import contextlib
import copy
import inspect
import itertools
from typing import Any, NamedTuple

from stoker.errors import add_note
from stoker.fetch import rng_state, stateful
from stoker.fetch.failure import Failure
from stoker.fetch.fetcher import SAMPLE_ERRORS, Fetcher, blame_sample
from stoker.fetch.spec import Dropped, EndOfStream
from stoker.fetch.worker_status import PHASE, POSITION, STOP, Phase, Stopped
from stoker.scheduling import seeds
from stoker.scheduling.request import BatchRequest
from stoker.transport import packing

_SPARES_AFTER_SKIPPING = 32


class StreamSnapshot(NamedTuple):
    """What a stream's state_dict() gave."""

    saved: packing.Packed
    consumed: int | None  # None: in an earlier epoch
    ended: bool  # the stream had ended by then
    read_to_end: bool = False  # that earlier epoch went on to the stream's end
    # The states, before the pass, of generators that only its first sample has drawn from. Its
    # __iter__ has shuffled by those, and will do so again.
    shufflers: dict[str, Any] = {}  # noqa: RUF012
    read_on: int = 0  # samples that the earlier epoch took after this, before it was abandoned

    def go_past(self, dataset: Any) -> None:
        """For a snapshot of an earlier epoch: leave the dataset as that epoch did."""
        saved = packing.unpack(self.saved)
        stateful.go_past(dataset, saved, read_on=None if self.read_to_end else self.read_on)


class StreamPosition(NamedTuple):
    """How far one copy of an IterableDataset has been read in this epoch."""

    consumed: int = 0
    snapshot: StreamSnapshot | None = None  # the latest
    rng_states: dict[str, Any] = {}  # the generators' states then, or at the epoch's start  # noqa: RUF012
    batches: int = 0


class StreamStep(NamedTuple):
    """Where a batch has left the stream."""

    consumed: int
    snapshot: StreamSnapshot | None = None
    snapshot_error: str = ""  # why its state_dict() gives no snapshot
    state_lacks_position: bool = False  # a batch after a resume has left its state_dict() as it was


class IterableFetcher(Fetcher):
    """The fetcher of an IterableDataset. Its stream is the iterator over this process's copy."""

    consumed = 0  # samples taken from the stream in this epoch, with those that were dropped
    may_be_spent = is_stateful = False

    def start_epoch(self) -> None:
        if self.caching is not None:
            self.caching.start_epoch()
        self.consumed = self._batches = 0
        self._ended = True
        self._spares = list[Any]()
        self._status[PHASE] = Phase.OPENING_STREAM
        self._open(stateful.new_pass(self._spec.dataset))

    def _open(self, stream: Any) -> None:
        self._stream = stream
        self._ended = False
        self.is_stateful = stateful.is_stateful(self._spec.dataset) or stateful.is_stateful(stream)
        self._snapshots = stateful.StateSaver(packing.pack)
        self._shufflers: dict[str, Any] = {}
        self._loaded: StreamSnapshot | None = None  # from a checkpoint, until the next is taken
        self._after_first: dict[str, object] | None = None if self.is_stateful else {}

    def _take_first(self, stream: Any) -> Any:
        generators = self._context.generators()
        before = {name: rng_state.get_state(found) for name, found in generators.items()}
        fingerprints = rng_state.fingerprints(generators)
        try:
            sample = next(stream)
        except StopIteration:
            if self.may_be_spent and not self.consumed:  # a pass that the unbroken run never made
                rng_state.set_states(generators, before)
            raise
        if not self.consumed:
            self._shufflers = {
                name: before[name] for name in rng_state.moved(generators, fingerprints)
            }
        self._after_first = rng_state.fingerprints(
            {name: generators[name] for name in self._shufflers}
        )
        return sample

    def resume(self, position: StreamPosition, rng_states: dict[str, Any]) -> None:
        """In place of start_epoch. `rng_states` are the generators' states at the checkpoint."""
        dataset = self._spec.dataset
        snapshot = position.snapshot
        generators = self._context.generators
        self.consumed = 0
        self._ended = True
        self.may_be_spent = True
        self._status[PHASE] = Phase.OPENING_STREAM
        self._spares = []
        if snapshot is not None and snapshot.consumed is not None:
            rng_state.set_states(generators(), {**position.rng_states, **snapshot.shufflers})
            stream, its_own = stateful.reopen(dataset, packing.unpack(snapshot.saved), generators())
            self._open(stream)
            self.consumed = snapshot.consumed
            self._ended = snapshot.ended
            self._loaded = snapshot
            if not snapshot.ended:
                self._shufflers = dict(snapshot.shufflers)
            kept = its_own | self._shufflers.keys()
            rest = {name: state for name, state in position.rng_states.items() if name not in kept}
            rng_state.set_states(generators(), rest)
            if self.consumed == position.consumed:
                rng_states = {name: state for name, state in rng_states.items() if name not in kept}
        else:
            if snapshot is not None:
                snapshot.go_past(dataset)
            rng_state.set_states(generators(), position.rng_states)
            self.start_epoch()
        self._skip_to(position.consumed)
        self._batches = position.batches
        if position.consumed:
            rng_state.set_states(generators(), rng_states)

    def _skip_to(self, consumed: int) -> None:
        """Samples that raise were dealt with before the checkpoint."""
        self._status[PHASE] = Phase.SAMPLE
        while self.consumed < consumed and not self._ended:
            self._status[POSITION] = self.consumed
            if self._status[STOP]:
                raise Stopped
            try:
                take = self._take_first if self._after_first is None else next
                self._keep_spare(take(self._stream), _SPARES_AFTER_SKIPPING)
            except StopIteration:
                self._meet_end()
                continue
            except SAMPLE_ERRORS:
                if inspect.isgenerator(self._stream):
                    raise
            self.consumed += 1

    def _meet_end(self) -> None:
        """A state from the end of a pass leaves some streams at that end for one more."""
        self._ended = True
        if self.may_be_spent and self.is_stateful and not self.consumed:
            self.may_be_spent = False
            self._open(stateful.new_pass(self._spec.dataset))

    def step(self) -> StreamStep:
        if not self.is_stateful:
            return StreamStep(self.consumed)
        saved = self._snapshots.take(self._spec.dataset, self._stream)
        if saved is None:
            return StreamStep(self.consumed, snapshot_error=self._snapshots.error)
        if self._shufflers:
            for name in rng_state.moved(self._context.generators(), self._after_first or {}):
                self._shufflers.pop(name, None)
        shufflers = dict(self._shufflers) if self.consumed > 1 else {}  # one sample cannot tell
        loaded = self._loaded
        self._loaded = None
        is_unchanged = loaded is not None and loaded.saved == saved
        snapshot = StreamSnapshot(saved, self.consumed, self._ended, shufflers=shufflers)
        moved = loaded is not None and loaded.consumed != self.consumed
        return StreamStep(self.consumed, snapshot, state_lacks_position=is_unchanged and moved)

    def _fetch(self, request: BatchRequest) -> Any:
        size = len(request.keys)
        self._batches += 1
        self._read(size)
        if not self.samples or (self._spec.drop_last and len(self.keys) + self._skipped < size):
            self._make_up_for_errors(size)
        return self._collate(request)

    def _make_up_for_errors(self, size: int) -> None:
        """A rank that ends a batch early leaves the others waiting for it for ever."""
        due = self.consumed // size if self._spec.drop_last else -(-self.consumed // size)
        if self._batches > due or not self._spares:
            raise EndOfStream
        wanted = size if self._spec.on_error == "replace" else 1
        spares = itertools.islice(itertools.cycle(self._spares), wanted)
        self.samples = list(map(copy.deepcopy, spares))
        self._rows = None
        self.keys = [self.consumed] * wanted

    def _identify(self, request: BatchRequest) -> tuple[int, ...]:
        number = (
            seeds.collate_number if self._status[PHASE] == Phase.COLLATE else seeds.sample_number
        )
        return number(self._status[POSITION]), self._context.worker or 0, request.seed

    @property
    def _skipped(self) -> int:
        return len(self.dropped) if self._spec.on_error == "skip" else 0

    def _read(self, size: int) -> None:
        status = self._status
        samples = self.samples
        rows = self._make_rows(size)
        keys = self.keys = list[int]()
        status[POSITION] = self.consumed
        status[PHASE] = Phase.SAMPLE
        take = self.stopwatch.timed(next)
        take_first = self.stopwatch.timed(self._take_first)
        wanted = size
        has_peers = self._spec.has_peers
        while len(samples) < wanted and not self._ended:
            key = status[POSITION] = self.consumed
            if status[STOP]:
                raise Stopped
            try:
                samples.append((take_first if self._after_first is None else take)(self._stream))
            except StopIteration:
                self._meet_end()
                continue
            except SAMPLE_ERRORS as error:
                self.consumed += 1
                if not self._drops(key, blame_sample(error, self._spec, key)):
                    raise blame_sample(error, self._spec, key)  # noqa: B904
                wanted = max(1, size - self._skipped)
                continue
            if has_peers:
                self._keep_spare(samples[-1], size)
            keys.append(key)
            self.consumed += 1
            # A generator still refers to what it has just yielded, so rows move one step late.
            previous = len(samples) - 2
            if rows is not None and previous >= 0 and not rows.add(samples, previous, previous):
                rows = None

    def _keep_spare(self, sample: Any, most: int) -> None:
        if self._spec.has_peers and self._spec.on_error != "raise" and len(self._spares) < most:
            with contextlib.suppress(Exception):
                self._spares.append(copy.deepcopy(sample))

    def _drops(self, key: int, error: BaseException) -> bool:
        """Whether on_error takes care of this error."""
        policy = self._spec.on_error
        if policy == "raise":
            return False
        if inspect.isgenerator(self._stream):
            add_note(
                error,
                f"on_error={policy!r} cannot apply: a generator that has raised is finished, "
                "and the rest of its samples would be lost. Catch the error in __iter__.",
            )
            return False
        self.dropped.append(Dropped(key, Failure.capture(error, self._context.where)))
        return len(self.dropped) <= self._spec.max_errors
