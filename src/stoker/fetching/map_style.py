"""Fetches from a dataset that is read by key."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from stoker.errors import name_samples
from stoker.fetching import tensor_dataset
from stoker.fetching.fetcher import SAMPLE_ERRORS, Fetcher
from stoker.fetching.job import Dropped, Order
from stoker.fetching.progress import PHASE, POSITION, STOP, Phase, Stopped

Read = Callable[[Any], Any]


def reads_whole_batches(dataset: Any) -> bool:
    """Whether there is a real __getitems__. Subset's only loops, unless what it wraps has one."""
    while tensor_dataset.is_plain_subset(dataset):
        dataset = dataset.dataset
    return bool(getattr(dataset, "__getitems__", None))


class MapFetcher(Fetcher):
    def start_epoch(self) -> None:
        self._by_tensor = tensor_dataset.applies_to(self._job)
        self._by_batch = self._job.batched and reads_whole_batches(self._job.dataset)

    def fetch(self, order: Order) -> Any:
        self.keys = order.keys
        if self._by_tensor and not order.condemned:
            self._cells[PHASE] = Phase.GETITEMS
            batch = tensor_dataset.read_batch(self._job.dataset, order.keys, self._allocate)
            if batch is not None:
                return batch
        if self._by_batch:
            self._load_together(order)
        else:
            self._make_rows(len(order.keys))
            self._load_each(order, self._sample_reader())
        return self._collate()

    def _sample_reader(self) -> Read:
        dataset = self._job.dataset
        if self._job.batched and tensor_dataset.is_plain_subset(dataset):
            # Subset.__getitem__ reads a list key differently from Subset.__getitems__.
            return lambda key: dataset.__getitems__([key])[0]
        read: Any = getattr(type(dataset), "__getitem__", None)
        return read.__get__(dataset) if hasattr(read, "__get__") else lambda key: dataset[key]

    def _load_together(self, order: Order) -> None:
        read_all = self._job.dataset.__getitems__
        if not (order.one_by_one or order.condemned):
            self._cells[PHASE] = Phase.GETITEMS
            try:
                self.samples = read_all(order.keys)
                return
            except SAMPLE_ERRORS as error:
                note = f"Raised by __getitems__ on {name_samples(order.keys)}."
                blamed = self._blame(error, "The dataset", note)
                if self._job.on_error == "raise":
                    raise blamed  # noqa: B904
        # Only reading alone shows which keys are bad. The good ones are then read together.
        self._load_each(order, lambda key: read_all([key]))
        self._cells[PHASE] = Phase.GETITEMS
        self.samples = read_all(self.keys)

    def _load_each(self, order: Order, read: Read) -> None:
        if self._job.on_error != "raise":
            self._load_tolerantly(order, read)
            return
        cells, samples, rows = self._cells, self.samples, self._rows
        cells[POSITION], cells[PHASE] = 0, Phase.SAMPLE
        for position, key in enumerate(order.keys):
            cells[POSITION] = position
            if cells[STOP]:
                raise Stopped
            try:
                samples.append(read(key))
            except SAMPLE_ERRORS as error:
                self._drop(key, error)
            if rows is not None and not rows.absorb(samples, position):
                rows = None

    def _load_tolerantly(self, order: Order, read: Read) -> None:
        self._loaded_keys: list[Any] = []
        self.keys = self._loaded_keys
        spare = len(order.keys)
        for position in range(len(order.keys)):
            loaded = self._attempt(order, position, read)
            last_chance = position == len(order.keys) - 1 and not self.samples
            while not loaded and (self._job.on_error == "replace" or last_chance):
                loaded = self._attempt(order, spare, read)
                spare += 1

    def _attempt(self, order: Order, position: int, read: Read) -> bool:
        cells, key = self._cells, order.key_at(position)
        cells[POSITION], cells[PHASE] = position, Phase.SAMPLE
        if cells[STOP]:
            raise Stopped
        if position in order.condemned:
            self.dropped.append(Dropped(key, order.condemned[position]))
            return False
        try:
            self.samples.append(read(key))
        except SAMPLE_ERRORS as error:
            self._drop(key, error)
            return False
        self._loaded_keys.append(key)
        if self._rows is not None:
            self._rows.absorb(self.samples, len(self.samples) - 1)
        return True
