"""Loads in workers: keeps the window full, and delivers what comes back."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from stoker.audit.evidence import Evidence
from stoker.audit.fingerprint import Fingerprint
from stoker.errors import add_note, name_samples, warn
from stoker.failure import Failure
from stoker.fetching.job import Dropped, Order
from stoker.iteration import mistakes
from stoker.iteration.orders import Orders
from stoker.iteration.pinning import Pinner
from stoker.iteration.record import ErrorLedger, Record
from stoker.iteration.settings import Settings
from stoker.scheduling.budget import Budget
from stoker.scheduling.window import Window
from stoker.system import memory
from stoker.transport import packing
from stoker.workers.ladder import Ladder, WorkersUnusable
from stoker.workers.pool import Arrival, Pool, Seat, Task
from stoker.workers.serve import Identity
from stoker.workers.supervisor import Supervisor, TimedOut

_SHARE_OF_FREE_MEMORY = 0.5


@dataclass
class _Batch:
    order: Order
    arrival: Arrival | None = None
    pinned: Future[Any] | None = None
    error: Exception | None = None  # its keys could not be sent


class ParallelFeed:
    def __init__(self, settings: Settings, record: Record, base_seed: int) -> None:
        job = settings.job
        self._settings, self._record = settings, record
        ladder = Ladder(job, settings.workers, settings.context, record.lessons)
        self._size = settings.prefetch * ladder.workers
        self._fingerprint = Fingerprint(job.dataset) if settings.persistent else None
        identities = [Identity(n, ladder.workers, base_seed) for n in range(ladder.workers)]
        if ladder.hazard is not None and ladder.workers:
            problem, fix = ladder.hazard.problem, ladder.hazard.fix
            record.warn_once("fewer", f"Loading with one worker, because {problem}.\nFix: {fix}")
        limit = settings.memory_limit or int(memory.available() * _SHARE_OF_FREE_MEMORY)
        seats = list(map(Seat, identities, ladder.start(identities)))
        self._pool = Pool(seats, record.borrow_slabs(), self._size)
        self._supervisor = Supervisor(self._pool, ladder, job, settings.limits, self._on_restart)
        self._ladder = ladder
        self._budget = Budget(limit, self._size)
        self._comparison = mistakes.WorkerComparison(job, len(seats), record)
        self._pinner = Pinner() if settings.pin else None
        self._numbers = itertools.count()
        self._batches: dict[int, _Batch] = {}
        self._held_back: deque[tuple[Seat, Task]] = deque()
        self._observations: deque[tuple[int, Evidence, bool]] = deque()
        self._window: Window | None = None
        self._closed = False
        self._ending = "its workers were shut down"
        self.disturbed = False  # a wait was cut short, so a worker may be stuck
        self._delivered = False
        record.workers, record.start_method = len(seats), ladder.method

    @property
    def processes(self) -> Sequence[Any]:
        return self._pool.processes

    @property
    def reusable(self) -> bool:
        """Whether another epoch can run on these workers."""
        return not self._closed and not (self.disturbed and self._busy)

    @property
    def _busy(self) -> bool:
        return bool(self._held_back) or any(seat.tasks for seat in self._pool.seats)

    def _on_restart(self) -> None:
        self._record.restarts += 1
        self._record.start_method = self._ladder.method

    def start_epoch(self, orders: Orders) -> None:
        if self._window is not None:
            self._leave_epoch()
        self._orders = orders
        self._window = Window(len(self._pool.seats), self._size, in_order=self._settings.in_order)
        self._ledger = ErrorLedger(self._settings.job, self._record)
        self._drawn: dict[int, int] = {}
        self._late_drops: list[Dropped] = []  # after the last batch of a stream
        self._owed = self._size
        self._delivered = self._sampler_ended = False
        self._refill()

    def _leave_epoch(self) -> None:
        """Abandoned batches are still loaded, as in torch: later random draws depend on it."""
        self._supervisor.start_waiting()
        while True:
            for number in [n for n, b in self._batches.items() if b.arrival or b.error]:
                self._drop(number)
            if not self._busy:
                break
            self._pump(wait=True)
        self._supervisor.start_epoch()
        self.disturbed = False
        if self._settings.job.is_stream:
            self._pool.restart_streams()
        if self._fingerprint is not None:
            mistakes.check_unchanged(self._fingerprint, self._record)

    def _drop(self, number: int) -> None:
        self._budget.release(number)
        batch = self._batches.pop(number)
        if batch.arrival is not None:
            self._pool.discard(batch.arrival)

    def next(self) -> Any:
        window = self._window
        assert window is not None
        if self._closed:
            if self._sampler_ended and not window:
                raise StopIteration
            raise RuntimeError(f"This DataLoader iterator cannot go on: {self._ending}.")
        self._pool.share_sigterm_policy()
        self._supervisor.start_waiting()
        self._pump(wait=False)
        while (number := window.take()) is None:
            self._refill()
            if not window:
                self._end_epoch()
                raise StopIteration
            self._pump(wait=True)
        self._budget.release(number)
        batch, self._delivered = self._batches.pop(number), True
        self._owed += 1
        try:
            self._refill()
            return self._deliver(batch)
        finally:
            if batch.arrival is not None:
                self._pool.discard(batch.arrival)
            del batch  # or an error that it holds would hold this frame in turn

    def _refill(self) -> None:
        """Pull as often as torch would have by now: adaptive samplers can tell."""
        window = self._window
        assert window is not None
        try:
            while self._owed:
                self._owed -= 1
                order = self._orders.pull() if window.has_workers else None
                self._sampler_ended = order is None
                if order is not None:
                    self._enter(window, order)
        finally:
            self._dispatch()

    def _enter(self, window: Window, order: Order) -> None:
        number = next(self._numbers)
        batch = self._batches[number] = _Batch(order)
        seat = self._pool.seats[window.assign(number)]
        try:
            self._held_back.append((seat, Task(number, order, packing.pack(order))))
        except Exception as error:
            add_note(error, f"The keys of {name_samples(order.keys)} cannot be sent to a worker.")
            batch.error = error.with_traceback(None)
            window.finish(number)

    def _dispatch(self) -> None:
        while self._held_back:
            seat, task = self._held_back[0]
            if task.number in self._batches:
                if (allowance := self._budget.admit(task.number)) is None:
                    break
                task.allowance = allowance
                self._pool.submit(seat, task)
            self._held_back.popleft()
        self._pool.answer_needs(self._budget.extend)
        self._pool.flush()

    def _pump(self, *, wait: bool) -> None:
        supervisor = self._supervisor
        if wait:
            self._dispatch()
        try:
            ready = self._pool.wait(supervisor.time_to_next_check() if wait else 0)
        except BaseException:
            self.disturbed = True
            raise
        try:
            arrivals = supervisor.collect(ready)
            for arrival in arrivals:
                self._accept(arrival)
            if wait and not arrivals:
                supervisor.check_timeout()
        except TimedOut as error:
            self.disturbed = True
            raise RuntimeError(str(error)) from None
        except BaseException as error:
            # Messages may be half handled, and waiting for one that was lost would be a hang.
            self._ending = f"it was ended by {type(error).__name__}: {error}"
            self._give_up(error)
            raise
        finally:
            while supervisor.warnings:
                warn(supervisor.warnings.pop(0))
        while self._observations:
            worker, evidence, ended = self._observations.popleft()
            self._comparison.add(worker, evidence, ended=ended)

    def _give_up(self, error: BaseException) -> None:
        orders = [batch.order for batch in self._batches.values()]
        would_replay = self._delivered and (
            self._settings.job.is_stream or any(seat.has_cursor for seat in self._pool.seats)
        )
        self.close()
        if isinstance(error, WorkersUnusable):
            self._record.lessons.workers_fail = True
            if would_replay:
                raise RuntimeError(
                    f"{error}\nThe epoch cannot go on without repeating records. "
                    "Later epochs load in the training process."
                ) from None
            self._orders.put_back(orders)

    def _accept(self, arrival: Arrival) -> None:
        window, result, worker = self._window, arrival.result, arrival.seat.identity.id
        assert window is not None
        if result.evidence is not None:
            self._observations.append((worker, result.evidence, result.outcome is None))
        batch = self._batches.get(result.task)
        if batch is None:  # asked of a stream that has ended since
            self._pool.discard(arrival)
        elif result.outcome is None:
            self._drawn[worker] = result.drawn
            self._pool.discard(arrival)
            self._late_drops += result.dropped
            for number in window.retire(worker):
                if number in self._batches:
                    self._drop(number)
            self._owed += 1
        else:
            batch.arrival = arrival
            window.finish(result.task)
            self._budget.settle(result.task, arrival.size)
            if self._pinner is not None and isinstance(result.outcome, packing.Packed):
                batch.pinned = self._pinner.submit(self._pool.open(arrival))

    def _deliver(self, batch: _Batch) -> Any:
        if batch.error is not None:
            raise batch.error
        assert batch.arrival is not None
        result = batch.arrival.result
        if result.dropped:
            self._ledger.charge(result.dropped)
        if isinstance(result.outcome, Failure):
            raise result.outcome.rebuild()
        return self._pool.open(batch.arrival) if batch.pinned is None else batch.pinned.result()

    def _end_epoch(self) -> None:
        self._sampler_ended = True
        drawn, self._drawn = self._drawn, {}
        late_drops, self._late_drops = self._late_drops, []
        self._ledger.charge(late_drops)
        if drawn:
            self._comparison.check_stream_total(list(drawn.values()))
            mistakes.check_stream_length(self._settings.job, sum(drawn.values()), self._record)

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        complete = self._window is not None and self._sampler_ended and not self._window
        if self._pinner is not None:
            self._pinner.close()
        self._pool.close()
        for number in list(self._batches):
            self._drop(number)
        # Buffers wait for the next epoch, but nothing stays behind after a break or an error.
        if complete and not self._settings.persistent:
            self._record.keep_slabs(self._pool.slabs)
        else:
            self._pool.slabs.clear()
