"""Fetches from a dataset that is read by key."""

from __future__ import annotations

import contextlib
import functools
import inspect
import operator
import types
from typing import Any

from torch.utils.data import StackDataset

from stoker import native_pools
from stoker.errors import name_samples
from stoker.fetching import tensor_dataset
from stoker.fetching.fetcher import SAMPLE_ERRORS, Fetcher, Setting, blame, blame_sample
from stoker.fetching.filling import Filling, IsAsync, Read
from stoker.fetching.job import Job, ListedKeys, Order
from stoker.fetching.lanes import Lanes, TaskLanes, ThreadLanes
from stoker.fetching.parts import Part, PartWriter
from stoker.fetching.progress import PHASE, POSITION, STOP, Phase, Stopped
from stoker.fetching.rows import Rows, allocate_privately
from stoker.fetching.seeding import identify_sample
from stoker.scheduling import seeds
from stoker.transport import packing


def reads_whole_batches(job: Job) -> bool:
    """Whether there is a real __getitems__. Subset's only loops, unless what it wraps has one."""
    return job.batched and _has_getitems(job.dataset, through_stacks=job.threads != 1)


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


class MapFetcher(Fetcher):
    def __init__(self, job: Job, setting: Setting) -> None:
        super().__init__(job, setting)
        self._lanes: Lanes | None = None
        if job.threads != 1:
            self._lanes = ThreadLanes(
                self._cells, job, setting.first_threads, setting.prepare_thread
            )

    def start_epoch(self) -> None:
        self._by_tensor = tensor_dataset.applies_to(self._job)
        self._by_batch = reads_whole_batches(self._job)
        self._read = self._sample_reader()
        # Asked of the type, since a wrapper may forward attributes but change the samples.
        self._offer = inspect.getattr_static(type(self._job.dataset), "_stoker_read_into", None)

    @property
    def threads(self) -> int:
        return 1 if self._lanes is None else self._lanes.count

    def close(self) -> None:
        if self._lanes is not None:
            self._lanes.close()

    def suspended_frames(self, position: int) -> list[Any]:
        lanes = self._lanes
        return lanes.suspended_frames(position) if isinstance(lanes, TaskLanes) else []

    def fetch(self, order: Order) -> Any:
        self.keys = order.keys
        if self._by_tensor and not order.condemned:
            self._cells[PHASE] = Phase.GETITEMS
            batch = tensor_dataset.read_batch(self._job.dataset, order.keys, self._setting.allocate)
            if batch is not None:
                return batch
        return super().fetch(order)

    def _fetch(self, order: Order) -> Any:
        if order.gathered:
            parts: list[Part] = [packing.unpack(packed) for packed in order.gathered]
            self.keys = [key for part in parts for key in part.keys]
            self.samples = [sample for part in parts for sample in part.samples]
            return self._collate(order)
        with self._native_cap():
            if self._by_batch:
                self._load_together(order)
            else:
                self._load_each(order)
            if order.part is None and not self._job.collates_by_default:
                return self._collate(order)
        if order.part is None:  # stacking is exact, so it may use every core
            return self._collate(order)
        writer = self._rows if isinstance(self._rows, PartWriter) else None
        return Part(self.keys, self.samples, None if writer is None else writer.columns)

    def _native_cap(self) -> contextlib.AbstractContextManager[None]:
        job = self._job
        if self._setting.in_worker or not job.caps_native_threads:
            return contextlib.nullcontext()
        return native_pools.single_threaded(opencv=job.threads != 1)

    def _sample_reader(self) -> Read:
        dataset = self._job.dataset
        if self._job.batched and tensor_dataset.is_plain_subset(dataset):
            # Subset.__getitem__ reads a list key differently from Subset.__getitems__.
            return lambda key: dataset.__getitems__([key])[0]
        read = inspect.getattr_static(type(dataset), "__getitem__", None)
        if isinstance(read, types.FunctionType):  # quicker to call than through the operator
            return types.MethodType(read, dataset)
        return functools.partial(operator.getitem, dataset)

    def _row_writer(self) -> Read | None:
        if self._offer is None or not isinstance(self._rows, Rows):
            return None
        read_into = self._offer(self._job.dataset)
        return None if read_into is None else self._rows.filled_by(read_into)

    def _load_together(self, order: Order) -> None:
        read_all = self._job.dataset.__getitems__

        def load() -> None:
            self._seed_all(order, seeds.sample_slot(order.place))
            self._cells[PHASE] = Phase.GETITEMS
            keys = self.keys
            self.samples = read_all(keys.as_given if isinstance(keys, ListedKeys) else keys)

        if not (order.one_by_one or order.condemned):
            try:
                return load()
            except SAMPLE_ERRORS as error:
                note = f"Raised by __getitems__ on {name_samples(order.keys)}."
                blamed = blame(error, "The dataset", note)
                if self._job.on_error == "raise":
                    raise blamed  # noqa: B904
        # Only reading alone shows which keys are bad. The good ones are then read together.
        self._load_carefully(order, lambda key: read_all([key]), None)
        load()

    def _load_each(self, order: Order) -> None:
        seeder, read = self._setting.seeder, self._read
        while True:
            self.samples, self.dropped = [], []
            self._renew_rng(order)
            self._choose_rows(order)
            if seeder is not None:
                seeder.begin_run()
            try:
                plain = self._job.on_error == "raise" and (seeder is None or seeder.is_idle)
                if plain and self._lanes is None:
                    self._load_plainly(order, self.stopwatch.timed(self._row_writer() or read))
                else:
                    self._load_carefully(order, read, self._lanes)
            except IsAsync:
                self.close()
                first, loops = self._setting.first_threads, self._setting.event_loops
                self._lanes = TaskLanes(self._cells, self._job, first, loops)
                continue
            except Exception:
                if seeder is None or not seeder.went_unseeded():
                    raise
            else:
                if seeder is None or not seeder.went_unseeded():
                    return

    def _choose_rows(self, order: Order) -> None:
        open_batch = self._setting.open_batch
        if order.part is None:
            # Under threads the copies into the batch run side by side, with workers or without.
            self._make_rows(len(order.keys), allocate_privately if self._lanes else None)
        elif open_batch is not None and self._job.collates_by_default:
            self._rows = PartWriter(len(order.keys), order.part, open_batch)

    def _load_plainly(self, order: Order, read: Read) -> None:
        """The hot loop."""
        cells, samples, rows = self._cells, self.samples, self._rows
        first = 0 if order.part is None else order.part.start
        keys = self.keys = order.keys[first : order.part.stop] if order.part else order.keys
        append = samples.append
        cells[POSITION], cells[PHASE] = first, Phase.SAMPLE
        for position, key in enumerate(keys, first):
            cells[POSITION] = position
            if cells[STOP]:
                raise Stopped
            try:
                append(read(key))
            except SAMPLE_ERRORS as error:
                raise blame_sample(error, self._job, key)  # noqa: B904
            if rows is not None and not rows.absorb(samples, -1, position):
                rows = None
        if types.CoroutineType in map(type, samples):
            for sample in filter(inspect.iscoroutine, samples):
                sample.close()
            raise IsAsync

    def _load_carefully(self, order: Order, read: Read, lanes: Lanes | None) -> None:
        """With seeds, an error policy, or several samples at once."""
        first = 0 if order.part is None else order.part.start
        filling = Filling(self._job, self._setting, order, read, self._rows, self.stopwatch.times)
        self._cells[POSITION], self._cells[PHASE] = first, Phase.SAMPLE
        if self._job.threads != 1:
            self._seed_all(order, seeds.sample_slot(order.place + first))
        try:
            filling.run(lanes)
        finally:
            self.dropped = filling.dropped()
        self.keys, self.samples = filling.loaded()

    def _identify(self, order: Order) -> tuple[int, ...]:
        phase = self._cells[PHASE]
        if phase == Phase.COLLATE:
            return seeds.collate_slot(order.place), 0, order.seed
        return identify_sample(order, self._cells[POSITION] if phase == Phase.SAMPLE else 0)
