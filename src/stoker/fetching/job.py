"""What is to be loaded, and what became of one batch."""

from __future__ import annotations

import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from torch.utils.data import IterableDataset

from stoker.failure import Failure

ErrorPolicy = Literal["raise", "skip", "replace"]


@dataclass(frozen=True)
class Job:
    dataset: Any
    collate_fn: Callable[[Any], Any]
    worker_init_fn: Callable[[int], None] | None
    batched: bool
    drop_last: bool
    on_error: ErrorPolicy
    max_errors: int

    @property
    def is_stream(self) -> bool:
        return isinstance(self.dataset, IterableDataset)


class Spares(NamedTuple):
    """Keys that may stand in for bad samples: the n-th is the same wherever it is drawn."""

    keys: Sequence[Any]
    seed: int

    def draw(self, number: int) -> Any:
        return self.keys[random.Random(f"{self.seed}/{number}").randrange(len(self.keys))]


@dataclass
class Order:
    """One batch to load. A position counts through the keys, and then on through the spares."""

    keys: Sequence[Any]  # without batching, the one key
    spares: Spares | None = None
    condemned: Mapping[int, Failure] = field(default_factory=dict)  # positions that kill a worker
    one_by_one: bool = False  # look for the key that makes __getitems__ kill a worker

    def key_at(self, position: int) -> Any:
        if position < len(self.keys) or self.spares is None:
            return self.keys[position]
        return self.spares.draw(position - len(self.keys))


class Dropped(NamedTuple):
    key: Any
    failure: Failure


class EndOfStream(Exception):
    """An iterable dataset has no further batch."""
