"""How a worker answers signals. The training process's own handlers are never touched."""

from __future__ import annotations

import contextlib
import faulthandler
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType

from stoker.fetch.worker_status import ALARM, SPARES_SIGTERM, STOP, Stopped
from stoker.system import lifeline, procfs

# Real-time signals where there are any, since datasets and schedulers do not use them.
if sys.platform == "linux":
    DUMP_STACK = signal.SIGRTMIN + 11
    REPORT_ALARM = signal.SIGRTMIN + 12
    INTERRUPT = signal.SIGRTMIN + 13  # not SIGTERM, which a worker may be holding back
    CONNECTION_WRITTEN = signal.SIGURG  # not one that queues, as a logger may raise thousands
elif sys.platform != "win32":
    DUMP_STACK = signal.SIGINFO
    REPORT_ALARM = signal.SIGXCPU
    INTERRUPT = signal.SIGTERM
else:
    INTERRUPT = signal.SIGTERM

NO_ALARM = 1
ALARM_PENDING = 2
FINISHED = 2  # in the STOP field: the loop has ended, and only other threads keep the process


def script_handles_sigterm() -> bool:
    return signal.getsignal(signal.SIGTERM) != signal.SIG_DFL


@contextlib.contextmanager
def held_back() -> Iterator[None]:
    """Around a worker's start, so that it meets no signal before its handlers are in place."""
    if sys.platform == "win32":
        yield
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def install(status: memoryview, stack_pipe: int, more_to_dump: Callable[[], str]) -> None:
    def on_sigterm(number: int, _: FrameType | None) -> None:
        if status[STOP] == FINISHED:
            os._exit(0)
        if status[STOP]:
            raise Stopped
        if not status[SPARES_SIGTERM]:
            _die_of_sigterm()

    def on_alarm_question(*_: object) -> None:
        status[ALARM] = ALARM_PENDING if signal.getitimer(signal.ITIMER_REAL)[0] else NO_ALARM

    signal.set_wakeup_fd(-1)  # an inherited one would wake the parent's event loop
    # Ctrl-C is the training process's to act on. SIG_IGN would pass on to the dataset's children.
    signal.signal(signal.SIGINT, lambda *_: None)
    signal.signal(signal.SIGTERM, on_sigterm)
    signal.signal(INTERRUPT, on_sigterm)
    if sys.platform != "win32":
        faulthandler.enable(stack_pipe)
        signal.signal(DUMP_STACK, lambda *_: os.write(stack_pipe, more_to_dump().encode()))
        faulthandler.register(DUMP_STACK, stack_pipe, chain=True)
        signal.signal(REPORT_ALARM, on_alarm_question)
        os.register_at_fork(after_in_child=_restore_defaults)
        signal.siginterrupt(signal.SIGINT, False)  # or it would fail a read in native code
        # The mask is that of the thread which started the worker, even after an exec.
        answered = {signal.SIGINT, signal.SIGTERM, DUMP_STACK, REPORT_ALARM, INTERRUPT}
        signal.pthread_sigmask(signal.SIG_UNBLOCK, answered)


def _restore_defaults() -> None:
    faulthandler.disable()
    faulthandler.unregister(DUMP_STACK)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM})


def _die_of_sigterm() -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    if sys.platform != "win32":
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM})
    signal.raise_signal(signal.SIGTERM)


class SigtermGuard:
    """The rule for SIGTERM under a script that handles it: outlive one from outside, not one's own.

    A scheduler signals the whole job, and the script then needs its workers to reach a checkpoint.
    But a native library may abort by raising SIGTERM, as numba does in a fork, and returns garbage
    if the process lives on. A handler is not told the sender, so the signal is held back, and
    looked at before each result is sent.
    """

    def __init__(self, status: memoryview) -> None:
        self._status = status
        self._holds_back = False
        self._guards_children = False

    def update(self) -> None:
        wanted = bool(self._status[SPARES_SIGTERM]) and sys.platform == "linux"
        if wanted == self._holds_back:
            return
        if not self._guards_children:
            self._guards_children = True
            lifeline.around_each_child(self._let_through)
        self.die_if_self_sent()
        self._holds_back = wanted
        signal.pthread_sigmask(signal.SIG_BLOCK if wanted else signal.SIG_UNBLOCK, {signal.SIGTERM})

    def die_if_self_sent(self) -> None:
        if not self._holds_back:
            return
        while (received := signal.sigtimedwait({signal.SIGTERM}, 0)) is not None:
            if received.si_pid == os.getpid():
                _die_of_sigterm()
        others = (t.native_id for t in threading.enumerate() if t is not threading.current_thread())
        if any(procfs.has_pending_signal(thread, signal.SIGTERM) for thread in others if thread):
            _die_of_sigterm()

    @contextlib.contextmanager
    def _let_through(self) -> Iterator[None]:
        """A child inherits the mask, and the dataset must be able to terminate it."""
        if threading.current_thread() is threading.main_thread():
            self.die_if_self_sent()
        before = signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM})
        try:
            yield
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)
