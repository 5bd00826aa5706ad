"""Asks the system why a worker stands still, or why it ended."""

from __future__ import annotations

import os
import signal
import time
from collections.abc import Callable

import psutil

from stoker.fetch.worker_status import ALARM, HELPER_THREAD, SOCKETS
from stoker.system import WINDOWS, lifeline, memory, procfs, waits
from stoker.worker import signals

_PROOF_SECONDS = 0.4
_PATIENCE_WITH_TIMEOUTS = 2.0
_MAX_IDLE_CPU = 0.1  # of a core
# On ARM, SIGTRAP ends native code that on x86 ends in SIGILL.
_CRASHES = ("SIGSEGV", "SIGBUS", "SIGABRT", "SIGILL", "SIGFPE", "SIGTRAP")
_FIRST_WINDOWS_ERROR = 0xC0000000
_CHECK_SAMPLE = "Native code crashed, often on a corrupt file. Check this sample's data."
_OTHER_SIGNALS = {
    "SIGTERM": "Another program sent the signal, or native code raised it to abort.",
    "SIGXCPU": "It reached the limit on CPU time. Raise `ulimit -t`.",
    "SIGXFSZ": "It reached the limit on a file's size. Raise `ulimit -f`.",
    "SIGSYS": "It made a system call that this sandbox forbids. Check its seccomp profile.",
    "SIGPIPE": "It wrote to a pipe or socket that was closed, and the script has reset SIGPIPE.",
    "SIGALRM": "The dataset set an alarm that has no handler. Cancel it with signal.alarm(0).",
}


class DeadlockProof:
    """The proof that every thread waits, with no timeout, for another of the same process.

    Two looks with the same context-switch counts show that they all did so at one moment. Only a
    signal can then wake the process, so the worker is asked whether it has an alarm pending.
    """

    def __init__(self, pid: int, status: memoryview, send_signal: Callable[[int], None]) -> None:
        self._pid = pid
        self._status = status
        self._send_signal = send_signal
        self._threads: dict[int, int] | None = None
        self._since = 0.0
        self._asked = False

    @property
    def in_native_code(self) -> bool:
        """Python's own waits let signal handlers run, so the worker would have answered."""
        return not self._status[ALARM]

    def holds(self) -> bool:
        status = self._status
        now = time.monotonic()
        threads = procfs.blocked_threads(self._pid, ignoring=status[HELPER_THREAD])
        if threads is not None and not self._asked:
            status[ALARM] = 0
            self._asked = True
            self._send_signal(signals.REPORT_ALARM)
            return False
        if threads is None or threads != self._threads:
            self._threads = threads
            self._since = now
            return False
        if now - self._since < _PROOF_SECONDS:
            return False
        if status[ALARM] == signals.ALARM_PENDING:
            self._asked = False
            return False
        return True


class IdleWait:
    """The suspicion that a forked worker waits for a thread that stayed in the training process.

    It uses next to no CPU, and waits for nothing outside itself: no disk, server, child or shared
    lock. A single long sleep ends by itself. None of this is proof: a slow sample may look alike.
    """

    def __init__(self, pid: int, status: memoryview) -> None:
        self._pid = pid
        self._status = status
        self._since = time.monotonic()
        self._cpu_before = 0.0
        self._first: dict[int, waits.Wait] | None = None

    def seconds(self, *, is_iterable: bool) -> float:
        """For how long it has looked so. Call it several times a second."""
        now = time.monotonic()
        threads = waits.thread_waits(self._pid, ignoring=self._status[HELPER_THREAD])
        try:
            cpu = sum(psutil.Process(self._pid).cpu_times()[:2])
        except psutil.Error:
            return 0.0
        is_busy = cpu - self._cpu_before > _MAX_IDLE_CPU * max(1.0, now - self._since)
        if self._first is None or threads is None or is_busy or self._is_explained(threads):
            self._first = threads
            self._since = now
            self._cpu_before = cpu
            return 0.0
        # A second reader of an IterableDataset's source might take records away from the first.
        may_await_server = is_iterable or any(wait.kind == "poll" for wait in threads.values())
        if may_await_server and waits.network_sockets(self._pid) - waits.network_sockets(
            os.getpid()
        ):
            return 0.0
        # One long wait with a timeout may well end by itself, so it gets more patience.
        may_end = any(wait.is_timed and wait == self._first.get(n) for n, wait in threads.items())
        return (now - self._since) / (_PATIENCE_WITH_TIMEOUTS if may_end else 1)

    def _is_explained(self, threads: dict[int, waits.Wait]) -> bool:
        first = self._first or {}
        if self._status[ALARM] == signals.ALARM_PENDING:
            return True
        return bool(lifeline.descendants(self._pid) if self._status[HELPER_THREAD] else ()) or any(
            wait.kind == "outside" or (wait.kind == "sleep" and wait == first.get(thread))
            for thread, wait in threads.items()
        )


def may_leave_damage(pid: int, status: memoryview) -> bool:
    """False only if a worker is seen to have nothing that another process could find half done."""
    threads = waits.thread_waits(pid, ignoring=status[HELPER_THREAD])
    if threads is None or any(wait.kind == "outside" for wait in threads.values()):
        return True
    try:
        return (
            bool(status[HELPER_THREAD] and lifeline.descendants(pid))
            or procfs.has_shared_memory(pid)
            or len(procfs.sockets(pid)) > status[SOCKETS]
            or bool(procfs.files_being_changed(pid) - procfs.files_being_changed(os.getpid()))
        )
    except OSError:
        return True


def is_crash(exit_code: int | None) -> bool:
    """Whether a worker that ended so may have ended itself."""
    own = {getattr(signal, name, None) for name in (*_CRASHES, "SIGTERM")}
    return exit_code is not None and (exit_code >= 0 or -exit_code in own)


def is_suspended(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() == psutil.STATUS_STOPPED
    except psutil.Error:
        return False


class ExitDescriber:
    """The words for how a worker ended. It counts the kernel's kills for memory from its start."""

    def __init__(self) -> None:
        self._memory_kills = memory.kills_so_far()

    def explain(self, exit_code: int | None) -> tuple[str, str]:
        """How a worker ended, and the likely cause with its fix."""
        if exit_code is None:
            return "exited unexpectedly", "Unknown: its exit status is lost if SIGCHLD is ignored."
        if exit_code >= _FIRST_WINDOWS_ERROR:
            return f"crashed with Windows status 0x{exit_code:X}", _CHECK_SAMPLE
        if exit_code >= 0:
            cause = (
                "Something in the dataset calls os._exit() or C's exit(). Raise an error instead."
            )
            if WINDOWS:  # where a kill and an abort are exit codes too
                cause = f"Another program ended it, or native code aborted. Or: {cause}"
            return f"exited unexpectedly with exit code {exit_code}", cause
        try:
            name = signal.Signals(-exit_code).name
        except ValueError:
            name = str(-exit_code)
        ending = f"was killed by signal {name} ({signal.strsignal(-exit_code)})"
        use_less = "Lower num_workers, batch_size or memory_limit, or shrink what samples allocate."
        if name == "SIGKILL":
            before = self._memory_kills
            self._memory_kills = memory.kills_so_far()
            if before is not None and (self._memory_kills or 0) > before:
                self._memory_kills = before + 1
                return f"{ending}: out of memory", f"The kernel's OOM killer chose it. {use_less}"
            return ending, (
                "Another program sent the signal, or a supervisor found it out of memory. "
                f"If so: {use_less}"
            )
        if name in _CRASHES:
            return ending, _CHECK_SAMPLE
        return ending, _OTHER_SIGNALS.get(name, "Another program sent the signal.")
