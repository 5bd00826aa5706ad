"""Fits a state to the loader that it is given to, which may have other ranks or workers."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass, field, replace
from typing import NoReturn

from stoker.checkpoint import deals
from stoker.checkpoint.sampler_state import SamplerInfo
from stoker.checkpoint.state import Deal, LoaderSignature, RngStates, SamplerPosition, State
from stoker.fetch import stateful
from stoker.fetch.spec import FetchSpec
from stoker.inspect import graph
from stoker.safety.analysis import DatasetAnalysis
from stoker.safety.rules import cursors
from stoker.samplers import resharding

_ADD_THE_PROTOCOL = (
    "To resume at once, give the dataset state_dict() and load_state_dict(state), which save and "
    "restore its place."
)


@dataclass
class Resumption:
    state: State
    origins: dict[str, int]  # of this process's generators
    discard: int = 0  # batches to load and throw away first
    warnings: list[str] = field(default_factory=list)


def _refuse(what: str, then: object, now: object, fix: str) -> NoReturn:
    raise ValueError(
        f"This state was saved with {what} {then}, but this loader has {now}. {fix} "
        "The loader is unchanged."
    )


def _kind(shape: LoaderSignature) -> str:
    return "iterable" if shape.is_stream else "map-style"


def adapt(
    state: State,
    now: LoaderSignature,
    sampling: SamplerInfo,
    origins: dict[str, int],
    *,
    keeps_workers: bool,
) -> Resumption:
    """`keeps_workers`: the count was left to stoker, which then takes the state's."""
    then = state.shape
    if keeps_workers and then.workers:
        now = replace(now, workers=then.workers)
    other_rank = (then.rank, then.ranks) != (now.rank, now.ranks)
    same_data = "Load it into a loader of the same dataset."
    if then.is_stream != now.is_stream:
        _refuse("the dataset", _kind(then), f"it {_kind(now)}", same_data)
    if then.length != now.length and not (now.is_stream and other_rank):
        _refuse("a dataset of length", then.length, f"one of length {now.length}", same_data)
    resumption = Resumption(state, origins)
    if then.subset != now.subset and not other_rank:
        resumption.warnings.append(
            "This state was saved with another Subset of the same length, so samples may be lost "
            "or repeated, or come from the other side of a split. Give random_split a seeded "
            "generator=."
        )
    batching = [(one.ranks, one.batch_size, one.drop_last) for one in (then, now)]
    if state.had_the_last and batching[0] != batching[1]:
        _end_epoch(state)
    if state.within is not None:
        _check_order(state, state.within, now, sampling)
    if other_rank:
        _to_other_rank(resumption, now)
    if state.within is not None and state.within.deal is not None:
        _deal_anew(resumption, state.within.deal, now, sampling)
    other_workers = then.by_sample != now.by_sample or then.workers != now.workers
    if other_workers and not (then.by_sample and now.by_sample):
        drew = any(loading.draws for loading in state.loadings) or not state.loadings
        if state.within is not None and drew and not other_rank:
            resumption.warnings.append(
                f"This state was saved with num_workers={then.workers}. Each remaining sample "
                "still comes once, but with other random draws. Under schedule='sample' the "
                "number of workers may change freely."
            )
        reseed(state, now.rank)
    return resumption


def _end_epoch(state: State) -> None:
    """That pass cannot be run to its end under other settings, and has nothing more to give."""
    deal = state.within and state.within.deal
    epochs = {(0, "epoch"): deal.epoch + 1, (0, "seed"): deal.seed} if deal else {}
    state.opening = replace(state.opening, epochs=epochs, states={}, orders={})
    state.epoch, state.batches, state.within, state.had_the_last = state.epoch + 1, 0, None, False
    state.base_seed, state.loadings, state.turn = None, [], 0


def _check_order(
    state: State, within: SamplerPosition, now: LoaderSignature, sampling: SamplerInfo
) -> None:
    then, deal = state.shape, within.deal
    fix = (
        "Within an epoch, samples would be lost or repeated. Use the same setting until the "
        "epoch ends."
    )
    if then.sampler != now.sampler or (deal is not None and not sampling.can_deal):
        _refuse("a sampler of type", then.sampler, f"a {now.sampler} (or other wrappers)", fix)
    if deal is not None:
        for name, value in sampling.core._shape().items():
            if deal.settings.get(name) != value:
                _refuse(f"the sampler's {name} at", deal.settings.get(name), value, fix)
        return
    names = ["batch_size", "drop_last", *(["workers"] if now.is_stream else [])]
    for name in names:
        if getattr(then, name) != getattr(now, name):
            shown = "num_workers" if name == "workers" else name
            _refuse(shown, getattr(then, name), getattr(now, name), fix)
    may_split = now.is_stream or not sampling.is_known or sampling.split() is not None
    if then.ranks != now.ranks and may_split:
        elastic = "" if now.is_stream else " With stoker.DistributedSampler the number may change."
        _refuse("a number of ranks of", then.ranks, now.ranks, fix + elastic)
    if then.rank == now.rank and then.sampler_length != now.sampler_length:
        _refuse("a number of batches of", then.sampler_length, now.sampler_length, fix)


def _to_other_rank(resumption: Resumption, now: LoaderSignature) -> None:
    """Keep the position, and of the rest only what the ranks have in common."""
    state = resumption.state
    state.origins = {
        name: origin
        for name, origin in state.origins.items()
        if resumption.origins.get(name) == origin
    }

    def common(draws: RngStates | None) -> RngStates:
        return {name: value for name, value in (draws or {}).items() if name in state.origins}

    state.draws, state.dataset_generators = common(state.draws), {}
    state.opening = replace(state.opening, draws=common(state.opening.draws))
    within = state.within
    if state.opening.states or (within is not None and within.anchor is not None):
        resumption.warnings.append(
            f"This state is rank {state.shape.rank}'s, and holds its sampler's state_dict. That is "
            "right for this rank only if every rank's sampler has the same state at the start of "
            "an epoch. Otherwise give each rank the state that it saved."
        )
    if within is None:
        reseed(state, now.rank)
    elif now.is_stream:
        resumption.discard, state.batches, state.turn = state.batches, 0, 0
        state.within, state.loadings = SamplerPosition(), []
        resumption.warnings.append(
            f"This state is rank {state.shape.rank}'s, so this rank's stream is fast-forwarded: "
            f"its first {resumption.discard} batches are loaded again and thrown away. To resume "
            "at once, give each rank the state that it saved."
        )
    else:
        _forget_pending(resumption, within)
        within.first_draws, within.first_keys = common(within.first_draws), None
        if not now.by_sample:
            reseed(state, now.rank)


def _forget_pending(resumption: Resumption, within: SamplerPosition) -> None:
    oldest = min(within.pending, default=within.given)
    if within.given - oldest != len(within.pending):
        resumption.warnings.append(
            "With in_order=False, a state does not tell which batches the other ranks have "
            "delivered, so a few may be lost or repeated. Give each rank the state that it saved."
        )
    within.next_place = within.pending.get(oldest, (within.next_place, None))[0]
    within.given, within.pending, within.ended, within.anchor = oldest, {}, False, None
    within.pulled = oldest


def _deal_anew(
    resumption: Resumption, deal: Deal, now: LoaderSignature, sampling: SamplerInfo
) -> None:
    state, core = resumption.state, sampling.core
    then, within = state.shape, state.within
    assert within is not None
    if (then.ranks, then.batch_size, then.drop_last) == (now.ranks, now.batch_size, now.drop_last):
        return
    _forget_pending(resumption, within)
    before = deals.batching_of(core, then.batch_size, then.drop_last)
    rest = [
        (rank, start, max(start, min(stop, core._length_to_deal(deal.ranks, rank))))
        for rank, start, stop in resharding.remaining(
            deals.hands_of(core, deal), before, within.given
        )
    ]
    batching = deals.batching_of(core, now.batch_size, now.drop_last)
    deal.hands, within.given = resharding.reshard(rest, now.ranks, batching), 0
    within.pulled = 0


def reseed(state: State, rank: int) -> None:
    """Workers cannot go on from where others were, and must not repeat the epoch's first draws."""
    state.loadings, state.turn = [], 0
    if state.base_seed is not None:
        text = f"{state.base_seed}/{state.epoch}/{state.batches}/{rank}"
        state.base_seed = int.from_bytes(hashlib.sha256(text.encode()).digest()[:7], "little")


def caveats(resumption: Resumption, spec: FetchSpec) -> list[str]:
    state = resumption.state
    if state.within is None or not state.batches:
        return []
    if spec.is_iterable:
        unsaved = sum(one.drawn for one in state.loadings if one.snapshot_drawn is None)
        message = (
            f"The iterable dataset has no state_dict that holds its place, so it is "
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
        if cursors.steps_through_something(DatasetAnalysis(spec)):
            return [
                '__getitem__ takes "the next record" whatever its index, and a checkpoint cannot '
                "bring that cursor back: records will be repeated. Read the record that the "
                "index names."
            ]
    return []
