"""Runs the script for a bounded time, from outside, so that nothing it does can stop the doctor."""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator

import psutil

from stoker.doctor.folder import CALLS, DONE, DUMP_SIGNAL, STACK, TRYING, Folder
from stoker.doctor.records import Call, Ending, Recording
from stoker.system import lifeline

_POLL = 0.05
_GRACE = 4.0, 10.0  # for the loop to come back to its loader: --seconds, within these
_MAX_TRIALS_SECONDS = 180.0
_EXIT_TIMEOUT = 3.0
_PR_SET_CHILD_SUBREAPER = 36


def record(
    start: Callable[[], subprocess.Popen[bytes]], folder: Folder, seconds: float, setup: float
) -> Recording:
    """Every process that `start` leads to has ended when this returns."""
    interrupted = threading.Event()
    with _noting_signals(interrupted), _adopting_orphans():
        earlier = set(lifeline.descendants(os.getpid()))
        session = _Session(start(), folder, interrupted, earlier)
        try:
            ending, open_calls = session.run(seconds, setup)
        finally:
            session.kill()
    return folder.read(ending, open_calls)


class _Session:
    """One run of the script, from its start until its processes are killed."""

    def __init__(
        self,
        script: subprocess.Popen[bytes],
        folder: Folder,
        interrupted: threading.Event,
        earlier_children: set[psutil.Process],
    ) -> None:
        self._script = script
        self._folder = folder
        self._interrupted = interrupted
        self._earlier_children = earlier_children
        self._began = time.monotonic()

    def run(self, seconds: float, setup: float) -> tuple[Ending, list[Call]]:
        folder = self._folder
        self._wait(setup, lambda: folder.pids(STACK))  # the import of torch is not held against it
        if folder.pids(STACK) and self._wait(setup, lambda: folder.pids(CALLS)):
            self._wait(seconds)
        loop_stopped = False
        profiled = time.monotonic() - self._began
        if stopping := bool(folder.pids(CALLS)) and self._is_running():
            loop_stopped = self._stop(min(max(seconds, _GRACE[0]), _GRACE[1]))
        # With a doctor for each rank, this one's script may have lost a peer to another's.
        lost_peer = stopping and os.environ.get("WORLD_SIZE", "1") != "1"
        now = time.monotonic()
        status = self._script.poll()
        alive = {process.pid for process in self._tree()}
        recent = folder.pids(CALLS) & {self._script.pid, *alive}
        open_calls = [call for pid in recent for call in folder.open_calls(pid, now)]
        if self._interrupted.is_set():
            ending = Ending("interrupted", None, now - self._began)
        elif status is not None and not (loop_stopped or lost_peer):
            ending = Ending("exited", status, now - self._began)
        else:
            ending = Ending("deadline", None, profiled)
        if status is None and not loop_stopped:
            self._ask_for_stacks(folder.pids(STACK) & alive)
        unwinds = self._interrupted.is_set() and bool(folder.pids(CALLS))
        if unwinds or (loop_stopped and folder.pids(CALLS) == {self._script.pid}):
            with contextlib.suppress(subprocess.TimeoutExpired):  # it is unwinding by itself
                self._script.wait(_EXIT_TIMEOUT)
        return ending, open_calls

    def _is_running(self) -> bool:
        return self._script.poll() is None and not self._interrupted.is_set()

    def _wait(self, seconds: float, until: Callable[[], object] = lambda: False) -> bool:
        """Whether that came true before the time was up, and before the script ended."""
        deadline = time.monotonic() + seconds
        while not until():
            if not self._is_running() or time.monotonic() >= deadline:
                return False
            time.sleep(_POLL)
        return True

    def _stop(self, grace: float) -> bool:
        """Whether a loop has stopped for it, at its next call of a loader, and run its trials."""
        folder = self._folder
        leaving = folder.pids(TRYING)  # these had reached their end by themselves
        folder.stop.touch()

        def has_settled() -> bool:
            # Once one rank has stopped, the others may wait for it in a step.
            others = folder.pids(CALLS) - folder.pids(TRYING)
            in_calls = any(folder.open_calls(pid, 0.0) for pid in others if psutil.pid_exists(pid))
            return not others or (bool(folder.pids(TRYING) - leaving) and not in_calls)

        self._wait(grace, has_settled)
        self._wait(
            _MAX_TRIALS_SECONDS,
            lambda: not any(map(psutil.pid_exists, folder.pids(TRYING) - folder.pids(DONE))),
        )
        loop_stopped = any(folder.file(pid, TRYING).stat().st_size for pid in folder.pids(TRYING))
        if not loop_stopped and folder.pids(DONE):
            self._wait(_EXIT_TIMEOUT)
        return loop_stopped

    def _ask_for_stacks(self, pids: set[int]) -> None:
        if DUMP_SIGNAL is None:
            return
        for pid in pids:
            with contextlib.suppress(OSError):
                os.kill(pid, DUMP_SIGNAL)
        deadline = time.monotonic() + 1
        while time.monotonic() < deadline:
            written = all(self._folder.file(pid, STACK).stat().st_size for pid in pids)
            time.sleep(_POLL)
            if written:
                break

    def _tree(self) -> list[psutil.Process]:
        """Parents come before their children."""
        return [p for p in lifeline.descendants(os.getpid()) if p not in self._earlier_children]

    def kill(self) -> None:
        deadline = time.monotonic() + _EXIT_TIMEOUT
        while (tree := self._tree()) and time.monotonic() < deadline:
            for process in tree:
                with contextlib.suppress(psutil.Error):
                    process.kill()
            self._script.poll()
            psutil.wait_procs([p for p in tree if p.pid != self._script.pid], timeout=_POLL)
        self._script.kill()  # where /proc shows no tree


@contextlib.contextmanager
def _noting_signals(interrupted: threading.Event) -> Iterator[None]:
    """Ctrl-C ends profiling early, and the report still comes."""
    names = ("SIGINT", "SIGTERM", "SIGHUP")
    numbers = [getattr(signal, name) for name in names if hasattr(signal, name)]
    heeded = [number for number in numbers if signal.getsignal(number) != signal.SIG_IGN]
    before = {number: signal.signal(number, lambda *_: interrupted.set()) for number in heeded}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


@contextlib.contextmanager
def _adopting_orphans() -> Iterator[None]:
    """So that a process whose parent has died is still found among the doctor's descendants."""
    if sys.platform != "linux":
        yield
        return
    prctl = ctypes.CDLL(None).prctl
    prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    try:
        yield
    finally:
        prctl(_PR_SET_CHILD_SUBREAPER, 0, 0, 0, 0)
