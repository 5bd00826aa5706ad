"""Loads in the training process."""

from __future__ import annotations

import os
import time
from typing import Any

from stoker.checkpoint import restore
from stoker.checkpoint.state import Checkpoint
from stoker.engine import checks
from stoker.engine.checks import ErrorCounter
from stoker.engine.config import LoaderConfig
from stoker.engine.loader_state import LoaderState
from stoker.engine.progress import END, EpochProgress
from stoker.engine.staging import Stage
from stoker.engine.watchdog import Watchdog
from stoker.fetch import rng_state, tensor_dataset, worker_status
from stoker.fetch.fetcher import FetchContext
from stoker.fetch.iterable import IterableFetcher
from stoker.fetch.map_style import MapFetcher
from stoker.fetch.spec import EndOfStream
from stoker.fetch.worker_status import PHASE, TASK, Phase
from stoker.inspect import discovery
from stoker.safety.analysis import DatasetAnalysis
from stoker.scheduling.request import BatchRequest
from stoker.system import memory
from stoker.worker.state import WorkerState

_IDLE = int(Phase.IDLE)


class SingleProcessIter:
    """The source of batches with no workers: a fetcher that runs on the loop's thread."""

    processes = ()
    is_reusable = False

    def __init__(
        self,
        config: LoaderConfig,
        state: LoaderState,
        watchdog: Watchdog,
        stage: Stage | None,
        checkpoint: Checkpoint | None,
    ) -> None:
        """`checkpoint` is the one that its first epoch resumes from."""
        spec = self._spec = config.spec
        self._state = state
        self._metrics = state.metrics
        self._watchdog = watchdog
        self._stage = stage
        self._checkpoint = checkpoint
        self._status = worker_status.private_status()
        self._rng_guard: discovery.RngGuard | None = None
        self._errors: ErrorCounter | None = None
        context = FetchContext(self._status, "in the training process")
        context.event_loops = state.resources.event_loops
        context.first_threads = state.metrics.threads
        if spec.caps_native_threads and not tensor_dataset.applies_to(spec):
            context.prepare_thread = discovery.copy_builder(spec)
            if spec.by_sample:
                context.prepare_thread()
                analysis = DatasetAnalysis(spec, loads_here=True)
                context.seeder = analysis.make_seeder()
                self._rng_guard = discovery.RngGuard(analysis.nodes)
        if spec.is_iterable:
            own = discovery.own_generators(discovery.walk(spec, loads_here=True))
            self._rng_tracker = rng_state.RngTracker(own)
            context.generators = self._rng_tracker.generators
        if spec.threads != 1:
            memory.tune_allocator()
        self._fetcher = (IterableFetcher if spec.is_iterable else MapFetcher)(spec, context)
        watchdog.loading = self._status, self._fetcher
        if spec.worker_hook is not None:
            spec.worker_hook(None, self._status)

    def start_epoch(self, progress: EpochProgress, length_told: int | None) -> None:
        self._progress = progress
        self._indices = progress.indices
        self._length_told = length_told
        self._errors = None
        progress.workers = 0
        progress.worker_states = []
        if self._spec.by_sample and self._indices.is_untouched:
            self._indices.look_ahead()  # as workers would, so that its draws are the same
        try:
            if isinstance(self._fetcher, IterableFetcher):
                self._watchdog.watch()
                self._open_stream(self._fetcher)
            else:
                self._fetcher.start_epoch()
        finally:
            self._checkpoint = None
            self._status[PHASE] = _IDLE

    def _open_stream(self, fetcher: IterableFetcher) -> None:
        checkpoint = self._checkpoint
        checkpointer = self._state.checkpointer
        saved = restore.worker_states(checkpoint, 0)
        if saved and checkpoint is not None and checkpoint.mid_epoch is not None:
            self._progress.worker_states = saved
            fetcher.resume(saved[0].stream, self._rng_tracker.changes())
            # Those that the dataset has made anew on its way to the checkpoint.
            known = set(map(id, self._rng_tracker.generators().values()))
            nodes = discovery.walk(self._spec, loads_here=True, whole=True)
            new = [n for n in nodes if id(n.value) not in known and rng_state.is_generator(n.value)]
            discovery.put_back(new, checkpoint.dataset_generators)
            return
        last = checkpointer.progress
        earlier = saved or (last.worker_states if last is not None and not last.workers else [])
        state = earlier[0].next_epoch() if earlier else WorkerState()
        rng_states = self._rng_tracker.changes()
        stream = state.stream._replace(rng_states=rng_states)
        self._progress.worker_states = [state._replace(rng_states=rng_states, stream=stream)]
        fetcher.may_be_spent = checkpointer.has_loaded
        fetcher.start_epoch()

    def next_batch(self) -> Any:
        """The next batch, or END."""
        request = self._indices.next_request()
        if request is None:
            return END
        fetcher = self._fetcher
        status = self._status
        status[TASK] += 1
        self._watchdog.watch(request)
        self._progress.loading = request
        if self._rng_guard is not None:
            checks.check_seeding_thread(self._state)
            self._rng_guard.save()
        cpu_began = None if fetcher.stopwatch.times is None else time.process_time()
        began = time.monotonic()
        try:
            batch = fetcher.fetch(request)
            self._measure(request, began, cpu_began)
            self._offer(request)
        except EndOfStream:
            self._end_stream()
            return END
        except Exception:
            self._offer(request)
            raise
        finally:
            status[PHASE] = _IDLE
            if self._rng_guard is not None:
                self._rng_guard.restore()
            dropped = fetcher.dropped
            fetcher.forget()
            if dropped:
                self._errors = self._errors or ErrorCounter(self._spec, self._state, self._indices)
                self._errors.count(dropped, request)
        stage = self._stage
        return batch if stage is None else stage.run(batch)

    def _offer(self, request: BatchRequest) -> None:
        state = None
        if isinstance(self._fetcher, IterableFetcher):
            step = self._fetcher.step()
            moved = {} if step.snapshot is None else self._rng_tracker.changes()
            state = self._progress.worker_states[0].after_batch(moved, step)
            if step.state_lacks_position:
                checks.warn_of_state_without_position(self._state.warnings)
        self._progress.offer(request, 0, state)

    def _end_stream(self) -> None:
        assert isinstance(self._fetcher, IterableFetcher)
        states = self._progress.worker_states
        states[0] = states[0]._replace(stream_ended=True)
        consumed = [self._fetcher.consumed]
        checks.check_length(self._spec, consumed, self._length_told, self._state.warnings)

    def _measure(self, request: BatchRequest, began: float, cpu_began: float | None) -> None:
        seconds = time.monotonic() - began
        metrics = self._metrics
        fetcher = self._fetcher
        metrics.samples += len(fetcher.keys)
        if fetcher.caching is not None:
            for message in metrics.add_cache_counts(fetcher.caching.session.take()):
                self._state.warnings.warn("cache", message)
        if (counts := fetcher.fast_images.take()) is not None:
            metrics.images += counts
            if counts.mismatch:
                self._state.warnings.warn_once("fast-images", counts.mismatch)
        if cpu_began is None:
            metrics.worked_briefly(seconds, fetcher.stopwatch.collate_seconds)
            fetcher.stopwatch.earn(seconds)
            return
        cpu = time.process_time() - cpu_began
        key_at = self._spec.key_finder(request)
        metrics.worked((None, os.getpid()), seconds, cpu, fetcher.lap(began, seconds), key_at)

    def generators(self) -> dict[str, Any]:
        """Those that an IterableDataset may draw from."""
        return self._rng_tracker.generators()

    def interrupt(self) -> None:
        """There is no wait to cut short."""

    def close(self) -> None:
        self._watchdog.loading = None
        self._fetcher.close()
