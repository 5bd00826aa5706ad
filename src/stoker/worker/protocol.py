"""Everything that travels on a worker's channel."""

from __future__ import annotations

from typing import Any, NamedTuple

from stoker.cache.counts import CacheCounts
from stoker.fetch.failure import Failure
from stoker.fetch.iterable import StreamStep
from stoker.fetch.spec import Dropped
from stoker.fetch.timing import Timing
from stoker.images import ImageCounts
from stoker.inspect.containers import Container
from stoker.safety.monitor import WorkerReport
from stoker.transport.packing import Packed
from stoker.transport.slab import SlabId

# To the worker.


class Load(NamedTuple):
    """A task. Each is answered by exactly one Result, in order."""

    task: int
    request: Packed  # unpacked apart, so that a bad key fails only its own batch
    allowance: int
    shared: Grant | None  # the slab of a batch that several workers fill


class NewEpoch(NamedTuple):
    """The call to iterate an IterableDataset again."""


class Grant(NamedTuple):
    """A free slab for an upcoming batch. Its file comes along the first time."""

    slab: SlabId
    reserved: int


class Forget(NamedTuple):
    """A slab to close, as the training process has dropped it."""

    slab: SlabId


class Allow(NamedTuple):
    """The answer to Need."""

    size: int


# From the worker.


class Need(NamedTuple):
    """The batch outgrows its allowance. The worker waits for Allow."""

    size: int


class Created(NamedTuple):
    """A slab that the worker made, as none was granted in time. Its file comes along."""

    slab: SlabId


class SlabUse(NamedTuple):
    """The slab that a result's large fields lie in."""

    slab: SlabId
    reserved: int
    reusable: bool


class Result(NamedTuple):
    """The answer to a Load."""

    task: int
    outcome: Packed | Failure | None  # None: the stream has ended, or a part cannot be sent
    slab: SlabUse | None
    dropped: list[Dropped]
    stream: StreamStep | None
    rng_states: dict[str, Any]  # of the generators that moved
    report: WorkerReport | None
    seconds: float = 0.0
    cpu_seconds: float = 0.0
    timing: Timing = Timing()
    queued_seconds: float = 0.0  # waiting for a core; measured only while "auto" scales
    image_counts: ImageCounts | None = None
    cache_counts: CacheCounts | None = None
    containers: list[Container] | None = None  # if they were asked for
    failed_to_start: bool = False  # before worker_init_fn, so that no task can be loaded
