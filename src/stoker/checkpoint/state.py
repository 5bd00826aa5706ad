"""What a checkpoint holds. The names of these fields are the format: see docs/resume.md."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from stoker.samplers.resharding import RankShard

RngStates = dict[str, Any]  # by name, the state of a generator


@dataclass
class LoaderSignature:
    """The loader that saved it."""

    is_stream: bool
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
class Deal:
    """An epoch of one of stoker's samplers."""

    seed: int
    epoch: int
    offset: int  # in each rank's order, if the sampler itself was resumed
    ranks: int  # that began the epoch
    settings: dict[str, int]
    hands: list[RankShard] | None = None  # each rank's, once the epoch has been dealt anew


@dataclass
class SamplerStartState:
    """The sampler before a pass. Its wrappers count from the innermost."""

    epochs: dict[tuple[int, str], int]  # and other counters that have moved
    states: dict[int, list[Any]]
    draws: RngStates
    orders: dict[tuple[int, str], Any]  # lists that it shuffles in place


@dataclass
class SamplerPosition:
    """The sampler within a pass. Batches are numbered from 0, in its order."""

    first_draws: RngStates | None = None  # before the first batch was pulled
    first_keys: int | None = None  # a digest of that batch
    pulled: int = 0
    given: int = 0  # to be loaded; the rest were only looked at
    ended: bool = False
    next_place: int = 0
    pending: dict[int, tuple[int, Any]] = field(default_factory=dict)  # place, and keys or None
    anchor: tuple[int, list[Any], list[Any]] | None = None  # batches given, and a Snapshot
    deal: Deal | None = None


@dataclass
class Loading:
    """One worker, or the training process, as of its last batch that was delivered."""

    draws: RngStates = field(default_factory=dict)
    late_generators: dict[str, Any] = field(default_factory=dict)
    drawn: int = 0  # samples, from its stream
    batches: int = 0  # made of those
    snapshot: tuple[list[Any], list[Any]] | None = None
    snapshot_drawn: int | None = None  # None: it is from an earlier epoch
    snapshot_ended: bool = False
    snapshot_runs_out: bool = False  # that epoch went on to the stream's end
    snapshot_shufflers: RngStates = field(default_factory=dict)
    snapshot_draws: RngStates = field(default_factory=dict)  # or those at the epoch's start


@dataclass
class State:
    shape: LoaderSignature
    epoch: int
    batches: int
    opening: SamplerStartState
    within: SamplerPosition | None  # None: between epochs
    base_seed: int | None
    draws: RngStates
    origins: dict[str, int]  # tell whether another rank's generators were seeded alike
    dataset_generators: dict[str, Any]
    workers: int  # that loaded; 0 for the training process
    loadings: list[Loading]
    turn: int  # the worker whose batch is next
    had_the_last: bool = False  # as far as lengths tell, though the pass has not met its end
