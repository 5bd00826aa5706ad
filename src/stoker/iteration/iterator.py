"""What iter(loader) returns."""

from __future__ import annotations

import os
import time
import warnings
from collections.abc import Sequence
from multiprocessing import util
from typing import Any, NoReturn

import torch
from torch.utils.data import DataLoader

from stoker import ranks, torch_private
from stoker.audit.rules import thread_safety
from stoker.audit.scene import Scene
from stoker.errors import show
from stoker.fetching import random_state, tensor_dataset
from stoker.fetching.fetcher import blame
from stoker.iteration import mistakes
from stoker.iteration.by_batch import BatchFeed
from stoker.iteration.by_sample import SampleFeed
from stoker.iteration.local import LocalFeed
from stoker.iteration.orders import Orders
from stoker.iteration.parallel import ParallelFeed
from stoker.iteration.progress_bar import ProgressBar
from stoker.iteration.record import Record
from stoker.iteration.settings import Settings
from stoker.scheduling import seeds
from stoker.scheduling.tuner import MOST_WORKERS, Tuner
from stoker.workers.ladder import Ladder, WorkersUnusable

_PROFILER_RANGE = "enumerate(DataLoader)#StokerIterator.__next__"


class Iterator:
    """Only a handle: workers stop when it is dropped, even if a traceback still holds the rest."""

    def __init__(self, loader: DataLoader[Any], settings: Settings, record: Record) -> None:
        self._epochs = _Epochs(settings, record)
        # Unlike atexit, this runs before multiprocessing joins its children, and never in a fork.
        util.Finalize(self, self._epochs.close, exitpriority=20)
        try:
            self._reset(loader)
        except BaseException:
            self._epochs.close()
            raise

    def __iter__(self) -> Iterator:
        return self

    def __len__(self) -> int:
        return len(self._epochs.settings.sampler)

    def __getstate__(self) -> NoReturn:
        raise NotImplementedError("A DataLoader iterator cannot be pickled.")

    def __next__(self) -> Any:
        epochs = self._epochs
        try:
            if not torch_private.profiler_is_on():
                return epochs.next()
            with torch.autograd.profiler.record_function(_PROFILER_RANGE):
                return epochs.next()
        finally:
            del self

    def _reset(self, loader: DataLoader[Any], first_iter: bool = False) -> None:
        self._epochs.start(torch_private.length_told(loader))

    @property
    def _workers(self) -> Sequence[Any]:
        return () if self._epochs.feed is None else self._epochs.feed.processes

    def _shutdown_workers(self) -> None:
        self._epochs.close()


class _Epochs:
    """Makes torch's random draws in torch's order, and chooses where batches are loaded."""

    def __init__(self, settings: Settings, record: Record) -> None:
        self.settings, self._record = settings, record
        self.feed: LocalFeed | ParallelFeed | None = None
        self._base_seed: int | None = None
        self._pid = os.getpid()
        self._bar: ProgressBar | None = None
        self._left_at: float | None = None  # None unless the last call gave a batch

    def start(self, length_told: int | None) -> None:
        meter, began = self._record.meter, time.monotonic()
        if meter.observer is not None:
            meter.observer.entered(began, new_epoch=True)
        try:
            self._start(length_told)
        finally:
            self._left_at = time.monotonic()
            meter.startup += self._left_at - began
            if meter.observer is not None:
                meter.observer.left(self._left_at, delivered=False)

    def _start(self, length_told: int | None) -> None:
        self._close_bar()
        settings, record = self.settings, self._record
        self._length_told, self._yielded = length_told, 0
        self._shuffle = mistakes.check_shuffle(settings.sampler, record)
        if self._pid != os.getpid():
            self.feed, self._pid = None, os.getpid()  # those workers are the parent's
        pulls = iter(settings.sampler)
        first, by_sample = self._base_seed is None, settings.job.by_sample
        if isinstance(self.feed, ParallelFeed) and not self.feed.reusable:
            self.close()
            self.feed, self._base_seed = None, None
        # Under "sample" every epoch draws alike, with workers or without, persistent or not.
        if self._base_seed is None or by_sample:
            self._base_seed = random_state.draw_base_seed(settings.generator)
        if self.feed is None:
            self.feed = self._open_feed(self._base_seed)
        if first and not by_sample and isinstance(self.feed, ParallelFeed):
            pulls = iter(settings.sampler)  # torch drops its first, which an eager sampler notices
        seed = seeds.epoch_seed(self._base_seed, record.epochs, *ranks.current())
        record.epochs += 1
        self._orders = Orders(settings.job, settings.sampler, pulls, seed)
        try:
            self.feed.start_epoch(self._orders)
        except WorkersUnusable as error:
            self._go_local(error)
        if settings.progress and ranks.current().own == 0:
            sized = settings.sampler if not settings.job.is_stream else self._stream_batches()
            self._bar = ProgressBar(record.meter, sized, record.epochs - 1, 0)

    def _stream_batches(self) -> range | None:
        settings = self.settings
        length, size = (
            mistakes.length_of(settings.job.dataset),
            getattr(settings.sampler, "batch_size", 1),
        )
        if length is None:
            return None
        return range(length // size if settings.job.drop_last else -(-length // size))

    def _open_feed(self, base_seed: int) -> LocalFeed | ParallelFeed:
        settings, record, job = self.settings, self._record, self.settings.job
        if job.threads != 1:
            thread_safety.refuse_shared_handles(Scene(job))
        workers = most = settings.workers
        if settings.auto_workers:
            record.tuner = record.tuner or Tuner(workers)
            # Indexing a whole batch at once is quicker than asking a worker for it.
            workers = 0 if tensor_dataset.applies_to(job) else record.tuner.workers
            most = MOST_WORKERS
        if record.lessons.workers_fail and workers:
            return LocalFeed(settings, record, record.start_reason)
        if not workers:
            faster = "A TensorDataset is faster without workers."
            return LocalFeed(settings, record, faster if settings.workers else "num_workers is 0.")
        ladder = Ladder(job, workers, most, settings.context, record.lessons)
        if ladder.hazard is not None and ladder.workers:
            problem, fix = ladder.hazard.problem, ladder.hazard.fix
            record.warn_once("fewer", f"Loading with one worker, because {problem}.\nFix: {fix}")
        try:
            return (SampleFeed if job.by_sample else BatchFeed)(settings, record, base_seed, ladder)
        except WorkersUnusable as error:
            self._explain_local(error)
            return LocalFeed(settings, record, str(error))

    def _go_local(self, error: WorkersUnusable) -> LocalFeed:
        feed = self.feed = LocalFeed(self.settings, self._record, str(error))
        feed.start_epoch(self._orders)
        self._explain_local(error)
        return feed

    def _explain_local(self, error: WorkersUnusable) -> None:
        self._record.warn_once(
            "fewer",
            f"Loading in the training process, as with num_workers=0. {error}\nThere is no worker "
            f"info there, and worker_init_fn and timeout do not apply.\nFix: {error.fix}",
        )

    def next(self) -> Any:
        meter, began, before = self._record.meter, time.monotonic(), self._yielded
        if self._left_at is not None and before:
            meter.step += began - self._left_at
        if meter.observer is not None:
            meter.observer.entered(began, new_epoch=False)
        transformed = meter.batch_transform
        try:
            return self._next()
        finally:
            now = time.monotonic()
            waited = now - began - (meter.batch_transform - transformed)
            if before:
                meter.wait += waited
            else:
                meter.startup += waited
            self._left_at = now if self._yielded > before else None
            if meter.observer is not None:
                meter.observer.left(now, delivered=self._yielded > before)
            if self._bar is not None and self._yielded > before:
                self._bar.advance()

    def _next(self) -> Any:
        assert self.feed is not None
        if self._pid != os.getpid() and isinstance(self.feed, ParallelFeed):
            raise RuntimeError("This iterator's workers belong to the parent process. Call iter().")
        try:
            try:
                batch = self.feed.next()
            except WorkersUnusable as error:
                self._go_local(error)
                return self._next()
        except StopIteration:
            self._record.last_shuffle = self._shuffle
            self._close_bar()
            if not self.settings.persistent or isinstance(self.feed, LocalFeed):
                self.close()
            raise
        self._yielded += 1
        self._record.meter.batches += 1
        if self._length_told is not None and self._yielded > self._length_told:
            self._warn_of_length()
        transform = self.settings.batch_transform
        if transform is None:
            return batch
        began = time.monotonic()
        try:
            return transform(batch)
        except StopIteration as error:
            raise blame(error, "batch_transform", "")  # noqa: B904
        finally:
            self._record.meter.batch_transform += time.monotonic() - began

    def _warn_of_length(self) -> None:
        warnings.warn(
            f"Length of IterableDataset {show(self.settings.job.dataset)} was reported to be "
            f"{self._length_told}, but {self._yielded} samples have been fetched. With workers, "
            "check that the dataset splits itself by get_worker_info().",
            UserWarning,
            stacklevel=5,
        )

    def _close_bar(self) -> None:
        bar, self._bar = self._bar, None
        if bar is not None and self._pid == os.getpid():
            bar.close()

    def close(self) -> None:
        self._close_bar()
        if self.feed is not None and self._pid == os.getpid():
            self.feed.close()
