"""What a worker process runs."""

from __future__ import annotations

import contextlib
import functools
import gc
import multiprocessing
import os
import threading
import time
from collections.abc import Callable
from typing import Any

import torch

from stoker.compat import torch_private
from stoker.errors import add_note, name_samples
from stoker.fetch import diagnosis, reports, rng_state, worker_status
from stoker.fetch.failure import Failure
from stoker.fetch.fetcher import FetchContext, Fetcher
from stoker.fetch.iterable import IterableFetcher, StreamStep
from stoker.fetch.map_style import MapFetcher
from stoker.fetch.spec import EndOfStream, FetchSpec
from stoker.fetch.worker_status import (
    HELPER_THREAD,
    MILLICORES,
    PHASE,
    SOCKETS,
    STOP,
    TASK,
    WANTS_CONTAINERS,
    Phase,
    Stopped,
)
from stoker.inspect import containers, discovery, graph
from stoker.safety.analysis import DatasetAnalysis
from stoker.safety.monitor import WorkerMonitor
from stoker.scheduling.request import BatchRequest
from stoker.system import WINDOWS, connections, lifeline, memory, native_pools, procfs
from stoker.transport import packing
from stoker.transport.arena import Arena
from stoker.transport.channel import Channel
from stoker.transport.slab import LEND_FROM
from stoker.worker import payload, signals, stack_text
from stoker.worker.arguments import InheritedSpec, WorkerChannels, WorkerSetup
from stoker.worker.connections import ConnectionGuard
from stoker.worker.inbox import Inbox
from stoker.worker.payload import PickledSpec
from stoker.worker.protocol import Load, Result, SlabUse

_QUICK_BATCH = 0.02  # seconds


def run_worker(
    setup: WorkerSetup, channels: WorkerChannels, source: InheritedSpec | PickledSpec
) -> None:
    if isinstance(source, InheritedSpec):
        # The parent's garbage must never be finalised here: a video decoder's would hang.
        gc.freeze()
        if source.collector_was_on:
            gc.enable()
    status = channels.status_buffer.status
    channels.status_buffer.file.close()
    with contextlib.suppress(Stopped):
        try:
            loop = _WorkerLoop(setup, channels.channel, status)
            signals.install(status, channels.stack_pipe.connection.fileno(), loop.awaiting_stack)
            status[PHASE] = Phase.STARTING
            lifeline.hold(
                channels.lifeline,
                functools.partial(status.__setitem__, HELPER_THREAD),
                functools.partial(loop.send_stacks, channels.stack_pipe),
            )
            multiprocessing.current_process().daemon = False  # so that datasets may start children
            memory.tune_allocator()
            loop.run(source)
        finally:
            status[STOP] = signals.FINISHED


class _WorkerLoop:
    """A worker's main loop: it builds a fetcher, and then answers one task after another."""

    def __init__(self, setup: WorkerSetup, channel: Channel, status: memoryview) -> None:
        self._setup = setup
        self._channel = channel
        self._status = status
        self._inbox = Inbox(channel, status)
        self._where = f"in DataLoader worker process {setup.id}"
        self._arena: Arena | None = None
        self._broken: Failure | None = None  # answers every task, if start-up failed
        self._failed_to_start = False
        self._stream_failure: Failure | None = None  # answers the next task
        self._sigterm = signals.SigtermGuard(status)
        self._connections: ConnectionGuard | None = None
        self._thread_times: procfs.ThreadTimes | None = None

    def run(self, source: InheritedSpec | PickledSpec) -> None:
        self._sigterm.update()
        try:
            self._start(source)
        except Stopped:
            raise
        except BaseException as error:
            self._failed_to_start = self._status[PHASE] != Phase.WORKER_INIT
            stage = "start-up" if self._failed_to_start else "worker_init_fn"
            self._broken = self._capture(error, f"{self._where}, during {stage}")
        else:
            self._start_epoch(resume=self._setup.resumes_stream)
        last_seconds = _QUICK_BATCH
        while not self._status[STOP]:
            self._status[PHASE] = Phase.IDLE
            work = self._inbox.next_work()
            if isinstance(work, Load):
                self._status[TASK] = work.task
                self._sigterm.update()
                with memory.rarer_collections(wanted=last_seconds < _QUICK_BATCH):
                    result = self._answer_guarded(work) if self._connections else self._answer(work)
                self._sigterm.die_if_self_sent()
                last_seconds = result.seconds
                if self._status[WANTS_CONTAINERS] and self._broken is None:
                    self._status[WANTS_CONTAINERS] = 0
                    found = containers.largest(self._spec, loads_here=True)
                    result = result._replace(containers=found)
                self._status[PHASE] = Phase.IDLE
                self._channel.send(result)
            elif self._broken is None:
                self._start_epoch()

    def _start(self, source: InheritedSpec | PickledSpec) -> None:
        setup = self._setup
        if isinstance(source, InheritedSpec):
            spec = source.spec
            for repair in source.repairs:
                repair.run()
        else:
            spec = source.open()
            gc.freeze()
        self._spec = spec
        forked = isinstance(source, InheritedSpec)
        if spec.audit and not WINDOWS:
            self._guard_connections(spec, forked=forked)
        self._status[SOCKETS] = len(procfs.sockets("self"))
        native_pools.cap(forked=forked, blas=spec.caps_native_threads)
        torch_private.redirect_shared_storage(self._allocate_for_collate)
        rng_state.seed_worker(setup.base_seed, setup.id)
        seed = setup.base_seed + setup.id
        torch_private.set_worker_info(setup.id, setup.workers, seed, spec.dataset)
        if spec.worker_hook is not None:
            spec.worker_hook(setup.id, self._status)
        build_copies = discovery.copy_builder(spec)
        build_copies()
        self._status[PHASE] = Phase.WORKER_INIT
        if spec.worker_init_fn is not None:
            spec.worker_init_fn(setup.id)
        self._status[PHASE] = Phase.STARTING
        analysis = DatasetAnalysis(spec, loads_here=True)
        self._monitor = WorkerMonitor(
            analysis,
            setup.state.late_generators,
            source.watched_files if isinstance(source, InheritedSpec) else (),
            compares=setup.compares_samples,
        )
        if self._connections is not None:
            has_init = spec.worker_init_fn is not None
            self._connections.is_set_up_by_id = has_init and analysis.init_sets_up
            if self._connections.unchecked:
                self._monitor.note_unchecked(self._connections.unchecked)
        self._is_sequential = spec.is_iterable or self._monitor.has_cursor
        if self._connections and spec.is_iterable:
            # What a stream takes from another process's queue would be lost if it started over.
            packages = {graph.package_of(type(node.value)) for node in analysis.nodes}
            self._can_reload = "multiprocessing" not in packages and not setup.resumes_stream
        else:
            self._can_reload = not self._monitor.has_cursor
        self._rng_tracker = rng_state.RngTracker(self._monitor.generators)
        if not spec.by_sample:
            self._rng_tracker.moved()  # only what loading moves need be sent, and saved
        if not setup.resumes_stream:
            self._rng_tracker.restore(setup.state.rng_states)
        if self._connections:
            self._rng_tracker.keep_states()
        kind = IterableFetcher if spec.is_iterable else MapFetcher
        seeder = analysis.make_seeder() if spec.by_sample else None
        self._remembers_draws = seeder is None
        self._fetcher: Fetcher = kind(
            spec,
            FetchContext(
                self._status,
                self._where,
                setup.id,
                self._allocate,
                self._inbox.open_batch,
                seeder,
                build_copies,
                self._monitor.observe,
                first_threads=setup.threads,
                generators=self._rng_tracker.generators,
            ),
        )

    def _guard_connections(self, spec: FetchSpec, *, forked: bool) -> None:
        inherited = connections.open_descriptors() if forked else payload.received_descriptors()
        others = [descriptor for descriptor in inherited if descriptor != self._channel.fileno()]
        with_timeouts = functools.cache(functools.partial(discovery.sockets_with_timeouts, spec))
        self._connections = ConnectionGuard(
            self._status,
            connections.find(others, parent=os.getppid(), with_timeouts=with_timeouts),
            self._setup.connections,
            is_alone=self._setup.workers == 1 and not spec.by_sample,
        )

    def send_stacks(self, pipe: lifeline.Pipe) -> None:
        text = stack_text.of_other_threads() + self.awaiting_stack()
        pipe.connection.send_bytes(text.encode(errors="replace"))

    def awaiting_stack(self) -> str:
        """A suspended coroutine's frames, in the form of faulthandler's dump."""
        activity = worker_status.activity(self._status)
        frames = self._fetcher.suspended_frames(activity.position) if activity.thread else []
        lines = stack_text.of_frames(reversed(frames))
        return "\n".join([reports.AWAITING, *lines, ""]) if lines else ""

    def _start_epoch(self, *, resume: bool = False) -> None:
        self._stream_failure = None
        try:
            if resume and isinstance(self._fetcher, IterableFetcher):
                self._fetcher.resume(self._setup.state.stream, self._setup.state.rng_states)
            else:
                self._fetcher.start_epoch()
        except Stopped:
            raise
        except BaseException as error:
            self._stream_failure = self._capture(error, self._where)

    def _capture(self, error: BaseException, where: str) -> Failure:
        if isinstance(error, StopIteration | SystemExit):
            cause = error
            error = RuntimeError(f"{type(error).__name__} was raised {where}.")
            error.__cause__ = cause
        return Failure.capture(error, where)

    def _allocate(self, size: int) -> torch.UntypedStorage:
        """Memory for a field of the batch."""
        if self._arena is None or size < LEND_FROM:
            return torch.UntypedStorage(size)
        return torch.from_numpy(self._arena.allocate(size)).untyped_storage()

    def _allocate_for_collate(self, size: int) -> torch.UntypedStorage:
        """What a dataset collates for itself, and may well keep, stays private."""
        in_collate = self._status[PHASE] == Phase.COLLATE
        return self._allocate(size) if in_collate else torch.UntypedStorage(size)

    def _answer_guarded(self, load: Load) -> Result:
        """Loads again a batch that has read from an inherited connection: see `ConnectionGuard`."""
        guard = self._connections
        assert guard is not None
        if self._broken is not None:
            guard.end_batch(is_sound=not guard.was_read())
            return self._answer(load)
        fetcher = self._fetcher
        can_reload = self._can_reload and not getattr(fetcher, "consumed", 0)

        def fetch(request: BatchRequest) -> Any:
            while True:
                try:
                    batch = fetcher.fetch(request)
                except Exception:
                    if self._is_settled(guard, can_reload=can_reload, failed=True):
                        raise
                else:
                    if self._is_settled(guard, can_reload=can_reload, failed=bool(fetcher.dropped)):
                        return batch
                    del batch
                self._rewind()
                if (failure := self._stream_failure) is not None:
                    self._stream_failure = None
                    guard.end_batch(is_sound=not guard.was_read())
                    raise failure.rebuild()

        if self._stream_failure is not None and can_reload and guard.was_read():
            self._rewind()
        if self._stream_failure is not None:
            guard.end_batch(is_sound=not guard.was_read())
        result = self._answer(load, fetch)
        if self._setup.workers == 1 and self._remembers_draws and self._is_sequential:
            # A stream cannot be handed to a replacement later on, so it gets what torch gives it.
            guard.give_back()
        return result

    @staticmethod
    def _is_settled(guard: ConnectionGuard, *, can_reload: bool, failed: bool) -> bool:
        was_read = guard.was_read()
        if was_read and can_reload:
            return False
        guard.end_batch(is_sound=not (was_read and failed))
        return True

    def _rewind(self) -> None:
        """Go back to where the current batch began."""
        self._fetcher.forget()
        self._monitor.forget_batch()
        if self._remembers_draws:
            self._rng_tracker.rewind()
        if isinstance(self._fetcher, IterableFetcher):
            self._start_epoch()

    def _answer(self, load: Load, fetch: Callable[[BatchRequest], Any] | None = None) -> Result:
        failure = self._broken or self._stream_failure
        self._stream_failure = None
        if failure is not None:
            result = Result(load.task, failure, None, [], None, {}, None)
            return result._replace(failed_to_start=self._failed_to_start)
        fetcher = self._fetcher
        began = time.monotonic()
        cpu_began = time.process_time()
        queued_before = self._seconds_queued()
        self._pack_seconds = 0.0
        arena = self._arena = Arena(self._inbox.slab_for)
        outcome: packing.Packed | Failure | None
        try:
            request = BatchRequest._make(packing.unpack(load.request))
            pack = self._pack if request.part is None else self._pack_part
            outcome = self._timed(pack, (fetch or fetcher.fetch)(request), arena)
        except EndOfStream:
            outcome = None
        except Stopped:
            raise
        except BaseException as error:
            outcome = self._capture(error, self._where)
        report = self._monitor.after_batch(ended=outcome is None)
        dropped = fetcher.dropped
        timing = fetcher.lap(began, time.monotonic() - began, self._pack_seconds)
        fetcher.forget()
        self._arena = None
        use = None
        if (slab := arena.slab) is not None:
            use = SlabUse(slab.name, slab.reserved, not arena.still_referenced)
        step = None
        if isinstance(fetcher, IterableFetcher):
            step = StreamStep(fetcher.consumed) if outcome is None else fetcher.step()
        states = self._rng_tracker.changes() if self._remembers_draws else {}
        seconds = time.monotonic() - began
        cpu = time.process_time() - cpu_began
        queued = 0.0 if queued_before is None else (self._seconds_queued() or 0.0) - queued_before
        return Result(
            load.task,
            outcome,
            use,
            dropped,
            step,
            states,
            report,
            seconds,
            cpu,
            timing,
            queued,
            fetcher.fast_images.take(),
            None if fetcher.caching is None else fetcher.caching.session.take(),
        )

    def _seconds_queued(self) -> float | None:
        """The time that this thread has waited for a core so far, if "auto" needs to know."""
        if not self._status[MILLICORES]:
            return None
        self._thread_times = self._thread_times or procfs.ThreadTimes(threading.get_native_id())
        return self._thread_times()[1]

    def _timed(
        self, pack: Callable[[Any, Arena], packing.Packed | None], batch: Any, arena: Arena
    ) -> packing.Packed | None:
        began = time.monotonic()
        packed = pack(batch, arena)
        self._pack_seconds = time.monotonic() - began
        return packed

    def _pack_part(self, part: Any, arena: Arena) -> packing.Packed | None:
        self._status[PHASE] = Phase.PACKING
        try:
            return packing.pack(part)
        except Exception:  # a custom collate_fn may take samples that cannot be pickled
            return None

    def _pack(self, batch: Any, arena: Arena) -> packing.Packed:
        self._status[PHASE] = Phase.PACKING
        try:
            return packing.pack(batch, arena)
        except MemoryError:
            raise
        except Exception as error:
            if isinstance(error, RecursionError) and (
                too_deep := self._fetcher.diagnose(diagnosis.bottomless)
            ):
                add_note(error, too_deep)
                raise
            field = self._fetcher.refused_field(packing.pack) or (
                f"In the batch of {name_samples(self._fetcher.keys)}, "
                f"{diagnosis.innermost_refused(batch, 'batch', packing.pack)}"
            )
            add_note(error, f"{field}, which cannot leave its worker. Return plain data instead.")
            raise
