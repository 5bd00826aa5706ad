"""Ends a worker when the training process dies, whatever the worker is doing.

The training process holds the only writing end of a pipe. On Linux the kernel sends SIGKILL when
that end closes, which needs neither a thread nor the GIL. PR_SET_PDEATHSIG would not do: it fires
when the forking *thread* ends. A worker with children must kill them first, so it uses a thread,
as all workers do on other systems.
"""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import sys
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection

import psutil

from stoker.system import on_linux_route
from stoker.system.forks import ForkAware

if sys.platform == "linux":
    import fcntl
    import signal

_STARTS_A_CHILD = frozenset({"os.fork", "os.posix_spawn", "os.system", "subprocess.Popen"})


class Pipe(ForkAware):
    """One end of a one-way pipe, closed in every forked process but the one it is meant for."""

    def __init__(self, connection: Connection[bytes, bytes]) -> None:
        super().__init__()
        self.connection = connection

    @classmethod
    def pair(cls) -> tuple[Pipe, Pipe]:
        """The reading end and the writing end."""
        reader, writer = multiprocessing.Pipe(duplex=False)
        return cls(reader), cls(writer)

    def close(self) -> None:
        self.connection.close()

    after_fork = close

    def __reduce__(self) -> tuple[object, ...]:
        return Pipe, (self.connection,)


def arm(reader: Pipe, pid: int) -> None:
    """Have the kernel kill `pid` when the writing end closes. Called in the training process."""
    if on_linux_route():
        descriptor = reader.connection.fileno()
        fcntl.fcntl(descriptor, fcntl.F_SETOWN, pid)
        fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_ASYNC)


def hold(reader: Pipe, on_thread: Callable[[int], None]) -> None:
    """Called in the worker. `on_thread` learns the id of the thread, if one is ever started."""
    worker = os.getpid()
    first_child = threading.Lock()

    def watch() -> None:
        with contextlib.suppress(EOFError, OSError):
            reader.connection.recv_bytes()
        kill(descendants(worker))
        os._exit(1)

    def start_thread() -> None:
        thread = threading.Thread(target=watch, name="stoker-lifeline", daemon=True)
        thread.start()
        on_thread(thread.native_id or 0)

    def on_audit_event(event: str, _: object) -> None:
        if event in _STARTS_A_CHILD and os.getpid() == worker and first_child.acquire(False):
            start_thread()
            fcntl.fcntl(reader.connection.fileno(), fcntl.F_SETOWN, 0)

    if on_linux_route():
        sys.addaudithook(on_audit_event)
    else:
        start_thread()


def descendants(pid: int) -> list[psutil.Process]:
    try:
        return psutil.Process(pid).children(recursive=True)
    except psutil.Error:
        return []


def kill(processes: list[psutil.Process]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()
