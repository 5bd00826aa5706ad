"""Warnings for what is legal, but almost always a mistake. Each is given once per loader."""

from __future__ import annotations

import os
import threading

from torch.utils.data import DistributedSampler

from stoker.checkpoint.sampler_state import SamplerInfo
from stoker.engine.loader_state import Record
from stoker.fetch.spec import FetchSpec, length_of
from stoker.safety.changes import Fingerprint
from stoker.safety.monitor import WorkerReport
from stoker.safety.rules import SPLIT_BY_WORKER
from stoker.samplers import ranks
from stoker.samplers.base import RankSampler
from stoker.scheduling.repeats import Repeats

_SPLIT_THE_STREAM = (
    "Split by worker in __iter__: with info = torch.utils.data.get_worker_info(), take "
    "itertools.islice(records, info.id, None, info.num_workers), or a share of the files."
)


class WorkerComparison:
    """Compares what the workers of one pool report about themselves."""

    def __init__(self, spec: FetchSpec, workers: int, record: Record) -> None:
        self._spec, self._workers, self._record = spec, workers, record
        self._repeats = Repeats(workers)
        self._streams: dict[tuple[str, int], int] = {}
        self._cores: dict[int, frozenset[int]] = {}

    def add(self, worker: int, evidence: WorkerReport, *, ended: bool) -> None:
        for name, marks in evidence.streams.items():
            if any(self._streams.setdefault((name, mark), worker) != worker for mark in marks):
                self._record.warn_once(
                    "generator",
                    f"{name} makes the same random draws in every worker, because each has a copy "
                    "of it in the same state. Draw from stoker.rng(), pass schedule='sample', or "
                    "seed it in worker_init_fn from torch.utils.data.get_worker_info().seed "
                    "(for albumentations, with set_random_seed).",
                )
        if worker >= self._workers:  # it joined later
            return
        repeats = self._repeats.add(worker, evidence.digests, splits=evidence.splits, ended=ended)
        # Without a stream, equal samples are what equal draws were bound to give.
        if repeats and (self._spec.is_iterable or not self._record.has_warned("generator")):
            self._warn_of_repeats()
        if evidence.common_cursor is not None and self._workers > 1:
            self._record.warn_once(
                "repeats",
                f"Each worker's copy of {evidence.common_cursor} starts at the first record, so "
                f"records are repeated {self._workers} times in an epoch. {SPLIT_BY_WORKER}",
            )
        elif evidence.has_cursor and self._spec.by_sample and self._workers > 1:
            self._record.warn_once(
                "cursor",
                '__getitem__ takes "the next record" whatever its index, but schedule="sample" '
                "gives workers unequal shares, so records may be lost or repeated. Pass "
                'schedule="batch", or read the record that the index names.',
            )
        if evidence.cores is not None:
            self._cores[worker] = evidence.cores
            self._check_cores()

    def _warn_of_repeats(self) -> None:
        if self._spec.is_iterable:
            cause, fix = "the iterable dataset does not split itself", _SPLIT_THE_STREAM
        else:
            cause, fix = "__getitem__ ignores its index", SPLIT_BY_WORKER
        self._record.warn_once(
            "repeats",
            f"All {self._workers} workers give the same samples, so each is repeated "
            f"{self._workers} times in an epoch: {cause}. {fix}",
        )

    def _check_cores(self) -> None:
        cores = frozenset().union(*self._cores.values())
        confined = len(cores) == 1 < (os.cpu_count() or 1)
        if confined and 1 < self._workers == len(self._cores):
            self._record.warn_once(
                "cores",
                f"All {self._workers} workers are confined to one core (CPU {min(cores)}), so they "
                "take turns. Look for taskset, OMP_PROC_BIND or KMP_AFFINITY, or widen their "
                "affinity in worker_init_fn: os.sched_setaffinity(0, range(os.cpu_count())).",
            )

    def check_stream_total(self, drawn: list[int]) -> None:
        """A shuffled or augmented stream hides its repeats, but not its length."""
        length = length_of(self._spec.dataset)
        if length and len(drawn) > 1 and set(drawn) == {length} and not self._repeats.splits:
            self._record.warn_once(
                "repeats",
                f"Each of the {len(drawn)} workers gave all {length} samples of len(dataset), so "
                f"they are probably repeated {len(drawn)} times in an epoch. {_SPLIT_THE_STREAM}",
            )


def check_stream_length(spec: FetchSpec, drawn: int, record: Record) -> None:
    """`drawn` includes the samples that drop_last left out."""
    length, count = length_of(spec.dataset), ranks.current().total
    # len() may count the samples of all ranks, whose shards are seldom even.
    if length is not None and drawn < (length if count == 1 else length // count * 3 // 4):
        record.warn_once(
            "short",
            f"The iterable dataset ended after {drawn} samples, but its len() is {length}. Either "
            "__len__ is wrong, or samples are dropped: check that the split between workers "
            "covers the remainder, and that nothing ends the stream early.",
        )


def check_shuffle(sampling: SamplerInfo, first_keys: int | None, record: Record) -> object:
    """At an epoch's first batch, by when a wrapper has made its own call of set_epoch.

    Returns what to remember if this epoch runs to its end. A peek proves nothing.
    """
    splitting = (one for one in reversed(sampling.chain) if isinstance(one, DistributedSampler))
    sampler = next(splitting, None)
    if isinstance(sampler, RankSampler):  # it moves on by itself
        return None
    shuffle, seed, epoch = (getattr(sampler, name, None) for name in ("shuffle", "seed", "epoch"))
    if not shuffle or epoch is None:
        return None
    state = seed, epoch, first_keys
    if state == record.last_shuffle:
        record.warn_once(
            "set_epoch",
            f"The DistributedSampler is still at epoch {epoch}, so it repeats the last "
            "epoch's order. Call sampler.set_epoch(epoch) before each epoch.",
        )
    return state


def check_split(spec: FetchSpec, sampling: SamplerInfo, record: Record) -> None:
    """A framework that splits it has wrapped it, and so it cannot be dealt."""
    if spec.has_peers and sampling.can_deal and sampling.core._assumed_alone:
        record.warn_once(
            "unsplit",
            "The reader's sampler was built before torch.distributed was initialised, so every "
            "rank gets all the records. Build it afterwards, or give it num_replicas and rank. If "
            "each rank should get them all, pass num_replicas=1.",
        )


def check_seeding_thread(record: Record) -> None:
    if threading.get_ident() != record.home_thread:
        record.warn_once(
            "seeding",
            'schedule="sample" without workers seeds the global generators for each sample, and '
            "this loader is read on another thread than the one that built it. Random draws that "
            "other threads make meanwhile, as for dropout, may repeat. Pass num_workers=1 or more.",
        )


def check_unchanged(fingerprint: Fingerprint, record: Record) -> None:
    if not record.has_warned("stale") and (path := fingerprint.changed_attribute()):
        record.warn_once(
            "stale",
            f"{path} has changed, but persistent workers keep the copy that they started with. "
            "Call loader.close() after the change, so that new workers start; or keep the value "
            "in shared memory, such as a multiprocessing.Value.",
        )


def warn_of_other_order(record: Record) -> None:
    record.warn_once(
        "order",
        "The sampler does not give the order that it gave before the checkpoint, so samples of "
        "this epoch may be lost or repeated. Give it the same seed, or state_dict() and "
        "load_state_dict(state) methods that save and restore its order and place.",
    )
