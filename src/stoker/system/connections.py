"""The connections that a process has open, whoever holds them: sockets, and pipes to a program."""

from __future__ import annotations

import contextlib
import os
import socket
import stat
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from stoker.system import on_linux_route


class Connection(NamedTuple):
    """A stream on which answers can arrive."""

    inode: int  # of the end that they arrive on
    ends: dict[int, list[int]]  # by inode, the descriptors of that end and of any other
    peer: Any  # its address. None for a socket pair or a program, which nobody can dial again

    def __str__(self) -> str:
        if isinstance(self.peer, tuple):
            return f"a connection to {self.peer[0]}:{self.peer[1]}"
        if self.peer:
            return f"a connection to {os.fsdecode(self.peer)!r}"
        return "a connection to another process"


def open_descriptors() -> list[int]:
    try:
        return list(map(int, os.listdir("/proc/self/fd" if on_linux_route() else "/dev/fd")))
    except OSError:
        return []


def find(
    descriptors: Iterable[int],
    *,
    parent: int | None = None,
    with_timeouts: Callable[[], Collection[int]] = tuple,
) -> list[Connection]:
    """Among these descriptors. Pipes count if they lead to a child process of `parent`.

    A socket pair that does not block is what an event loop wakes itself with, unless it is among
    those that `with_timeouts` gives.
    """
    sockets: dict[int, list[int]] = {}
    pipes: dict[int, list[int]] = {}
    for descriptor in descriptors:
        with contextlib.suppress(OSError):  # closed meanwhile
            status = os.fstat(descriptor)
            if stat.S_ISSOCK(status.st_mode):
                sockets.setdefault(status.st_ino, []).append(descriptor)
            elif stat.S_ISFIFO(status.st_mode):
                pipes.setdefault(status.st_ino, []).append(descriptor)
    for table in (sockets, pipes):
        for inode in [inode for inode, held in table.items() if min(held) <= 2]:
            del table[inode]  # the standard streams are everyone's
    found = [
        each
        for inode, held in sockets.items()
        for each in _as_connection(inode, held, with_timeouts)
    ]
    for child in _children(parent) if parent is not None and pipes else ():
        stdin, stdout = (_pipe_of(child, descriptor) for descriptor in (0, 1))
        if stdout in pipes:
            ends = {inode: pipes.pop(inode) for inode in (stdout, stdin) if inode in pipes}
            found.append(Connection(stdout, ends, None))
    return found


def _as_connection(
    inode: int, descriptors: list[int], with_timeouts: Callable[[], Collection[int]]
) -> Iterator[Connection]:
    with contextlib.suppress(OSError):  # it listens, or was never connected
        is_blocking = os.get_blocking(descriptors[0])
        # Told its type, Python leaves the shared O_NONBLOCK alone even under a default timeout.
        flag = getattr(socket, "SOCK_NONBLOCK", 0)
        borrowed = socket.socket(-1, socket.SOCK_STREAM | flag, 0, descriptors[0])
        try:
            kind = borrowed.getsockopt(socket.SOL_SOCKET, socket.SO_TYPE)
            peer = borrowed.getpeername()
        finally:
            borrowed.detach()
        if kind == socket.SOCK_STREAM and (
            peer or is_blocking or descriptors[0] in with_timeouts()
        ):
            yield Connection(inode, {inode: descriptors}, peer or None)


def _children(pid: int) -> list[int]:
    """Each is listed under the thread that started it."""
    found: list[int] = []
    with contextlib.suppress(OSError):
        for thread in os.listdir(f"/proc/{pid}/task") if on_linux_route() else ():
            with (
                contextlib.suppress(OSError),
                open(f"/proc/{pid}/task/{thread}/children", "rb", 0) as listed,
            ):
                found += map(int, listed.readall().split())
    return found


def _pipe_of(pid: int, descriptor: int) -> int:
    try:
        return os.stat(f"/proc/{pid}/fd/{descriptor}").st_ino
    except OSError:
        return 0


def is_same_service(peer: Any, other: Any) -> bool:
    """One name may stand for many hosts, so only the ports of two addresses are compared."""
    if isinstance(peer, tuple) and isinstance(other, tuple):
        return bool(peer[1] == other[1])
    return peer is not None and bool(peer == other)


def is_in_event_loop(inodes: Iterable[int]) -> bool:
    """Whether an epoll instance of this process watches one of these."""
    wanted = [b" ino:%x " % inode for inode in inodes]
    for descriptor in open_descriptors():
        with contextlib.suppress(OSError):
            info = Path(f"/proc/self/fdinfo/{descriptor}").read_bytes()
            if b"tfd:" in info and any(each in info for each in wanted):
                return True
    return False
