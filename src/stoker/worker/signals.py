"""How a worker answers signals. The training process's own handlers are never touched."""

from __future__ import annotations

import contextlib
import faulthandler
import os
import signal
import sys
from collections.abc import Callable, Iterator
from types import FrameType

from stoker.fetch.worker_status import ALARM, SPARES_SIGTERM, STOP, Stopped

# Real-time signals where there are any, since datasets and schedulers do not use them.
if sys.platform == "linux":
    DUMP_STACK, REPORT_ALARM = signal.SIGRTMIN + 11, signal.SIGRTMIN + 12
elif sys.platform != "win32":
    DUMP_STACK, REPORT_ALARM = signal.SIGINFO, signal.SIGXCPU

NO_ALARM, ALARM_PENDING = 1, 2
FINISHED = 2  # in the STOP cell: the loop has ended, and only other threads keep the process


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
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)

    def on_alarm_question(*_: object) -> None:
        status[ALARM] = ALARM_PENDING if signal.getitimer(signal.ITIMER_REAL)[0] else NO_ALARM

    signal.set_wakeup_fd(-1)  # an inherited one would wake the parent's event loop
    # Ctrl-C is the training process's to act on. SIG_IGN would pass on to the dataset's children.
    signal.signal(signal.SIGINT, lambda *_: None)
    signal.signal(signal.SIGTERM, on_sigterm)
    if sys.platform != "win32":
        faulthandler.enable(stack_pipe)
        signal.signal(DUMP_STACK, lambda *_: os.write(stack_pipe, more_to_dump().encode()))
        faulthandler.register(DUMP_STACK, stack_pipe, chain=True)
        signal.signal(REPORT_ALARM, on_alarm_question)
        os.register_at_fork(after_in_child=_restore_defaults)
        signal.siginterrupt(signal.SIGINT, False)  # or it would fail a read in native code
        # The mask is that of the thread which started the worker, even after an exec.
        answered = {signal.SIGINT, signal.SIGTERM, DUMP_STACK, REPORT_ALARM}
        signal.pthread_sigmask(signal.SIG_UNBLOCK, answered)


def _restore_defaults() -> None:
    faulthandler.disable()
    faulthandler.unregister(DUMP_STACK)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
