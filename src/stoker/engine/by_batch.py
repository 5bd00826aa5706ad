"""schedule="batch": each batch goes whole to the worker that torch would give it to."""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Callable

from stoker.checkpoint.bookmark import Bookmark, Page, pages_of
from stoker.checkpoint.state import State
from stoker.engine import checks
from stoker.engine.config import Settings
from stoker.engine.loader_state import Record
from stoker.engine.multi_process import Batch, ParallelFeed
from stoker.fetch.spec import Dropped
from stoker.pool.ladder import Ladder
from stoker.pool.pool import Arrival, Seat, Task
from stoker.scheduling.window import Window
from stoker.worker.protocol import Result


class BatchFeed(ParallelFeed):
    def __init__(
        self,
        settings: Settings,
        record: Record,
        base_seed: int,
        ladder: Ladder,
        state: State | None,
    ) -> None:
        pages = pages_of(state, ladder.workers) if ladder.workers else []
        heritages = [page.heritage(is_stream=settings.spec.is_iterable) for page in pages]
        super().__init__(settings, record, base_seed, ladder, heritages)
        # Where each worker is, which is ahead of the bookmark by the batches in the window.
        self._arrived = pages or [Page() for _ in self._pool.seats]

    def _new_window(self) -> Window:
        self._mark.pages = [page.copy() for page in self._arrived]
        self._held_back: deque[tuple[Seat, Task]] = deque()  # by memory_limit
        self._drawn: dict[int, int] = {}  # by each stream that has ended
        self._late_drops: list[Dropped] = []  # after a stream's last batch
        workers, in_order = len(self._pool.seats), self._settings.in_order
        return Window(workers, self._size, in_order=in_order, turn=self._mark.turn)

    def _enter(self, batch: Batch, worker: int) -> None:
        if (packed := self._pack(batch, batch.order)) is not None:
            task = Task(batch.number, batch.number, batch.order, packed)
            self._held_back.append((self._pool.seats[worker], task))

    def _submit(self, *, loop_is_waiting: bool) -> None:
        while self._held_back and not self._waits_for_a_slab(loop_is_waiting):
            seat, task = self._held_back[0]
            if task.batch in self._batches:
                if (allowance := self._budget.admit(task.batch)) is None:
                    break
                task.allowance = allowance
                self._pool.submit(seat, task)
            self._held_back.popleft()

    def _waits_for_a_slab(self, loop_is_waiting: bool) -> bool:
        """Whether the last batch of the window should start one step later.

        The loop lets go of its previous batch just after it gets the next. Waiting for that slab
        saves making another, and costs nothing while each worker has other work.
        """
        is_last = len(self._held_back) == 1 and len(self._window) == self._size
        has_slack = self._settings.prefetch > 1 and self._size > 2
        if not (is_last and has_slack and self._delivered) or loop_is_waiting:
            return False
        if self._pool.slabs.has_loans:
            self._pool.flush()  # so that a free slab goes to an earlier batch that lacks one
        return self._pool.slabs.has_loans and not self._pool.slabs.has_free

    def _accept(self, arrival: Arrival) -> None:
        result, worker = arrival.result, arrival.seat.setup.id
        _advance(self._arrived[worker], result)
        batch = self._batches.get(arrival.task.batch)
        if batch is not None and result.outcome is not None:
            self._complete(batch, arrival)
            return
        self._pool.discard(arrival)
        if batch is not None:  # otherwise it was asked of a stream that had already ended
            assert result.stream is not None
            self._drawn[worker] = result.stream.drawn
            self._late_drops += result.dropped
            for number in self._window.retire(worker):
                self._drop(number)
            self._owed += 1

    def _page_turner(self, batch: Batch) -> Callable[[], object] | None:
        if batch.arrival is None:
            return None
        worker, result = batch.arrival.seat.setup.id, batch.arrival.result
        return functools.partial(_turn_page, self._mark, worker, result)

    def _abandon_epoch(self) -> None:
        """Abandoned batches are still loaded, as in torch: later random draws depend on it."""
        while True:
            for number in [n for n, batch in self._batches.items() if batch.finished]:
                self._drop(number)
            self._dispatch(loop_is_waiting=True)
            if not self._pool.is_busy:
                break
            self._pump(wait=True)
        self._arrived = [page.next_epoch() for page in self._arrived]
        if self._settings.spec.is_iterable:
            for seat in self._pool.seats:
                seat.setup.heritage.stream = None
            self._pool.restart_streams()

    def _end_epoch(self) -> None:
        self._sampler_ended = True
        self._mark.pages = [page.copy() for page in self._arrived]
        drawn, self._drawn = self._drawn, {}
        late_drops, self._late_drops = self._late_drops, []
        self._ledger.charge(late_drops)
        if drawn:
            self._comparison.check_stream_total(list(drawn.values()))
            checks.check_stream_length(self._settings.spec, sum(drawn.values()), self._record)


def _turn_page(mark: Bookmark, worker: int, result: Result) -> None:
    _advance(mark.pages[worker], result)
    mark.turn = worker + 1


def _advance(page: Page, result: Result) -> None:
    page.advance(result.rng_states, result.stream)
    page.ran_out = result.outcome is None
    if result.evidence is not None:
        page.late_generators.update(result.evidence.late_generators)
