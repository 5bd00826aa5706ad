"""Windows' way to hand a temporary file to another process: as a handle, and not by its name.

The file goes when the last copy of its first handle is closed, also by a kill. Copies share one
position and one set of locks, so a process only keeps its copy, and works on a handle of its own.
"""

from __future__ import annotations

import os
import sys
import tempfile
from typing import NamedTuple

assert sys.platform == "win32"  # which also keeps mypy from reading on elsewhere
if sys.platform == "win32":
    import _winapi
    import ctypes
    import msvcrt
    from ctypes import wintypes

_SHARE_ALL = 7  # reading, writing and deleting
_INVALID_HANDLE = wintypes.HANDLE(-1).value

_reopen = ctypes.WinDLL("kernel32", use_last_error=True).ReOpenFile
_reopen.argtypes = [wintypes.HANDLE, wintypes.DWORD, wintypes.DWORD, wintypes.DWORD]
_reopen.restype = wintypes.HANDLE


class Descriptors(NamedTuple):
    """One process's hold on a file."""

    own: int
    first: int  # a copy of the handle that made it


def create(name: str) -> Descriptors:
    path = os.path.join(tempfile.gettempdir(), f"{name}-{os.urandom(8).hex()}")
    how = os.O_CREAT | os.O_EXCL | os.O_RDWR | os.O_BINARY | os.O_NOINHERIT
    return _with_own(os.open(path, how | os.O_TEMPORARY | os.O_SHORT_LIVED, 0o600))


def adopt(handle: int) -> Descriptors:
    return _with_own(msvcrt.open_osfhandle(handle, os.O_NOINHERIT))


def _with_own(first: int) -> Descriptors:
    own = _reopen(handle_of(first), _winapi.GENERIC_READ | _winapi.GENERIC_WRITE, _SHARE_ALL, 0)
    if own == _INVALID_HANDLE:
        error = ctypes.WinError(ctypes.get_last_error())
        os.close(first)
        raise error
    return Descriptors(msvcrt.open_osfhandle(own, os.O_NOINHERIT), first)


def handle_of(descriptor: int) -> int:
    return msvcrt.get_osfhandle(descriptor)


def copy_handle(handle: int, source: int, target: int) -> int | None:
    """From one process to another, by their pids. None if either has ended."""
    processes = []
    try:
        for pid in (source, target):
            processes.append(_winapi.OpenProcess(_winapi.PROCESS_DUP_HANDLE, False, pid))
        same = _winapi.DUPLICATE_SAME_ACCESS
        return _winapi.DuplicateHandle(processes[0], handle, processes[1], 0, False, same)
    except OSError as error:
        # Access denied, an invalid handle, or an invalid pid.
        if error.winerror in (5, 6, 87):
            return None
        raise
    finally:
        for process in processes:
            _winapi.CloseHandle(process)
