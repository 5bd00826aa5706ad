"""Asks the system why a worker stands still, or why it ended."""

from __future__ import annotations

import signal
import time
from collections.abc import Callable

import psutil

from stoker.fetch.worker_status import ALARM, HELPER_THREAD
from stoker.system import memory, procfs
from stoker.worker import signals

_PROOF_SECONDS = 0.4
# On ARM, SIGTRAP ends native code that on x86 ends in SIGILL.
_CRASHES = ("SIGSEGV", "SIGBUS", "SIGABRT", "SIGILL", "SIGFPE", "SIGTRAP")
_SENT_BY_THE_KERNEL = {
    "SIGXCPU": "It reached the limit on CPU time. Raise `ulimit -t`.",
    "SIGXFSZ": "It reached the limit on a file's size. Raise `ulimit -f`.",
    "SIGSYS": "It made a system call that this sandbox forbids. Check its seccomp profile.",
    "SIGPIPE": "It wrote to a pipe or socket that was closed, and the script has reset SIGPIPE.",
    "SIGALRM": "The dataset set an alarm that has no handler. Cancel it with signal.alarm(0).",
}


class DeadlockProof:
    """Every thread waits, without a timeout, for another thread of the same process.

    Two looks with the same context-switch counts show that they all did so at one moment. Only a
    signal can then wake the process, so the worker is asked whether it has an alarm pending.
    """

    def __init__(self, pid: int, status: memoryview, send_signal: Callable[[int], None]) -> None:
        self._pid, self._status, self._send_signal = pid, status, send_signal
        self._threads: dict[int, int] | None = None
        self._since = 0.0
        self._asked = False

    @property
    def in_native_code(self) -> bool:
        """Python's own waits let signal handlers run, so the worker would have answered."""
        return not self._status[ALARM]

    def holds(self) -> bool:
        status, now = self._status, time.monotonic()
        threads = procfs.blocked_threads(self._pid, ignoring=status[HELPER_THREAD])
        if threads is not None and not self._asked:
            status[ALARM], self._asked = 0, True
            self._send_signal(signals.REPORT_ALARM)
            return False
        if threads is None or threads != self._threads:
            self._threads, self._since = threads, now
            return False
        if now - self._since < _PROOF_SECONDS:
            return False
        if status[ALARM] == signals.ALARM_PENDING:
            self._asked = False
            return False
        return True


def is_suspended(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() == psutil.STATUS_STOPPED
    except psutil.Error:
        return False


class Coroner:
    def __init__(self) -> None:
        self._memory_kills = memory.kills_so_far()

    def explain(self, exit_code: int | None) -> tuple[str, str]:
        """How a worker ended, and the likely cause with its fix."""
        if exit_code is None:
            return "exited unexpectedly", "Unknown: its exit status is lost if SIGCHLD is ignored."
        if exit_code >= 0:
            return (
                f"exited unexpectedly with exit code {exit_code}",
                "Something in the dataset calls os._exit() or C's exit(). Raise an error instead.",
            )
        try:
            name = signal.Signals(-exit_code).name
        except ValueError:
            name = str(-exit_code)
        ending = f"was killed by signal {name} ({signal.strsignal(-exit_code)})"
        use_less = "Lower num_workers, batch_size or memory_limit, or shrink what samples allocate."
        if name == "SIGKILL":
            before, self._memory_kills = self._memory_kills, memory.kills_so_far()
            if before is not None and (self._memory_kills or 0) > before:
                self._memory_kills = before + 1
                return f"{ending}: out of memory", f"The kernel's OOM killer chose it. {use_less}"
            return ending, (
                "Another program sent the signal, or a supervisor found it out of memory. "
                f"If so: {use_less}"
            )
        if name in _CRASHES:
            return ending, "Native code crashed, often on a corrupt file. Check this sample's data."
        return ending, _SENT_BY_THE_KERNEL.get(name, "Another program sent the signal.")
