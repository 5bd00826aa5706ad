"""A growable file for sharing memory, which vanishes with the last process that holds it."""

from __future__ import annotations

import ctypes
import errno
import functools
import mmap
import os
import sys
import tempfile
import weakref
from collections.abc import Callable
from multiprocessing import context, reduction
from typing import Any

from stoker.errors import show_bytes
from stoker.system import memory, on_linux_route
from stoker.system.forks import ForkAware

if sys.platform == "win32":
    from stoker.system import windows

PAGE = mmap.PAGESIZE
_MFD_CLOEXEC = 1
_MADV_REMOVE = 9
_MADV_POPULATE_READ = 22
_MADV_POPULATE_WRITE = 23
_WORTH_CHECKING = 16 << 20
_NO_MEMFD = (errno.ENOSYS, errno.EPERM, errno.EACCES)  # an emulated kernel, or a security policy


class SharedFile(ForkAware):
    """A file in memory, passed on by descriptor, and on Windows by a copy of its `handle`."""

    def __init__(self, descriptor: int, *others: int) -> None:
        """`others`: on Windows, the descriptor that keeps the file in being."""
        super().__init__()
        self.descriptor = descriptor
        self.others = others
        self.close = weakref.finalize(self, _close, descriptor, *others)
        self.close.atexit = False

    @classmethod
    def create(cls, purpose: str) -> SharedFile:
        name = f"stoker-{purpose}"
        if on_linux_route() and (descriptor := _memfd(name)) is not None:
            return cls(descriptor)
        if sys.platform == "win32":
            return cls(*windows.create(name))
        descriptor, path = tempfile.mkstemp(prefix=name)
        os.unlink(path)
        return cls(descriptor)

    if sys.platform == "win32":

        @property
        def handle(self) -> int:
            return windows.handle_of(self.others[0])

        @classmethod
        def from_handle(cls, handle: int) -> SharedFile:
            return cls(*windows.adopt(handle))

    def after_fork(self) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        """For the arguments of a spawned worker."""
        if sys.platform == "win32":
            context.assert_spawning(self)
            child: Any = context.get_spawning_popen()
            return SharedFile.from_handle, (child.duplicate_for_child(self.handle),)
        return _adopt, (reduction.DupFd(self.descriptor),)

    def reserve(self, start: int, end: int) -> None:
        """Back these bytes with real pages now, so that writing them cannot be a bus error."""
        size = end - start
        if size >= _WORTH_CHECKING and size > (free := memory.available()):
            raise _out_of_memory(end, f"only {show_bytes(free)} more is free")
        try:
            if on_linux_route():
                os.posix_fallocate(self.descriptor, start, size)
                return
            if sys.platform == "win32":  # where a mapping grows its file, and never shrinks it
                mmap.mmap(self.descriptor, end).close()
                return
            zeros = bytes(min(size, 1 << 20))
            while start < end:
                start += os.pwrite(self.descriptor, zeros[: end - start], start)
        except OSError as error:
            raise _out_of_memory(end, f"the system refused: {error.strerror}") from error

    def append(self, data: bytes | bytearray | memoryview) -> None:
        with open(self.descriptor, "ab", closefd=False) as stream:
            stream.write(data)

    @property
    def is_open(self) -> bool:
        return self.close.alive


def _close(*descriptors: int) -> None:
    for descriptor in descriptors:
        os.close(descriptor)


def _memfd(name: str) -> int | None:
    """Through libc, as conda's Pythons are built without os.memfd_create."""
    if not hasattr(_libc(), "memfd_create"):
        return None
    descriptor: int = _libc().memfd_create(name.encode(), _MFD_CLOEXEC)
    if descriptor >= 0:
        return descriptor
    if (number := ctypes.get_errno()) in _NO_MEMFD:
        return None
    raise OSError(number, os.strerror(number))


def _adopt(duplicate: Any) -> SharedFile:
    return SharedFile(duplicate.detach())


class Mapping:
    """A SharedFile in this address space. Unlike mmap.mmap it holds no descriptor."""

    def __init__(
        self, file: SharedFile, size: int, *, private: bool = False, offset: int = 0
    ) -> None:
        """`private`: a page that is written to becomes this process's own."""
        self.size = size
        self.backed = size  # bytes from the start that have pages
        self._takes_advice = on_linux_route()
        self.pinned = 0  # bytes from the start that a device driver has locked
        self._unpins: dict[int, Callable[[int], object]] = {}  # by the process that pinned it
        if sys.platform == "win32":
            mode = mmap.ACCESS_COPY if private else mmap.ACCESS_WRITE
            try:
                self._view = mmap.mmap(file.descriptor, size, access=mode, offset=offset)
            except OSError as error:
                raise _out_of_memory(size, f"the system refused: {error.strerror}") from error
            self.address = ctypes.addressof(ctypes.c_char.from_buffer(self._view))
            return
        access = mmap.PROT_READ | mmap.PROT_WRITE
        sharing = mmap.MAP_PRIVATE if private else mmap.MAP_SHARED
        self.address: int = _libc().mmap(None, size, access, sharing, file.descriptor, offset)
        if self.address == -1:
            raise _out_of_memory(size, f"the system refused: {os.strerror(ctypes.get_errno())}")
        weakref.finalize(self, _unmap, self.address, size, self._unpins).atexit = False

    def prefault(self, size: int) -> None:
        """Enter reserved pages in one call, four times faster than a fault for each."""
        if self._takes_advice:
            _libc().madvise(self.address, size, _MADV_POPULATE_READ)

    def populate(self) -> bool:
        """Back all of it with pages. False if that failed, and a write could be a bus error."""
        advice = self.address, self.size, _MADV_POPULATE_WRITE
        return self._takes_advice and _libc().madvise(*advice) == 0

    def pin(self, lock: Callable[[int, int], None], unlock: Callable[[int], object]) -> None:
        """Have a device driver lock the backed pages, until `unpin` or until this is unmapped."""
        if self.pinned < (backed := self.backed):  # which the loop's thread may raise meanwhile
            self.unpin()
            lock(self.address, backed)
            self.pinned = backed
            self._unpins[os.getpid()] = unlock

    def unpin(self) -> None:
        self.pinned = 0
        _unpin(self.address, self._unpins)

    def discard(self, offset: int, size: int) -> None:
        """Give the pages back to the system, for every process that maps them."""
        if self._takes_advice:
            _libc().madvise(self.address + offset, size, _MADV_REMOVE)


def _unpin(address: int, unpins: dict[int, Callable[[int], object]]) -> None:
    if (unlock := unpins.pop(os.getpid(), None)) is not None:
        unlock(address)


def _unmap(address: int, size: int, unpins: dict[int, Callable[[int], object]]) -> None:
    _unpin(address, unpins)
    _libc().munmap(address, size)


def round_up_to_page(size: int) -> int:
    return -(-size // PAGE) * PAGE


@functools.cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None, use_errno=True)
    span: list[Any] = [ctypes.c_void_p, ctypes.c_size_t]
    libc.mmap.argtypes = [*span, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]
    libc.mmap.restype = ctypes.c_ssize_t
    libc.munmap.argtypes = span
    libc.madvise.argtypes = [*span, ctypes.c_int]
    return libc


def _out_of_memory(size: int, reason: str) -> MemoryError:
    return MemoryError(
        f"Out of memory: a batch needs a shared buffer of {show_bytes(size)}, and {reason}. "
        "Keep fewer batches alive, or lower batch_size, num_workers or memory_limit."
    )
