"""A loader's state_dict() and load_state_dict()."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

import torch

from stoker.checkpoint import format_v1, restore
from stoker.checkpoint.restore import ResumePlan
from stoker.checkpoint.sampler_state import SamplerInfo
from stoker.checkpoint.state import Checkpoint, SamplerAttribute
from stoker.engine.config import LoaderConfig
from stoker.engine.progress import EpochProgress
from stoker.errors import warn
from stoker.fetch.spec import FetchSpec
from stoker.inspect import discovery
from stoker.system.throttle import Throttle, cost_clock

_QUICK_WALK = 0.002  # seconds
_MAX_SHARE_OF_TIME = 0.02


class Checkpointer:
    """The keeper of a loader's position between iterators, and of a checkpoint until it is used."""

    epochs_begun = 0
    """By every loader of this process, since any of them draws from the global generators."""

    # Defaults, as most loaders never save or load.
    progress: EpochProgress | None = None  # of the iterator that was used last
    plan: ResumePlan | None = None  # until the next iter()
    has_loaded = False
    _outer: EpochProgress | None = None  # the epoch within which `progress` began
    _stored: dict[str, Any] | None = None  # what was loaded, until an epoch starts without it
    _counters_at_peek: dict[SamplerAttribute, int] | None = None
    _initial_seeds: dict[str, int] | None = None
    _peek_sites: tuple[object, ...] = ()  # the lines that have taken a batch so, since the load
    _epochs_at_load = 0
    _seed_at_load = 0
    _peeks = 0
    _generators: discovery.OwnGenerators | None = None
    _walk_throttle: Throttle | None = None

    def __init__(self) -> None:
        self.baseline: dict[Any, Any] = {}
        self._possible_peeks: list[EpochProgress] = []

    # Following the epochs. A peek is an iterator that gives one batch at most, and is no epoch.

    @property
    def was_reseeded(self) -> bool:
        return torch.initial_seed() != self._seed_at_load

    def count_epoch(self, sampler: SamplerInfo) -> bool:
        """Returns whether no other loader has begun one since the checkpoint was loaded."""
        if self._initial_seeds is None:
            self._initial_seeds = sampler.initial_seeds()
        Checkpointer.epochs_begun += 1
        return Checkpointer.epochs_begun == self._epochs_at_load + 1

    def begin(self, progress: EpochProgress) -> None:
        if self.plan is None:
            self._stored = None
        self.plan = None
        progress.peeks = self._peeks_so_far()
        self._possible_peeks.append(progress)
        last = self.progress
        if last is not None and not (last.is_closed or last.finished):
            self._outer = last
        self.progress = progress

    def leave(self, progress: EpochProgress) -> None:
        """Its iterator is done with it. A look at one batch inside the loop moves nothing."""
        progress.is_closed = True
        outer = self._outer
        if outer is not None and progress is self.progress:
            if progress.may_be_peek and not outer.is_closed:
                self.progress = outer
            self._outer = None

    @property
    def is_in_use(self) -> bool:
        """Whether the program has saved or loaded a checkpoint."""
        return self.has_loaded or self._generators is not None

    def count_peeks(self, more: int) -> None:
        self._peeks += more

    def _peeks_so_far(self) -> int:
        if self._possible_peeks:
            peeks = [progress for progress in self._possible_peeks if progress.may_be_peek]
            self._possible_peeks = [progress for progress in peeks if not progress.is_closed]
            self._peeks += len(peeks) - len(self._possible_peeks)
        return self._peeks + len(self._possible_peeks)

    # A peek right after load_state_dict() must not use the checkpoint up: iter() reloads it.

    def keep_for_reload(self, sampler: SamplerInfo, call_site: object) -> None:
        """The first batch after a resume was taken by a bare next(), perhaps only to look at it."""
        if call_site not in self._peek_sites:
            self._peek_sites = (*self._peek_sites, call_site)
            self._counters_at_peek = sampler.counters()
            return
        warn(
            "Since load_state_dict(), one line has twice taken a first batch with next(iter()). "
            "The first time was taken for a look at the data, so both gave the same batch. From "
            "now on each iter() starts a new epoch. To resume exactly, keep one iterator.",
            "checkpoint",
        )

    def cancel_reload(self) -> None:
        self._counters_at_peek = None

    def reload(self, config: LoaderConfig, length_told: int | None) -> bool:
        """At iter(). Returns whether the checkpoint was loaded again."""
        at_peek = self._counters_at_peek
        self._counters_at_peek = None
        if at_peek is None or self._stored is None:
            return False
        set_since = dict(config.sampler.counters().items() - at_peek.items())
        self._load(config, self._fit(config, length_told, self._stored), self._stored)
        config.sampler.set_counters(set_since)
        return True

    @property
    def must_reload(self) -> bool:
        return self._counters_at_peek is not None

    # Saving.

    def save(
        self, config: LoaderConfig, length_told: int | None, *, epoch_is_over: bool = False
    ) -> dict[str, Any]:
        """`epoch_is_over`: the loop will not ask for more, though it has not met the end."""
        if self.plan is not None and self._stored is not None:
            return copy.deepcopy(self._stored)
        self.cancel_reload()  # a loop that saves has trained on that batch
        spec = config.spec
        sampler = config.sampler
        progress = self.progress
        if progress is not None and not (epoch_is_over or progress.is_over):
            start = progress.indices.start
            under_way = progress
        else:
            start = sampler.start_state()
            under_way = None
        workers = config.workers if progress is None else progress.workers
        runs_users_code = config.batch_transform is not None or not (workers or spec.by_sample)
        self._initial_seeds = self._initial_seeds or sampler.initial_seeds()
        checkpoint = Checkpoint(
            config.signature(length_told),
            epoch=0,
            batches=0,
            sampler_start=start,
            mid_epoch=None,
            base_seed=None,
            rng_states=sampler.rng_states(all_globals=runs_users_code),
            initial_seeds=self._initial_seeds,
            dataset_generators={} if spec.by_sample else self._dataset_generators(spec, workers),
            workers=workers,
            worker_states=[],
            next_worker=0,
        )
        if progress is not None:
            _warn_of_snapshot_error(progress)
            checkpoint.peeks = progress.peeks
            if under_way is None:
                _fill_between_epochs(checkpoint, progress, config)
            else:
                _fill_mid_epoch(checkpoint, progress, config)
        return format_v1.serialize(checkpoint)

    def _dataset_generators(self, spec: FetchSpec, workers: int) -> dict[str, Any]:
        """With workers, these are the ones that each new worker gets a copy of."""
        throttle = self._walk_throttle = self._walk_throttle or Throttle(
            _MAX_SHARE_OF_TIME, _QUICK_WALK
        )
        # Samples may make more at any time, but a large dataset is not walked for every batch.
        if self._generators is None or throttle.is_due:
            began = cost_clock()
            nodes = discovery.walk(spec, loads_here=not workers, whole=True)
            self._generators = discovery.OwnGenerators(nodes)
            if self.progress is not None and self.progress.batches:
                throttle.spent(cost_clock() - began)
        return dict(self._generators.now())

    # Loading.

    def load(
        self, config: LoaderConfig, length_told: int | None, stored: Mapping[str, Any]
    ) -> Checkpoint:
        """Raises, and changes nothing, if the checkpoint does not fit."""
        plan = self._fit(config, length_told, stored)
        for message in plan.warnings + restore.caveats(plan.checkpoint, config.spec):
            warn(message, "checkpoint")
        self._load(config, plan, stored)
        self._peek_sites = ()
        return plan.checkpoint

    def _fit(self, config: LoaderConfig, length_told: int | None, stored: Any) -> ResumePlan:
        return restore.adapt(
            format_v1.deserialize(stored),
            config.signature(length_told),
            config.sampler,
            self._initial_seeds or config.sampler.initial_seeds(),
            keeps_workers=config.auto_workers,
        )

    def _load(self, config: LoaderConfig, plan: ResumePlan, stored: Mapping[str, Any]) -> None:
        checkpoint = plan.checkpoint
        sampler = config.sampler
        start = checkpoint.sampler_start
        if checkpoint.mid_epoch is None:
            sampler.load_state_dicts(start.state_dicts)
            sampler.set_shuffled_lists(start.shuffled_lists)
            for state in checkpoint.worker_states if not checkpoint.workers else ():
                # Now, and not at iter(), as the script may go on to set the dataset's epoch.
                if (snapshot := state.stream.snapshot) is not None:
                    snapshot.go_past(config.spec.dataset)
        sampler.set_counters(start.counters)
        if checkpoint.mid_epoch is not None and checkpoint.mid_epoch.shard_plan is not None:
            sampler.core._use_up(checkpoint.mid_epoch.shard_plan.epoch)
        sampler.set_rng_states(checkpoint.rng_states)
        if checkpoint.dataset_generators:
            discovery.put_back(
                discovery.walk(config.spec, whole=True), checkpoint.dataset_generators
            )
        self.progress = self._outer = self._generators = self._counters_at_peek = None
        self.plan = plan
        self.has_loaded = True
        self._stored = copy.deepcopy(dict(stored))
        self._initial_seeds = {
            **(self._initial_seeds or plan.initial_seeds),
            **checkpoint.initial_seeds,
        }
        self._epochs_at_load = Checkpointer.epochs_begun
        self._seed_at_load = torch.initial_seed()
        self._peeks = checkpoint.peeks
        self._possible_peeks = []


def _warn_of_snapshot_error(progress: EpochProgress) -> None:
    errors = (state.snapshot_error for state in progress.worker_states)
    if error := next(filter(None, errors), ""):
        warn(
            f"The dataset's state_dict() failed, or gave what cannot leave a worker ({error}). "
            "Resuming from this checkpoint will read the dataset again from its start.",
            "checkpoint",
        )


def _fill_between_epochs(
    checkpoint: Checkpoint, progress: EpochProgress, config: LoaderConfig
) -> None:
    checkpoint.epoch = progress.epoch + 1
    checkpoint.unsaved = config.sampler.unsaved_iterators()
    if config.persistent or not progress.workers:
        keeps_seed = progress.workers and not config.spec.by_sample
        checkpoint.base_seed = progress.base_seed if keeps_seed else None
        checkpoint.worker_states = [state.next_epoch() for state in progress.worker_states]


def _fill_mid_epoch(checkpoint: Checkpoint, progress: EpochProgress, config: LoaderConfig) -> None:
    checkpoint.epoch = progress.epoch
    checkpoint.batches = progress.batches
    checkpoint.base_seed = progress.base_seed
    pending = [] if config.spec.is_iterable else progress.pending()
    checkpoint.mid_epoch = progress.indices.state_dict(pending)
    checkpoint.worker_states = list(progress.worker_states)
    checkpoint.next_worker = progress.next_worker
    checkpoint.is_repeating = progress.is_repeating
    lengths_tell = progress.batches > 0 and not config.evens_ranks
    checkpoint.had_last_batch = lengths_tell and _has_nothing_left(checkpoint, config.sampler)


def _has_nothing_left(checkpoint: Checkpoint, sampler: SamplerInfo) -> bool:
    position = checkpoint.mid_epoch
    signature = checkpoint.signature
    if position is not None and position.shard_plan is not None:
        return not sampler.has_batches_left(position.shard_plan, position.first_pending)
    if not signature.is_iterable:
        return checkpoint.batches == signature.sampler_length
    consumed = sum(state.stream.consumed for state in checkpoint.worker_states)
    dropped = (signature.batch_size or 1) - 1 if signature.drop_last else 0
    return signature.length is not None and 0 <= signature.length - consumed <= dropped
