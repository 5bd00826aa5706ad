"""Fills the places of a batch one by one: seeds each sample, and applies on_error to it."""

from __future__ import annotations

import functools
import inspect
import itertools
import time
import types
from collections.abc import Callable
from typing import Any

from stoker.failure import Failure
from stoker.fetching.fetcher import SAMPLE_ERRORS, Absorber, Setting, blame_sample
from stoker.fetching.job import Dropped, Job, Order
from stoker.fetching.lanes import Lane, Lanes, TaskLanes
from stoker.fetching.progress import POSITION, STOP, Stopped
from stoker.fetching.seeding import identify_sample
from stoker.fetching.timing import SampleTimes
from stoker.scheduling import seeds

Read = Callable[[Any], Any]
_EMPTY = object()


class IsAsync(Exception):
    """__getitem__ gave a coroutine, which wrappers hide until it is called."""


class Filling:
    """Lanes may call `load` at once: each writes only to the entries of its own place."""

    def __init__(
        self,
        job: Job,
        setting: Setting,
        order: Order,
        read: Read,
        rows: Absorber | None,
        times: SampleTimes | None,
    ) -> None:
        self._job, self._setting, self._order, self._read = job, setting, order, read
        self._rows, self._times = rows, times
        # Threads share the generators, so seeding them for one sample would mean nothing.
        self._seeder = setting.seeder if job.threads == 1 else None
        self._samples: list[Any] = [_EMPTY] * len(order.keys)
        self._keys = list(order.keys)
        self._dropped: dict[tuple[int, int], Dropped] = {}
        # A place is tried at its position in each round from `_first` up to `_end`.
        self._size, self._first = len(order.keys), 0
        self._end = self._size * (job.max_errors + 2 if job.on_error == "replace" else 1)

    def run(self, lanes: Lanes | None) -> None:
        order = self._order
        places = order.part or range(len(order.keys))
        self._fill(places, lanes)
        if order.part is None and all(sample is _EMPTY for sample in self._samples):
            # One replacement keeps the number of batches, which ranks must agree on.
            self._first, self._end = self._size, self._size * (self._job.max_errors + 2)
            self._fill(places[-1:], lanes)

    def _fill(self, places: range, lanes: Lanes | None) -> None:
        if lanes is None:
            for place in places:
                self._load(place, None)
            return
        load = self._load_async if isinstance(lanes, TaskLanes) else self._load
        alone = self._order.one_by_one
        for stretch in (range(place, place + 1) for place in places) if alone else [places]:
            lanes.run(stretch, load, functools.partial(identify_sample, self._order))

    def loaded(self) -> tuple[list[Any], list[Any]]:
        present = [sample is not _EMPTY for sample in self._samples]
        samples, self._samples = self._samples, []
        return [*itertools.compress(self._keys, present)], [*itertools.compress(samples, present)]

    def dropped(self) -> list[Dropped]:
        return [self._dropped[attempt] for attempt in sorted(self._dropped)]

    def _load(self, place: int, lane: Lane | None) -> None:
        for position in range(self._first + place, self._end, self._size):
            key = self._order.key_at(position)
            if not self._begin(place, position, key, lane):
                continue
            began = time.monotonic()
            try:
                self._samples[place] = self._read(key)
            except SAMPLE_ERRORS as error:
                self._drop(place, position, key, error)
                continue
            if type(self._samples[place]) is types.CoroutineType:
                self._samples[place].close()
                raise IsAsync
            return self._keep(place, position, key, began)

    async def _load_async(self, place: int, lane: Lane) -> None:
        for position in range(self._first + place, self._end, self._size):
            key = self._order.key_at(position)
            if not self._begin(place, position, key, lane):
                continue
            began = time.monotonic()
            try:
                self._samples[place] = self._read(key)
                if inspect.isawaitable(self._samples[place]):
                    self._samples[place] = await self._samples[place]
            except SAMPLE_ERRORS as error:
                self._samples[place] = _EMPTY
                self._drop(place, position, key, error)
                continue
            return self._keep(place, position, key, began)

    def _begin(self, place: int, position: int, key: Any, lane: Lane | None) -> bool:
        """False if this attempt is known to kill a worker."""
        order, cells = self._order, self._setting.cells
        if cells[STOP]:
            raise Stopped
        if order.condemned and position in order.condemned:
            self._dropped[place, position] = Dropped(key, order.condemned[position])
            return False
        if lane is None:
            cells[POSITION] = position
        else:
            lane.position = position
        if self._seeder is not None:
            slot = seeds.sample_slot(order.place + place)
            self._seeder.before_sample(seeds.slot_seed(order.seed, slot))
        return True

    def _keep(self, place: int, position: int, key: Any, began: float) -> None:
        if self._times is not None:
            self._times.append((time.monotonic() - began, position))
        self._keys[place] = key
        if self._seeder is not None:
            self._seeder.after_sample()
        rows = self._rows
        if rows is not None and not rows.absorb(self._samples, place, place):
            self._rows = None

    def _drop(self, place: int, position: int, key: Any, error: BaseException) -> None:
        error = blame_sample(error, self._job, key)
        if self._job.on_error == "raise":
            raise error
        self._dropped[place, position] = Dropped(key, Failure.capture(error, self._setting.place))
        if len(self._dropped) > self._job.max_errors:
            raise error
