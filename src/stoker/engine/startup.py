"""Starts an iterator's workers as the start policy says, and wires up what runs them."""

from __future__ import annotations

import warnings
from typing import TYPE_CHECKING

from stoker.checkpoint import restore
from stoker.checkpoint.state import Checkpoint
from stoker.compat import torch_private
from stoker.engine import worker_checks
from stoker.engine.autoscale import Autoscaler
from stoker.engine.config import LoaderConfig
from stoker.engine.index_stream import IndexStream
from stoker.engine.loader_state import LoaderState
from stoker.errors import Kind
from stoker.fetch import tensor_dataset
from stoker.fetch.map_style import reads_whole_batches
from stoker.fetch.spec import FetchSpec
from stoker.pool import launch
from stoker.pool.pool import WorkerPool
from stoker.pool.supervisor import Limits, Supervisor
from stoker.safety import audit
from stoker.safety.advice import BUILD_PER_WORKER
from stoker.safety.analysis import DatasetAnalysis
from stoker.safety.changes import DatasetSnapshot
from stoker.scheduling.policies import MAX_LOOK_AHEAD, RoundRobin, SplitBatches
from stoker.scheduling.scheduler import Scheduler
from stoker.scheduling.start_policy import Hazard, StartPlan, StartPolicy
from stoker.scheduling.worker_autotuner import MAX_WORKERS, WorkerAutotuner
from stoker.system import cores, memory, on_linux_route
from stoker.worker.arguments import WorkerSetup
from stoker.worker.payload import Unpicklable
from stoker.worker.state import WorkerState

if TYPE_CHECKING:
    from stoker.ray.pool import ActorPool

_SHARE_OF_FREE_MEMORY = 0.5


def start_workers(
    config: LoaderConfig, state: LoaderState, base_seed: int, checkpoint: Checkpoint | None
) -> RunningPool | None:
    """None if loading is to happen in the training process after all."""
    spec = config.spec
    history = state.start_history
    workers = config.workers
    if config.scales:
        if tensor_dataset.applies_to(spec):  # indexing a batch is quicker than asking for it
            state.metrics.started(0, "none", "A TensorDataset is faster without workers.")
            return None
        state.autotuner = state.autotuner or WorkerAutotuner(
            workers, threads_adapt=spec.threads == "auto"
        )
        workers = state.autotuner.workers
    policy = launch.start_policy(spec, config.multiprocessing_context)
    while True:
        analysis = DatasetAnalysis(spec) if spec.audit else None
        found = _audit(config, analysis, policy.method(history))
        for what in found.unchecked:
            state.warnings.warn_once(*worker_checks.unchecked(what))
        plan = policy.plan(workers, found.hazard, history)
        if plan.hazard is not None:
            _warn_of_fewer(plan, plan.hazard, state)
        if not plan.workers:
            state.metrics.started(0, plan.method, plan.reason)
            return None
        try:
            running = RunningPool(config, state, policy, plan, found, base_seed, checkpoint)
        except Unpicklable as error:
            _learn_from(error, policy, plan, state)
        else:
            running.late_starts.snapshot = None if analysis is None else DatasetSnapshot(analysis)
            return running
        # The next attempt is outside the handler, or a forked worker's errors would chain to it.


def _audit(config: LoaderConfig, analysis: DatasetAnalysis | None, method: str) -> audit.Audit:
    if analysis is None:
        return audit.Audit()
    return audit.inspect(
        analysis,
        MAX_WORKERS if config.scales else config.workers,
        forking=method == "fork",
        persistent=config.persistent,
        batch_size=config.sampler.batch_size,
    )


class _LateStarts:
    """The check that a worker which starts after the others gets the dataset as they have it."""

    def __init__(self, config: LoaderConfig, warnings: list[tuple[Kind, str]]) -> None:
        self._config = config
        self._warnings = warnings
        self.snapshot: DatasetSnapshot | None = None

    def changed(self) -> str | None:
        return None if self.snapshot is None else self.snapshot.changed()

    def may_add_worker(self) -> bool:
        return self.changed() is None

    def prepare(self, method: str) -> audit.Audit:
        """For a worker that has to start, changed or not."""
        if path := self.changed():
            message = (
                f"{path} has changed since the workers started. A worker that replaces another "
                "loads with the new value, and the others with the old. Change it between epochs, "
                "and call loader.close() afterwards if the workers are persistent."
            )
            self._warnings.append(("stale", message))
        spec = self._config.spec
        return _audit(self._config, DatasetAnalysis(spec) if spec.audit else None, method)


def _warn_of_fewer(plan: StartPlan, hazard: Hazard, state: LoaderState) -> None:
    if plan.workers:
        message = f"Loading with one worker, because {hazard.problem}."
    else:
        message = (
            f"Loading in the training process, as with num_workers=0: {hazard.problem.rstrip('.')}."
            "\nThere is no worker info there, and worker_init_fn and timeout do not apply."
        )
    state.warnings.warn_once("fewer", f"{message}\nFix: {hazard.fix}".rstrip())


def _learn_from(
    error: Unpicklable, policy: StartPolicy, plan: StartPlan, state: LoaderState
) -> None:
    history = state.start_history
    problem = f"workers that start by {plan.method} get the dataset as a pickle: {error}"
    if policy.may_resort_to_fork and not history.spawn_problem:
        history.spawn_problem = str(error)
    elif policy.is_explicit and policy.usual_method != "fork" and on_linux_route():
        # The script chose this method, and could choose another.
        warnings.warn(f"W{problem[1:]}. {BUILD_PER_WORKER}", UserWarning, stacklevel=2)
        raise (error.__cause__ or error) from None
    else:
        history.hazard = Hazard(0, problem, BUILD_PER_WORKER)


class RunningPool:
    """A started pool, with its scheduler, its supervisor and its checks."""

    def __init__(
        self,
        config: LoaderConfig,
        state: LoaderState,
        start_policy: StartPolicy,
        plan: StartPlan,
        found: audit.Audit,
        base_seed: int,
        checkpoint: Checkpoint | None,
    ) -> None:
        spec = config.spec
        history = state.start_history
        self._config = config
        self._state = state
        self._start_policy = start_policy
        self._hazard = found.hazard
        self._spawn_worked = history.spawn_works
        self.warnings: list[tuple[Kind, str]] = []
        """To give once the pool is consistent, since a filter may raise one as an error."""

        self.policy: RoundRobin | SplitBatches = RoundRobin()
        max_batches = config.prefetch * plan.workers
        if spec.by_sample:
            self.policy = SplitBatches(cores.available(), splits=_can_split(spec))
            max_workers = MAX_WORKERS if config.scales else plan.workers
            max_batches = MAX_LOOK_AHEAD * config.prefetch * max_workers
        self.scheduler = Scheduler(
            self.policy,
            prefetch=config.prefetch,
            in_order=config.in_order,
            memory_limit=config.memory_limit or int(memory.available() * _SHARE_OF_FREE_MEMORY),
            max_batches=max_batches,
        )

        self.late_starts = _LateStarts(config, self.warnings)
        self._launcher = launch.WorkerLauncher(
            spec, start_policy, history, found, _actors(spec, state), self.late_starts.prepare
        )
        self.pool = WorkerPool(
            spec, self._launcher, state.resources.borrow_slabs(), config.stall_warning
        )
        model = WorkerSetup(0, plan.workers, base_seed, threads=state.metrics.threads)
        compares = plan.workers > 1 and (spec.is_iterable or not history.samples_are_compared)
        saved = [] if spec.by_sample else restore.worker_states(checkpoint, plan.workers)
        setups = [
            model._replace(
                id=worker,
                compares_samples=compares,
                state=saved[worker] if saved else WorkerState(),
                resumes_stream=bool(saved) and spec.is_iterable,
            )
            for worker in range(plan.workers)
        ]
        self.pool.add(setups, self.scheduler.add_worker)
        state.metrics.started(plan.workers, plan.method, plan.reason)

        self.supervisor = Supervisor(
            self.pool,
            spec,
            Limits(config.timeout, config.stall_warning, config.max_restarts),
            history,
            self.warnings,
            has_helper_threads=found.has_helper_threads,
            on_fault=state.warnings.note_fault,
        )
        self.checks = worker_checks.WorkerChecks(spec, plan.workers, self.warnings)
        self.autoscaler = None
        if state.autotuner is not None and config.scales and plan.hazard is None:
            self.autoscaler = Autoscaler(
                state.autotuner,
                self.pool,
                self.scheduler,
                state.metrics,
                model,
                self.late_starts.may_add_worker,
            )
        for repair in found.repairs:
            if repair.what:
                state.warnings.note_repair(repair.what)

    def start_epoch(self, indices: IndexStream, *, is_first: bool) -> None:
        self.supervisor.pass_number = indices.pass_number
        may_warn = not is_first and not self._state.warnings.has_warned("stale")
        if may_warn and (path := self.late_starts.changed()):
            message = (
                f"{path} has changed, but persistent workers keep the copy that they started "
                "with. Call loader.close() after the change, so that new workers start."
            )
            if self._state.metrics.start_method != "fork":
                message += (
                    " These workers import modules anew, so if it is a module's variable, also "
                    "move it to the dataset."
                )
            self._state.warnings.warn("stale", message)

    def record_restarts(self) -> bool:
        """Bring stats() up to date with what the supervisor has done. False if that is nothing."""
        metrics = self._state.metrics
        history = self._state.start_history
        restarts = self.supervisor.restarts
        self.supervisor.restarts = 0
        metrics.restarts += restarts
        plan = self._start_policy.plan(len(self.pool), self._hazard, history)
        metrics.started(len(self.pool), plan.method, plan.reason)
        if history.spawn_works and not self._spawn_worked and not self._config.persistent:
            self._spawn_worked = True
            self._launcher.prepare_later_epochs()
        return restarts > 0

    def give_warnings(self) -> None:
        self._state.start_history.samples_are_compared |= self.checks.has_compared_samples
        while self.warnings:
            kind, message = self.warnings.pop(0)
            is_recurring = kind in ("stall", "restart", "cache")
            (self._state.warnings.warn if is_recurring else self._state.warnings.warn_once)(
                kind, message
            )


def _can_split(spec: FetchSpec) -> bool:
    """Threads already share a batch out, and a whole read cannot be cut."""
    whole = reads_whole_batches(spec) or tensor_dataset.applies_to(spec)
    edited_rules = spec.collates_by_default and not torch_private.collate_rules_are_torchs()
    shares_memory = spec.executor == "local"
    return spec.batched and spec.threads == 1 and shares_memory and not (whole or edited_rules)


def _actors(spec: FetchSpec, state: LoaderState) -> ActorPool | None:
    if spec.executor != "ray":
        return None
    from stoker.ray.pool import ActorPool, IdleActors  # which few programs need

    resources = state.resources
    resources.idle_actors = resources.idle_actors or IdleActors()
    return ActorPool(spec, resources.idle_actors)
