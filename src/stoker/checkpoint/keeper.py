"""A loader's state_dict() and load_state_dict()."""

from __future__ import annotations

import copy
import time
from typing import Any

import torch

from stoker.checkpoint import deals, format_v1, restore
from stoker.checkpoint.bookmark import Bookmark
from stoker.checkpoint.restore import Resumption
from stoker.checkpoint.sampler_state import SamplerInfo
from stoker.checkpoint.state import State
from stoker.checkpoint.subject import Subject
from stoker.errors import warn
from stoker.fetch import stateful
from stoker.fetch.spec import FetchSpec
from stoker.inspect import generators
from stoker.safety.analysis import DatasetAnalysis

_QUICK_WALK = 0.002  # seconds
_MAX_OF_THE_TIME = 0.02


class Keeper:
    epochs_begun = 0
    """By every loader of this process, since any of them draws from the global generators."""

    def __init__(self) -> None:
        self.bookmark: Bookmark | None = None  # of the iterator that was used last
        self.resumption: Resumption | None = None  # until the next iter()
        self._stored: dict[str, Any] = {}
        self._origins: dict[str, int] | None = None
        self._epochs_at_load = 0
        self._seed_at_load = 0
        self._generators: tuple[float, generators.OwnGenerators] | None = None
        self.has_loaded = False
        self.baseline: dict[Any, Any] = {}

    @property
    def was_reseeded(self) -> bool:
        return torch.initial_seed() != self._seed_at_load

    def origins(self, sampling: SamplerInfo) -> dict[str, int]:
        if self._origins is None:
            self._origins = sampling.origins()
        return self._origins

    def count_epoch(self) -> bool:
        """Returns whether no other loader has begun one since the state was loaded."""
        Keeper.epochs_begun += 1
        return Keeper.epochs_begun == self._epochs_at_load + 1

    def save(self, subject: Subject) -> dict[str, Any]:
        if self.resumption is not None:
            return copy.deepcopy(self._stored)
        spec, sampling, mark = subject.spec, subject.sampling, self.bookmark
        workers = subject.workers if mark is None else mark.workers
        runs_users_code = subject.batch_transform is not None or not (workers or spec.by_sample)
        state = State(
            subject.shape(),
            epoch=0,
            batches=0,
            opening=sampling.opening() if mark is None or _is_over(mark) else mark.trail.opening,
            within=None,
            base_seed=None,
            draws=sampling.draws(all_globals=runs_users_code),
            origins=self.origins(sampling),
            dataset_generators={} if spec.by_sample else self._dataset_generators(spec, workers),
            workers=workers,
            loadings=[],
            turn=0,
        )
        if mark is None:
            return format_v1.serialize(state)
        if problem := next((page.problem for page in mark.pages if page.problem), ""):
            warn(
                f"The dataset's state_dict() failed, or gave what cannot leave a worker "
                f"({problem}). Resuming from this checkpoint will read the stream again.",
                "checkpoint",
            )
        if _is_over(mark):
            state.epoch = mark.epoch + 1
            if subject.persistent or not workers:
                state.base_seed = mark.base_seed if workers and not spec.by_sample else None
                state.loadings = [page.next_epoch().save() for page in mark.pages]
            return format_v1.serialize(state)
        state.epoch, state.batches, state.base_seed = mark.epoch, mark.batches, mark.base_seed
        state.within = mark.trail.save(
            with_keys=not sampling.is_known,
            with_anchor=spec.on_error == "raise",  # stand-ins come from the keys before it too
        )
        state.loadings, state.turn = [page.save() for page in mark.pages], mark.turn
        state.had_the_last = mark.batches > 0 and _has_nothing_left(state, sampling)
        return format_v1.serialize(state)

    def _dataset_generators(self, spec: FetchSpec, workers: int) -> dict[str, Any]:
        """With workers, these are the ones that each new worker gets a copy of."""
        if self._generators is None or time.monotonic() >= self._generators[0]:
            # Samples may make more at any time, but a large dataset is not walked for every batch.
            began = time.thread_time()
            found = generators.OwnGenerators(DatasetAnalysis(spec, loads_here=not workers).nodes)
            cost, under_way = time.thread_time() - began, self.bookmark and self.bookmark.batches
            rest = cost / _MAX_OF_THE_TIME if cost > _QUICK_WALK and under_way else 0.0
            self._generators = time.monotonic() + rest, found
        return dict(self._generators[1].now())

    def prepare(self, subject: Subject, stored: Any) -> Resumption:
        """Raises if the state does not fit. Changes nothing."""
        resumption = restore.adapt(
            format_v1.deserialize(stored),
            subject.shape(),
            subject.sampling,
            self._origins or subject.sampling.origins(),
            keeps_workers=subject.auto_workers,
        )
        for message in resumption.warnings + restore.caveats(resumption, subject.spec):
            warn(message, "checkpoint")
        return resumption

    def load(self, subject: Subject, resumption: Resumption, stored: Any) -> None:
        state, sampling = resumption.state, subject.sampling
        if state.within is None:
            sampling.load_states(state.opening.states)
            sampling.set_orders(state.opening.orders)
            for saved in state.loadings if not state.workers else ():
                if saved.snapshot is not None:  # now, as the script may go on to set its epoch
                    snapshot = stateful.SavedState(*copy.deepcopy(saved.snapshot))
                    stateful.go_past(
                        subject.spec.dataset, snapshot, runs_out=saved.snapshot_runs_out
                    )
        sampling.set_epochs(state.opening.epochs)
        if state.within is not None and state.within.deal is not None:
            sampling.core._use_up(state.within.deal.epoch)
        sampling.set_draws(state.draws)
        if state.dataset_generators:
            generators.put_back(DatasetAnalysis(subject.spec).nodes, state.dataset_generators)
        self.bookmark, self.resumption, self._stored = None, resumption, copy.deepcopy(dict(stored))
        self._origins = {**(self._origins or resumption.origins), **state.origins}
        self._epochs_at_load, self.has_loaded = Keeper.epochs_begun, True
        self._seed_at_load, self._generators = torch.initial_seed(), None


def _is_over(mark: Bookmark) -> bool:
    return mark.finished or mark.trail.is_spent


def _has_nothing_left(state: State, sampling: SamplerInfo) -> bool:
    within, shape = state.within, state.shape
    if within is not None and within.deal is not None:
        return not deals.any_left(sampling, within.deal, min(within.pending, default=within.given))
    if not shape.is_stream:
        return state.batches == shape.sampler_length
    drawn = sum(loading.drawn for loading in state.loadings)
    dropped = (shape.batch_size or 1) - 1 if shape.drop_last else 0
    return shape.length is not None and 0 <= shape.length - drawn <= dropped
