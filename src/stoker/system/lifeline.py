"""Ends a worker when the training process dies, whatever the worker is doing.

The training process holds the only writing end of a pipe. On Linux the kernel sends SIGKILL when
that end closes, which needs neither a thread nor the GIL. PR_SET_PDEATHSIG would not do: it fires
when the forking *thread* ends. A worker with children must kill them first, so it uses a thread,
as all workers do on other systems.
"""

from __future__ import annotations

import contextlib
import functools
import multiprocessing
import os
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any

import psutil

from stoker.system import on_linux_route, procfs
from stoker.system.forks import ForkAware

if sys.platform == "linux":
    import fcntl
    import signal

# Besides a fork. An audit hook would see more, but runs at each id(), and halves deepcopy's speed.
_START_A_CHILD = (
    *((os, name) for name in ("system", "posix_spawn", "posix_spawnp")),
    (subprocess.Popen, "__init__"),
    (BaseProcess, "start"),
)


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
    if _choose_sigkill(reader):
        descriptor = reader.connection.fileno()
        with contextlib.suppress(ProcessLookupError):  # it has ended, and been reaped, already
            fcntl.fcntl(descriptor, fcntl.F_SETOWN, pid)
        fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_ASYNC)


def _choose_sigkill(reader: Pipe) -> bool:
    """False where a pipe cannot send it, as on some emulated kernels."""
    if on_linux_route():
        with contextlib.suppress(OSError):
            fcntl.fcntl(reader.connection.fileno(), fcntl.F_SETSIG, signal.SIGKILL)
            return True
    return False


def hold(
    reader: Pipe, on_thread: Callable[[int], None], on_message: Callable[[], None] | None = None
) -> None:
    """Called in the worker. `on_thread` learns the id of the thread, if one is ever started.

    That thread calls `on_message` for each message, which only Windows sends, in place of a signal.
    """
    worker = os.getpid()
    first_child = threading.Lock()

    def watch() -> None:
        with contextlib.suppress(EOFError, OSError):
            while reader.connection.recv_bytes() and on_message is not None:
                on_message()
        kill(descendants(worker))
        os._exit(1)

    def start_thread() -> None:
        thread = threading.Thread(target=watch, name="stoker-lifeline", daemon=True)
        thread.start()
        on_thread(thread.native_id or 0)

    def before_child() -> None:
        if os.getpid() == worker and first_child.acquire(False):
            start_thread()
            fcntl.fcntl(reader.connection.fileno(), fcntl.F_SETOWN, 0)

    @contextlib.contextmanager
    def starting_child() -> Iterator[None]:
        before_child()
        yield

    if not _choose_sigkill(reader):
        start_thread()
        return
    os.register_at_fork(before=before_child)
    around_each_child(starting_child)


def around_each_child(context: Callable[[], contextlib.AbstractContextManager[object]]) -> None:
    """From now on, enter such a context whenever Python code starts another program."""
    for owner, name in _START_A_CHILD:
        if hasattr(owner, name):
            setattr(owner, name, _within(getattr(owner, name), context))


def _within(
    function: Callable[..., Any], context: Callable[[], contextlib.AbstractContextManager[object]]
) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        with context():
            return function(*args, **kwargs)

    return call


def descendants(pid: int) -> list[psutil.Process]:
    if sys.platform == "linux" and not procfs.shows_our_pids():
        return []
    try:
        return psutil.Process(pid).children(recursive=True)
    except (psutil.AccessDenied, PermissionError):
        return _readable_descendants(pid)
    except psutil.Error:
        return []


def _readable_descendants(pid: int) -> list[psutil.Process]:
    """Under hidepid=1, psutil's own search gives up at the first process of another user."""
    children: dict[int, list[psutil.Process]] = {}
    for other in psutil.pids():
        with contextlib.suppress(psutil.Error, OSError):
            process = psutil.Process(other)
            children.setdefault(process.ppid(), []).append(process)
    found = children.pop(pid, [])
    for process in found:
        found += children.pop(process.pid, [])
    return found


def kill(processes: list[psutil.Process]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()
