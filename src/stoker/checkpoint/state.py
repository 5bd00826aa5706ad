"""What a checkpoint holds. `format_v1` has the keys that it is stored under."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from stoker.samplers.resharding import ShardPlan
from stoker.worker.state import WorkerState

RngStates = dict[str, Any]  # by the generator's name
SamplerAttribute = tuple[int, str]  # its owner's depth, counted from the innermost, and its name


@dataclass
class LoaderSignature:
    """The settings of the loader that saved a checkpoint, as far as they decide its batches."""

    is_iterable: bool
    length: int | None
    subset: int | None  # a digest of its indices
    sampler: str
    sampler_length: int | None
    batch_size: int | None
    drop_last: bool
    by_sample: bool
    workers: int  # as asked for
    rank: int
    ranks: int


@dataclass
class SamplerStartState:
    """The sampler and its wrappers before a pass."""

    counters: dict[SamplerAttribute, int]  # epochs, and other integers that have changed
    state_dicts: dict[int, list[Any]]
    rng_states: RngStates
    shuffled_lists: dict[SamplerAttribute, Any]  # that it shuffles in place


@dataclass
class SamplerPosition:
    """The sampler within a pass. Batches are numbered from 0, in its order."""

    first_rng_states: RngStates | None = None  # before the first batch was pulled
    first_digest: int | None = None  # of that batch's keys
    pulled: int = 0
    requested: int = 0  # to be loaded; the rest were only looked at
    ended: bool = False
    next_offset: int = 0
    # Requested and not delivered: each batch's offset, and its keys unless they can be replayed.
    pending: dict[int, tuple[int, Any]] = field(default_factory=dict)
    # A count of batches, then the state_dicts of the sampler and its iterator after that many.
    snapshot: tuple[int, list[Any], list[Any]] | None = None
    shard_plan: ShardPlan | None = None  # for one of stoker's samplers

    @property
    def first_pending(self) -> int:
        """The number of the oldest batch that the loop has yet to get."""
        return min(self.pending, default=self.requested)


@dataclass
class Checkpoint:
    """A loader's position after the last batch that its loop received."""

    signature: LoaderSignature
    epoch: int  # counts every iter(), as seeds do
    batches: int
    sampler_start: SamplerStartState
    mid_epoch: SamplerPosition | None  # None: between epochs
    base_seed: int | None
    rng_states: RngStates
    initial_seeds: dict[str, int]  # tell whether another rank's generators were seeded alike
    dataset_generators: dict[str, Any]
    workers: int  # that loaded; 0 for the training process
    worker_states: list[WorkerState]
    next_worker: int  # whose batch is next
    had_last_batch: bool = False  # as far as lengths tell, though the pass has not met its end
    is_repeating: bool = False  # the streams are in a later pass, under uneven_ranks="repeat"
    peeks: int = 0  # of the epochs counted, those that were only a look at one batch
    unsaved: list[str] = field(default_factory=list)  # the sampler's iterators that are not in here
