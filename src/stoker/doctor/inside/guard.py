"""Keeps a trial from changing anything outside its own process.

The dataset's code has been read for such calls already. This catches those that were out of sight.
"""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Callable
from typing import Any

from stoker.doctor import places
from stoker.doctor.inside import stacks
from stoker.system import procfs

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND
_CHANGES = frozenset(
    {"os.remove", "os.rename", "os.rmdir", "os.mkdir", "os.truncate", "os.link", "os.symlink"}
    | {"os.system", "os.exec", "os.posix_spawn", "subprocess.Popen", "smtplib.send"}
)
_CHANGING_REQUESTS = (b"POST ", b"PUT ", b"PATCH ", b"DELETE ")
_MEMORY = ("/memfd:", "/dev/shm/")


class SideEffect(BaseException):
    """Gets past the dataset's `except Exception`."""


def forbid_side_effects() -> None:
    sys.dont_write_bytecode = True
    sys.addaudithook(_refuse_changes)


def guarded_start(worker_init_fn: Callable[[int], None] | None, worker: int) -> None:
    """For workers that are not forks of a guarded process."""
    forbid_side_effects()
    if worker_init_fn is not None:
        worker_init_fn(worker)


def _refuse_changes(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "open":
        path, _, flags = arguments
        changes = flags & _WRITING and not isinstance(path, int) and path != os.devnull
        what = "write to a file"
    elif event == "http.client.send":
        changes = isinstance(arguments[1], bytes) and arguments[1].startswith(_CHANGING_REQUESTS)
        what = "send a request that changes something"
    else:
        changes = event in _CHANGES and not (event == "os.mkdir" and os.path.isdir(arguments[0]))
        what = f"call {event}"
    if changes and not _is_stokers_doing():
        raise SideEffect(f"the dataset would {what}")


def _is_stokers_doing() -> bool:
    for frame in stacks.outwards(sys._getframe(2)):
        file = frame.f_code.co_filename
        if file.startswith(places.PACKAGE):
            return not file.startswith(places.PACKAGE + "readers")
        if not file.startswith((places.STANDARD_LIBRARY, "<frozen")) or "-packages" in file:
            return False
    return False


def disarm_open_files() -> None:
    """Each becomes read-only, with an offset of its own. Output goes nowhere."""
    with open(os.devnull, "r+b") as nowhere:
        for standard in range(3):
            os.dup2(nowhere.fileno(), standard)
    for descriptor in procfs.open_regular_files():
        with contextlib.suppress(OSError):
            path = procfs.path_of(descriptor)
            if not os.readlink(path).startswith(_MEMORY):
                offset = os.lseek(descriptor, 0, os.SEEK_CUR)
                with open(path if os.access(path, os.R_OK) else os.devnull, "rb") as copy:
                    copy.seek(offset)
                    os.dup2(copy.fileno(), descriptor)
