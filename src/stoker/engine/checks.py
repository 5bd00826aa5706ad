"""Warnings for what is legal, but almost always a mistake, and the limit on dropped samples."""

from __future__ import annotations

import threading
from collections.abc import Sequence

from torch.utils.data import DistributedSampler

from stoker.checkpoint.sampler_state import SamplerInfo
from stoker.engine.index_stream import IndexStream
from stoker.engine.loader_state import LoaderState, Warnings
from stoker.errors import Kind, show
from stoker.fetch.spec import Dropped, FetchSpec
from stoker.inspect.length import known_length
from stoker.samplers import ranks
from stoker.samplers.base import RankSampler
from stoker.scheduling.request import BatchRequest

STATE_WITHOUT_POSITION: tuple[Kind, str] = (
    "checkpoint",
    "The iterable dataset's state_dict() is the same after one more batch as it was in the "
    "checkpoint, so it does not hold the dataset's exact position, and samples from before the "
    "checkpoint are probably being repeated. Add the position to its state.",
)


class ErrorCounter:
    """The count of samples that on_error has dropped in one epoch, which max_errors limits."""

    def __init__(self, spec: FetchSpec, state: LoaderState, indices: IndexStream) -> None:
        self._spec = spec
        self._state = state
        self._indices = indices
        self._count = 0
        self._pass = 0
        self._has_warned = False

    def count(self, dropped: Sequence[Dropped], request: BatchRequest | None) -> None:
        spec = self._spec
        if request is not None and (now := self._indices.pass_number(request)) > self._pass:
            self._pass = now
            self._count = 0
        for key, failure in dropped:
            self._count += 1
            self._state.metrics.dropped(key)
            if self._count > spec.max_errors:
                raise failure.prefixed(
                    f"Sample {show(key)} is one more than "
                    f"max_errors={spec.max_errors} allows in an epoch. "
                    "loader.stats().errors lists them.\n"
                ).rebuild()
            if not self._has_warned:
                self._has_warned = True
                done = "skipped" if spec.on_error == "skip" else "replaced"
                self._state.warnings.warn(
                    "error",
                    f"Sample {show(key)} was {done}: {failure.description}\n"
                    f"Others in this epoch are {done} without a warning, up to "
                    f"max_errors={spec.max_errors}. "
                    "loader.stats().errors lists them.",
                )


def check_length(
    spec: FetchSpec, consumed: list[int], length_told: int | None, warnings: Warnings
) -> None:
    if message := short_of_length(spec, sum(consumed), length_told):
        warnings.warn_once("short", message)


def short_of_length(spec: FetchSpec, consumed: int, length_told: int | None) -> str:
    """`consumed` includes the samples that drop_last left out."""
    length = known_length(spec.dataset, length_told)
    if length is None or not spec.audit or hasattr(type(spec.dataset), "load_state_dict"):
        return ""  # one that can resume by itself may rightly give only the rest
    count = ranks.current().total
    # len() may count the samples of all ranks, whose shards are seldom even.
    expected = length if count == 1 else length // count * 3 // 4
    gives_batches = not spec.batched and consumed <= (length + 1) // 2
    if consumed >= expected or gives_batches:
        return ""
    return (
        f"The iterable dataset ended after {consumed} samples, but its len() is {length}. Either "
        "__len__ is wrong, or samples are dropped: check that the split between workers "
        "covers the remainder, and that nothing ends the iteration early."
    )


def check_shuffle(sampler: SamplerInfo, indices: IndexStream, state: LoaderState) -> object:
    """At an epoch's first batch, by when a wrapper has made its own call of set_epoch.

    Returns what to remember if this epoch runs to its end. A peek proves nothing.
    """
    splitting = (one for one in reversed(sampler.chain) if isinstance(one, DistributedSampler))
    found = next(splitting, None)
    if isinstance(found, RankSampler):  # it moves on by itself
        return None
    shuffle, seed, epoch = (getattr(found, name, None) for name in ("shuffle", "seed", "epoch"))
    if not shuffle or epoch is None:
        return None
    this_shuffle = seed, epoch, indices.first_digest
    if this_shuffle == state.last_shuffle:
        state.warnings.warn_once(
            "set_epoch",
            f"The DistributedSampler is still at epoch {epoch}, so it repeats the last "
            "epoch's order. Call sampler.set_epoch(epoch) before each epoch.",
        )
    return this_shuffle


def check_split(sampler: SamplerInfo, warnings: Warnings) -> None:
    """In a job of several ranks. A sampler that a framework splits is wrapped, and not checked."""
    if sampler.can_reshard and sampler.core._assumed_alone:
        warnings.warn_once(
            "unsplit",
            "The reader's sampler was built before torch.distributed was initialised, so every "
            "rank gets all the records. Build it afterwards, or give it num_replicas and rank. If "
            "each rank should get them all, pass num_replicas=1.",
        )


def check_seeding_thread(state: LoaderState) -> None:
    if threading.get_ident() != state.home_thread:
        state.warnings.warn_once(
            "seeding",
            'schedule="sample" without workers seeds the global generators for each sample, and '
            "this loader is read on another thread than the one that built it. Random draws that "
            "other threads make meanwhile, as for dropout, may repeat. Pass num_workers=1 or more.",
        )


def warn_of_state_without_position(warnings: Warnings) -> None:
    warnings.warn_once(*STATE_WITHOUT_POSITION)


def warn_of_other_order(warnings: Warnings) -> None:
    warnings.warn_once(
        "order",
        "The sampler does not give the order that it gave before the checkpoint, so samples of "
        "this epoch may be lost or repeated. Give it the same seed, or state_dict() and "
        "load_state_dict(state) methods that save and restore its order and position.",
    )
