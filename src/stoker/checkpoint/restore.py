"""Fits a checkpoint to the loader that it is given to, which may have other ranks or workers."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass, field, replace
from typing import NoReturn

from stoker.checkpoint.sampler_state import SamplerInfo
from stoker.checkpoint.state import (
    Checkpoint,
    LoaderSignature,
    RngStates,
    SamplerPosition,
)
from stoker.fetch import stateful
from stoker.fetch.spec import FetchSpec
from stoker.inspect import graph
from stoker.safety.analysis import DatasetAnalysis
from stoker.safety.rules import cursors
from stoker.samplers.resharding import ShardPlan
from stoker.worker.state import WorkerState

_ADD_THE_PROTOCOL = (
    "To resume at once, give the dataset state_dict() and load_state_dict(state), which save and "
    "restore its position."
)


@dataclass
class ResumePlan:
    """A checkpoint that has been fitted to the loader, for its next iter() to resume from."""

    checkpoint: Checkpoint
    initial_seeds: dict[str, int]  # of this process's generators
    discard: int = 0  # batches to load and throw away first
    warnings: list[str] = field(default_factory=list)


def _refuse(what: str, then: object, now: object, fix: str) -> NoReturn:
    raise ValueError(
        f"This state was saved with {what} {then}, but this loader has {now}. {fix} "
        "The loader is unchanged."
    )


def _kind(signature: LoaderSignature) -> str:
    return "iterable" if signature.is_iterable else "map-style"


def adapt(
    checkpoint: Checkpoint,
    now: LoaderSignature,
    sampler: SamplerInfo,
    initial_seeds: dict[str, int],
    *,
    keeps_workers: bool,
) -> ResumePlan:
    """`keeps_workers`: the count was left to stoker, which then takes the state's."""
    then = checkpoint.signature
    if keeps_workers and then.workers:
        now = replace(now, workers=then.workers)
    other_rank = (then.rank, then.ranks) != (now.rank, now.ranks)
    same_data = "Load it into a loader of the same dataset."
    if then.is_iterable != now.is_iterable:
        _refuse("the dataset", _kind(then), f"it {_kind(now)}", same_data)
    # An IterableDataset's length is known only if it could be had without running its code.
    is_comparable = not now.is_iterable or not (other_rank or None in (then.length, now.length))
    if then.length != now.length and is_comparable:
        _refuse("a dataset of length", then.length, f"one of length {now.length}", same_data)
    plan = ResumePlan(checkpoint, initial_seeds)
    if then.subset != now.subset and not other_rank:
        plan.warnings.append(
            "This state was saved with another Subset of the same length, so samples may be lost "
            "or repeated, or come from the other side of a split. Give random_split a seeded "
            "generator=."
        )
    batching = [(one.ranks, one.batch_size, one.drop_last) for one in (then, now)]
    if checkpoint.had_last_batch and batching[0] != batching[1]:
        _end_epoch(checkpoint)
    if checkpoint.mid_epoch is not None:
        _check_order(checkpoint, checkpoint.mid_epoch, now, sampler)
    if other_rank:
        _to_other_rank(plan, now)
    if checkpoint.mid_epoch is not None and checkpoint.mid_epoch.shard_plan is not None:
        _reshard(plan, checkpoint.mid_epoch.shard_plan, now, sampler)
    other_workers = then.by_sample != now.by_sample or then.workers != now.workers
    if other_workers and not (then.by_sample and now.by_sample):
        drew = (
            any(state.rng_states for state in checkpoint.worker_states)
            or not checkpoint.worker_states
        )
        if checkpoint.mid_epoch is not None and drew and not other_rank:
            plan.warnings.append(
                f"This state was saved with num_workers={then.workers}. Each remaining sample "
                "still comes once, but with other random draws. Under schedule='sample' the "
                "number of workers may change freely."
            )
        reseed(checkpoint, now.rank)
    return plan


def _end_epoch(checkpoint: Checkpoint) -> None:
    """That pass cannot be run to its end under other settings, and has nothing more to give."""
    shard_plan = checkpoint.mid_epoch and checkpoint.mid_epoch.shard_plan
    counters = (
        {(0, "epoch"): shard_plan.epoch + 1, (0, "seed"): shard_plan.seed} if shard_plan else {}
    )
    checkpoint.sampler_start = replace(
        checkpoint.sampler_start, counters=counters, state_dicts={}, shuffled_lists={}
    )
    checkpoint.epoch = checkpoint.epoch + 1
    checkpoint.batches = 0
    checkpoint.mid_epoch = None
    checkpoint.had_last_batch = False
    checkpoint.base_seed = None
    checkpoint.worker_states = []
    checkpoint.next_worker = 0


def _check_order(
    checkpoint: Checkpoint, mid_epoch: SamplerPosition, now: LoaderSignature, sampler: SamplerInfo
) -> None:
    then = checkpoint.signature
    shard_plan = mid_epoch.shard_plan
    fix = (
        "Within an epoch, samples would be lost or repeated. Use the same setting until the "
        "epoch ends."
    )
    if then.sampler != now.sampler or (shard_plan is not None and not sampler.can_reshard):
        _refuse("a sampler of type", then.sampler, f"a {now.sampler} (or other wrappers)", fix)
    if shard_plan is not None:
        for name, value in sampler.core._shape().items():
            if shard_plan.settings.get(name) != value:
                _refuse(f"the sampler's {name} at", shard_plan.settings.get(name), value, fix)
        return
    names = ["batch_size", "drop_last", *(["workers"] if now.is_iterable else [])]
    for name in names:
        if getattr(then, name) != getattr(now, name):
            shown = "num_workers" if name == "workers" else name
            _refuse(shown, getattr(then, name), getattr(now, name), fix)
    may_split = now.is_iterable or not sampler.is_replayable or sampler.split() is not None
    if then.ranks != now.ranks and may_split:
        elastic = (
            "" if now.is_iterable else " With stoker.DistributedSampler the number may change."
        )
        _refuse("a number of ranks of", then.ranks, now.ranks, fix + elastic)
    if then.rank == now.rank and then.sampler_length != now.sampler_length:
        _refuse("a number of batches of", then.sampler_length, now.sampler_length, fix)


def _to_other_rank(plan: ResumePlan, now: LoaderSignature) -> None:
    """Keep the position, and of the rest only what the ranks have in common."""
    checkpoint = plan.checkpoint
    saved_rank = checkpoint.signature.rank
    checkpoint.initial_seeds = {
        name: origin
        for name, origin in checkpoint.initial_seeds.items()
        if plan.initial_seeds.get(name) == origin
    }

    def common(rng_states: RngStates | None) -> RngStates:
        return {
            name: value
            for name, value in (rng_states or {}).items()
            if name in checkpoint.initial_seeds
        }

    checkpoint.rng_states = common(checkpoint.rng_states)
    checkpoint.dataset_generators = {}
    checkpoint.sampler_start = replace(
        checkpoint.sampler_start, rng_states=common(checkpoint.sampler_start.rng_states)
    )
    mid_epoch = checkpoint.mid_epoch
    if checkpoint.sampler_start.state_dicts or (
        mid_epoch is not None and mid_epoch.snapshot is not None
    ):
        plan.warnings.append(
            f"This state is rank {saved_rank}'s, and holds its sampler's state_dict. That is "
            "right for this rank only if every rank's sampler has the same state at the start of "
            "an epoch. Otherwise give each rank the state that it saved."
        )
    if mid_epoch is None:
        reseed(checkpoint, now.rank)
    elif now.is_iterable:
        plan.discard = checkpoint.batches
        checkpoint.batches = 0
        checkpoint.next_worker = 0
        checkpoint.mid_epoch = SamplerPosition()
        checkpoint.worker_states = []
        checkpoint.is_repeating = False
        plan.warnings.append(
            f"This state is rank {saved_rank}'s, so this rank's stream is fast-forwarded: "
            f"its first {plan.discard} batches are loaded again and thrown away. To resume "
            "at once, give each rank the state that it saved."
        )
    else:
        _forget_pending(plan, mid_epoch)
        mid_epoch.first_rng_states = common(mid_epoch.first_rng_states)
        mid_epoch.first_digest = None
        if not now.by_sample:
            reseed(checkpoint, now.rank)


def _forget_pending(plan: ResumePlan, mid_epoch: SamplerPosition) -> None:
    oldest = mid_epoch.first_pending
    if mid_epoch.requested - oldest != len(mid_epoch.pending):
        plan.warnings.append(
            "With in_order=False, a state does not tell which batches the other ranks have "
            "delivered, so a few may be lost or repeated. Give each rank the state that it saved."
        )
    mid_epoch.next_offset = mid_epoch.pending.get(oldest, (mid_epoch.next_offset, None))[0]
    mid_epoch.requested = mid_epoch.pulled = oldest
    mid_epoch.pending = {}
    mid_epoch.ended = False
    mid_epoch.snapshot = None


def _reshard(
    plan: ResumePlan, shard_plan: ShardPlan, now: LoaderSignature, sampler: SamplerInfo
) -> None:
    checkpoint = plan.checkpoint
    core = sampler.core
    then = checkpoint.signature
    mid_epoch = checkpoint.mid_epoch
    assert mid_epoch is not None
    if (then.ranks, then.batch_size, then.drop_last) == (now.ranks, now.batch_size, now.drop_last):
        return
    _forget_pending(plan, mid_epoch)
    before = then.batch_size, then.drop_last
    mid_epoch.shard_plan = core._reshard(shard_plan, mid_epoch.requested, before, sampler.batching)
    mid_epoch.requested = mid_epoch.pulled = 0


def reseed(checkpoint: Checkpoint, rank: int) -> None:
    """Workers cannot resume from where others were, and must not repeat the epoch's first draws."""
    checkpoint.worker_states = []
    checkpoint.next_worker = 0
    if checkpoint.base_seed is not None:
        text = f"{checkpoint.base_seed}/{checkpoint.epoch}/{checkpoint.batches}/{rank}"
        checkpoint.base_seed = int.from_bytes(hashlib.sha256(text.encode()).digest()[:7], "little")


def caveats(checkpoint: Checkpoint, spec: FetchSpec) -> list[str]:
    """The ways in which resuming from here is known not to be exact."""
    if checkpoint.unsaved:
        return [
            f"The sampler keeps its position in an iterator ({', '.join(checkpoint.unsaved)}), "
            "which a checkpoint cannot hold, so it starts again and earlier samples may be "
            "repeated. Give the sampler state_dict() and load_state_dict(state)."
        ]
    if checkpoint.mid_epoch is None or not checkpoint.batches:
        return []
    if spec.is_iterable:
        streams = [state.stream for state in checkpoint.worker_states]
        unsaved = sum(
            stream.consumed
            for stream in streams
            if stream.snapshot is None or stream.snapshot.consumed is None
        )
        message = (
            f"The iterable dataset has no state_dict that holds its position, so it is "
            f"fast-forwarded: its first {unsaved} "
            "samples are read again and thrown away, which is right only if it gives them in the "
            f"same order. {_ADD_THE_PROTOCOL}"
        )
        return [message] if unsaved else []
    if stateful.is_stateful(spec.dataset):
        return [
            "A map-style dataset's own state_dict is not in the checkpoint: only its generators "
            "are. Save and load the rest yourself."
        ]
    with graph.best_effort():
        if spec.audit and any(cursors.through_records(DatasetAnalysis(spec))):
            return [
                '__getitem__ takes "the next record" whatever its index, and a checkpoint cannot '
                "bring that cursor back: records will be repeated. Read the record that the "
                "index names."
            ]
    return []


def worker_states(checkpoint: Checkpoint | None, workers: int) -> list[WorkerState]:
    """For as many workers as did start, which the dataset may have kept below what was asked."""
    if checkpoint is None:
        return []
    if checkpoint.workers == workers:
        return list(checkpoint.worker_states)
    if checkpoint.signature.is_iterable and checkpoint.mid_epoch and checkpoint.batches:
        raise RuntimeError(
            f"The checkpoint was saved while {checkpoint.workers} workers read the dataset, but "
            f"{workers} can start now, so samples would be lost or repeated. Start the epoch "
            "again with a new loader, without load_state_dict()."
        )
    return []
