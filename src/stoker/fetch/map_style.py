"""Fetches from a dataset that is read by key."""

from __future__ import annotations

import contextlib
import functools
import inspect
import operator
import types
from typing import Any

from torch.utils.data import StackDataset

from stoker.errors import name_samples
from stoker.fetch import tensor_dataset
from stoker.fetch.batch_builder import BatchBuilder, IsAsync, Read
from stoker.fetch.executors import AsyncExecutor, EventLoops, SampleExecutor, ThreadExecutor
from stoker.fetch.fetcher import SAMPLE_ERRORS, FetchContext, Fetcher, blame, blame_sample
from stoker.fetch.parts import Part, PartWriter
from stoker.fetch.rows import InPlaceCollator, allocate_privately
from stoker.fetch.seeding import identify_sample
from stoker.fetch.spec import FetchSpec, ListedKeys
from stoker.fetch.worker_status import PHASE, POSITION, STOP, Phase, Stopped
from stoker.scheduling import seeds
from stoker.scheduling.request import BatchRequest
from stoker.system import native_pools
from stoker.transport import packing


def reads_whole_batches(spec: FetchSpec) -> bool:
    """Whether there is a real __getitems__. Subset's only loops, unless what it wraps has one."""
    return spec.batched and _has_getitems(spec.dataset, through_stacks=spec.threads != 1)


def _has_getitems(dataset: Any, *, through_stacks: bool) -> bool:
    """StackDataset's only loops too, but in an order that its parts' random draws depend on."""
    while tensor_dataset.is_plain_subset(dataset):
        dataset = dataset.dataset
    if through_stacks and type(dataset) is StackDataset:
        parts = (
            dataset.datasets.values() if isinstance(dataset.datasets, dict) else dataset.datasets
        )
        return any(_has_getitems(part, through_stacks=True) for part in parts)
    return bool(getattr(dataset, "__getitems__", None))


def _defined_for(dataset: Any, name: str) -> Any:
    """What its class or a base defines, unbound."""
    return next((vars(kind)[name] for kind in type(dataset).__mro__ if name in vars(kind)), None)


class MapFetcher(Fetcher):
    """The fetcher of a map-style dataset."""

    def __init__(self, spec: FetchSpec, context: FetchContext) -> None:
        super().__init__(spec, context)
        self._executor: SampleExecutor | None = None
        if spec.threads != 1:
            self._executor = ThreadExecutor(
                self._status, spec, context.first_threads, context.prepare_thread
            )

    def start_epoch(self) -> None:
        if self.caching is not None:
            self.caching.start_epoch()
        self._by_tensor = tensor_dataset.applies_to(self._spec)
        self._by_batch = reads_whole_batches(self._spec)
        self._read = self._sample_reader()
        needs_more = self._by_batch or self._executor or self._spec.caps_native_threads
        self._needs_no_builder = self._spec.on_error == "raise" and not needs_more
        # Asked of the type, since a wrapper may forward attributes but change the samples.
        self._offer = _defined_for(self._spec.dataset, "_stoker_read_into")

    @property
    def threads(self) -> int:
        return 1 if self._executor is None else self._executor.count

    def close(self) -> None:
        if self._executor is not None:
            self._executor.close()

    def suspended_frames(self, position: int) -> list[Any]:
        executor = self._executor
        return executor.suspended_frames(position) if isinstance(executor, AsyncExecutor) else []

    def fetch(self, request: BatchRequest) -> Any:
        self.keys = request.keys
        if self._by_tensor and not request.skip_positions:
            self._status[PHASE] = Phase.GETITEMS
            batch = tensor_dataset.read_batch(
                self._spec.dataset, request.keys, self._context.allocate
            )
            if batch is not None:
                return batch
        return Fetcher.fetch(self, request)

    def _fetch(self, request: BatchRequest) -> Any:
        if self._needs_no_builder and request.part is None and not request.gathered:
            try:
                has_rows = self._context.allocate and self._make_rows(len(request.keys))
                read = (has_rows and self._row_writer()) or self._read
                self._load_plainly(request, self.stopwatch.timed(read))
            except IsAsync:
                self._become_async()
            else:
                return self._collate(request)
        if request.gathered:
            parts: list[Part] = [packing.unpack(packed) for packed in request.gathered]
            self.keys = [key for part in parts for key in part.keys]
            self.samples = [sample for part in parts for sample in part.samples]
            return self._collate(request)
        with self._native_cap():
            if self._by_batch:
                self._load_together(request)
            else:
                self._load_each(request)
            if request.part is None and not self._spec.collates_by_default:
                return self._collate(request)
        if request.part is None:  # stacking is exact, so it may use every core
            return self._collate(request)
        writer = self._rows if isinstance(self._rows, PartWriter) else None
        if self._context.observe is not None:
            samples = self.samples if writer is None else writer.with_rows(self.samples)
            self._context.observe(self.keys, samples)
        return Part(self.keys, self.samples, None if writer is None else writer.columns)

    def _native_cap(self) -> contextlib.AbstractContextManager[None]:
        spec = self._spec
        if self._context.in_worker or not spec.caps_native_threads:
            return contextlib.nullcontext()
        return native_pools.single_threaded(opencv=spec.threads != 1)

    def _sample_reader(self) -> Read:
        dataset = self._spec.dataset
        if self._spec.batched and tensor_dataset.is_plain_subset(dataset):
            # Subset.__getitem__ reads a list key differently from Subset.__getitems__.
            return lambda key: dataset.__getitems__([key])[0]
        read = _defined_for(dataset, "__getitem__")
        if isinstance(read, types.FunctionType):  # quicker to call than through the operator
            return types.MethodType(read, dataset)
        return functools.partial(operator.getitem, dataset)

    def _row_writer(self) -> Read | None:
        if self._offer is None or not isinstance(self._rows, InPlaceCollator):
            return None
        read_into = self._offer(self._spec.dataset)
        return None if read_into is None else self._rows.filled_by(read_into)

    def _load_together(self, request: BatchRequest) -> None:
        read_all = self._spec.dataset.__getitems__

        def load() -> None:
            self._seed_all(request, seeds.sample_number(request.offset))
            self._status[PHASE] = Phase.GETITEMS
            keys = self.keys
            self.samples = read_all(keys.as_given if isinstance(keys, ListedKeys) else keys)

        if not (request.one_by_one or request.skip_positions):
            try:
                return load()
            except SAMPLE_ERRORS as error:
                note = f"Raised by __getitems__ on {name_samples(request.keys)}."
                if self._spec.on_error == "raise":
                    raise blame(error, "The dataset", note)  # noqa: B904
                blame(error, "The dataset", note)  # lets a signal handler's exit through
        # Only reading alone shows which keys are bad. The good ones are then read together.
        self._load_carefully(request, lambda key: read_all([key]), None)
        load()

    def _load_each(self, request: BatchRequest) -> None:
        seeder = self._context.seeder
        read = self._read
        while True:
            self.samples = []
            self.dropped = []
            self._renew_rng(request)
            self._choose_rows(request)
            if seeder is not None:
                seeder.begin_run()
            try:
                plain = self._spec.on_error == "raise" and (seeder is None or seeder.is_idle)
                if plain and self._executor is None:
                    self._load_plainly(request, self.stopwatch.timed(self._row_writer() or read))
                else:
                    self._load_carefully(request, read, self._executor)
            except IsAsync:
                self._become_async()
                continue
            except Exception:
                if seeder is None or not seeder.went_unseeded():
                    raise
            else:
                if seeder is None or not seeder.went_unseeded():
                    return

    def _become_async(self) -> None:
        self.close()
        self._needs_no_builder = False
        first = self._context.first_threads
        loops = self._context.event_loops or EventLoops()
        self._executor = AsyncExecutor(self._status, self._spec, first, loops)

    def _choose_rows(self, request: BatchRequest) -> None:
        open_batch = self._context.open_batch
        if request.part is None:
            # Under threads the copies into the batch run side by side, with workers or without.
            self._make_rows(len(request.keys), allocate_privately if self._executor else None)
        elif open_batch is not None and self._spec.collates_by_default:
            self._rows = PartWriter(len(request.keys), request.part, open_batch)

    def _load_plainly(self, request: BatchRequest, read: Read) -> None:
        """The hot loop."""
        status = self._status
        samples = self.samples
        rows = self._rows
        first = 0 if request.part is None else request.part.start
        keys = self.keys = request.keys[first : request.part.stop] if request.part else request.keys
        append = samples.append
        status[POSITION] = first
        status[PHASE] = Phase.SAMPLE
        for position, key in enumerate(keys, first):
            status[POSITION] = position
            if status[STOP]:
                raise Stopped
            try:
                append(read(key))
            except SAMPLE_ERRORS as error:
                raise blame_sample(error, self._spec, key)  # noqa: B904
            if rows is not None and not rows.add(samples, -1, position):
                rows = None
        if types.CoroutineType in map(type, samples):
            for sample in filter(inspect.iscoroutine, samples):
                sample.close()
            raise IsAsync

    def _load_carefully(
        self, request: BatchRequest, read: Read, executor: SampleExecutor | None
    ) -> None:
        """With seeds, an error policy, or several samples at once."""
        first = 0 if request.part is None else request.part.start
        builder = BatchBuilder(
            self._spec,
            self._context,
            request,
            read,
            self._rows,
            self.stopwatch.times,
            self._scope,
        )
        self._status[POSITION] = first
        self._status[PHASE] = Phase.SAMPLE
        if self._spec.threads != 1:
            self._seed_all(request, seeds.sample_number(request.offset + first))
        try:
            builder.run(executor)
        finally:
            self.dropped = builder.dropped()
        self.keys, self.samples = builder.loaded()

    def _identify(self, request: BatchRequest) -> tuple[int, ...]:
        phase = self._status[PHASE]
        if phase == Phase.COLLATE:
            return seeds.collate_number(request.offset), 0, request.seed
        return identify_sample(request, self._status[POSITION] if phase == Phase.SAMPLE else 0)
