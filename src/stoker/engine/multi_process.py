"""Loads in workers: keeps the window full, and delivers what comes back."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from stoker.checkpoint.bookmark import Bookmark
from stoker.engine import checks
from stoker.engine.config import Settings
from stoker.engine.index_stream import Orders
from stoker.engine.ledger import ErrorLedger
from stoker.engine.loader_state import Record
from stoker.engine.staging import Stager
from stoker.errors import add_note, name_samples
from stoker.fetch.failure import Failure
from stoker.fetch.spec import BatchRequest, Dropped
from stoker.pool.ladder import Ladder, WorkersUnusable
from stoker.pool.pool import Arrival, Pool, Seat
from stoker.pool.supervisor import Supervisor, TimedOut
from stoker.safety.changes import Fingerprint
from stoker.safety.monitor import WorkerReport
from stoker.samplers import ranks
from stoker.scheduling.budget import Budget
from stoker.scheduling.window import Window
from stoker.system import memory
from stoker.system.shared_file import Mapping
from stoker.transport import packing
from stoker.worker.arguments import Heritage, WorkerSetup

_SHARE_OF_FREE_MEMORY = 0.5
_STAGED_AHEAD = 2  # each may take memory on the device


@dataclass(eq=False)
class Batch:
    """Once finished, it has an arrival to open, a value that is ready, or a failure."""

    number: int
    order: BatchRequest
    finished: bool = False
    samples: int = 0
    arrival: Arrival | None = None
    value: Any = None
    memory: Mapping | None = None  # where the value's large fields lie
    failure: Failure | None = None
    dropped: list[Dropped] = field(default_factory=list)
    staged: Future[Any] | None = None


class ParallelFeed:
    """Subclasses decide who loads what."""

    def __init__(
        self,
        settings: Settings,
        record: Record,
        base_seed: int,
        ladder: Ladder,
        heritages: Sequence[Heritage] = (),
    ) -> None:
        spec = settings.spec
        self._settings, self._record, self._ladder = settings, record, ladder
        self._base_seed = base_seed
        limit = settings.memory_limit or int(memory.available() * _SHARE_OF_FREE_MEMORY)
        setups = [
            WorkerSetup(number, ladder.workers, base_seed, threads=record.meter.threads)
            for number in range(ladder.workers)
        ]
        for setup, heritage in zip(setups, heritages, strict=False):
            setup.heritage = heritage
        seats = list(map(Seat, setups, ladder.start(setups)))
        self._pool = Pool(seats, record.borrow_slabs(), settings.prefetch)
        self._supervisor = Supervisor(self._pool, ladder, spec, settings.limits, self._on_restart)
        self._fingerprint = Fingerprint(spec.dataset) if settings.persistent else None
        self._budget = Budget(limit, self._most_batches)
        self._comparison = checks.WorkerComparison(spec, len(seats), record)
        self._stager = None if settings.stage is None else Stager(settings.stage)
        self._numbers = itertools.count()
        self._batches: dict[int, Batch] = {}
        self._observations: deque[tuple[int, WorkerReport, bool]] = deque()
        self._window = Window(1, 0, in_order=True)
        self._orders: Orders | None = None  # until the first epoch
        self._sampler_ended = False
        self._closed = ""  # why
        self.is_interrupted = False  # close() is waiting for its turn
        self._disturbed = False  # a wait was cut short, so a worker may be stuck
        record.started(len(seats), ladder.method, ladder.reason)
        for repair in ladder.repairs:
            if repair.what:
                record.note_repair(repair.what)

    @property
    def _size(self) -> int:
        return self._settings.prefetch * len(self._pool.seats)

    @property
    def _most_batches(self) -> int:
        return self._size

    @property
    def _delivered(self) -> bool:
        return self._mark.batches > 0 or self._mark.due is not None

    @property
    def processes(self) -> Sequence[Any]:
        return self._pool.processes

    @property
    def reusable(self) -> bool:
        """Whether another epoch can run on these workers."""
        return not self._closed and not (self._disturbed and self._pool.is_busy)

    def _new_window(self) -> Window:
        raise NotImplementedError

    def _enter(self, batch: Batch, worker: int) -> None:
        raise NotImplementedError

    def _submit(self, *, loop_is_waiting: bool) -> None:
        raise NotImplementedError

    def _accept(self, arrival: Arrival) -> None:
        raise NotImplementedError

    def _abandon_epoch(self) -> None:
        raise NotImplementedError

    def _end_epoch(self) -> None:
        """Called once every batch has been delivered."""

    def _on_restart(self) -> None:
        self._record.restarts += 1
        self._record.started(len(self._pool.seats), self._ladder.method, self._ladder.reason)

    def _page_turner(self, batch: Batch) -> Callable[[], object] | None:
        return None

    def start_epoch(self, orders: Orders, mark: Bookmark) -> None:
        self._guarded(self._start_epoch, orders, mark)

    def _start_epoch(self, orders: Orders, mark: Bookmark) -> None:
        earlier, self._orders = self._orders, orders
        if earlier is not None:
            self._supervisor.start_waiting()
            self._sampler_ended = True
            self._abandon_epoch()
            self._supervisor.start_epoch()
            if self._fingerprint is not None:
                checks.check_unchanged(self._fingerprint, self._record)
        self._mark, mark.workers = mark, len(self._pool.seats)
        self._window = self._new_window()
        self._ledger = ErrorLedger(self._settings.spec, self._record)
        self._owed = self._size
        self._sampler_ended = self._disturbed = False
        self._refill(loop_is_waiting=False)

    def next(self) -> Any:
        return self._guarded(self._next)

    def _guarded(self, step: Callable[..., Any], *args: Any) -> Any:
        self._interrupted_in_wait = False
        try:
            return step(*args)
        except (KeyboardInterrupt, SystemExit) as error:
            # Anywhere but in the wait, it may have torn a message in two.
            if not self._interrupted_in_wait:
                self.close(f"it was ended by {type(error).__name__}")
            raise

    def _next(self) -> Any:
        window = self._window
        if self._closed:
            if self._sampler_ended and not window:
                raise StopIteration
            raise self._refusal()
        self._supervisor.start_waiting()
        if window.has_next:
            self._pump(wait=False)
        while (number := window.take()) is None:
            self._refill(loop_is_waiting=True)
            if not window:
                if self._settings.persistent:
                    self._pool.end_epoch()
                self._end_epoch()
                raise StopIteration
            if not window.has_next:
                self._pump(wait=True)
        self._budget.release(number)
        batch = self._batches.pop(number)
        try:
            self._mark.due = batch.order, self._page_turner(batch)
            self._stage([batch, *itertools.islice(self._batches.values(), _STAGED_AHEAD)])
            self._owed += len(window) + self._owed < self._size
            self._refill(loop_is_waiting=False)
            return self._deliver(batch)
        finally:
            self._release(batch)

    def _refusal(self) -> RuntimeError:
        return RuntimeError(f"This DataLoader iterator cannot go on: {self._closed}.")

    def _refill(self, *, loop_is_waiting: bool) -> None:
        """Pull as often as torch would have by now: adaptive samplers can tell."""
        try:
            while self._owed:
                self._owed -= 1
                self._pull()
        finally:
            self._dispatch(loop_is_waiting=loop_is_waiting)

    def _pull(self) -> None:
        assert self._orders is not None
        order = self._orders.pull() if self._window.has_workers else None
        self._sampler_ended = order is None
        if order is not None:
            batch = Batch(next(self._numbers), order)
            self._batches[batch.number] = batch
            self._enter(batch, self._window.assign(batch.number))

    def _pack(self, batch: Batch, order: BatchRequest) -> packing.Packed | None:
        """None if the keys cannot be sent, which fails the batch."""
        try:
            return packing.pack(tuple(order))
        except Exception as error:
            add_note(error, f"The keys of {name_samples(order.keys)} cannot be sent to a worker.")
            batch.failure = Failure.capture(error, "in the training process")
            self._finish(batch, 0)
            return None

    def _dispatch(self, *, loop_is_waiting: bool) -> None:
        if self._closed:
            return
        try:
            self._submit(loop_is_waiting=loop_is_waiting)
            self._pool.answer_needs(self._budget.extend)
            self._pool.flush()
        except BaseException as error:  # a signal handler's, perhaps, with a message half sent
            self.close(f"it was ended by {type(error).__name__}: {error}")
            raise

    def _pump(self, *, wait: bool) -> None:
        supervisor = self._supervisor
        if self.is_interrupted:
            self.close()
            raise self._refusal()
        try:
            ready = self._pool.wait(supervisor.time_to_next_check() if wait else 0)
        except BaseException:
            self._disturbed = self._interrupted_in_wait = True
            raise
        try:
            arrivals = supervisor.collect(ready)
            for arrival in arrivals:
                result = arrival.result
                if result.evidence is not None:
                    ended = result.outcome is None
                    self._observations.append((arrival.seat.setup.id, result.evidence, ended))
                self._measure(arrival)
                self._accept(arrival)
            if wait and not arrivals:
                supervisor.check_timeout()
        except TimedOut as error:
            self._disturbed = True
            raise RuntimeError(ranks.label() + str(error)) from None
        except BaseException as error:
            # Messages may be half handled, and waiting for one that was lost would be a hang.
            self._give_up(error)
            if type(error) is RuntimeError:  # the supervisor's report
                error.args = (f"{ranks.label()}{error}",)
            raise
        finally:
            while supervisor.warnings:
                self._record.warn(*supervisor.warnings.pop(0))
        while self._observations:
            worker, evidence, ended = self._observations.popleft()
            self._comparison.add(worker, evidence, ended=ended)

    def _measure(self, arrival: Arrival) -> None:
        result, seat, order = arrival.result, arrival.seat, arrival.task.order
        timing = result.timing._replace(samples=0) if order.gathered else result.timing
        key_at = self._settings.spec.key_finder(order)
        where = seat.setup.id, seat.worker.pid
        meter = self._record.meter
        meter.worked(where, result.seconds, result.cpu_seconds, timing, key_at, arrival.size)

    def _give_up(self, error: BaseException) -> None:
        orders = [batch.order for batch in self._batches.values()]
        would_replay = self._delivered and (
            self._settings.spec.is_iterable or any(seat.has_cursor for seat in self._pool.seats)
        )
        assert self._orders is not None
        abandoning = self._orders.untouched
        self.close(f"it was ended by {type(error).__name__}: {error}")
        if isinstance(error, WorkersUnusable):
            self._record.lessons.workers_fail = True
            if would_replay and not abandoning:
                raise RuntimeError(
                    f"{error}\nThe epoch cannot go on without repeating records. "
                    "Later epochs load in the training process."
                ) from None
            self._orders.put_back(() if abandoning else orders)

    def _complete(self, batch: Batch, arrival: Arrival) -> None:
        """One worker has made the whole batch."""
        outcome = arrival.result.outcome
        batch.arrival, batch.samples = arrival, arrival.result.timing.samples
        batch.dropped += arrival.result.dropped
        batch.failure = outcome if isinstance(outcome, Failure) else None
        self._finish(batch, arrival.size)

    def _finish(self, batch: Batch, size: int) -> None:
        batch.finished = True
        self._window.finish(batch.number)
        self._budget.settle(batch.number, size)

    def _stage(self, batches: list[Batch]) -> None:
        for batch in batches if self._stager is not None else ():
            if batch.finished and batch.failure is None and batch.staged is None:
                try:
                    self._open(batch)
                except Exception as error:  # belongs to this batch's turn
                    batch.failure = Failure.capture(error, "in the training process")
                else:
                    assert self._stager is not None
                    batch.staged = self._stager.submit(batch.value, batch.memory)
                    batch.value = batch.memory = None

    def _open(self, batch: Batch) -> None:
        if batch.arrival is not None:
            slab = batch.arrival.slab
            batch.memory = None if slab is None else slab.mapping()
            batch.value = self._pool.open(batch.arrival)

    def _deliver(self, batch: Batch) -> Any:
        if batch.dropped:
            self._ledger.charge(batch.dropped)
        if batch.failure is not None:
            raise batch.failure.rebuild()
        self._record.meter.samples += batch.samples
        if self._stager is not None and batch.staged is not None:
            return self._stager.finish(batch.staged)
        self._open(batch)
        return batch.value

    def _release(self, batch: Batch) -> None:
        if batch.arrival is not None:
            self._pool.discard(batch.arrival)
        batch.value = batch.memory = batch.staged = None

    def _drop(self, number: int) -> None:
        self._budget.release(number)
        self._release(self._batches.pop(number))

    def close(self, why: str = "its workers were shut down") -> None:
        if self._closed:
            return
        self._closed = why
        complete = self._sampler_ended and not self._window
        if self._stager is not None:
            self._stager.close()
        self._pool.close(after_epoch=complete)
        self._ladder.close(keep=complete and not self._settings.persistent)
        for number in list(self._batches):
            self._drop(number)
        # Buffers wait for the next epoch, but nothing stays behind after a break or an error.
        if complete and not self._settings.persistent:
            self._pool.end_epoch()
            self._record.keep_slabs(self._pool.slabs)
        else:
            self._pool.slabs.clear()
