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
from stoker.fetch.spec import BatchRequest, Dropped, EndOfStream
from stoker.fetch.worker_status import PHASE, POSITION, STOP, Phase, Stopped
from stoker.scheduling import seeds
from stoker.transport import packing

_SPARES_AFTER_SKIPPING = 32


class StreamSnapshot(NamedTuple):
    """What a stream's state_dict() gave."""

    snapshot: packing.Packed
    drawn: int | None  # None: in an earlier epoch
    ended: bool  # the stream had ended by then
    runs_out: bool = False  # that earlier epoch went on to the stream's end
    # The states, before the pass, of generators that only its first sample has drawn from. Its
    # __iter__ has shuffled by those, and will do so again.
    shufflers: dict[str, Any] = {}  # noqa: RUF012


class StreamPosition(NamedTuple):
    drawn: int = 0
    anchor: StreamSnapshot | None = None  # the latest
    draws: dict[str, Any] = {}  # the generators' states then, or at the epoch's start  # noqa: RUF012
    batches: int = 0


class StreamStep(NamedTuple):
    """Where a batch has left the stream."""

    drawn: int
    anchor: StreamSnapshot | None = None
    problem: str = ""  # why its state_dict() gives no anchor


class IterableFetcher(Fetcher):
    drawn = 0  # samples taken from the stream in this epoch, with those that were dropped
    may_be_spent = is_stateful = False

    def start_epoch(self) -> None:
        self.drawn = self._batches = 0
        self._ended, self._spares = True, list[Any]()
        self._status[PHASE] = Phase.OPENING_STREAM
        self._open(stateful.new_pass(self._spec.dataset))

    def _open(self, stream: Any) -> None:
        self._stream, self._ended = stream, False
        self.is_stateful = stateful.is_stateful(self._spec.dataset) or stateful.is_stateful(stream)
        self._snapshots = stateful.StateSaver(packing.pack)
        self._shufflers: dict[str, Any] = {}
        self._after_first: dict[str, object] | None = None if self.is_stateful else {}

    def _take_first(self, stream: Any) -> Any:
        generators = self._context.generators()
        before = {name: rng_state.get_state(found) for name, found in generators.items()}
        marks = rng_state.marks(generators)
        try:
            sample = next(stream)
        except StopIteration:
            if self.may_be_spent and not self.drawn:  # a pass that the unbroken run never made
                rng_state.set_states(generators, before)
            raise
        if not self.drawn:
            self._shufflers = {name: before[name] for name in rng_state.moved(generators, marks)}
        self._after_first = rng_state.marks({name: generators[name] for name in self._shufflers})
        return sample

    def resume(self, place: StreamPosition, draws: dict[str, Any]) -> None:
        """In place of start_epoch. `draws` are the generators' states at the checkpoint."""
        dataset, anchor, generators = self._spec.dataset, place.anchor, self._context.generators
        self.drawn, self._ended, self.may_be_spent = 0, True, True
        self._status[PHASE], self._spares = Phase.OPENING_STREAM, []
        if anchor is not None and anchor.drawn is not None:
            rng_state.set_states(generators(), {**place.draws, **anchor.shufflers})
            stream, its_own = stateful.reopen(
                dataset, packing.unpack(anchor.snapshot), generators()
            )
            self._open(stream)
            self.drawn, self._ended = anchor.drawn, anchor.ended
            if not anchor.ended:
                self._shufflers = dict(anchor.shufflers)
            kept = its_own | self._shufflers.keys()
            rest = {name: state for name, state in place.draws.items() if name not in kept}
            rng_state.set_states(generators(), rest)
            if self.drawn == place.drawn:
                draws = {name: state for name, state in draws.items() if name not in kept}
        else:
            if anchor is not None:
                stateful.go_past(dataset, packing.unpack(anchor.snapshot), runs_out=anchor.runs_out)
            rng_state.set_states(generators(), place.draws)
            self.start_epoch()
        self._skip_to(place.drawn)
        self._batches = place.batches
        if place.drawn:
            rng_state.set_states(generators(), draws)

    def _skip_to(self, drawn: int) -> None:
        """Samples that raise were dealt with before the checkpoint."""
        self._status[PHASE] = Phase.SAMPLE
        while self.drawn < drawn and not self._ended:
            self._status[POSITION] = self.drawn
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
            self.drawn += 1

    def _meet_end(self) -> None:
        """A state from the end of a pass leaves some streams at that end for one more."""
        self._ended = True
        if self.may_be_spent and self.is_stateful and not self.drawn:
            self.may_be_spent = False
            self._open(stateful.new_pass(self._spec.dataset))

    def step(self) -> StreamStep:
        if not self.is_stateful:
            return StreamStep(self.drawn)
        snapshot = self._snapshots.take(self._spec.dataset, self._stream)
        if snapshot is None:
            return StreamStep(self.drawn, problem=self._snapshots.problem)
        if self._shufflers:
            for name in rng_state.moved(self._context.generators(), self._after_first or {}):
                self._shufflers.pop(name, None)
        shufflers = dict(self._shufflers) if self.drawn > 1 else {}  # one sample cannot tell
        anchor = StreamSnapshot(snapshot, self.drawn, self._ended, shufflers=shufflers)
        return StreamStep(self.drawn, anchor)

    def _fetch(self, request: BatchRequest) -> Any:
        size = len(request.keys)
        self._batches += 1
        self._draw(size)
        if not self.samples or (self._spec.drop_last and len(self.keys) + self._skipped < size):
            self._make_up_for_errors(size)
        return self._collate(request)

    def _make_up_for_errors(self, size: int) -> None:
        """A rank that ends a batch early leaves the others waiting for it for ever."""
        due = self.drawn // size if self._spec.drop_last else -(-self.drawn // size)
        if self._batches > due or not self._spares:
            raise EndOfStream
        wanted = size if self._spec.on_error == "replace" else 1
        spares = itertools.islice(itertools.cycle(self._spares), wanted)
        self.samples, self._rows = list(map(copy.deepcopy, spares)), None
        self.keys = [self.drawn] * wanted

    def _identify(self, request: BatchRequest) -> tuple[int, ...]:
        slot = seeds.collate_slot if self._status[PHASE] == Phase.COLLATE else seeds.sample_slot
        return slot(self._status[POSITION]), self._context.worker or 0, request.seed

    @property
    def _skipped(self) -> int:
        return len(self.dropped) if self._spec.on_error == "skip" else 0

    def _draw(self, size: int) -> None:
        status, samples, rows = self._status, self.samples, self._make_rows(size)
        keys = self.keys = list[int]()
        status[POSITION], status[PHASE] = self.drawn, Phase.SAMPLE
        take, take_first = self.stopwatch.timed(next), self.stopwatch.timed(self._take_first)
        wanted, has_peers = size, self._spec.has_peers
        while len(samples) < wanted and not self._ended:
            key = status[POSITION] = self.drawn
            if status[STOP]:
                raise Stopped
            try:
                samples.append((take_first if self._after_first is None else take)(self._stream))
            except StopIteration:
                self._meet_end()
                continue
            except SAMPLE_ERRORS as error:
                self.drawn += 1
                self._handle(key, error)
                wanted = max(1, size - self._skipped)
                continue
            if has_peers:
                self._keep_spare(samples[-1], size)
            keys.append(key)
            self.drawn += 1
            # A generator still refers to what it has just yielded, so rows move one step late.
            previous = len(samples) - 2
            if rows is not None and previous >= 0 and not rows.add(samples, previous, previous):
                rows = None

    def _keep_spare(self, sample: Any, most: int) -> None:
        if self._spec.has_peers and self._spec.on_error != "raise" and len(self._spares) < most:
            with contextlib.suppress(Exception):
                self._spares.append(copy.deepcopy(sample))

    def _handle(self, key: int, error: BaseException) -> None:
        policy, error = self._spec.on_error, blame_sample(error, self._spec, key)
        if policy == "raise":
            raise error
        if inspect.isgenerator(self._stream):
            add_note(
                error,
                f"on_error={policy!r} cannot apply: a generator that has raised is finished, "
                "and the rest of its samples would be lost. Catch the error in __iter__.",
            )
            raise error
        self.dropped.append(Dropped(key, Failure.capture(error, self._context.place)))
        if len(self.dropped) > self._spec.max_errors:
            raise error
