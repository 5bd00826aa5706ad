"""Begins and ends epochs: torch's random draws in torch's order, or a checkpoint's."""

from __future__ import annotations

import contextlib
import os
import time
import warnings
from typing import Any

from stoker.checkpoint.pulls import Pulls
from stoker.checkpoint.restore import Resumption
from stoker.checkpoint.state import State
from stoker.engine import checks, feeds
from stoker.engine.config import Settings
from stoker.engine.epoch import Epoch, replay
from stoker.engine.feeds import Feed
from stoker.engine.loader_state import Record
from stoker.engine.multi_process import ParallelFeed
from stoker.engine.progress_bar import ProgressBar
from stoker.engine.single_process import LocalFeed
from stoker.engine.watchdog import SamplerWatchdog
from stoker.errors import name_rank, show
from stoker.fetch import rng_state
from stoker.fetch.fetcher import blame
from stoker.pool.ladder import WorkersUnusable
from stoker.samplers import ranks


class Epochs:
    """Those of one iterator, which are several if its workers persist."""

    def __init__(self, settings: Settings, record: Record) -> None:
        self.settings, self._record = settings, record
        self.feed: Feed | None = None
        self.bar: ProgressBar | None = None
        self.yielded = 0
        self._base_seed: int | None = None
        self._pid = os.getpid()
        self._watchdog = SamplerWatchdog(settings, record)

    def start(self, length_told: int | None) -> None:
        settings, record, keeper = self.settings, self._record, self._record.keeper
        self._stop_watching()
        self._length_told, self.yielded = length_told, 0
        if self._pid != os.getpid():
            self.feed, self._pid = None, os.getpid()  # those workers are the parent's
        keeper.origins(settings.sampling)
        resumption, undisturbed = keeper.resumption, keeper.count_epoch()
        state = None if resumption is None else resumption.state
        if state is not None:
            record.epochs = state.epoch
            # A script that seeds each epoch has just done what it would have done anyway.
            if undisturbed and state.within is None and not keeper.was_reseeded:
                settings.sampling.set_draws(state.draws)
        if resumption is None or resumption.state.within is None:
            self._begin(state)
        else:
            self._resume(resumption, undisturbed=undisturbed)
        keeper.bookmark, keeper.resumption = self._epoch.mark, None
        if settings.progress and ranks.current().own == 0:
            self.bar = ProgressBar(record.meter, settings, self._epoch.mark)

    def _begin(self, state: State | None) -> None:
        settings, sampling = self.settings, self.settings.sampling
        may_be_spent = state is not None and bool(state.opening.states)
        pulls = self._watchdog.call(Pulls, sampling, may_be_spent=may_be_spent)
        if settings.workers:
            self._watchdog.stop()  # a fork is safer with one thread fewer
        if state is not None and settings.persistent:
            self._base_seed = state.base_seed
        first, by_sample = self._base_seed is None, settings.spec.by_sample
        if isinstance(self.feed, ParallelFeed) and not self.feed.reusable:
            self.close()
            self.feed, self._base_seed = None, None
        # Under "sample" every epoch draws alike, with workers or without, persistent or not.
        if self._base_seed is None or by_sample:
            self._base_seed = rng_state.draw_base_seed(sampling.generator)
        if self.feed is None:
            self.feed = feeds.open_feed(settings, self._record, self._base_seed, state)
        if first and not by_sample and isinstance(self.feed, ParallelFeed):
            # torch drops its first, which an eager sampler notices.
            pulls = self._watchdog.call(Pulls, sampling, may_be_spent=may_be_spent)
        self._start(Epoch(settings, self._record, pulls, self._base_seed, self._watchdog))

    def _resume(self, resumption: Resumption, *, undisturbed: bool) -> None:
        state = resumption.state
        assert state.base_seed is not None
        self._base_seed = state.base_seed
        self.feed = feeds.open_feed(self.settings, self._record, state.base_seed, state)
        settings, record = self.settings, self._record
        self._start(replay(settings, record, resumption, self._watchdog, undisturbed=undisturbed))
        with contextlib.suppress(StopIteration):
            for _ in range(resumption.discard):
                self.feed.next()
                self._epoch.mark.settle()

    def _start(self, epoch: Epoch) -> None:
        assert self.feed is not None
        self._epoch = epoch
        try:
            self.feed.start_epoch(epoch.orders, epoch.mark)
        except WorkersUnusable as error:
            self._go_local(error)

    def _go_local(self, error: WorkersUnusable) -> None:
        self.feed = LocalFeed(self.settings, self._record, str(error), None)
        self.feed.start_epoch(self._epoch.orders, self._epoch.mark)
        feeds.explain_local(self._record, error)

    def next(self) -> Any:
        assert self.feed is not None
        if isinstance(self.feed, ParallelFeed) and self._pid != os.getpid():
            raise RuntimeError("This iterator's workers belong to the parent process. Call iter().")
        mark = self._record.keeper.bookmark = self._epoch.mark
        mark.settle()
        try:
            batch = self.feed.next()
        except WorkersUnusable as error:
            self._go_local(error)
        except StopIteration:
            self._end()
            if self._epoch.counters_for_next is None or self.yielded:
                raise
            self._roll_over(self._epoch.counters_for_next)
        except Exception as error:
            name_rank(error)
            raise
        else:
            batch = self._hand_over(batch)
            mark.settle()
            return batch
        return self.next()

    def _end(self) -> None:
        epoch = self._epoch
        self._record.last_shuffle, epoch.mark.finished = epoch.shuffle, True
        self._stop_watching()
        self._record.weigh_workers(self.feed.processes if self.feed else (), epoch.began)
        if not self.settings.persistent or isinstance(self.feed, LocalFeed):
            self.close()

    def _roll_over(self, counters: dict[tuple[int, str], int]) -> None:
        """The checkpoint came after an epoch's last batch, so the next epoch follows."""
        if not self.settings.persistent or isinstance(self.feed, LocalFeed):
            self.feed = None
        if not self.settings.persistent:
            self._base_seed = None
        self.settings.sampling.set_epochs(counters)
        self.start(self._length_told)

    def _hand_over(self, batch: Any) -> Any:
        if not self.yielded:
            sampling, first_keys = self.settings.sampling, self._epoch.mark.trail.so_far.first_keys
            self._epoch.shuffle = checks.check_shuffle(sampling, first_keys, self._record)
        self.yielded += 1
        self._record.meter.batches += 1
        if self._length_told is not None and self.yielded > self._length_told:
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
            f"Length of IterableDataset {show(self.settings.spec.dataset)} was reported to be "
            f"{self._length_told}, but {self.yielded} samples have been fetched. With workers, "
            "check that the dataset splits itself by get_worker_info().",
            UserWarning,
            stacklevel=5,
        )

    def _stop_watching(self) -> None:
        bar, self.bar = self.bar, None
        if self._pid != os.getpid():  # the bar and the thread are the parent's
            self._watchdog = SamplerWatchdog(self.settings, self._record)
        elif bar is not None:
            bar.close()
        self._watchdog.stop()

    def interrupt(self) -> None:
        """Safe from any thread or signal handler, while another call is under way."""
        if isinstance(self.feed, ParallelFeed):
            self.feed.is_interrupted = True

    def close(self) -> None:
        self._stop_watching()
        if self.feed is not None and self._pid == os.getpid():
            self.feed.close()
