"""The drop-in DataLoader."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, Literal, TypeVar

import torch.utils.data
from torch.utils.data import Dataset, IterableDataset, IterDataPipe, MapDataPipe

from stoker import options
from stoker.fetching.job import ErrorPolicy, Job, Threads
from stoker.iteration import staging
from stoker.iteration.iterator import Iterator
from stoker.iteration.record import Record
from stoker.iteration.settings import Settings
from stoker.stats import Stats
from stoker.system import cores
from stoker.workers.supervisor import Limits

_T_co = TypeVar("_T_co", covariant=True)
_Loader = TypeVar("_Loader", bound="DataLoader[Any]")


class DataLoader(torch.utils.data.DataLoader[_T_co]):
    """torch's DataLoader: the same arguments and the same batches, sooner, with no silent hang.

    Args:
        num_workers: Also "auto": start from the cores available, and grow or shrink as needed.
        schedule: "batch" assigns and seeds as torch does. "sample" splits batches between workers
            and seeds each sample by itself, so results are the same for any number of workers.
            None: "sample" for a map-style dataset with num_workers="auto", otherwise "batch".
        threads: Samples loaded at once in each worker, or "auto". The dataset must be thread-safe,
            and only `stoker.rng()` stays reproducible.
        device: Deliver batches there, the copy overlapped with the step before.
        batch_transform: Called on each batch in the training process, after that copy.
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
        num_workers: int | Literal["auto"] = 0,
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
        schedule: Literal["batch", "sample"] | None = None,
        threads: Threads = 1,
        device: torch.device | str | int | None = None,
        batch_transform: Callable[[Any], Any] | None = None,
        on_error: ErrorPolicy = "raise",
        max_errors: int = 100,
        max_restarts: int = 3,
        stall_warning: float = 30.0,
        memory_limit: int | None = None,
    ) -> None:
        self.schedule = schedule
        self.threads = threads
        self.device = device
        self.batch_transform = batch_transform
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
            options.resolve("num_workers", num_workers),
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
        self._check_dataset_kind()

    def _check_dataset_kind(self) -> None:
        if isinstance(self.dataset, IterDataPipe | MapDataPipe):
            ignored = self.device, self.batch_transform, self.memory_limit
            if any(ignored) or (self.on_error, self.threads) != ("raise", 1) or self.schedule:
                raise ValueError(
                    "A DataPipe is loaded by torch's own iterator, which knows none of schedule, "
                    "threads, device, batch_transform, on_error and memory_limit."
                )
        if isinstance(self.dataset, IterableDataset):
            for name, allowed in (("schedule", (None, "batch")), ("threads", (1, "auto"))):
                if (value := getattr(self, name)) not in allowed:
                    raise ValueError(
                        f"{name}={value!r} needs a map-style dataset: an iterable one gives its "
                        f"samples only one after another. Leave {name} out, or add __getitem__ "
                        "and __len__ to a plain Dataset."
                    )

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, options.resolve(name, value))

    def _get_iterator(self) -> Any:
        self._check_dataset_kind()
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
        batched, is_stream = (
            self.batch_sampler is not None,
            isinstance(self.dataset, IterableDataset),
        )
        auto_workers = isinstance(self.num_workers, options.AutoWorkers)
        by_sample = self.schedule == "sample" or (auto_workers and not (self.schedule or is_stream))
        threads = 1 if is_stream else self.threads
        pin = staging.will_pin(self.pin_memory, self.pin_memory_device)
        job = Job(
            dataset=self.dataset,
            collate_fn=self.collate_fn,
            worker_init_fn=self.worker_init_fn,
            batched=batched,
            drop_last=self.drop_last,
            on_error=self.on_error,
            max_errors=self.max_errors,
            by_sample=by_sample,
            threads=threads,
            cores=cores.available() / max(1, self.num_workers) if threads == "auto" else 1,
        )
        return Settings(
            job=job,
            sampler=self._index_sampler,
            generator=self.generator,
            workers=int(self.num_workers),
            auto_workers=auto_workers and by_sample,
            prefetch=self.prefetch_factor or 0,
            persistent=self.persistent_workers and self.num_workers > 0,
            in_order=self.in_order,
            context=self.multiprocessing_context,
            stage=staging.stage_for(options.resolve("device", self.device), pin=pin),
            batch_transform=self.batch_transform,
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
