"""Tries other arguments on a loader's own dataset, once the script has ended or been stopped.

Each trial is a fork, so all start from the same state. The training step is imitated: it takes as
long, and as much CPU, as it was seen to. The dataset's code has been read for side effects already,
and an audit hook stops a trial before one that was out of sight.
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
import sys
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from stoker import options
from stoker.doctor import locations
from stoker.doctor.agent import description, stacks
from stoker.doctor.analysis import diagnosis, tuning
from stoker.doctor.analysis.tuning import TrialPlan
from stoker.doctor.folder import Folder
from stoker.doctor.records import Ending, Trial
from stoker.engine import observation
from stoker.errors import StokerWarning
from stoker.fetch.spec import FetchSpec
from stoker.loader import DataLoader
from stoker.pool import launch
from stoker.safety import audit
from stoker.safety.analysis import DatasetAnalysis
from stoker.system import cores, native_pools, procfs

_MAX_LOADERS = 2
_IDLE_CHECK_SECONDS = 0.1  # seconds
_KEPT_WITH_WORKERS = (
    "prefetch_factor",
    "persistent_workers",
    "multiprocessing_context",
    "in_order",
)
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND
_CHANGES = frozenset(
    {"os.remove", "os.rename", "os.rmdir", "os.mkdir", "os.truncate", "os.link", "os.symlink"}
    | {"os.system", "os.exec", "os.posix_spawn", "subprocess.Popen", "smtplib.send"}
)
_CHANGING_REQUESTS = (b"POST ", b"PUT ", b"PATCH ", b"DELETE ")
_MEMORY = ("/memfd:", "/dev/shm/")


@dataclass(frozen=True)
class LoaderRecipe:
    """What it takes to make a loader again. The loader itself would keep its workers alive."""

    loader: str
    spec: FetchSpec
    keys: Iterable[Any]
    arguments: dict[str, Any]

    @classmethod
    def of(cls, loader: Any, name: str) -> LoaderRecipe:
        spec = description.spec_of(loader)
        extra = loader._stoker_options
        names = ("num_workers", *(_KEPT_WITH_WORKERS if loader.num_workers else ()))
        arguments = {name: getattr(loader, name) for name in names}
        for option in ("schedule", "threads", "on_error", "max_errors", "memory_limit"):
            arguments[option] = getattr(extra, option)
        return cls(name, spec, loader.batch_sampler if spec.batched else loader.sampler, arguments)


def run(folder: Folder, recipes: list[LoaderRecipe], *, stopped: bool) -> None:
    if not recipes or not hasattr(os, "fork"):
        return
    recording = folder.read(Ending("deadline") if stopped else Ending("exited", 0))
    by_name = {recipe.loader: recipe for recipe in recipes}
    wanted = [
        p for p in diagnosis.trial_plans(recording, folder.trial_seconds) if p.loader in by_name
    ]
    for plan in wanted[:_MAX_LOADERS]:
        for number, changes in enumerate([{}, *plan.candidates]):
            meter = cores.IdleMeter()
            time.sleep(_IDLE_CHECK_SECONDS)
            idle = min(meter.since_last(), os.cpu_count() or 1)
            # Each has its own seed, lest a shuffled one find its samples in the last one's cache.
            trial = _in_a_fork(by_name[plan.loader], plan, changes, number)
            folder.append(os.getpid(), [trial._replace(idle_cores=idle)])
            if trial.failure and not changes:
                break


def _in_a_fork(recipe: LoaderRecipe, plan: TrialPlan, changes: dict[str, Any], seed: int) -> Trial:
    repairs = audit.inspect(DatasetAnalysis(recipe.spec), 2, forking=True).repairs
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
    recipe: LoaderRecipe, plan: TrialPlan, changes: dict[str, Any], seed: int, repairs: list[Any]
) -> tuple[list[float], str]:
    try:
        observation.make_observer = None
        options.defaults.clear()
        warnings.simplefilter("ignore")
        warnings.simplefilter("ignore", StokerWarning)  # which gets past a blanket filter
        disarm_open_files()
        for repair in repairs:
            repair()
        forbid_side_effects()
        random.seed(seed)
        np.random.seed(seed)
        torch.default_generator.manual_seed(seed)
        return _time_epochs(recipe, plan, changes), ""
    except BaseException as error:
        if type(error).__name__ == SideEffect.__name__:
            return [], str(error).splitlines()[0]
        return [], f"it raised {type(error).__name__}: {error}".splitlines()[0][:300]


class _FirstIndices:
    """A sampler that gives the first `count` indices of another."""

    def __init__(self, keys: Iterable[Any], count: int) -> None:
        self._keys = keys
        self._count = count

    def __iter__(self) -> Iterator[Any]:
        return itertools.islice(self._keys, self._count)


def _build(recipe: LoaderRecipe, changes: dict[str, Any], count: int) -> DataLoader[Any]:
    spec = recipe.spec
    arguments = {**recipe.arguments, **changes}
    if not arguments["num_workers"]:
        arguments.pop("prefetch_factor", None)
    keys = _FirstIndices(recipe.keys, count)
    start = spec.worker_init_fn
    if launch.default_method(arguments.get("multiprocessing_context")) != "fork":
        start = functools.partial(guarded_start, start)
    arguments |= {"batch_sampler": keys} if spec.batched else {"sampler": keys, "batch_size": None}
    return DataLoader(spec.dataset, collate_fn=spec.collate_fn, worker_init_fn=start, **arguments)


def _time_epochs(recipe: LoaderRecipe, plan: TrialPlan, changes: dict[str, Any]) -> list[float]:
    epochs: list[float] = []
    with _build(recipe, changes, plan.cut or plan.batches) as loader:
        workers = max(1, loader.num_workers)
        spent = 0.0
        fewest = 2 if plan.repeats and loader.persistent_workers else 1
        while len(epochs) < fewest or spent < plan.seconds / 2:
            began = time.monotonic()
            arrivals = list[float]()
            for _ in loader:
                arrivals.append(time.monotonic() - began)
                enough = len(arrivals) >= 3 * workers and not len(arrivals) % workers
                if not plan.cut and enough and arrivals[-1] - arrivals[0] >= plan.seconds:
                    return [*epochs, tuning.whole_epoch(plan, arrivals, arrivals[-1], workers)]
                _step(plan)
            seconds = time.monotonic() - began
            epochs.append(tuning.whole_epoch(plan, arrivals, seconds, workers))
            spent += seconds
            if not plan.repeats:
                loader.close()
    return epochs


def _step(plan: TrialPlan) -> None:
    until = time.process_time() + plan.step_cpu
    square = torch.ones(192, 192) if plan.step_cpu > 1.2 * plan.step else None
    while time.process_time() < until:
        if square is not None:  # the step used several cores
            square @ square
    if plan.step - plan.step_cpu > 1e-4:
        time.sleep(plan.step - plan.step_cpu)


class SideEffect(BaseException):
    """The signal that stops a trial before it changes something, past any `except Exception`."""


def forbid_side_effects() -> None:
    sys.dont_write_bytecode = True
    sys.addaudithook(_refuse_changes)


def guarded_start(worker_init_fn: Callable[[int], None] | None, worker: int) -> None:
    """For workers that are not forks of a guarded process."""
    forbid_side_effects()
    if worker_init_fn is not None:
        worker_init_fn(worker)


def _refuse_changes(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "open":
        path, _, flags = arguments
        changes = flags & _WRITING and not isinstance(path, int) and path != os.devnull
        what = "write to a file"
    elif event == "http.client.send":
        changes = isinstance(arguments[1], bytes) and arguments[1].startswith(_CHANGING_REQUESTS)
        what = "send a request that changes something"
    else:
        changes = event in _CHANGES and not (event == "os.mkdir" and os.path.isdir(arguments[0]))
        what = f"call {event}"
    if changes and not _is_stokers_doing():
        raise SideEffect(f"the dataset would {what}")


def _is_stokers_doing() -> bool:
    for frame in stacks.outwards(sys._getframe(2)):
        file = frame.f_code.co_filename
        if file.startswith(locations.PACKAGE):
            return not file.startswith(locations.PACKAGE + "readers")
        if not file.startswith((locations.STANDARD_LIBRARY, "<frozen")) or "-packages" in file:
            return False
    return False


def disarm_open_files() -> None:
    """Each becomes read-only, with an offset of its own. Output goes nowhere."""
    with open(os.devnull, "r+b") as nowhere:
        for standard in range(3):
            os.dup2(nowhere.fileno(), standard)
    for descriptor in procfs.open_regular_files():
        with contextlib.suppress(OSError):
            path = procfs.path_of(descriptor)
            if not os.readlink(path).startswith(_MEMORY):
                offset = os.lseek(descriptor, 0, os.SEEK_CUR)
                with open(path if os.access(path, os.R_OK) else os.devnull, "rb") as copy:
                    copy.seek(offset)
                    os.dup2(copy.fileno(), descriptor)
