"""What is to be loaded, and what became of one batch."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from torch.utils.data import IterableDataset, default_collate

from stoker.scheduling.request import BatchRequest

if TYPE_CHECKING:  # importing stoker reaches this file, and must stay cheap
    from stoker.cache.host import CacheSpec
    from stoker.fetch.failure import Failure

ErrorPolicy = Literal["raise", "skip", "replace"]
Executor = Literal["local", "ray"]
Threads = int | Literal["auto"]
WorkerHook = Callable[[int | None, memoryview], object]


@dataclass(frozen=True)
class FetchSpec:
    """The part of a loader's configuration that is sent to its workers."""

    dataset: Any
    collate_fn: Callable[[Any], Any]
    worker_init_fn: Callable[[int], None] | None
    batched: bool
    drop_last: bool
    on_error: ErrorPolicy
    max_errors: int
    by_sample: bool = False  # schedule="sample"
    threads: Threads = 1
    cores: float = 1.0  # what one fetcher may count on
    has_peers: bool = False  # other ranks, which must get as many batches
    executor: Executor = "local"
    worker_hook: WorkerHook | None = None
    audit: bool = True
    fast_images: bool = True
    cache: CacheSpec | None = None
    is_iterable: bool = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "is_iterable", isinstance(self.dataset, IterableDataset))

    @property
    def caps_native_threads(self) -> bool:
        return self.by_sample or self.threads != 1

    @property
    def collates_by_default(self) -> bool:
        return self.batched and self.collate_fn is default_collate

    def key_finder(self, request: BatchRequest) -> Callable[[int], Any]:
        """From a position to its sample's key. A stream's positions are its keys."""
        return int if self.is_iterable else request.key_at


class ListedKeys(list[Any]):
    """The keys of a batch whose own indexing may not go by position, such as a pandas Series."""

    as_given: Any


class Dropped(NamedTuple):
    """A sample that on_error skipped or replaced."""

    key: Any
    failure: Failure


class EndOfStream(Exception):
    """An iterable dataset has no further batch."""


def length_of(dataset: Any) -> int | None:
    try:
        return len(dataset)
    except Exception:
        return None
