"""What a worker process runs."""

from __future__ import annotations

import contextlib
import functools
import gc
import multiprocessing
import time
from collections.abc import Callable
from typing import Any

import torch

from stoker import native_pools, reports, torch_private
from stoker.audit import provisions
from stoker.audit.evidence import Witness
from stoker.audit.scene import Scene
from stoker.errors import add_note, name_samples
from stoker.failure import Failure
from stoker.fetching import diagnosis, progress, random_state
from stoker.fetching.fetcher import Fetcher, Setting
from stoker.fetching.job import EndOfStream, Order
from stoker.fetching.map_style import MapFetcher
from stoker.fetching.progress import HELPER_THREAD, PHASE, STOP, TASK, Phase, Stopped
from stoker.fetching.stream import StreamFetcher, StreamPlace, StreamStep
from stoker.system import lifeline, memory
from stoker.transport import packing
from stoker.transport.arena import Arena
from stoker.transport.channel import Channel
from stoker.transport.slab import LEND_FROM
from stoker.workers import signals
from stoker.workers.arguments import Forked, Identity, Wiring
from stoker.workers.inbox import Inbox
from stoker.workers.messages import Load, Result, SlabUse
from stoker.workers.payload import Parcel

_QUICK_BATCH = 0.02  # seconds


def main(identity: Identity, wiring: Wiring, source: Forked | Parcel) -> None:
    if isinstance(source, Forked):
        # The parent's garbage must never be finalised here: a video decoder's would hang.
        gc.freeze()
        if source.collector_was_on:
            gc.enable()
    cells = wiring.board.cells
    wiring.board.file.close()
    with contextlib.suppress(Stopped):
        try:
            server = _Server(identity, wiring.channel, cells)
            signals.install(cells, wiring.stack_pipe.connection.fileno(), server.awaiting_stack)
            cells[PHASE] = Phase.STARTING
            lifeline.hold(wiring.lifeline, functools.partial(cells.__setitem__, HELPER_THREAD))
            multiprocessing.current_process().daemon = False  # so that datasets may start children
            memory.tune_allocator()
            server.run(source)
        finally:
            cells[STOP] = signals.FINISHED


class _Server:
    def __init__(self, identity: Identity, channel: Channel, cells: memoryview) -> None:
        self._identity = identity
        self._channel = channel
        self._cells = cells
        self._inbox = Inbox(channel, cells)
        self._place = f"in DataLoader worker process {identity.id}"
        self._arena: Arena | None = None
        self._broken: Failure | None = None  # answers every task, if start-up failed
        self._stream_failure: Failure | None = None  # answers the next task

    def run(self, source: Forked | Parcel) -> None:
        try:
            self._start(source)
        except Stopped:
            raise
        except BaseException as error:
            stage = "worker_init_fn" if self._cells[PHASE] == Phase.WORKER_INIT else "start-up"
            self._broken = self._capture(error, f"{self._place}, during {stage}")
        else:
            self._start_epoch(self._identity.heritage.stream)
        last_seconds = _QUICK_BATCH
        while not self._cells[STOP]:
            self._cells[PHASE] = Phase.IDLE
            work = self._inbox.next_work()
            if isinstance(work, Load):
                self._cells[TASK] = work.task
                with memory.rarer_collections(wanted=last_seconds < _QUICK_BATCH):
                    result = self._answer(work)
                last_seconds = result.seconds
                self._cells[PHASE] = Phase.IDLE
                self._channel.send(result)
            elif self._broken is None:
                self._start_epoch()

    def _start(self, source: Forked | Parcel) -> None:
        identity = self._identity
        if isinstance(source, Forked):
            job = source.job
            for repair in source.repairs:
                repair.run()
        else:
            job = source.open()
            gc.freeze()
        native_pools.cap(forked=isinstance(source, Forked), blas=job.caps_native_threads)
        torch_private.redirect_shared_storage(self._allocate_for_collate)
        random_state.seed_worker(identity.base_seed, identity.id)
        seed = identity.base_seed + identity.id
        torch_private.set_worker_info(identity.id, identity.workers, seed, job.dataset)
        if job.worker_hook is not None:
            job.worker_hook(identity.id, self._cells)
        build_copies = provisions.copy_builder(job)
        build_copies()
        self._cells[PHASE] = Phase.WORKER_INIT
        if job.worker_init_fn is not None:
            job.worker_init_fn(identity.id)
        self._cells[PHASE] = Phase.STARTING
        scene = Scene(job, loads_here=True)
        self._witness = Witness(scene, identity.heritage.late_generators)
        self._recorder = random_state.Recorder(self._witness.generators)
        if not job.by_sample:
            self._recorder.changes()  # only what loading moves need be sent, and saved
        if identity.heritage.stream is None:
            self._recorder.restore(identity.heritage.random_states)
        kind = StreamFetcher if job.is_stream else MapFetcher
        seeder = provisions.make_seeder(scene) if job.by_sample else None
        self._remembers_draws = seeder is None
        self._fetcher: Fetcher = kind(
            job,
            Setting(
                self._cells,
                self._place,
                identity.id,
                self._allocate,
                self._inbox.open_batch,
                seeder,
                build_copies,
                self._witness.observe,
                first_threads=identity.threads,
                generators=self._recorder.generators,
            ),
        )

    def awaiting_stack(self) -> str:
        """A suspended coroutine's frames, in the form of faulthandler's dump."""
        activity = progress.activity(self._cells)
        frames = self._fetcher.suspended_frames(activity.position) if activity.thread else []
        lines = [
            f'  File "{frame.f_code.co_filename}", line {frame.f_lineno} in {frame.f_code.co_name}'
            for frame in reversed(frames)
        ]
        return "\n".join([reports.AWAITING, *lines, ""]) if lines else ""

    def _start_epoch(self, place: StreamPlace | None = None) -> None:
        self._stream_failure = None
        try:
            if place is not None and isinstance(self._fetcher, StreamFetcher):
                self._fetcher.resume(place, self._identity.heritage.random_states)
            else:
                self._fetcher.start_epoch()
        except Stopped:
            raise
        except BaseException as error:
            self._stream_failure = self._capture(error, self._place)

    def _capture(self, error: BaseException, place: str) -> Failure:
        if isinstance(error, StopIteration | SystemExit):
            cause, error = error, RuntimeError(f"{type(error).__name__} was raised {place}.")
            error.__cause__ = cause
        return Failure.capture(error, place)

    def _allocate(self, size: int) -> torch.UntypedStorage:
        """Memory for a field of the batch."""
        if self._arena is None or size < LEND_FROM:
            return torch.UntypedStorage(size)
        return torch.from_numpy(self._arena.allocate(size)).untyped_storage()

    def _allocate_for_collate(self, size: int) -> torch.UntypedStorage:
        """What a dataset collates for itself, and may well keep, stays private."""
        in_collate = self._cells[PHASE] == Phase.COLLATE
        return self._allocate(size) if in_collate else torch.UntypedStorage(size)

    def _answer(self, load: Load) -> Result:
        failure, self._stream_failure = self._broken or self._stream_failure, None
        if failure is not None:
            return Result(load.task, failure, None, [], None, {}, None)
        fetcher = self._fetcher
        began, cpu_began = time.monotonic(), time.process_time()
        self._pack_seconds = 0.0
        arena = self._arena = Arena(self._inbox.slab_for)
        outcome: packing.Packed | Failure | None
        try:
            order = Order._make(packing.unpack(load.order))
            pack = self._pack if order.part is None else self._pack_part
            outcome = self._timed(pack, fetcher.fetch(order), arena)
        except EndOfStream:
            outcome = None
        except Stopped:
            raise
        except BaseException as error:
            outcome = self._capture(error, self._place)
        evidence, dropped = self._witness.after_batch(ended=outcome is None), fetcher.dropped
        timing = fetcher.lap(began, time.monotonic() - began, self._pack_seconds)
        fetcher.forget()
        self._arena = None
        use = None
        if (slab := arena.slab) is not None:
            use = SlabUse(slab.name, slab.reserved, not arena.still_referenced)
        step = None
        if isinstance(fetcher, StreamFetcher):
            step = StreamStep(fetcher.drawn) if outcome is None else fetcher.step()
        states = self._recorder.changes() if self._remembers_draws else {}
        seconds, cpu = time.monotonic() - began, time.process_time() - cpu_began
        return Result(
            load.task, outcome, use, dropped, step, states, evidence, seconds, cpu, timing
        )

    def _timed(
        self, pack: Callable[[Any, Arena], packing.Packed | None], batch: Any, arena: Arena
    ) -> packing.Packed | None:
        began = time.monotonic()
        packed = pack(batch, arena)
        self._pack_seconds = time.monotonic() - began
        return packed

    def _pack_part(self, part: Any, arena: Arena) -> packing.Packed | None:
        self._cells[PHASE] = Phase.PACKING
        try:
            return packing.pack(part)
        except Exception:  # a custom collate_fn may take samples that cannot be pickled
            return None

    def _pack(self, batch: Any, arena: Arena) -> packing.Packed:
        self._cells[PHASE] = Phase.PACKING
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
