"""Loads in workers: carries out what the scheduler decides, and tells it what the pool sees."""

from __future__ import annotations

import itertools
import time
from collections.abc import Iterable, Iterator
from typing import Any

from stoker.engine import assembly, checks
from stoker.engine.assembly import BatchResult
from stoker.engine.config import LoaderConfig
from stoker.engine.growth import GrowthMonitor
from stoker.engine.loader_state import LoaderState
from stoker.engine.progress import END, EpochProgress
from stoker.engine.staging import Incoming, Stage, Stager
from stoker.engine.startup import RunningPool
from stoker.errors import add_note, name_samples
from stoker.fetch.failure import Failure
from stoker.fetch.spec import Dropped
from stoker.pool.pool import Answered, Event, Troubled
from stoker.pool.supervisor import TimedOut, WorkersUnusable
from stoker.samplers import ranks
from stoker.scheduling.policies import SplitBatches
from stoker.scheduling.scheduler import Batch, Task
from stoker.scheduling.stalls import check_interval
from stoker.transport.packing import Packed
from stoker.transport.slab import Slab
from stoker.worker.protocol import Result

_STAGED_AHEAD = 2  # each may take memory on the device
_HERE = "in the training process"
_SHUT_DOWN = "its workers were shut down"


class MultiProcessIter:
    """The source of batches with workers. It serves several epochs if they persist.

    Anywhere but in the wait, an exception may leave a message half sent or half handled, and a
    wait for its answer would be a hang. So it closes the pool, and only the wait can be resumed.
    """

    def __init__(
        self, config: LoaderConfig, state: LoaderState, running: RunningPool, stage: Stage | None
    ) -> None:
        self._config = config
        self._spec = config.spec
        self._state = state
        self._metrics = state.metrics
        self._running = running
        self._pool = running.pool
        self._scheduler = running.scheduler
        self._supervisor = running.supervisor
        self._autoscaler = running.autoscaler
        self._splitter = running.policy if isinstance(running.policy, SplitBatches) else None
        self._growth = GrowthMonitor(config, running.pool, state.metrics, running.warnings)
        self._stage = stage
        self._stager = Stager(stage) if stage is not None and stage.runs_ahead else None
        self._left_for_loop: Iterable[Event] | None = None  # by the stager's thread
        if stage is None or not stage.registers_buffers:
            self._pool.slabs.unpin()
        self._check_interval = check_interval(config.timeout, config.stall_warning)
        self._next_check = time.monotonic() + self._check_interval
        self._waiting_since = 0.0
        self._left_at: float | None = None  # when the loop last left for its step
        self._has_epoch = False
        self._is_abandoning = False
        self._closed = ""  # why
        self._is_complete = False
        self._is_interrupted = False  # close() is waiting for its turn
        self.may_be_stuck = False  # a busy worker, since Ctrl-C or a timeout has cut a call short

    # The loop.

    def next_batch(self) -> Any:
        """The next batch, or END."""
        if self._closed:
            return self._after_close()
        scheduler = self._scheduler
        stager = self._stager
        if stager is not None:
            self._take_pool_back(stager)
        self._waiting_since = time.monotonic()
        if self._splitter is not None:
            self._record_step(self._splitter)
        if scheduler.has_ready:
            self._receive(waiting=False)
        while (batch := scheduler.pop_ready()) is None:
            self._dispatch(waiting=True)
            if not scheduler.batches:
                return self._end_epoch()
            if not scheduler.has_ready:
                self._receive(waiting=True)
        contents: BatchResult = batch.result
        try:
            self._progress.offer(batch.request, batch.worker, contents.worker_state)
            if stager is not None:
                self._stage_batches([batch, *scheduler.next_ready(_STAGED_AHEAD)])
            self._dispatch(waiting=False)
            return self._deliver(batch, contents)
        finally:
            assembly.release(contents, self._pool.slabs)
            if (
                stager is not None
                and not (self._closed or scheduler.has_ready)
                and scheduler.is_busy
            ):
                stager.watch(self._pool.descriptors(), self._receive_during_step)

    def _dispatch(self, *, waiting: bool) -> None:
        """Pull from the sampler as often as torch would have by now, and send what may start."""
        scheduler = self._scheduler
        while True:
            try:
                while scheduler.credit:
                    scheduler.credit -= 1
                    scheduler.add(self._indices.next_request())
            finally:  # the sampler's error is the loop's to catch, and the workers go on meanwhile
                self._send(waiting=waiting)
            if not scheduler.credit:
                return

    def _send(self, *, waiting: bool) -> None:
        pool = self._pool
        scheduler = self._scheduler
        try:
            # The loop lets go of its previous batch just after it gets the next. If the last batch
            # of the window waits for that slab, one fewer has to be made.
            hold_last = not waiting and self._progress.offered is not None and pool.slabs.has_loans
            if hold_last:
                pool.flush(scheduler.may_grow)  # a free slab goes to an earlier batch first
                hold_last = pool.slabs.has_loans and not pool.slabs.free
            for task in scheduler.next_tasks(waiting=waiting, hold_last=hold_last):
                self._submit(task)
            pool.slabs.window = scheduler.window
            pool.slabs.look_further(len(scheduler.batches))
            pool.flush(scheduler.may_grow)
        except BaseException as error:
            self._abort(error)
            raise

    def _submit(self, task: Task) -> None:
        batch = task.batch
        if task.request.part is not None:
            contents = batch.result = batch.result or BatchResult()
            if contents.slab is None and self._spec.collates_by_default:
                self._pool.slabs.reclaim()
                contents.slab = self._pool.slabs.take() or Slab.create()
            task.shared_slab = contents.slab
        try:
            self._pool.submit(task)
        except Exception as error:
            add_note(
                error, f"The keys of {name_samples(task.request.keys)} cannot be sent to a worker."
            )
            self._scheduler.withdraw(task)
            if not batch.done:
                batch.result = batch.result or BatchResult()
                batch.result.failure = Failure.capture(error, _HERE)
                self._scheduler.finish(batch)

    def _receive(self, *, waiting: bool) -> None:
        if self._is_interrupted:
            self.close()
            self._after_close()
        pool = self._pool
        try:
            ready = pool.wait(max(0.0, self._next_check - time.monotonic()) if waiting else 0)
        except BaseException:
            self.may_be_stuck = True
            raise
        self._handle_all(pool.poll(ready), waiting=waiting)

    def _handle_all(self, events: Iterable[Event], *, waiting: bool) -> None:
        try:
            for event in events:
                self._handle(event)
            self._supervise(waiting=waiting)
        except TimedOut as error:
            self.may_be_stuck = True
            raise RuntimeError(ranks.label() + str(error)) from None
        except BaseException as error:
            self._abort(error)
            if type(error) is RuntimeError:  # the supervisor's report
                error.args = (f"{ranks.label()}{error}",)
            raise
        finally:
            if self._running.warnings:
                self._running.give_warnings()

    def _supervise(self, *, waiting: bool) -> None:
        now = time.monotonic()
        if now >= self._next_check:
            self._next_check = now + self._check_interval
            for event in self._pool.check(now):
                self._handle(event)
        if now >= self._growth.due_at and not self._supervisor.retries:
            self._growth.check(self._progress)
        timeout = self._config.timeout
        if waiting and timeout and now - self._waiting_since >= timeout:
            if self._supervisor.check_timeout():
                self._waiting_since = now
            self._record_restarts()
        if self._autoscaler is not None and not self._is_abandoning:
            self._autoscaler.clock(waiting=waiting)
            assert self._splitter is not None
            if not self._scheduler.sampler_ended or self._splitter.has_unsent:
                self._autoscaler.adjust()

    def _handle(self, event: Event) -> None:
        supervisor = self._supervisor
        if isinstance(event, Answered):
            result = event.result
            if self._is_routine(result):
                self._accept(event.worker, result)
                return
            if supervisor.accepts(event.worker, result):
                self._accept(event.worker, result)
        elif isinstance(event, Troubled):
            supervisor.handle(event)
        elif supervisor.promotes(event):
            self._accept(event.worker, event.result)
        self._record_restarts()

    def _is_routine(self, result: Result) -> bool:
        return type(result.outcome) is Packed and not (result.dropped or self._supervisor.retries)

    def _record_restarts(self) -> None:
        if self._running.record_restarts():
            self._waiting_since = time.monotonic()

    def _accept(self, worker: int, result: Result) -> None:
        scheduler = self._scheduler
        self._waiting_since = time.monotonic()
        slab, worker_state, pid = self._pool.accept(worker, result)
        task = scheduler.answered(worker)
        batch = task.batch
        request = task.request
        size = result.outcome.size if isinstance(result.outcome, Packed) else 0
        timing = result.timing._replace(samples=0) if request.gathered else result.timing
        key_at = int if self._spec.is_iterable else request.key_at
        self._metrics.worked(
            (worker, pid), result.seconds, result.cpu_seconds, timing, key_at, size
        )
        if result.cache_counts is not None:
            news = self._metrics.add_cache_counts(result.cache_counts)
            self._running.warnings += [("cache", message) for message in news]
        if result.image_counts is not None:
            self._metrics.images += result.image_counts
            if result.image_counts.mismatch:
                self._running.warnings.append(("fast-images", result.image_counts.mismatch))
        if result.containers is not None:
            self._growth.in_worker = result.containers
        if result.report is not None:
            self._running.checks.add(worker, result.report, ended=result.outcome is None)
        if result.stream is not None and result.stream.state_lacks_position:
            self._running.warnings.append(checks.STATE_WITHOUT_POSITION)
        if self._splitter is not None:
            self._record_work(self._splitter, task, result, size)
        if request.part is not None:
            self._accept_part(task, result)
            return
        contents = batch.result = assembly.whole(result, slab, batch.result)
        contents.worker_state = None if self._spec.by_sample else worker_state
        if result.outcome is None or worker in self._consumed:
            # A replacement would answer from the start of a stream that has ended.
            if worker not in self._consumed and result.stream is not None:
                self._consumed[worker] = result.stream.consumed
                self._late_drops += result.dropped
            assembly.release(contents, self._pool.slabs)
            scheduler.end_stream(batch)
        else:
            scheduler.finish(batch, size)

    def _accept_part(self, task: Task, result: Result) -> None:
        batch = task.batch
        contents: BatchResult = batch.result
        assert self._splitter is not None and task.request.part is not None
        self._splitter.splits &= result.outcome is not None  # its samples cannot be pickled
        contents.parts = {**(contents.parts or {}), task.request.part.start: result}
        if batch.done or batch.open_tasks or batch.positions_sent < len(batch.request.keys):
            return
        joined = assembly.join(contents, batch.request, self._pool.slabs)
        if isinstance(joined, int):
            self._scheduler.finish(batch, joined)
        else:
            self._splitter.follow_up(batch, joined)

    def _deliver(self, batch: Batch, contents: BatchResult) -> Any:
        if contents.dropped:
            self._errors.count(contents.dropped, batch.request)
        if contents.failure is not None:
            raise contents.failure.rebuild()
        self._metrics.samples += contents.samples
        if self._splitter is not None:
            self._left_at = time.monotonic()
            if self._autoscaler is not None:
                self._autoscaler.autotuner.delivered()
        if self._stager is not None and contents.staged is not None:
            return self._stager.finish(contents.staged)
        assembly.unpack(contents, self._pool.slabs)
        return contents.value if self._stage is None else self._stage.run(contents.value)

    # pin_memory and device=.

    def _stage_batches(self, batches: list[Batch]) -> None:
        assert self._stager is not None
        for batch in batches:
            contents = batch.result
            if batch.ends_stream or contents.failure is not None or contents.staged is not None:
                continue
            try:
                assembly.unpack(contents, self._pool.slabs)
            except Exception as error:  # belongs to this batch's turn
                contents.failure = Failure.capture(error, _HERE)
            else:
                incoming = Incoming(contents.value, contents.lent)
                contents.value = None
                contents.lent = ()
                contents.staged = self._stager.submit(incoming)

    def _receive_during_step(self, ready: set[int]) -> bool:
        """On the stager's thread. Anything but a good result is left for the loop's own."""
        try:
            events = self._pool.poll(ready)
            for event in events:
                if not isinstance(event, Answered) or not self._is_routine(event.result):
                    self._left_for_loop = itertools.chain([event], events)
                    break
                self._accept(event.worker, event.result)
            self._stage_batches(self._scheduler.next_ready(_STAGED_AHEAD))
        except BaseException as error:
            self._left_for_loop = _raising(error)
        is_awaited = self._scheduler.is_busy and not self._scheduler.has_ready
        return is_awaited and self._left_for_loop is None

    def _take_pool_back(self, stager: Stager) -> None:
        stager.stop_watching()
        if (events := self._left_for_loop) is not None:
            self._left_for_loop = None
            self._handle_all(events, waiting=False)

    # Measurements for schedule="sample".

    def _record_step(self, splitter: SplitBatches) -> None:
        if self._left_at is not None:
            splitter.stepped(self._waiting_since - self._left_at)
        if self._autoscaler is not None:
            self._autoscaler.clock(waiting=False, counts=self._left_at is not None)

    def _record_work(self, splitter: SplitBatches, task: Task, result: Result, size: int) -> None:
        splitter.heard_from(task.worker)
        if task.samples and not task.request.gathered:
            splitter.worked(task.samples, result.seconds, 0 if task.request.part is None else size)
            if self._autoscaler is not None and not self._autoscaler.is_settling:
                times = result.seconds, result.cpu_seconds, result.queued_seconds
                self._autoscaler.autotuner.worked(task.samples, *times)

    # Epochs.

    @property
    def processes(self) -> list[Any]:
        return self._pool.processes

    @property
    def is_reusable(self) -> bool:
        """Whether another epoch can run on these workers."""
        return not self._closed and not (self.may_be_stuck and self._scheduler.is_busy)

    def start_epoch(self, progress: EpochProgress, length_told: int | None) -> None:
        if self._stager is not None:
            self._stager.stop_watching()
        self._progress = progress
        self._indices = progress.indices
        self._length_told = length_told
        if self._has_epoch:
            self._abandon_epoch()
            self._pool.start_epoch()
            self._supervisor.start_epoch()
        self._running.start_epoch(progress.indices, is_first=not self._has_epoch)
        self._has_epoch = True
        self._is_abandoning = self._is_complete = self.may_be_stuck = False
        self._left_at = None
        self._errors = checks.ErrorCounter(self._spec, self._state, progress.indices)
        self._consumed: dict[int, int] = {}  # by each worker whose stream has ended
        self._late_drops: list[Dropped] = []  # after a stream's last batch
        self._scheduler.start_epoch(progress.next_worker)
        if self._autoscaler is not None:
            self._autoscaler.mark_unavailable()
        progress.workers = len(self._pool)
        progress.worker_states = [] if self._spec.by_sample else self._pool.states
        progress.in_flight = self._scheduler.batches
        self._dispatch(waiting=False)

    def _abandon_epoch(self) -> None:
        """Under "batch" what was pulled is still loaded, as in torch: later draws depend on it."""
        scheduler = self._scheduler
        self._is_abandoning = True
        self._waiting_since = time.monotonic()
        scheduler.credit = 0
        scheduler.sampler_ended = True
        if self._stager is not None:
            self._take_pool_back(self._stager)
        while True:
            if self._splitter is not None:
                self._splitter.start_epoch()
            for batch in [batch for batch in scheduler.batches.values() if batch.done]:
                assembly.release(batch.result, self._pool.slabs)
                scheduler.drop(batch)
            self._send(waiting=True)
            if not scheduler.is_busy:
                break
            self._receive(waiting=True)
        self._release_batches()

    def cut_short(self) -> None:
        """End the epoch before its streams have, for workers that persist."""
        self._abandon_epoch()
        self._consumed.clear()
        self._end_epoch()

    def _release_batches(self) -> None:
        for batch in self._scheduler.batches.values():
            if batch.result is not None:
                assembly.release(batch.result, self._pool.slabs)

    def _end_epoch(self) -> object:
        if not self._is_complete:
            self._is_complete = True
            if self._config.persistent:
                self._pool.slabs.end_epoch()
                self._pool.flush(self._scheduler.may_grow)
            if not self._spec.by_sample:
                self._progress.worker_states = self._pool.states
            self._errors.count(self._late_drops, None)
            if self._consumed:
                self._running.checks.check_length(list(self._consumed.values()), self._length_told)
                self._running.give_warnings()
        return END

    # Closing.

    def _after_close(self) -> object:
        if self._is_complete or (self._scheduler.sampler_ended and not self._scheduler.batches):
            return END
        raise RuntimeError(f"This DataLoader iterator cannot go on: {self._closed}.")

    def _abort(self, error: BaseException) -> None:
        progress = self._progress
        has_delivered = progress.batches > 0 or progress.offered is not None
        would_repeat_records = has_delivered and (self._spec.is_iterable or self._pool.has_cursor)
        self._supervisor.retries.clear()  # the error tells of them
        self.close(f"it was ended by {type(error).__name__}: {error}".removesuffix(": "))
        if not isinstance(error, WorkersUnusable) or self._is_abandoning:
            return
        if would_repeat_records:
            raise RuntimeError(
                f"{error}\nThe epoch cannot go on without repeating records. "
                "Later epochs load without these workers."
            ) from None
        self._requeue_in_flight()

    def _requeue_in_flight(self) -> None:
        """For the source that takes this one's place."""
        requests = [batch.request for batch in self._progress.in_flight.values()]
        self._indices.returned.extendleft(reversed(requests))
        self._progress.in_flight = {}

    def interrupt(self) -> None:
        """Safe from any thread or signal handler, while another call is under way."""
        self._is_interrupted = True

    def close(self, why: str = _SHUT_DOWN) -> None:
        if self._closed:
            return
        self._closed = why
        scheduler = self._scheduler
        is_complete = self._is_complete or (scheduler.sampler_ended and not scheduler.batches)
        # Buffers wait for the next epoch, but nothing stays behind after a break or an error.
        expects_more = is_complete and not self._config.persistent
        if self._stager is not None:
            self._stager.close()
            self._left_for_loop = None
        # Registering buffers with a device is costly, and unregistering them waits for its work.
        registers = self._stage is not None and self._stage.registers_buffers
        keeps_slabs = expects_more or (registers and why == _SHUT_DOWN)
        self._pool.close(after_epoch=is_complete, keep_actors=expects_more)
        self._release_batches()
        slabs = self._pool.slabs
        if keeps_slabs:
            slabs.end_epoch()
            slabs.close_dropped()
            self._state.resources.keep_slabs(slabs)
        else:
            slabs.clear()
        for queue in scheduler.queues.values():
            queue.clear()  # with the slabs that its tasks refer to
        self._supervisor.close()
        self._running.give_warnings()


def _raising(error: BaseException) -> Iterator[Event]:
    yield from ()
    raise error
