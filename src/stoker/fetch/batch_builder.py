"""Fills the rows of a batch one by one: seeds each sample, and applies on_error to it."""

from __future__ import annotations

import functools
import inspect
import itertools
import time
import types
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from stoker.fetch.executors import AsyncExecutor, SampleExecutor, ThreadSlot
from stoker.fetch.failure import Failure
from stoker.fetch.fetcher import SAMPLE_ERRORS, FetchContext, RowWriter, blame_sample
from stoker.fetch.seeding import identify_sample
from stoker.fetch.spec import Dropped, FetchSpec
from stoker.fetch.timing import SampleTimes
from stoker.fetch.worker_status import POSITION, STOP, Stopped
from stoker.scheduling import seeds
from stoker.scheduling.request import BatchRequest

Read = Callable[[Any], Any]
_EMPTY = object()


class IsAsync(Exception):
    """The signal that __getitem__ gave a coroutine, which wrappers hide until it is called."""


class BatchBuilder:
    """The samples of one batch, loaded with seeds, an error policy, or several at once.

    Threads may load at the same time, as each writes only to the entries of its own row.
    """

    def __init__(
        self,
        spec: FetchSpec,
        context: FetchContext,
        request: BatchRequest,
        read: Read,
        rows: RowWriter | None,
        times: SampleTimes | None,
        scope: AbstractContextManager[None],
    ) -> None:
        self._scope = scope
        self._spec = spec
        self._context = context
        self._request = request
        self._read = read
        self._rows = rows
        self._times = times
        # Threads share the generators, so seeding them for one sample would mean nothing.
        self._seeder = context.seeder if spec.threads == 1 else None
        self._samples: list[Any] = [_EMPTY] * len(request.keys)
        self._keys = list(request.keys)
        self._dropped: dict[tuple[int, int], Dropped] = {}
        # A row is tried at its position in each round from `_first` up to `_end`.
        self._size = len(request.keys)
        self._first = 0
        self._end = self._size * (spec.max_errors + 2 if spec.on_error == "replace" else 1)

    def run(self, executor: SampleExecutor | None) -> None:
        request = self._request
        rows_to_fill = request.part or range(len(request.keys))
        self._fill(rows_to_fill, executor)
        if request.part is None and all(sample is _EMPTY for sample in self._samples):
            # One replacement keeps the number of batches, which ranks must agree on.
            self._first = self._size
            self._end = self._size * (self._spec.max_errors + 2)
            self._fill(rows_to_fill[-1:], executor)

    def _fill(self, rows_to_fill: range, executor: SampleExecutor | None) -> None:
        if executor is None:
            for row in rows_to_fill:
                self._load(row, None)
            return
        load = self._load_async if isinstance(executor, AsyncExecutor) else self._load_in_thread
        alone = self._request.one_by_one
        for rows in (range(row, row + 1) for row in rows_to_fill) if alone else [rows_to_fill]:
            executor.run(rows, load, functools.partial(identify_sample, self._request))

    def loaded(self) -> tuple[list[Any], list[Any]]:
        present = [sample is not _EMPTY for sample in self._samples]
        samples = self._samples
        self._samples = []
        return [*itertools.compress(self._keys, present)], [*itertools.compress(samples, present)]

    def dropped(self) -> list[Dropped]:
        return [self._dropped[attempt] for attempt in sorted(self._dropped)]

    def _load_in_thread(self, row: int, slot: ThreadSlot) -> None:
        with self._scope:
            self._load(row, slot)

    def _load(self, row: int, slot: ThreadSlot | None) -> None:
        for position in range(self._first + row, self._end, self._size):
            key = self._request.key_at(position)
            if not self._begin(row, position, key, slot):
                continue
            began = time.monotonic()
            try:
                self._samples[row] = self._read(key)
            except SAMPLE_ERRORS as error:
                self._drop(row, position, key, error)
                continue
            if type(self._samples[row]) is types.CoroutineType:
                self._samples[row].close()
                raise IsAsync
            return self._keep(row, position, key, began)

    async def _load_async(self, row: int, slot: ThreadSlot) -> None:
        for position in range(self._first + row, self._end, self._size):
            key = self._request.key_at(position)
            if not self._begin(row, position, key, slot):
                continue
            began = time.monotonic()
            try:
                self._samples[row] = self._read(key)
                if inspect.isawaitable(self._samples[row]):
                    self._samples[row] = await self._samples[row]
            except SAMPLE_ERRORS as error:
                self._samples[row] = _EMPTY
                self._drop(row, position, key, error)
                continue
            return self._keep(row, position, key, began)

    def _begin(self, row: int, position: int, key: Any, slot: ThreadSlot | None) -> bool:
        """False if this attempt is known to kill a worker."""
        request = self._request
        status = self._context.status
        if status[STOP]:
            raise Stopped
        if request.skip_positions and position in request.skip_positions:
            self._dropped[row, position] = Dropped(key, request.skip_positions[position])
            return False
        if slot is None:
            status[POSITION] = position
        else:
            slot.position = position
        if self._seeder is not None:
            number = seeds.sample_number(request.offset + row)
            self._seeder.before_sample(seeds.seed_for(request.seed, number))
        return True

    def _keep(self, row: int, position: int, key: Any, began: float) -> None:
        if self._times is not None:
            self._times.append((time.monotonic() - began, position))
        self._keys[row] = key
        if self._seeder is not None:
            self._seeder.after_sample()
        rows = self._rows
        if rows is not None and not rows.add(self._samples, row, row):
            self._rows = None

    def _drop(self, row: int, position: int, key: Any, error: BaseException) -> None:
        try:
            error = blame_sample(error, self._spec, key)
            if self._spec.on_error == "raise":
                raise error
            self._dropped[row, position] = Dropped(key, Failure.capture(error, self._context.where))
            if len(self._dropped) > self._spec.max_errors:
                raise error
        finally:
            del error  # its traceback holds this frame
