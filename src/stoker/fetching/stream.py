"""Fetches from an iterable dataset. A sample's key is its place in this copy's stream."""

from __future__ import annotations

import inspect
from typing import Any

from stoker.errors import add_note
from stoker.failure import Failure
from stoker.fetching.fetcher import SAMPLE_ERRORS, Fetcher, blame_sample
from stoker.fetching.job import Dropped, EndOfStream, Order
from stoker.fetching.progress import PHASE, POSITION, STOP, Phase, Stopped
from stoker.scheduling import seeds


class StreamFetcher(Fetcher):
    drawn = 0  # samples taken from the stream in this epoch, with those that were dropped

    def start_epoch(self) -> None:
        self.drawn = 0
        self._ended = True
        self._cells[PHASE] = Phase.OPENING_STREAM
        self._stream = iter(self._job.dataset)
        self._ended = False

    def _fetch(self, order: Order) -> Any:
        size = len(order.keys)
        self._draw(size)
        if not self.samples or (self._job.drop_last and len(self.keys) + self._skipped < size):
            raise EndOfStream
        return self._collate(order)

    def _identify(self, order: Order) -> tuple[int, ...]:
        slot = seeds.collate_slot if self._cells[PHASE] == Phase.COLLATE else seeds.sample_slot
        return slot(self._cells[POSITION]), self._setting.worker or 0, order.seed

    @property
    def _skipped(self) -> int:
        return len(self.dropped) if self._job.on_error == "skip" else 0

    def _draw(self, size: int) -> None:
        cells, samples, rows = self._cells, self.samples, self._make_rows(size)
        keys = self.keys = list[int]()
        cells[POSITION], cells[PHASE] = self.drawn, Phase.SAMPLE
        wanted, take = size, self.stopwatch.timed(next)
        while len(samples) < wanted and not self._ended:
            key = cells[POSITION] = self.drawn
            if cells[STOP]:
                raise Stopped
            try:
                samples.append(take(self._stream))
            except StopIteration:
                self._ended = True
                return
            except SAMPLE_ERRORS as error:
                self.drawn += 1
                self._handle(key, error)
                wanted = max(1, size - self._skipped)
                continue
            keys.append(key)
            self.drawn += 1
            # A generator still refers to what it has just yielded, so rows move one step late.
            previous = len(samples) - 2
            if rows is not None and previous >= 0 and not rows.absorb(samples, previous, previous):
                rows = None

    def _handle(self, key: int, error: BaseException) -> None:
        policy, error = self._job.on_error, blame_sample(error, self._job, key)
        if policy == "raise":
            raise error
        if inspect.isgenerator(self._stream):
            add_note(
                error,
                f"on_error={policy!r} cannot apply: a generator that has raised is finished, "
                "and the rest of its samples would be lost. Catch the error in __iter__.",
            )
            raise error
        self.dropped.append(Dropped(key, Failure.capture(error, self._setting.place)))
        if len(self.dropped) > self._job.max_errors:
            raise error
