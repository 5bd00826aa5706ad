"""The doctor's presence in one process: a thread that samples, and the records on their way out."""

from __future__ import annotations

import _thread
import contextlib
import faulthandler
import mmap
import os
import random
import signal
import sys
import threading
import time
from collections import deque
from multiprocessing import util
from typing import Any

import psutil

from stoker.doctor.folder import CALL_SLOTS, CALLS, DUMP_SIGNAL, STACK, Folder
from stoker.doctor.inside.sampler import Watch, others_cpu
from stoker.doctor.inside.vitals import Nurse
from stoker.doctor.records import Frame, Stack
from stoker.system import lifeline, procfs

_TICK = 0.003, 0.011  # at random, so as not to fall in step with the work
_FLUSH_EVERY = 0.08
# A thread gets the GIL when the holder lets go, or after this. Python's 5 ms would put nearly
# every sample on the lines that let go of it.
_SWITCH_INTERVAL = 2e-4

_stations: dict[int, Station] = {}


def here(folder: Folder) -> Station:
    """A fork gets one of its own, and leaves its parent's alone."""
    if os.getpid() not in _stations:
        _stations.clear()
        _stations[os.getpid()] = Station(folder)
    return _stations[os.getpid()]


class Station:
    def __init__(self, folder: Folder) -> None:
        self.folder, self.pid = folder, os.getpid()
        self.watches: set[Watch] = set()
        self.datasets: dict[str, Any] = {}  # those that this process is loading from
        self.must_stop = False
        self._pending: deque[Any] = deque()
        self.add = self._pending.append
        self._writing = threading.RLock()
        self._stacks: dict[tuple[Frame, ...], int] = {}
        self._sampling: bool | None = None  # None until it starts, which it does only once
        self._calls: memoryview[float] | None = None
        self._switch_interval = sys.getswitchinterval()
        # The handler comes before the file's name: the doctor signals whoever has such a file.
        unnamed = folder.file(self.pid, "new")
        descriptor = os.open(unnamed, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        if DUMP_SIGNAL is not None:
            faulthandler.register(DUMP_SIGNAL, descriptor)
            if not faulthandler.is_enabled():
                faulthandler.enable(descriptor)
        else:
            os.close(descriptor)
        unnamed.replace(folder.file(self.pid, STACK))

    @property
    def calls(self) -> memoryview[float]:
        """Shared with the doctor, which sees a call that never returns even if the GIL is held."""
        if self._calls is None:
            with self.folder.file(self.pid, CALLS).open("w+b") as file:
                file.truncate(16 * CALL_SLOTS)
                self._calls = memoryview(mmap.mmap(file.fileno(), 0)).cast("d")
        return self._calls

    def number_stack(self, frames: list[Frame]) -> int:
        key = tuple(frames)
        if key not in self._stacks:
            self._stacks[key] = len(self._stacks)
            self.add(Stack(self.pid, self._stacks[key], frames))
        return self._stacks[key]

    def flush(self) -> None:
        with self._writing:
            if batch := [self._pending.popleft() for _ in range(len(self._pending))]:
                self.folder.append(self.pid, batch)

    def start(self, nurse: Nurse) -> None:
        if self._sampling is None:
            self._sampling = True
            sys.setswitchinterval(min(_SWITCH_INTERVAL, self._switch_interval))
            util.Finalize(None, self.halt, exitpriority=0)
            # Not a threading.Thread, which the script and the audit would take for the dataset's.
            _thread.start_new_thread(self._run, (nurse,))

    def halt(self) -> None:
        self._sampling = False
        sys.setswitchinterval(self._switch_interval)
        self.flush()

    def _run(self, nurse: Nurse) -> None:
        procfs.become_bystander()
        if hasattr(signal, "pthread_sigmask"):
            signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        pause = random.Random().uniform  # the global generator is the script's
        looked, cpu_before, flush_due = time.monotonic(), others_cpu(), 0.0
        while self._sampling:
            time.sleep(pause(*_TICK))
            # The script's objects are endlessly odd, and a lost tick is no harm.
            with contextlib.suppress(Exception):
                now, cpu = time.monotonic(), others_cpu()
                seconds, used, looked, cpu_before = now - looked, cpu - cpu_before, now, cpu
                self._look(now, seconds, used)
            if looked >= flush_due:
                flush_due = looked + _FLUSH_EVERY
                with contextlib.suppress(Exception):
                    self._pending.extend(list(nurse.check(looked, self.datasets.copy)))
                self.flush()
                self._heed_doctor()

    def _look(self, now: float, seconds: float, cpu: float) -> None:
        for watch in list(self.watches):
            if watch.active:
                threads = sys._current_frames()
                del threads[threading.get_ident()]  # it would hold itself, and the others' frames
                self._pending.extend(watch.look(threads, now, seconds, cpu))

    def _heed_doctor(self) -> None:
        self.must_stop = os.path.exists(self.folder.stop)
        if self._calls is not None and not psutil.pid_exists(self.folder.doctor):
            lifeline.kill(lifeline.descendants(self.pid))
            os._exit(1)
