"""Fills the places of a batch one by one: seeds each sample, and applies on_error to it."""

from __future__ import annotations

import functools
import inspect
import itertools
import time
import types
from collections.abc import Callable
from typing import Any

from stoker.fetch.executors import AsyncExecutor, SampleExecutor, ThreadSlot
from stoker.fetch.failure import Failure
from stoker.fetch.fetcher import SAMPLE_ERRORS, FetchContext, RowWriter, blame_sample
from stoker.fetch.seeding import identify_sample
from stoker.fetch.spec import BatchRequest, Dropped, FetchSpec
from stoker.fetch.timing import SampleTimes
from stoker.fetch.worker_status import POSITION, STOP, Stopped
from stoker.scheduling import seeds

Read = Callable[[Any], Any]
_EMPTY = object()


class IsAsync(Exception):
    """__getitem__ gave a coroutine, which wrappers hide until it is called."""


class BatchBuilder:
    """Lanes may call `load` at once: each writes only to the entries of its own place."""

    def __init__(
        self,
        spec: FetchSpec,
        context: FetchContext,
        request: BatchRequest,
        read: Read,
        rows: RowWriter | None,
        times: SampleTimes | None,
    ) -> None:
        self._spec, self._context, self._request, self._read = spec, context, request, read
        self._rows, self._times = rows, times
        # Threads share the generators, so seeding them for one sample would mean nothing.
        self._seeder = context.seeder if spec.threads == 1 else None
        self._samples: list[Any] = [_EMPTY] * len(request.keys)
        self._keys = list(request.keys)
        self._dropped: dict[tuple[int, int], Dropped] = {}
        # A place is tried at its position in each round from `_first` up to `_end`.
        self._size, self._first = len(request.keys), 0
        self._end = self._size * (spec.max_errors + 2 if spec.on_error == "replace" else 1)

    def run(self, executor: SampleExecutor | None) -> None:
        request = self._request
        places = request.part or range(len(request.keys))
        self._fill(places, executor)
        if request.part is None and all(sample is _EMPTY for sample in self._samples):
            # One replacement keeps the number of batches, which ranks must agree on.
            self._first, self._end = self._size, self._size * (self._spec.max_errors + 2)
            self._fill(places[-1:], executor)

    def _fill(self, places: range, executor: SampleExecutor | None) -> None:
        if executor is None:
            for place in places:
                self._load(place, None)
            return
        load = self._load_async if isinstance(executor, AsyncExecutor) else self._load
        alone = self._request.one_by_one
        for stretch in (range(place, place + 1) for place in places) if alone else [places]:
            executor.run(stretch, load, functools.partial(identify_sample, self._request))

    def loaded(self) -> tuple[list[Any], list[Any]]:
        present = [sample is not _EMPTY for sample in self._samples]
        samples, self._samples = self._samples, []
        return [*itertools.compress(self._keys, present)], [*itertools.compress(samples, present)]

    def dropped(self) -> list[Dropped]:
        return [self._dropped[attempt] for attempt in sorted(self._dropped)]

    def _load(self, place: int, slot: ThreadSlot | None) -> None:
        for position in range(self._first + place, self._end, self._size):
            key = self._request.key_at(position)
            if not self._begin(place, position, key, slot):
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

    async def _load_async(self, place: int, slot: ThreadSlot) -> None:
        for position in range(self._first + place, self._end, self._size):
            key = self._request.key_at(position)
            if not self._begin(place, position, key, slot):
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

    def _begin(self, place: int, position: int, key: Any, slot: ThreadSlot | None) -> bool:
        """False if this attempt is known to kill a worker."""
        request, status = self._request, self._context.status
        if status[STOP]:
            raise Stopped
        if request.skip_positions and position in request.skip_positions:
            self._dropped[place, position] = Dropped(key, request.skip_positions[position])
            return False
        if slot is None:
            status[POSITION] = position
        else:
            slot.position = position
        if self._seeder is not None:
            number = seeds.sample_slot(request.place + place)
            self._seeder.before_sample(seeds.slot_seed(request.seed, number))
        return True

    def _keep(self, place: int, position: int, key: Any, began: float) -> None:
        if self._times is not None:
            self._times.append((time.monotonic() - began, position))
        self._keys[place] = key
        if self._seeder is not None:
            self._seeder.after_sample()
        rows = self._rows
        if rows is not None and not rows.add(self._samples, place, place):
            self._rows = None

    def _drop(self, place: int, position: int, key: Any, error: BaseException) -> None:
        error = blame_sample(error, self._spec, key)
        if self._spec.on_error == "raise":
            raise error
        self._dropped[place, position] = Dropped(key, Failure.capture(error, self._context.place))
        if len(self._dropped) > self._spec.max_errors:
            raise error
