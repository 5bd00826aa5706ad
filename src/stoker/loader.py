"""The drop-in DataLoader."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch.utils.data
from torch.utils.data import Dataset, IterDataPipe, MapDataPipe

from stoker import options
from stoker.fetching.job import ErrorPolicy, Job
from stoker.iteration import pinning
from stoker.iteration.iterator import Iterator
from stoker.iteration.record import Record
from stoker.iteration.settings import Settings
from stoker.stats import Stats
from stoker.workers.supervisor import Limits

_T_co = TypeVar("_T_co", covariant=True)
_Loader = TypeVar("_Loader", bound="DataLoader[Any]")


class DataLoader(torch.utils.data.DataLoader[_T_co]):
    """torch's DataLoader: the same arguments and the same batches, sooner, with no silent hang.

    Args:
        on_error: What becomes of a sample that raises, crashes or times out: "raise", "skip", or
            "replace" it with another.
        max_errors: Samples that may be skipped or replaced in an epoch before it raises.
        max_restarts: Workers that may be replaced in an epoch, not counting those lost to samples
            that `on_error` drops.
        stall_warning: Seconds without progress before a report.
        memory_limit: Bytes of batches in flight. None: half of the memory that is free.
    """

    def __init__(
        self,
        dataset: Dataset[_T_co],
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[list[Any]] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: torch.Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        on_error: ErrorPolicy = "raise",
        max_errors: int = 100,
        max_restarts: int = 3,
        stall_warning: float = 30.0,
        memory_limit: int | None = None,
    ) -> None:
        self.on_error = on_error
        self.max_errors = max_errors
        self.max_restarts = max_restarts
        self.stall_warning = stall_warning
        self.memory_limit = memory_limit
        self._record = Record()
        super().__init__(
            dataset,
            batch_size,
            shuffle,
            sampler,
            batch_sampler,
            num_workers,
            collate_fn,
            pin_memory,
            drop_last,
            timeout,
            worker_init_fn,
            multiprocessing_context,
            generator,
            prefetch_factor=prefetch_factor,
            persistent_workers=persistent_workers,
            pin_memory_device=pin_memory_device,
        )
        self.in_order = in_order  # set here, as torch 2.4 and 2.5 lack the argument

    def __setattr__(self, name: str, value: Any) -> None:
        options.check(name, value)
        super().__setattr__(name, value)

    def _get_iterator(self) -> Any:
        if isinstance(self.dataset, IterDataPipe | MapDataPipe):
            return super()._get_iterator()  # which seeds and shards their graphs
        if self.num_workers == 0:
            if self.timeout != 0:
                raise AssertionError("timeout needs num_workers > 0")
        else:
            self.check_worker_number_rationality()
            if not self.prefetch_factor:
                raise AssertionError("prefetch_factor must be greater than 0 with workers")
        iterator = Iterator(self, self._settings(), self._record)
        self._record.iterators.add(iterator)
        return iterator

    def _settings(self) -> Settings:
        batched = self.batch_sampler is not None
        job = Job(
            dataset=self.dataset,
            collate_fn=self.collate_fn,
            worker_init_fn=self.worker_init_fn,
            batched=batched,
            drop_last=self.drop_last,
            on_error=self.on_error,
            max_errors=self.max_errors,
        )
        return Settings(
            job=job,
            sampler=self._index_sampler,
            generator=self.generator,
            workers=self.num_workers,
            prefetch=self.prefetch_factor or 0,
            persistent=self.persistent_workers and self.num_workers > 0,
            in_order=self.in_order,
            context=self.multiprocessing_context,
            pin=pinning.will_pin(self.pin_memory, self.pin_memory_device),
            memory_limit=None if self.memory_limit is None else int(self.memory_limit),
            limits=Limits(self.timeout, self.stall_warning, self.max_restarts),
        )

    def stats(self) -> Stats:
        """A snapshot of what this loader has done."""
        record = self._record
        return Stats(
            batches=record.batches,
            restarts=record.restarts,
            errors=list(record.errors.values()),
            workers=record.workers,
            start_method=record.start_method,
        )

    def close(self) -> None:
        """Stop the workers and free the buffers. Batches stay valid, and iter() starts anew."""
        for iterator in list(self._record.iterators):
            iterator._shutdown_workers()
        self._iterator = None
        self._record.free_slabs()

    def __enter__(self: _Loader) -> _Loader:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
