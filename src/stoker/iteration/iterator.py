"""What iter(loader) returns."""

from __future__ import annotations

import time
from collections.abc import Sequence
from multiprocessing import util
from typing import Any, NoReturn

import torch
from torch.utils.data import DataLoader

from stoker import torch_private
from stoker.iteration.epochs import Epochs
from stoker.iteration.record import Record
from stoker.iteration.settings import Settings

_PROFILER_RANGE = "enumerate(DataLoader)#StokerIterator.__next__"


class Iterator:
    """Only a handle: workers stop when it is dropped, even if a traceback still holds the rest."""

    def __init__(self, loader: DataLoader[Any], settings: Settings, record: Record) -> None:
        self._epochs = _TimedEpochs(settings, record)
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
                return epochs.timed_next()
            with torch.autograd.profiler.record_function(_PROFILER_RANGE):
                return epochs.timed_next()
        finally:
            del self

    def _reset(self, loader: DataLoader[Any], first_iter: bool = False) -> None:
        self._epochs.timed_start(torch_private.length_told(loader))

    @property
    def _workers(self) -> Sequence[Any]:
        return () if self._epochs.feed is None else self._epochs.feed.processes

    def _shutdown_workers(self) -> None:
        self._epochs.close()


class _TimedEpochs(Epochs):
    """Tells the meter how the loop's time divides."""

    _left_at: float | None = None  # None unless the last call gave a batch

    def timed_start(self, length_told: int | None) -> None:
        meter, began = self._record.meter, time.monotonic()
        if meter.observer is not None:
            meter.observer.entered(began, new_epoch=True)
        try:
            self.start(length_told)
        finally:
            now, self._left_at = time.monotonic(), None
            meter.startup += now - began
            if meter.observer is not None:
                meter.observer.left(now, delivered=False)

    def timed_next(self) -> Any:
        meter, began, delivered = self._record.meter, time.monotonic(), False
        if self._left_at is not None:
            meter.step += began - self._left_at
        if meter.observer is not None:
            meter.observer.entered(began, new_epoch=False)
        under_way, transforming = self.yielded, meter.batch_transform
        try:
            batch = self.next()
            delivered = True
            return batch
        finally:
            now = time.monotonic()
            waited = now - began - (meter.batch_transform - transforming)
            if under_way:
                meter.wait += waited
            else:
                meter.startup += waited
            self._left_at = now if delivered else None
            if meter.observer is not None:
                meter.observer.left(now, delivered=delivered)
            if delivered and self._bar is not None:
                self._bar.advance()
