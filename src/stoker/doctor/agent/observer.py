"""Observes every loader of this process, and ends the script when the doctor says so."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import sys
import threading
import time
import traceback
import weakref
from collections import Counter
from dataclasses import dataclass
from multiprocessing import util
from types import TracebackType
from typing import Any, NoReturn

import psutil
import torch
from torch.utils.data import get_worker_info

from stoker.doctor import locations
from stoker.doctor.agent import description, stacks, trials
from stoker.doctor.agent.process import MemoryMonitor, agent_here
from stoker.doctor.agent.profiler import LoaderProfiler
from stoker.doctor.folder import CALL_SLOTS, CALLS, DONE, TRYING, Folder
from stoker.doctor.records import (
    CacheUse,
    Call,
    Frame,
    ImageWork,
    LoaderCreated,
    Note,
    UncaughtError,
    Work,
    WorkerStarted,
)
from stoker.engine import observation
from stoker.errors import text_of
from stoker.fetch.spec import length_of
from stoker.loader import DataLoader
from stoker.samplers import ranks

_MAX_SLOWEST = 3
_MAX_RECIPES = 8
_MAX_NOTES = 50  # of one kind
_MAX_MESSAGE_LENGTH = 8000
_TOTALS_INTERVAL = 0.25  # seconds

_sites: set[tuple[Frame, ...]] = set()
_trainings: dict[int, _TrainingProcess] = {}


def attach(folder: Folder) -> None:
    try:
        agent_here(folder)
    except OSError:  # the doctor has gone, or is on another machine
        return
    observation.make_observer = functools.partial(_observe, folder)
    _note_crashes(folder)


def _observe(folder: Folder, loader: Any) -> observation.Observer | None:
    # A loader inside a worker is part of the dataset.
    return _Observer(folder, loader) if get_worker_info() is None else None


def _note_crashes(folder: Folder) -> None:
    show = sys.excepthook

    def note(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        folder.append(
            os.getpid(), [UncaughtError(os.getpid(), _summary(error), stacks.of_traceback(trace))]
        )
        show(kind, error, trace)

    sys.excepthook = note


def _summary(error: BaseException) -> str:
    return "".join(traceback.format_exception_only(error)).strip()[:_MAX_MESSAGE_LENGTH]


def _is_out_of_memory(error: Exception) -> bool:
    """torch's CPU allocator raises a plain RuntimeError. CUDA's error is no MemoryError either."""
    if isinstance(error, MemoryError | torch.cuda.OutOfMemoryError):
        return True
    return isinstance(error, RuntimeError) and "DefaultCPUAllocator: " in text_of(error)


@dataclass(frozen=True)
class _Hook:
    """The callable that starts profiling in each worker. It can be pickled."""

    folder: Folder
    loader: str

    def __call__(self, worker: int | None, status: memoryview) -> None:
        if worker is None:
            training = _trainings.get(os.getpid())
            if training is not None and (observer := training.observers.get(self.loader)):
                observer.load_here(status)
        elif os.path.isdir(self.folder.path):
            agent = agent_here(self.folder)
            info = get_worker_info()
            self.folder.append(
                agent.pid, [WorkerStarted(self.loader, agent.pid, worker, time.monotonic())]
            )
            profiler = LoaderProfiler(self.loader, agent.pid, worker, agent.number_stack)
            profiler.status = status
            profiler.clock.enter()
            agent.profilers.add(profiler)
            agent.datasets[self.loader] = info and info.dataset
            agent.start(MemoryMonitor(self.loader, agent.pid, worker))


class _TrainingProcess:
    """The doctor's state in a process that iterates loaders."""

    def __init__(self, folder: Folder) -> None:
        self.agent = agent_here(folder)
        self.numbers = itertools.count()
        self.observers: weakref.WeakValueDictionary[str, _Observer] = weakref.WeakValueDictionary()
        self.recipes: list[tuple[Any, trials.LoaderRecipe]] = []
        self._ending = threading.Lock()
        self.agent.start(MemoryMonitor("", self.agent.pid, None))
        # Unlike atexit, this also runs in a rank that multiprocessing has started.
        util.Finalize(None, self._finish, kwargs={"stopped": False}, exitpriority=100)

    def remember(self, purpose: Any, recipe: trials.LoaderRecipe) -> None:
        """A script that makes a loader for each epoch must not have all of its datasets kept."""
        kept = [(p, r) for p, r in self.recipes if p != purpose or r.loader in self.observers]
        self.recipes = [*kept, (purpose, recipe)][-_MAX_RECIPES:]

    def _finish(self, *, stopped: bool) -> bool:
        if not self._ending.acquire(blocking=False):
            return False
        folder = self.agent.folder
        pid = self.agent.pid
        with contextlib.suppress(OSError):
            folder.file(pid, TRYING).write_text("stopped" if stopped else "")
            try:
                self.agent.halt()
                if folder.trial_seconds and not hasattr(sys, "last_value"):  # set by a crash
                    for observer in list(self.observers.values()):
                        observer.close_loader()
                    trials.run(folder, [recipe for _, recipe in self.recipes], stopped=stopped)
            finally:
                folder.file(pid, DONE).touch()
        return True

    def stop(self) -> NoReturn:
        """Between two steps no file is half written. A lone process unwinds, and so cleans up."""
        first = self._finish(stopped=True)
        folder = self.agent.folder
        alone = os.getppid() == folder.doctor and folder.pids(CALLS) == {os.getpid()}
        if first and alone and threading.current_thread() is threading.main_thread():
            raise SystemExit(0)
        while psutil.pid_exists(folder.doctor):
            time.sleep(0.2)
        os._exit(1)


class _Observer(observation.Observer):
    """The observer that turns what one loader reports into records."""

    measures_cache = True

    def __init__(self, folder: Folder, loader: Any) -> None:
        self._folder = folder
        self._loader = weakref.ref(loader)
        self._metrics = weakref.ref(
            loader._stoker_state.metrics
        )  # an iterator can outlive its loader
        self._site = stacks.of_users(sys._getframe())
        self._pid = 0
        self._notes = Counter[str]()
        self._has_delivered = False
        self._totals_due = 0.0
        self._samples = 0  # with those that were loaded ahead
        if tuple(self._site) not in _sites:
            _sites.add(tuple(self._site))
            folder.append(os.getpid(), [LoaderCreated(self._site)])

    def _register(self, loader: Any) -> None:
        pid = self._pid = os.getpid()
        training = self._training = _trainings.get(pid) or _TrainingProcess(self._folder)
        _trainings[pid] = training
        agent = self._agent = training.agent
        self._number = next(training.numbers)
        self._name = f"{pid}.{self._number}"
        self._slot = 2 * (self._number % CALL_SLOTS)
        described = description.describe(loader, self._name, pid, self._site)
        if self._folder.trial_seconds and not described.is_iterable:
            purpose = tuple(self._site), described.dataset, described.length
            training.remember(purpose, trials.LoaderRecipe.of(loader, self._name))
        self._length = None if described.is_iterable else length_of(loader.dataset)
        agent.add(described)
        agent.flush()
        self._calls = agent.calls
        self._profiler = LoaderProfiler(self._name, pid, None, agent.number_stack)
        agent.profilers.add(self._profiler)
        weakref.finalize(self, agent.profilers.discard, self._profiler)
        weakref.finalize(self, agent.datasets.pop, self._name, None)
        training.observers[self._name] = self
        self._cpu_at_leaving = time.process_time()

    @property
    def worker_hook(self) -> _Hook:  # type: ignore[override]
        """Read for each new iterator: its arguments are final then, and its process known."""
        if self._pid != os.getpid():
            self._register(self._loader())
        return _Hook(self._folder, self._name)

    def load_here(self, status: memoryview) -> None:
        self._profiler.status = status
        self._agent.datasets[self._name] = getattr(self._loader(), "dataset", None)

    def close_loader(self) -> None:
        if (loader := self._loader()) is not None and not self._profiler.active:
            with contextlib.suppress(Exception):
                DataLoader.close(loader)

    def entered(self, at: float, *, new_epoch: bool) -> None:
        self._step_cpu = time.process_time() - self._cpu_at_leaving
        if self._agent.must_stop and self._pid == os.getpid():
            if not new_epoch:  # the last step counts too: a slow loop has had few
                self._agent.add(Call(self._name, at, at, "stop", self._step_cpu))
            self._training.stop()
        self._began = at
        self._handling = sys.exc_info()[1]
        self._calls[self._slot] = self._number
        self._calls[self._slot + 1] = at
        profiler = self._profiler
        profiler.follow_this_thread()
        profiler.clock.enter()
        profiler.starting = new_epoch
        profiler.active = True

    def left(self, at: float, *, delivered: bool) -> None:
        profiler = self._profiler
        profiler.active = False
        profiler.clock.leave()
        self._calls[self._slot + 1] = 0.0
        kind: Any = "batch" if delivered else "iter" if profiler.starting else "end"
        self._agent.add(Call(self._name, self._began, at, kind, self._step_cpu))
        if kind == "end" or (delivered and at >= self._totals_due):
            self._totals_due = at + _TOTALS_INTERVAL
            self._add_totals()
        if delivered and not self._has_delivered:
            self._has_delivered = True
            self._agent.flush()  # or a native crash right after it would seem to hit every sample
        error = sys.exc_info()[1]
        handling = self._handling
        self._handling = None
        if error is not handling and error is not None and not isinstance(error, StopIteration):
            self._note_error(error)
        self._cpu_at_leaving = time.process_time()

    def _add_totals(self) -> None:
        if (metrics := self._metrics()) is None:
            return
        images = metrics.images
        if images.share is not None or images.off_reason:
            notes = images.off_reason or "", images.slow_line or ""
            self._agent.add(ImageWork(self._name, images.fast, images.slow, *notes))
        cache = metrics.cache
        if self._samples and self._length and (cache.capacity or cache.offered_bytes):
            sizes = cache.capacity, cache.needed, cache.offered_bytes
            share = cache.offered_seconds / (metrics.busy or 1)
            seen = self._samples * (ranks.current().total if cache.capacity else 1) / self._length
            self._agent.add(CacheUse(self._name, seen, *sizes, share))

    def _note_error(self, error: BaseException) -> None:
        if isinstance(error, Exception):
            # A worker's frames come as text: in the message, a note, or the cause.
            frames = locations.frames_in("".join(traceback.format_exception(error)))
            frames = locations.called_by_loader(frames) or [f for f in frames if f.users][-1:]
            if _is_out_of_memory(error):
                self._note("out-of-memory", _summary(error), frames)
            self._note("raised", _summary(error), frames)
        else:  # Ctrl-C, perhaps because of a hang
            self._note("interrupted", type(error).__name__, [])

    def worked(self, work: observation.Work) -> None:
        self._samples += work.samples
        times = work.sample_times
        self._agent.add(
            Work(
                self._name,
                work.pid,
                work.worker,
                work.began,
                work.seconds,
                work.collate_seconds,
                work.pack_seconds,
                work.samples,
                work.size,
                times[len(times) // 2][0] if times else 0.0,
                [(seconds, stacks.json_index(key)) for seconds, key in times[:_MAX_SLOWEST]],
            )
        )

    def noted(self, kind: str, message: str) -> None:
        self._note(kind, message[:_MAX_MESSAGE_LENGTH], locations.frames_in(message))

    def _note(self, kind: str, message: str, frames: list[Frame]) -> None:
        self._notes[kind] += 1
        if self._pid and self._notes[kind] <= _MAX_NOTES:
            self._agent.add(Note(self._name, time.monotonic(), kind, message, frames))
            self._agent.flush()
