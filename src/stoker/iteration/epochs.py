"""Begins and ends epochs: torch's random draws in torch's order, or a checkpoint's."""

from __future__ import annotations

import contextlib
import os
import time
import warnings
from typing import Any

from stoker import ranks
from stoker.errors import show
from stoker.fetching import random_state
from stoker.fetching.fetcher import blame
from stoker.iteration import feeds, mistakes
from stoker.iteration.feeds import Feed
from stoker.iteration.local import LocalFeed
from stoker.iteration.orders import Orders
from stoker.iteration.parallel import ParallelFeed
from stoker.iteration.progress_bar import ProgressBar
from stoker.iteration.record import Record
from stoker.iteration.settings import Settings
from stoker.resume.adaptation import Resumption
from stoker.resume.bookmark import Bookmark
from stoker.resume.deals import any_left
from stoker.resume.pulls import Pulls, Trail
from stoker.resume.state import State
from stoker.scheduling import seeds
from stoker.workers.ladder import WorkersUnusable


class Epochs:
    """Those of one iterator, which are several if its workers persist."""

    def __init__(self, settings: Settings, record: Record) -> None:
        self.settings, self._record = settings, record
        self.feed: Feed | None = None
        self.yielded = 0
        self._base_seed: int | None = None
        self._pid = os.getpid()
        self._bar: ProgressBar | None = None

    def start(self, length_told: int | None) -> None:
        settings, record, keeper = self.settings, self._record, self._record.keeper
        self._close_bar()
        self._length_told, self.yielded, self._began = length_told, 0, time.monotonic()
        # While set, the pass that is resumed may turn out to have nothing left.
        self._epochs_after: dict[tuple[int, str], int] | None = None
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
        keeper.bookmark, keeper.resumption = self._mark, None
        if settings.progress and ranks.current().own == 0:
            self._bar = ProgressBar(record.meter, settings, self._mark)

    def _begin(self, state: State | None) -> None:
        settings, sampling = self.settings, self.settings.sampling
        self._shuffle = mistakes.check_shuffle(settings.sampler, self._record)
        may_be_spent = state is not None and bool(state.opening.states)
        pulls = Pulls(sampling, may_be_spent=may_be_spent)
        if state is not None and settings.persistent:
            self._base_seed = state.base_seed
        first, by_sample = self._base_seed is None, settings.job.by_sample
        if isinstance(self.feed, ParallelFeed) and not self.feed.reusable:
            self.close()
            self.feed, self._base_seed = None, None
        # Under "sample" every epoch draws alike, with workers or without, persistent or not.
        if self._base_seed is None or by_sample:
            self._base_seed = random_state.draw_base_seed(settings.generator)
        if self.feed is None:
            self.feed = feeds.open_feed(settings, self._record, self._base_seed, state)
        if first and not by_sample and isinstance(self.feed, ParallelFeed):
            # torch drops its first, which an eager sampler notices.
            pulls = Pulls(sampling, may_be_spent=may_be_spent)
        self._prepare(pulls, self._base_seed)
        self._start_feed()

    def _resume(self, resumption: Resumption, *, undisturbed: bool) -> None:
        """Replays the sampler, and leaves the generators as the checkpoint found them."""
        settings, sampling, state = self.settings, self.settings.sampling, resumption.state
        assert state.within is not None and state.base_seed is not None
        draws = {**sampling.draws(all_globals=True), **(state.draws if undisturbed else {})}
        epochs, deal = sampling.epochs(), state.within.deal
        delivered = min(state.within.pending, default=state.within.given)
        self._base_seed = state.base_seed
        self.feed = feeds.open_feed(settings, self._record, state.base_seed, state)
        self._prepare(Pulls(sampling, Trail(state.opening, state.within)), state.base_seed)
        self._shuffle = mistakes.check_shuffle(settings.sampler, self._record)
        if not (settings.job.is_stream or self._orders.catch_up()):
            mistakes.warn_of_other_order(self._record)
        if deal is not None and sampling.core._upcoming()[0] <= deal.epoch:
            sampling.core._use_up(deal.epoch)
        self._mark.batches, self._mark.turn = state.batches, state.turn
        sampling.set_draws(draws)
        self._start_feed()
        with contextlib.suppress(StopIteration):
            for _ in range(resumption.discard):
                self.feed.next()
                self._mark.settle()
        if deal is not None:
            # A rank may have nothing left of an epoch that others have yet to finish.
            self._epochs_after = None if any_left(sampling, deal, delivered) else {}
        elif self._mark.batches:
            self._epochs_after = dict(epochs.items() - state.opening.epochs.items())

    def _prepare(self, pulls: Pulls, base_seed: int) -> None:
        settings, record = self.settings, self._record
        seed = seeds.epoch_seed(base_seed, record.epochs, *ranks.current())
        self._mark = Bookmark(record.epochs, base_seed, pulls.trail)
        self._orders = Orders(settings.job, settings.sampler, pulls, seed)
        record.epochs += 1

    def _start_feed(self) -> None:
        assert self.feed is not None
        try:
            self.feed.start_epoch(self._orders, self._mark)
        except WorkersUnusable as error:
            self._go_local(error)

    def _go_local(self, error: WorkersUnusable) -> None:
        self.feed = LocalFeed(self.settings, self._record, str(error), None)
        self.feed.start_epoch(self._orders, self._mark)
        feeds.explain_local(self._record, error)

    def next(self) -> Any:
        assert self.feed is not None
        if self._pid != os.getpid() and isinstance(self.feed, ParallelFeed):
            raise RuntimeError("This iterator's workers belong to the parent process. Call iter().")
        mark = self._record.keeper.bookmark = self._mark
        mark.settle()
        try:
            batch = self.feed.next()
        except WorkersUnusable as error:
            self._go_local(error)
            return self.next()
        except StopIteration:
            self._end()
            if self._epochs_after is None or self.yielded:
                raise
            self._roll_over(self._epochs_after)
        else:
            batch = self._hand_over(batch)
            mark.settle()
            return batch
        return self.next()

    def _end(self) -> None:
        self._record.last_shuffle, self._mark.finished = self._shuffle, True
        self._close_bar()
        self._record.weigh_workers(self.feed.processes if self.feed else (), self._began)
        if not self.settings.persistent or isinstance(self.feed, LocalFeed):
            self.close()

    def _roll_over(self, epochs_set_by_user: dict[tuple[int, str], int]) -> None:
        """The checkpoint came after an epoch's last batch, so the next epoch follows."""
        if not self.settings.persistent or isinstance(self.feed, LocalFeed):
            self.feed = None
        if not self.settings.persistent:
            self._base_seed = None
        self.settings.sampling.set_epochs(epochs_set_by_user)
        self.start(self._length_told)

    def _hand_over(self, batch: Any) -> Any:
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
            f"Length of IterableDataset {show(self.settings.job.dataset)} was reported to be "
            f"{self._length_told}, but {self.yielded} samples have been fetched. With workers, "
            "check that the dataset splits itself by get_worker_info().",
            UserWarning,
            stacklevel=6,
        )

    def _close_bar(self) -> None:
        bar, self._bar = self._bar, None
        if bar is not None and self._pid == os.getpid():
            bar.close()

    def close(self) -> None:
        self._close_bar()
        if self.feed is not None and self._pid == os.getpid():
            self.feed.close()
