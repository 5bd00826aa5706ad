"""Fetches from an iterable dataset. A sample's key is its place in this copy's stream."""

from __future__ import annotations

import inspect
from typing import Any

from stoker.errors import add_note
from stoker.fetching.fetcher import SAMPLE_ERRORS, Fetcher
from stoker.fetching.job import EndOfStream, Order
from stoker.fetching.progress import PHASE, POSITION, STOP, Phase, Stopped


class StreamFetcher(Fetcher):
    drawn = 0  # samples taken from the stream in this epoch, with those that were dropped

    def start_epoch(self) -> None:
        self.drawn = 0
        self._ended = True
        self._cells[PHASE] = Phase.OPENING_STREAM
        self._stream = iter(self._job.dataset)
        self._ended = False

    def fetch(self, order: Order) -> Any:
        size = len(order.keys)
        self._draw(size)
        if not self.samples or (self._job.drop_last and len(self.keys) + self._skipped < size):
            raise EndOfStream
        return self._collate()

    @property
    def _skipped(self) -> int:
        return len(self.dropped) if self._job.on_error == "skip" else 0

    def _draw(self, size: int) -> None:
        cells, samples, rows = self._cells, self.samples, self._make_rows(size)
        keys = self.keys = list[int]()
        cells[POSITION], cells[PHASE] = self.drawn, Phase.SAMPLE
        wanted = size
        while len(samples) < wanted and not self._ended:
            key = cells[POSITION] = self.drawn
            if cells[STOP]:
                raise Stopped
            try:
                samples.append(next(self._stream))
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
            if rows is not None and len(samples) > 1 and not rows.absorb(samples, len(samples) - 2):
                rows = None

    def _handle(self, key: int, error: BaseException) -> None:
        if self._job.on_error != "raise" and inspect.isgenerator(self._stream):
            add_note(
                error,
                f"on_error={self._job.on_error!r} cannot apply: a generator that has raised is "
                "finished, and the rest of its samples would be lost. Catch the error in __iter__.",
            )
            raise self._blame(error, "The dataset", f"Raised while loading sample {key}.")
        self._drop(key, error)
