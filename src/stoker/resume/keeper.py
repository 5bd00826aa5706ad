"""A loader's state_dict() and load_state_dict()."""

from __future__ import annotations

import contextlib
import copy
from typing import Any, NamedTuple

from stoker import ranks
from stoker.audit import generators
from stoker.audit.scene import Scene
from stoker.errors import warn
from stoker.fetching.job import Job, length_of
from stoker.resume import adaptation, envelope
from stoker.resume.adaptation import Resumption
from stoker.resume.bookmark import Bookmark
from stoker.resume.sampling import Sampling
from stoker.resume.state import Shape, State


class Subject(NamedTuple):
    """The loader, as far as a checkpoint is concerned."""

    job: Job
    sampling: Sampling
    workers: int
    auto_workers: bool
    persistent: bool
    has_batch_transform: bool  # which may draw from any global generator

    def shape(self) -> Shape:
        job, sampling = self.job, self.sampling
        return Shape(
            job.is_stream,
            length_of(job.dataset),
            sampling.name,
            sampling.batch_size,
            sampling.drop_last,
            job.by_sample,
            self.workers,
            *(sampling.split() or ranks.current()),
        )


class Keeper:
    epochs_begun = 0
    """By every loader of this process, since any of them draws from the global generators."""

    def __init__(self) -> None:
        self.bookmark: Bookmark | None = None  # of the latest iterator
        self.resumption: Resumption | None = None  # until the next iter()
        self._stored: dict[str, Any] = {}
        self._origins: dict[str, int] | None = None
        self._epochs_at_load = 0
        self.has_loaded = False

    def origins(self, sampling: Sampling) -> dict[str, int]:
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
        job, sampling, mark = subject.job, subject.sampling, self.bookmark
        workers = subject.workers if mark is None else mark.workers
        state = State(
            subject.shape(),
            epoch=0,
            batches=0,
            opening=sampling.opening() if mark is None or _is_over(mark) else mark.trail.opening,
            within=None,
            base_seed=None,
            draws=sampling.draws(
                all_globals=subject.has_batch_transform or not (workers or job.by_sample)
            ),
            origins=self.origins(sampling),
            dataset_generators={} if job.by_sample else self._dataset_generators(job, workers),
            workers=workers,
            loadings=[],
            turn=0,
        )
        if mark is None:
            return envelope.seal(state, 0, 0)
        if problem := next((page.problem for page in mark.pages if page.problem), ""):
            warn(
                f"The dataset's state_dict() failed, or gave what cannot leave a worker "
                f"({problem}). Resuming from this checkpoint will read the stream again."
            )
        if _is_over(mark):
            state.epoch = mark.epoch + 1
            if subject.persistent or not workers:
                state.base_seed = mark.base_seed if workers and not job.by_sample else None
                state.loadings = [page.next_epoch().save() for page in mark.pages]
            return envelope.seal(state, state.epoch, 0)
        state.epoch, state.batches, state.base_seed = mark.epoch, mark.batches, mark.base_seed
        state.within = mark.trail.save(with_keys=not sampling.is_known)
        state.loadings, state.turn = [page.save() for page in mark.pages], mark.turn
        had_the_last = False
        with contextlib.suppress(TypeError, NotImplementedError):
            had_the_last = 0 < mark.batches == len(sampling.sampler)
        shown = (mark.epoch + 1, 0) if had_the_last else (mark.epoch, mark.batches)
        return envelope.seal(state, *shown)

    def _dataset_generators(self, job: Job, workers: int) -> dict[str, Any]:
        """With workers, these are the ones that each new worker gets a copy of."""
        mark = self.bookmark
        found = None if mark is None else mark.dataset_generators
        if found is None:
            found = generators.OwnGenerators(Scene(job, loads_here=not workers).nodes)
            if mark is not None and mark.batches:  # the first samples may make more
                mark.dataset_generators = found
        return dict(found.now())

    def prepare(self, subject: Subject, stored: Any) -> Resumption:
        """Raises if the state does not fit. Changes nothing."""
        resumption = adaptation.adapt(
            envelope.unseal(stored),
            subject.shape(),
            subject.sampling,
            self._origins or subject.sampling.origins(),
            keeps_workers=subject.auto_workers,
        )
        for message in resumption.warnings + adaptation.caveats(resumption, subject.job):
            warn(message)
        return resumption

    def load(self, subject: Subject, resumption: Resumption, stored: Any) -> None:
        state, sampling = resumption.state, subject.sampling
        if state.within is None:
            sampling.load_states(state.opening.states)
        sampling.set_epochs(state.opening.epochs)
        if state.within is not None and state.within.deal is not None:
            sampling.core._use_up(state.within.deal.epoch)
        sampling.set_draws(state.draws)
        if state.dataset_generators:
            generators.put_back(Scene(subject.job).nodes, state.dataset_generators)
        self.bookmark, self.resumption, self._stored = None, resumption, copy.deepcopy(dict(stored))
        self._origins = {**(self._origins or resumption.origins), **state.origins}
        self._epochs_at_load, self.has_loaded = Keeper.epochs_begun, True


def _is_over(mark: Bookmark) -> bool:
    return mark.finished or mark.trail.is_spent
