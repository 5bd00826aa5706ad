"""What iter(loader) returns."""

from __future__ import annotations

import dis
import os
import sys
import threading
import time
import warnings
import weakref
from collections.abc import Callable, Sequence
from multiprocessing import util
from types import FrameType
from typing import Any, NoReturn

import torch
from torch.utils.data import DataLoader

from stoker.checkpoint.restore import ResumePlan
from stoker.checkpoint.state import Checkpoint, SamplerAttribute
from stoker.compat import torch_private
from stoker.engine import checks, device_copy, staging, startup, uneven
from stoker.engine.config import LoaderConfig
from stoker.engine.index_stream import IndexStream
from stoker.engine.loader_state import LoaderState
from stoker.engine.metrics import Metrics
from stoker.engine.multi_process import MultiProcessIter
from stoker.engine.progress import END, EpochProgress
from stoker.engine.progress_bar import ProgressBar
from stoker.engine.read_ahead import CALLS_NOTED
from stoker.engine.single_process import SingleProcessIter
from stoker.engine.torch_attributes import TorchAttributes
from stoker.engine.watchdog import Watchdog
from stoker.errors import name_rank, show
from stoker.fetch import rng_state
from stoker.fetch.fetcher import blame
from stoker.pool.supervisor import WorkersUnusable
from stoker.safety.analysis import DatasetAnalysis
from stoker.safety.rules import thread_safety
from stoker.scheduling import seeds

_PROFILER_RANGE = "enumerate(DataLoader)#StokerIterator.__next__"
_CLOSE_PATIENCE = 2.0  # seconds; a wait for workers notices an interruption within a quarter of one
_SECONDS_TO_READ_MEMORY = 1.0  # of an epoch, for each worker


class LoaderIterator(TorchAttributes):
    """A loader's iterator: it begins and ends epochs, and gets each batch from its source.

    There is one call at a time, be the others from threads or from a signal handler. Workers stop
    when it is dropped, so nothing else may refer to it, and its frame leaves no `self` behind in a
    traceback. With persistent workers, torch calls `_reset` for each later epoch.
    """

    _source: SingleProcessIter | MultiProcessIter | None = None
    _wrapper: uneven.EvenEpoch | uneven.WatchedEpoch | None = None  # round the source
    _progress: EpochProgress | None = None
    _bar: ProgressBar | None = None
    _base_seed: int | None = None
    _left_at: float | None = None  # when the loop last left with a batch
    _in_call = False
    _close_is_due = False
    _at_exit: util.Finalize | None = None
    # Set if a resumed epoch is known to have nothing left: what the script has given set_epoch().
    _counters_for_next_epoch: dict[SamplerAttribute, int] | None = None

    def __init__(self, loader: DataLoader[Any], config: LoaderConfig, state: LoaderState) -> None:
        self._pid = os.getpid()
        self._lock = threading.RLock()
        self._config = config
        self._state = state
        self._metrics = state.metrics
        self._watchdog = Watchdog(
            config.stall_warning, state.warnings, is_iterable=config.spec.is_iterable
        )
        pin = config.pin_memory and staging.will_pin(config.pin_memory_device)
        self._stage = device_copy.stage_for(config.device, state, pin=pin)
        try:
            self._reset(loader)
        except BaseException:
            self._close()
            raise

    def __iter__(self) -> LoaderIterator:
        return self

    def __len__(self) -> int:
        return len(self._config.sampler.sampler)

    def __getstate__(self) -> NoReturn:
        raise NotImplementedError("A DataLoader iterator cannot be pickled.")

    def __next__(self) -> Any:
        if self._pid != os.getpid():
            self._leave_parent(keeps_epoch=True)
        with self._lock:
            entered = self._enter(new_epoch=False)
            is_first = not self._yielded
            batch = END
            try:
                while batch is END:
                    assert self._source is not None and self._progress is not None
                    self._progress.commit()  # a batch whose error the loop has caught
                    self._state.checkpointer.progress = self._progress
                    batch = _next_from(self._wrapper or self._source)
                    if batch is _WORKERS_FAILED:
                        batch = END
                        self._replace_source()
                    elif batch is uneven.ANOTHER_PASS:
                        batch = END
                        self._repeat_stream()
                    elif batch is END and not self._end_epoch():
                        raise StopIteration
                self._count_batch()
                if (transform := self._config.batch_transform) is not None:
                    loaded = batch
                    batch = END
                    batch = _transformed(loaded, transform, self._metrics)
                assert self._progress is not None
                self._progress.commit()
                return batch
            except KeyboardInterrupt:
                self._note_ctrl_c()
                raise
            finally:
                self._leave(entered, starting=is_first, delivered=batch is not END)
                del self

    def _reset(self, loader: DataLoader[Any], first_iter: bool = False) -> None:
        if self._pid != os.getpid():
            self._leave_parent(keeps_epoch=False)
        with self._lock:
            entered = self._enter(new_epoch=True)
            try:
                self._length_told = torch_private.length_told(loader)
                self._start_epoch()
            except KeyboardInterrupt:
                self._note_ctrl_c()
                raise
            finally:
                self._leave(entered, starting=True, delivered=False)

    def _note_ctrl_c(self) -> None:
        """Wherever in a call it lands, the user may have pressed it because a worker is stuck."""
        if isinstance(self._source, MultiProcessIter):
            self._source.may_be_stuck = True

    # Beginning an epoch: torch's random draws in torch's order, or a checkpoint's.

    def _start_epoch(self) -> None:
        config = self._config
        state = self._state
        checkpointer = state.checkpointer
        self._leave_epoch()
        self._yielded = self._yielded_offset = 0
        self._calls_noted = CALLS_NOTED
        self._counters_for_next_epoch = None
        if checkpointer.must_reload and checkpointer.reload(config, self._length_told):
            self._drop_source()
        if config.spec.has_peers and config.spec.is_iterable:
            self._wrapper = uneven.wrapper_for(config, state)
        plan = checkpointer.plan
        self._is_resumed = plan is not None
        is_first_since_load = checkpointer.count_epoch(config.sampler)
        if plan is not None:
            state.epochs = plan.checkpoint.epoch
        if plan is not None and plan.checkpoint.mid_epoch is not None:
            progress = self._resume_epoch(plan, is_first_since_load=is_first_since_load)
        else:
            # A script that seeds each epoch has just done what it would have done anyway.
            if plan is not None and is_first_since_load and not checkpointer.was_reseeded:
                config.sampler.set_rng_states(plan.checkpoint.rng_states)
            progress = self._begin_epoch(None if plan is None else plan.checkpoint)
        checkpointer.begin(progress)
        self._epoch_began = time.monotonic()
        if config.progress and config.ranks.own == 0:
            self._bar = ProgressBar(state.metrics, config, progress)

    def _begin_epoch(self, checkpoint: Checkpoint | None) -> EpochProgress:
        config = self._config
        by_sample = config.spec.by_sample
        indices = IndexStream(config, self._watchdog)
        indices.open(
            may_be_spent=checkpoint is not None and bool(checkpoint.sampler_start.state_dicts)
        )
        if checkpoint is not None and config.persistent:
            self._base_seed = checkpoint.base_seed
        is_first = self._base_seed is None
        if isinstance(self._source, MultiProcessIter) and not self._source.is_reusable:
            self._drop_source()
        # Under "sample" every epoch draws alike, with workers or without, persistent or not.
        if self._base_seed is None or by_sample:
            self._base_seed = rng_state.draw_base_seed(config.sampler.generator)
        if self._source is None:
            self._open_source(self._base_seed, checkpoint)
        if is_first and not by_sample and isinstance(self._source, MultiProcessIter):
            indices.open_again()
        progress = self._new_progress(indices, self._base_seed)
        self._start_source(progress)
        return progress

    def _resume_epoch(self, plan: ResumePlan, *, is_first_since_load: bool) -> EpochProgress:
        """`is_first_since_load`: no loader has begun an epoch since load_state_dict()."""
        checkpoint = plan.checkpoint
        sampler = self._config.sampler
        saved = checkpoint.mid_epoch
        assert saved is not None and checkpoint.base_seed is not None
        self._base_seed = checkpoint.base_seed
        self._open_source(checkpoint.base_seed, checkpoint)
        # Replaying the sampler moves the RNG states, so the loop's are set last.
        rng_states = sampler.rng_states(all_globals=True)
        rng_states.update(checkpoint.rng_states if is_first_since_load else {})
        counters = sampler.counters()

        indices = IndexStream(self._config, self._watchdog)
        progress = self._new_progress(indices, checkpoint.base_seed)
        progress.batches = checkpoint.batches
        progress.next_worker = checkpoint.next_worker
        progress.is_repeating = checkpoint.is_repeating
        if not indices.resume(checkpoint.sampler_start, saved):
            checks.warn_of_other_order(self._state.warnings)
        shard_plan = saved.shard_plan
        if shard_plan is not None and sampler.core._upcoming()[0] <= shard_plan.epoch:
            sampler.core._use_up(shard_plan.epoch)
        sampler.set_rng_states(rng_states)

        # The next epoch follows at once only where state["epoch"] has said so.
        if shard_plan is not None:
            if not sampler.has_batches_left(shard_plan, saved.first_pending):
                self._counters_for_next_epoch = {}
        elif checkpoint.had_last_batch:
            set_since = counters.items() - checkpoint.sampler_start.counters.items()
            self._counters_for_next_epoch = dict(set_since)
        self._start_source(progress)
        discarded = 0
        while discarded < plan.discard:
            batch = _next_from(self._wrapper or self._source)
            if batch is END:
                break
            if batch is _WORKERS_FAILED:
                self._replace_source()
            elif batch is uneven.ANOTHER_PASS:
                self._repeat_stream()
            else:
                progress.commit()
                discarded += 1
        return progress

    def _new_progress(self, indices: IndexStream, base_seed: int) -> EpochProgress:
        config = self._config
        state = self._state
        indices.seed = seeds.epoch_seed(base_seed, state.epochs, *config.ranks)
        if config.spec.has_peers and config.spec.audit:
            checks.check_split(config.sampler, state.warnings)
        self._progress = EpochProgress(state.epochs, base_seed, indices)
        self._shuffle: object = None
        state.epochs += 1
        return self._progress

    # The source of batches.

    def _open_source(self, base_seed: int, checkpoint: Checkpoint | None) -> None:
        config = self._config
        state = self._state
        if config.spec.threads != 1 and config.spec.audit:
            thread_safety.refuse_shared_handles(DatasetAnalysis(config.spec))
        self._checkpoint = checkpoint
        if not config.workers:
            state.metrics.started(0, "none", "num_workers is 0.")
        elif (running := startup.start_workers(config, state, base_seed, checkpoint)) is not None:
            self._source = MultiProcessIter(config, state, running, self._stage)
            # Unlike atexit, this runs before multiprocessing joins its children.
            self._at_exit = self._at_exit or util.Finalize(
                None, _close_if_alive, args=(weakref.ref(self),), exitpriority=20
            )
            return
        self._source = SingleProcessIter(config, state, self._watchdog, self._stage, checkpoint)

    def _start_source(self, progress: EpochProgress) -> None:
        assert self._source is not None
        try:
            if self._wrapper is None:
                self._source.start_epoch(progress, self._length_told)
            else:
                self._wrapper.start_pass(self._source, progress, self._length_told)
        except WorkersUnusable:
            pass
        else:
            return
        self._replace_source()

    def _replace_source(self) -> None:
        """The workers have failed, and the loader's start history says what may work instead."""
        progress = self._progress
        assert progress is not None
        checkpoint = self._checkpoint
        if checkpoint is not None and (checkpoint.epoch, checkpoint.batches) != (
            progress.epoch,
            progress.batches,
        ):
            checkpoint = None
        self._open_source(progress.base_seed, checkpoint)
        self._start_source(progress)

    def _repeat_stream(self) -> None:
        """For uneven_ranks="repeat". It draws no seed, so the ranks' generators stay in step."""
        assert self._source is not None and self._progress is not None
        if isinstance(self._source, MultiProcessIter) and not self._config.persistent:
            self._source.close()
            self._open_source(self._progress.base_seed, None)
        self._start_source(self._progress)

    def _drop_source(self) -> None:
        if self._source is not None:
            self._source.close()
        self._source = self._base_seed = None

    # Each batch.

    def _count_batch(self) -> None:
        state = self._state
        if self._yielded < self._calls_noted:
            self._note_call(sys._getframe(2))
        if not self._yielded:
            assert self._progress is not None
            if not self._config.sampler.is_plain and self._config.spec.audit:
                indices = self._progress.indices
                self._shuffle = checks.check_shuffle(self._config.sampler, indices, state)
            if self._is_resumed and _is_bare_next(caller := sys._getframe(2)):
                call_site = caller.f_code, caller.f_lasti
                state.checkpointer.keep_for_reload(self._config.sampler, call_site)
        elif self._is_resumed:
            self._is_resumed = False
            state.checkpointer.cancel_reload()
        self._yielded += 1
        self._metrics.batches += 1
        if self._length_told is not None and self._yielded > self._length_told:
            warnings.warn(
                f"Length of IterableDataset {show(self._config.spec.dataset)} was reported to be "
                f"{self._length_told}, but {self._yielded} samples have been fetched. With "
                "workers, check that the dataset splits itself by get_worker_info().",
                UserWarning,
                stacklevel=3,
            )

    def _note_call(self, caller: FrameType) -> None:
        state = self._state
        if self._yielded < CALLS_NOTED:
            state.consumer.note(caller, is_first=not self._yielded)
        if self._calls_noted > CALLS_NOTED and state.checkpointer.plan is not None:
            state.warnings.warn(
                "checkpoint",
                "This iterator was made before load_state_dict(), and goes on where it was: only "
                "the next iter() of the loader resumes.\nFix: load the state before anything "
                "calls iter(), and use a plain DataLoader in place of one that keeps an iterator.",
            )
        self._calls_noted = CALLS_NOTED

    def note_loaded_state(self) -> None:
        """The loader has got a checkpoint, which this iterator knows nothing of."""
        self._calls_noted = sys.maxsize

    def _enter(self, *, new_epoch: bool) -> float:
        self._in_call = True
        metrics = self._metrics
        now = time.monotonic()
        if self._left_at is not None and not new_epoch:
            metrics.step += now - self._left_at
        if metrics.observer is not None:
            metrics.observer.entered(now, new_epoch=new_epoch)
        return now - metrics.batch_transform  # which is booked apart

    def _leave(self, entered: float, *, starting: bool, delivered: bool) -> None:
        metrics = self._metrics
        now = time.monotonic()
        if starting:
            metrics.startup += now - metrics.batch_transform - entered
        else:
            metrics.wait += now - metrics.batch_transform - entered
        self._left_at = now if delivered else None
        if metrics.observer is not None:
            metrics.observer.left(now, delivered=delivered)
        if delivered and self._bar is not None:
            self._bar.advance()
        self._in_call = False
        if self._close_is_due:
            self._close()

    # Ending.

    def _end_epoch(self) -> bool:
        """Returns whether the next has begun, as it does after a checkpoint at the last batch."""
        source = self._source
        progress = self._progress
        config = self._config
        assert source is not None and progress is not None
        progress.finished = True
        self._state.last_shuffle = self._shuffle
        if self._is_resumed:
            self._state.checkpointer.cancel_reload()
        self._leave_epoch()
        processes = source.processes
        seconds = time.monotonic() - self._epoch_began
        if processes and seconds > len(processes) * _SECONDS_TO_READ_MEMORY:
            self._metrics.read_worker_memory(processes)
        keeps_workers = config.persistent and isinstance(source, MultiProcessIter)
        if not keeps_workers:
            source.close()
        if self._counters_for_next_epoch is None or self._yielded:
            return False
        if not keeps_workers:
            self._source = None
        if not config.persistent:
            self._base_seed = None
        config.sampler.set_counters(self._counters_for_next_epoch)
        self._start_epoch()
        return True

    def _leave_epoch(self) -> None:
        self._watchdog.stop()
        if self._wrapper is not None:
            self._wrapper.leave()
        if self._bar is not None:
            self._bar.close()
            self._bar = None
        if self._progress is not None:
            self._state.checkpointer.leave(self._progress)

    def _leave_parent(self, *, keeps_epoch: bool) -> None:
        """In a fork of the training process, whose lock, bar and workers are the parent's."""
        if keeps_epoch and isinstance(self._source, MultiProcessIter):
            raise RuntimeError("This iterator's workers belong to the parent process. Call iter().")
        self._pid = os.getpid()
        self._lock = threading.RLock()
        self._bar = self._at_exit = self._wrapper = None
        self._watchdog.stop()
        if not keeps_epoch:
            self._source = None

    def _close(self) -> None:
        self._close_is_due = False
        try:
            self._leave_epoch()
        finally:
            if self._at_exit is not None:
                self._at_exit.cancel()
                self._at_exit = None
            if self._source is not None:
                self._source.close()

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        # Bound early, as this module's globals may be gone by the interpreter's exit.
        if not is_finalizing() and self._pid == os.getpid():
            self._close()
            if self._progress is not None:
                self._progress.indices.close()

    # torch's iterator has these two besides TorchAttributes, and outside code uses them.

    @property
    def _workers(self) -> Sequence[Any]:
        return () if self._source is None else self._source.processes

    def _shutdown_workers(self) -> None:
        """Now, or else as soon as the call that is under way ends."""
        if self._pid != os.getpid():
            return
        self._close_is_due = True
        if self._source is not None:
            self._source.interrupt()
        if self._wrapper is not None:
            self._wrapper.interrupt()
        if self._lock.acquire(timeout=_CLOSE_PATIENCE):
            try:
                if not self._in_call:
                    self._close()
            finally:
                self._lock.release()


_WORKERS_FAILED = object()


def _next_from(source: Any) -> Any:
    """A batch, END or _WORKERS_FAILED."""
    try:
        if torch_private.profiler_is_on():
            with torch.autograd.profiler.record_function(_PROFILER_RANGE):
                return source.next_batch()
        return source.next_batch()
    except WorkersUnusable:
        return _WORKERS_FAILED
    except Exception as error:
        name_rank(error)
        raise


def _transformed(batch: Any, transform: Callable[[Any], Any], metrics: Metrics) -> Any:
    began = time.monotonic()
    try:
        return transform(batch)
    except StopIteration as error:
        raise blame(error, "batch_transform", "")  # noqa: B904
    finally:
        metrics.batch_transform += time.monotonic() - began


def _is_bare_next(caller: FrameType) -> bool:
    """Whether the caller takes this batch with next(), and not in a for loop."""
    operation = dis.opname[caller.f_code.co_code[caller.f_lasti]]
    return "next" in caller.f_code.co_names and operation != "FOR_ITER"


def _close_if_alive(reference: weakref.ref[LoaderIterator]) -> None:
    if (iterator := reference()) is not None:
        iterator._shutdown_workers()
