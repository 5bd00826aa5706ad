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
from dataclasses import dataclass
from multiprocessing import util
from types import TracebackType
from typing import Any, NoReturn

import psutil
from torch.utils.data import get_worker_info

from stoker.doctor import places
from stoker.doctor.folder import CALL_SLOTS, CALLS, DONE, TRYING, Folder
from stoker.doctor.inside import description, stacks, station, trials
from stoker.doctor.inside.sampler import Watch
from stoker.doctor.inside.vitals import Nurse
from stoker.doctor.records import Call, Crash, Frame, Joined, Made, Note, Work
from stoker.engine import observation
from stoker.loader import DataLoader

_SLOWEST_KEPT = 3
_MOST_RECIPES = 8
_MOST_NOTES = 50
_LONGEST_MESSAGE = 8000

_sites: set[tuple[Frame, ...]] = set()
_trainings: dict[int, _Training] = {}


def attach(folder: Folder) -> None:
    try:
        station.here(folder)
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
            os.getpid(), [Crash(os.getpid(), _summary(error), stacks.of_traceback(trace))]
        )
        show(kind, error, trace)

    sys.excepthook = note


def _summary(error: BaseException) -> str:
    return "".join(traceback.format_exception_only(error)).strip()[:_LONGEST_MESSAGE]


@dataclass(frozen=True)
class _Hook:
    folder: Folder
    loader: str

    def __call__(self, worker: int | None, cells: memoryview) -> None:
        if worker is None:
            training = _trainings.get(os.getpid())
            if training is not None and (observer := training.observers.get(self.loader)):
                observer.load_here(cells)
        elif os.path.isdir(self.folder.path):
            here, info = station.here(self.folder), get_worker_info()
            self.folder.append(here.pid, [Joined(self.loader, here.pid, worker, time.monotonic())])
            watch = Watch(self.loader, here.pid, worker, here.number_stack)
            watch.cells = cells
            watch.clock.enter()
            here.watches.add(watch)
            here.datasets[self.loader] = info and info.dataset
            here.start(Nurse(self.loader, here.pid, worker))


class _Training:
    """A process that iterates loaders."""

    def __init__(self, folder: Folder) -> None:
        self.station = station.here(folder)
        self.numbers = itertools.count()
        self.observers: weakref.WeakValueDictionary[str, _Observer] = weakref.WeakValueDictionary()
        self.recipes: list[tuple[Any, trials.Recipe]] = []
        self._ending = threading.Lock()
        self.station.start(Nurse("", self.station.pid, None))
        # Unlike atexit, this also runs in a rank that multiprocessing has started.
        util.Finalize(None, self._finish, kwargs={"stopped": False}, exitpriority=100)

    def remember(self, purpose: Any, recipe: trials.Recipe) -> None:
        """A script that makes a loader for each epoch must not have all of its datasets kept."""
        kept = [(p, r) for p, r in self.recipes if p != purpose or r.loader in self.observers]
        self.recipes = [*kept, (purpose, recipe)][-_MOST_RECIPES:]

    def _finish(self, *, stopped: bool) -> bool:
        if not self._ending.acquire(blocking=False):
            return False
        folder, pid = self.station.folder, self.station.pid
        with contextlib.suppress(OSError):
            folder.file(pid, TRYING).write_text("stopped" if stopped else "")
            try:
                self.station.halt()
                if folder.trial_seconds and not hasattr(sys, "last_value"):  # set by a crash
                    for observer in list(self.observers.values()):
                        observer.close_loader()
                    trials.run(folder, [recipe for _, recipe in self.recipes], stopped=stopped)
            finally:
                folder.file(pid, DONE).touch()
        return True

    def stop(self) -> NoReturn:
        """Between two steps no file is half written. A lone process unwinds, and so cleans up."""
        first, folder = self._finish(stopped=True), self.station.folder
        alone = os.getppid() == folder.doctor and folder.pids(CALLS) == {os.getpid()}
        if first and alone and threading.current_thread() is threading.main_thread():
            raise SystemExit(0)
        while psutil.pid_exists(folder.doctor):
            time.sleep(0.2)
        os._exit(1)


class _Observer(observation.Observer):
    def __init__(self, folder: Folder, loader: Any) -> None:
        self._folder, self._loader = folder, weakref.ref(loader)
        self._site = stacks.of_users(sys._getframe())
        self._pid = self._notes = 0
        if tuple(self._site) not in _sites:
            _sites.add(tuple(self._site))
            folder.append(os.getpid(), [Made(self._site)])

    def _enrol(self, loader: Any) -> None:
        pid = self._pid = os.getpid()
        training = self._training = _trainings.get(pid) or _Training(self._folder)
        _trainings[pid] = training
        here = self._station = training.station
        self._number = next(training.numbers)
        self._name, self._slot = f"{pid}.{self._number}", 2 * (self._number % CALL_SLOTS)
        described = description.describe(loader, self._name, pid, self._site)
        if self._folder.trial_seconds and not described.is_stream:
            purpose = tuple(self._site), described.dataset, described.length
            training.remember(purpose, trials.Recipe.of(loader, self._name))
        here.add(described)
        here.flush()
        self._calls = here.calls
        self._watch = Watch(self._name, pid, None, here.number_stack)
        here.watches.add(self._watch)
        weakref.finalize(self, here.watches.discard, self._watch)
        weakref.finalize(self, here.datasets.pop, self._name, None)
        training.observers[self._name] = self
        self._cpu_at_leaving = time.process_time()

    @property
    def worker_hook(self) -> _Hook:  # type: ignore[override]
        """Read for each new iterator: its arguments are final then, and its process known."""
        if self._pid != os.getpid():
            self._enrol(self._loader())
        return _Hook(self._folder, self._name)

    def load_here(self, cells: memoryview) -> None:
        self._watch.cells = cells
        self._station.datasets[self._name] = getattr(self._loader(), "dataset", None)

    def close_loader(self) -> None:
        if (loader := self._loader()) is not None and not self._watch.active:
            with contextlib.suppress(Exception):
                DataLoader.close(loader)

    def entered(self, at: float, *, new_epoch: bool) -> None:
        self._step_cpu = time.process_time() - self._cpu_at_leaving
        if self._station.must_stop and self._pid == os.getpid():
            if not new_epoch:  # the last step counts too: a slow loop has had few
                self._station.add(Call(self._name, at, at, "stop", self._step_cpu))
            self._training.stop()
        self._began, self._handling = at, sys.exc_info()[1]
        self._calls[self._slot], self._calls[self._slot + 1] = self._number, at
        watch = self._watch
        watch.follow_this_thread()
        watch.clock.enter()
        watch.starting, watch.active = new_epoch, True

    def left(self, at: float, *, delivered: bool) -> None:
        watch = self._watch
        watch.active = False
        watch.clock.leave()
        self._calls[self._slot + 1] = 0.0
        kind: Any = "batch" if delivered else "iter" if watch.starting else "end"
        self._station.add(Call(self._name, self._began, at, kind, self._step_cpu))
        error, handling, self._handling = sys.exc_info()[1], self._handling, None
        if error is not handling and error is not None and not isinstance(error, StopIteration):
            self._note_error(error)
        self._cpu_at_leaving = time.process_time()

    def _note_error(self, error: BaseException) -> None:
        if isinstance(error, Exception):
            # A worker's frames come as text: in the message, a note, or the cause.
            told = "".join(traceback.format_exception(error))
            frames = [frame for frame in places.frames_in(told) if frame.users]
            self._note("raised", _summary(error), frames[-8:])
        else:  # Ctrl-C, perhaps because of a hang
            self._note("interrupted", type(error).__name__, [])

    def worked(self, work: observation.Work) -> None:
        times = work.sample_times
        self._station.add(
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
                [(seconds, stacks.plain(key)) for seconds, key in times[:_SLOWEST_KEPT]],
            )
        )

    def noted(self, topic: str, message: str) -> None:
        self._note(topic, message[:_LONGEST_MESSAGE], places.frames_in(message))

    def _note(self, topic: str, message: str, frames: list[Frame]) -> None:
        self._notes += 1
        if self._pid and self._notes <= _MOST_NOTES:
            self._station.add(Note(self._name, time.monotonic(), topic, message, frames))
            self._station.flush()
