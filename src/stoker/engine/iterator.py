"""What iter(loader) returns."""

from __future__ import annotations

from collections.abc import Sequence
from multiprocessing import util
from typing import Any, NoReturn

import torch
from torch.utils.data import DataLoader

from stoker.compat import torch_private
from stoker.engine.config import Settings
from stoker.engine.epochs import Epochs
from stoker.engine.loader_state import Record
from stoker.engine.metrics import LoopClock
from stoker.engine.turns import Turns

_PROFILER_RANGE = "enumerate(DataLoader)#StokerIterator.__next__"


class Iterator:
    """Only a handle: workers stop when it is dropped, even if a traceback still holds the rest."""

    def __init__(self, loader: DataLoader[Any], settings: Settings, record: Record) -> None:
        self._epochs, self._clock = Epochs(settings, record), LoopClock(record.meter)
        self._turns = Turns(self._epochs)
        # Unlike atexit, this runs before multiprocessing joins its children, and never in a fork.
        util.Finalize(self, self._turns.close, exitpriority=20)
        try:
            self._reset(loader)
        except BaseException:
            self._epochs.close()
            raise

    def __iter__(self) -> Iterator:
        return self

    def __len__(self) -> int:
        return len(self._epochs.settings.sampling.sampler)

    def __getstate__(self) -> NoReturn:
        raise NotImplementedError("A DataLoader iterator cannot be pickled.")

    def __next__(self) -> Any:
        epochs, clock, turns, delivered = self._epochs, self._clock, self._turns, False
        with turns.lock.get(), turns:
            clock.enter(new_epoch=False)
            starting = not epochs.yielded
            try:
                if torch_private.profiler_is_on():
                    with torch.autograd.profiler.record_function(_PROFILER_RANGE):
                        batch = epochs.next()
                else:
                    batch = epochs.next()
                delivered = True
            finally:
                del self
                clock.leave(starting=starting, delivered=delivered)
            if epochs.bar is not None:
                epochs.bar.advance()
            return batch

    def _reset(self, loader: DataLoader[Any], first_iter: bool = False) -> None:
        with self._turns.lock.get(), self._turns:
            self._clock.enter(new_epoch=True)
            try:
                self._epochs.start(torch_private.length_told(loader))
            finally:
                self._clock.leave(starting=True, delivered=False)

    @property
    def _workers(self) -> Sequence[Any]:
        return () if self._epochs.feed is None else self._epochs.feed.processes

    def _shutdown_workers(self) -> None:
        self._turns.close()
