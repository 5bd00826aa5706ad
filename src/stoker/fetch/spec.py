"""What is to be loaded, and what became of one batch."""

from __future__ import annotations

import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from torch.utils.data import IterableDataset, default_collate

if TYPE_CHECKING:  # importing stoker reaches this file, and must stay cheap
    from stoker.fetch.failure import Failure
    from stoker.transport.packing import Packed

ErrorPolicy = Literal["raise", "skip", "replace"]
Executor = Literal["local", "ray"]
Threads = int | Literal["auto"]
WorkerHook = Callable[[int | None, memoryview], object]


@dataclass(frozen=True)
class FetchSpec:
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

    @property
    def is_iterable(self) -> bool:
        return isinstance(self.dataset, IterableDataset)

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


class BatchRequest(NamedTuple):
    """One batch to load, or a part of one.

    A position counts through the keys. Each further round of that length stands for another
    attempt to fill the same places, with spare keys.
    """

    keys: Sequence[Any]  # without batching, the one key
    place: int  # of its first sample in the epoch
    seed: int  # the epoch's, with the rank in it
    number: int = 0  # of the batch in the sampler's pass
    spares: Sequence[Any] = ()  # keys that may stand in for bad samples
    skip_positions: Mapping[int, Failure] | None = None  # positions that kill a worker
    one_by_one: bool = False  # look for the sample that kills a worker
    part: range | None = None  # load these positions, and leave the collating to another
    gathered: Sequence[Packed] = ()  # parts to collate

    def key_at(self, position: int) -> Any:
        if position < len(self.keys):
            return self.keys[position]
        draw = random.Random(f"{self.seed}/{self.place}/{position}")
        return self.spares[draw.randrange(len(self.spares))]


class Dropped(NamedTuple):
    key: Any
    failure: Failure


class EndOfStream(Exception):
    """An iterable dataset has no further batch."""


def length_of(dataset: Any) -> int | None:
    try:
        return len(dataset)
    except Exception:
        return None
