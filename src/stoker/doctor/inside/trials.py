"""Tries other arguments on a loader's own dataset, once the script has ended or been stopped.

Each trial is a guarded fork, so all start from the same state and none leaves a trace in the
script. The training step is imitated: it takes as long, and as much CPU, as it was seen to.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import itertools
import json
import os
import random
import select
import signal
import time
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from stoker import options
from stoker.doctor.analysis import diagnosis, plans
from stoker.doctor.analysis.plans import Plan
from stoker.doctor.folder import Folder
from stoker.doctor.inside import description, guard
from stoker.doctor.records import Ending, Trial
from stoker.engine import observation
from stoker.fetch.spec import FetchSpec
from stoker.loader import DataLoader
from stoker.pool import launch
from stoker.safety import audit
from stoker.system import cores, native_pools

_MOST_LOADERS = 2
_LOOK_AT_MACHINE = 0.1  # seconds
_KEPT_WITH_WORKERS = (
    "prefetch_factor",
    "persistent_workers",
    "multiprocessing_context",
    "in_order",
)


@dataclass(frozen=True)
class Recipe:
    """Enough to make a loader again. The loader itself would keep its workers alive."""

    loader: str
    job: FetchSpec
    keys: Iterable[Any]
    arguments: dict[str, Any]

    @classmethod
    def of(cls, loader: Any, name: str) -> Recipe:
        job, extra = description.job_of(loader), loader._options
        names = ("num_workers", *(_KEPT_WITH_WORKERS if loader.num_workers else ()))
        arguments = {name: getattr(loader, name) for name in names}
        for option in ("schedule", "threads", "on_error", "max_errors", "memory_limit"):
            arguments[option] = getattr(extra, option)
        return cls(name, job, loader.batch_sampler if job.batched else loader.sampler, arguments)


def run(folder: Folder, recipes: list[Recipe], *, stopped: bool) -> None:
    if not recipes or not hasattr(os, "fork"):
        return
    recording = folder.read(Ending("deadline") if stopped else Ending("exited", 0))
    by_name = {recipe.loader: recipe for recipe in recipes}
    wanted = [
        p for p in diagnosis.trial_plans(recording, folder.trial_seconds) if p.loader in by_name
    ]
    for plan in wanted[:_MOST_LOADERS]:
        for number, changes in enumerate([{}, *plan.candidates]):
            meter = cores.IdleMeter()
            time.sleep(_LOOK_AT_MACHINE)
            idle = min(meter.since_last(), os.cpu_count() or 1)
            # Each has its own seed, lest a shuffled one find its samples in the last one's cache.
            trial = _in_a_fork(by_name[plan.loader], plan, changes, number)
            folder.append(os.getpid(), [trial._replace(idle_cores=idle)])
            if trial.failure and not changes:
                break


def _in_a_fork(recipe: Recipe, plan: Plan, changes: dict[str, Any], seed: int) -> Trial:
    repairs = audit.inspect(recipe.job, 2, forking=True).repairs
    reader, writer = os.pipe()
    with open(reader, "rb") as answer:
        with open(writer, "wb") as reply:
            try:
                with native_pools.stopped(blas=False), warnings.catch_warnings():
                    warnings.simplefilter("ignore")
                    if (pid := os.fork()) == 0:
                        gc.freeze()  # the script's garbage is not the trial's to finalise
            except (OSError, RuntimeError) as error:
                return Trial(recipe.loader, changes, [], f"it could not be started ({error})")
            if pid == 0:
                try:
                    result = _attempt(recipe, plan, changes, seed, [r.run for r in repairs])
                    reply.write(json.dumps(result).encode() + b"\n")
                    reply.flush()
                finally:
                    os._exit(0)
        try:
            waiting = select.poll()
            waiting.register(answer, select.POLLIN)
            if not waiting.poll(1000 * plan.limit):
                return Trial(recipe.loader, changes, [], "it took too long")
            epochs, failure = json.loads(answer.readline() or '[[], "it crashed"]')
            return Trial(recipe.loader, changes, epochs, failure)
        finally:
            with contextlib.suppress(OSError):  # the script may reap children by itself
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)


def _attempt(
    recipe: Recipe, plan: Plan, changes: dict[str, Any], seed: int, repairs: list[Any]
) -> tuple[list[float], str]:
    try:
        observation.make_observer = None
        options.defaults.clear()
        warnings.simplefilter("ignore")
        guard.disarm_open_files()
        for repair in repairs:
            repair()
        guard.forbid_side_effects()
        random.seed(seed)
        np.random.seed(seed)
        torch.default_generator.manual_seed(seed)
        return _time_epochs(recipe, plan, changes), ""
    except BaseException as error:
        if type(error).__name__ == guard.SideEffect.__name__:
            return [], str(error).splitlines()[0]
        return [], f"it raised {type(error).__name__}: {error}".splitlines()[0][:300]


class _FirstKeys:
    def __init__(self, keys: Iterable[Any], count: int) -> None:
        self._keys, self._count = keys, count

    def __iter__(self) -> Iterator[Any]:
        return itertools.islice(self._keys, self._count)


def _build(recipe: Recipe, changes: dict[str, Any], count: int) -> DataLoader[Any]:
    job, arguments = recipe.job, {**recipe.arguments, **changes}
    if not arguments["num_workers"]:
        arguments.pop("prefetch_factor", None)
    keys, start = _FirstKeys(recipe.keys, count), job.worker_init_fn
    if launch.default_method(arguments.get("multiprocessing_context")) != "fork":
        start = functools.partial(guard.guarded_start, start)
    arguments |= {"batch_sampler": keys} if job.batched else {"sampler": keys, "batch_size": None}
    return DataLoader(job.dataset, collate_fn=job.collate_fn, worker_init_fn=start, **arguments)


def _time_epochs(recipe: Recipe, plan: Plan, changes: dict[str, Any]) -> list[float]:
    epochs: list[float] = []
    with _build(recipe, changes, plan.cut or plan.batches) as loader:
        workers, spent = max(1, loader.num_workers), 0.0
        fewest = 2 if plan.repeats and loader.persistent_workers else 1
        while len(epochs) < fewest or spent < plan.seconds / 2:
            began, arrivals = time.monotonic(), list[float]()
            for _ in loader:
                arrivals.append(time.monotonic() - began)
                enough = len(arrivals) >= 3 * workers and not len(arrivals) % workers
                if not plan.cut and enough and arrivals[-1] - arrivals[0] >= plan.seconds:
                    return [*epochs, plans.whole_epoch(plan, arrivals, arrivals[-1], workers)]
                _step(plan)
            seconds = time.monotonic() - began
            epochs.append(plans.whole_epoch(plan, arrivals, seconds, workers))
            spent += seconds
            if not plan.repeats:
                loader.close()
    return epochs


def _step(plan: Plan) -> None:
    until = time.process_time() + plan.step_cpu
    square = torch.ones(192, 192) if plan.step_cpu > 1.2 * plan.step else None
    while time.process_time() < until:
        if square is not None:  # the step used several cores
            square @ square
    if plan.step - plan.step_cpu > 1e-4:
        time.sleep(plan.step - plan.step_cpu)
