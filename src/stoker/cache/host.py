"""This process's store: made here, inherited, or found in another rank of the job on this host.

Ranks meet at a socket in Linux's abstract namespace, which goes away with its process. Nothing is
sent over it. It tells a rank which process has the store, and the rank opens that process's
descriptor in /proc, which the kernel allows only to the same user.
"""

from __future__ import annotations

import contextlib
import errno
import hashlib
import multiprocessing
import os
import socket
import struct
import time
from multiprocessing import context
from pathlib import Path
from typing import Any

from stoker.cache.store import MAX_CAPACITY, Store, StoreFile
from stoker.errors import show_bytes, warn
from stoker.samplers import ranks
from stoker.system import WINDOWS, memory, on_linux_route
from stoker.system.forks import ForkAware, ProcessLock
from stoker.system.shared_file import SharedFile

MAX_SHARE_OF_FREE_MEMORY = 0.8
MAX_MEETING_SECONDS = 3.0
MIN_USEFUL_SIZE = 64 << 10

_LINK = "/memfd:stoker-cache (deleted)"
_JOB_VARIABLES = ("TORCHELASTIC_RUN_ID", "SLURM_JOB_ID", "MASTER_PORT", "WORLD_SIZE")
_LOCAL_RANKS = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "SLURM_NTASKS_PER_NODE")


class _Listener(ForkAware):
    """The socket at which other ranks learn this process's id. It accepts no connection."""

    def __init__(self, bound: socket.socket) -> None:
        super().__init__()
        self.socket = bound

    def after_fork(self) -> None:
        self.socket.close()


class _Process:
    """A process has one store, which it keeps until it ends."""

    def __init__(self) -> None:
        self.store: Store | None = None
        self.listener: _Listener | None = None
        self.sharers = 1  # the ranks that each have a store of their own, and so a part of the size
        self.sizes: set[int] = set()  # that have been asked for


_lock = ProcessLock()
_process = _Process()


class CacheSpec:
    """How a fetcher reaches the store. With a size of 0 it only measures what would go in."""

    def __init__(self, size: int, job: str | None, file: SharedFile | None = None) -> None:
        self.size = size
        self.job = job
        if file is not None and _process.store is None:
            _adopt(file)
            _process.sizes.add(size)

    @classmethod
    def of_loader(cls, size: int, *, is_remote: bool) -> CacheSpec:
        """In the training process. Local workers get the store from it, so it is opened now."""
        job = job_name() if size else None
        if is_remote:
            return cls(size, job or f"{socket.gethostname()} {os.getpid()}")
        spec = cls(size, job)
        spec.open()
        return spec

    def __reduce__(self) -> tuple[Any, ...]:
        """A spawned worker gets the file. On another machine, the job's name leads to one."""
        is_spawning = context.get_spawning_popen() is not None and self.size
        file = _process.store.file if is_spawning and _process.store is not None else None
        return CacheSpec, (self.size, self.job, file)

    def open(self) -> Store | None:
        if self.size and self.size not in _process.sizes:
            with _lock.get():
                if self.size not in _process.sizes:
                    self._make_room()
        return _process.store if self.size else None

    def _make_room(self) -> None:
        problems = []
        try:
            if _process.store is None:
                problems += _join_or_create(self.job)
            assert _process.store is not None
            asked = self.size // _process.sharers
            free = memory.available()
            most = _process.store.usage().used + int(free * MAX_SHARE_OF_FREE_MEMORY)
            most = min(most // _process.sharers, MAX_CAPACITY)
            _process.store.allow(min(asked, most))
            if asked > most:
                problems.append(
                    f"cache= asks for {show_bytes(asked)}, but this machine or its cgroup has only "
                    f"{show_bytes(free)} free. The cache is lowered to {show_bytes(most)}."
                )
        except OSError as error:
            problems.append(f"The cache may keep nothing, as the system refused it: {error}.")
        if self.size < MIN_USEFUL_SIZE:
            problems.append(
                f"cache= is {self.size:,} bytes, which holds next to nothing. For a larger unit, "
                'write "512M" or "8G".'
            )
        _process.sizes.add(self.size)
        for problem in problems:
            warn(problem, "cache")


def job_name() -> str | None:
    """The same text in all ranks of one job on a host, and None if this process has no peers."""
    if ranks.current().total == 1:
        return None
    name = " ".join(os.environ.get(variable, "") for variable in _JOB_VARIABLES)
    if "MASTER_PORT" in os.environ:
        return f"{name} {os.environ.get('MASTER_ADDR', '')}"
    launcher = multiprocessing.parent_process()
    return f"{name} {socket.gethostname()} {os.getppid() if launcher is None else launcher.pid}"


def _adopt(file: SharedFile) -> None:
    file.close.detach()
    _process.store = Store(StoreFile(file.descriptor, *file.others))


def _create() -> SharedFile:
    file = SharedFile.create("cache")
    if not WINDOWS:
        os.fchmod(file.descriptor, 0o600)
    return file


def _join_or_create(job: str | None) -> list[str]:
    """Returns what to warn of."""
    reason = "only Linux lets ranks share one"
    if job is not None and on_linux_route():
        try:
            _adopt(_meet(job))
            return []
        except OSError as error:
            reason = f"that of the other ranks cannot be opened ({error})"
    _adopt(_create())
    counts = (os.environ.get(name, "") for name in _LOCAL_RANKS)
    local = next((int(count) for count in counts if count.isdecimal()), ranks.current().total)
    if job is None or local <= 1:
        return []
    _process.sharers = local
    return [f"This rank has a cache of its own, with 1/{local} of the size, as {reason}."]


def _meet(job: str) -> SharedFile:
    address = f"\0stoker-cache-1-{os.getuid()}-{hashlib.sha256(os.fsencode(job)).hexdigest()[:32]}"
    deadline = time.monotonic() + MAX_MEETING_SECONDS
    while True:
        if (file := _create_at(address)) is not None:
            return file
        try:
            return _open_at(address)
        except (ConnectionError, FileNotFoundError):  # its owner is just starting, or ending
            if time.monotonic() > deadline:
                raise
            time.sleep(0.01)


def _create_at(address: str) -> SharedFile | None:
    """None if another process has the address."""
    with contextlib.ExitStack() as unless_kept:
        own = unless_kept.enter_context(socket.socket(socket.AF_UNIX))
        try:
            own.bind(address)
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                return None
            raise
        file = _create()
        own.listen(socket.SOMAXCONN)
        _process.listener = _Listener(own)
        unless_kept.pop_all()
        return file


def _open_at(address: str) -> SharedFile:
    credentials = struct.Struct("iII")
    with socket.socket(socket.AF_UNIX) as peer:
        peer.setblocking(False)
        peer.connect(address)
        owner = peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, credentials.size)
    pid, user, _ = credentials.unpack(owner)
    if user != os.geteuid():
        raise PermissionError("another user's process answers in their place")
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            if os.readlink(link) == _LINK:
                return SharedFile(os.open(link, os.O_RDWR))
    raise FileNotFoundError(f"process {pid} holds no cache")


def forget() -> None:
    """Lets go of this process's store, as if it had never had one."""
    global _process
    old = _process
    _process = _Process()
    if old.listener is not None:
        old.listener.socket.close()
    if old.store is not None:
        old.store.close()
