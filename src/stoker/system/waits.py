"""What the threads of another process are waiting for, as far as Linux tells."""

from __future__ import annotations

import contextlib
import os
import platform
from pathlib import Path
from typing import NamedTuple

from stoker.system import on_linux_route, procfs

# System calls by their number. Most newer architectures share one table.
_X86 = {
    "futex": (202,),
    "sleep": (35, 230, 24),  # nanosleep, clock_nanosleep, sched_yield
    "poll": (7, 23, 270, 271, 232, 281, 441),  # poll, select, epoll_wait and their variants
    "read": (0, 45, 47),  # read, recvfrom, recvmsg
}
_GENERIC = {
    "futex": (98,),
    "sleep": (101, 115, 124),
    "poll": (72, 73, 22, 441),
    "read": (63, 207, 212),
}
_TABLES = {"x86_64": _X86} | dict.fromkeys(("aarch64", "riscv64", "loongarch64"), _GENERIC)
_FUTEX_PRIVATE = 128


class Wait(NamedTuple):
    """One thread's state."""

    kind: str  # "futex", "sleep", "poll", "read", "running", or "outside" for any other call
    wakeups: int  # so far
    is_timed: bool  # a futex wait that has a timeout


def thread_waits(pid: int, ignoring: int) -> dict[int, Wait] | None:
    """By thread id. A wait that only a disk, a server or another process can end is "outside"."""
    table = _TABLES.get(platform.machine())
    if table is None or not on_linux_route() or not procfs.shows_our_pids():
        return None
    kinds = {str(number): kind for kind, numbers in table.items() for number in numbers}
    waits = {}
    try:
        for task in Path(f"/proc/{pid}/task").iterdir():
            status = procfs.thread_status(task)
            if int(task.name) != ignoring and not procfs.is_bystander(status):
                call = (task / "syscall").read_text().split()
                kind = "running" if call[0] in ("running", "-1") else kinds.get(call[0], "outside")
                if _is_outside(pid, kind, call) or status["State"].strip().startswith("D"):
                    kind = "outside"
                is_timed = kind == "futex" and int(call[4], 16) != 0
                waits[int(task.name)] = Wait(kind, int(status["voluntary_ctxt_switches"]), is_timed)
    except (OSError, KeyError, ValueError, IndexError):
        return None
    return waits


def _is_outside(pid: int, kind: str, call: list[str]) -> bool:
    if kind == "futex":
        return not int(call[2], 16) & _FUTEX_PRIVATE
    if kind == "read":
        return not os.readlink(f"/proc/{pid}/fd/{int(call[1], 16)}").startswith(("pipe:", "anon_"))
    return False


def network_sockets(pid: int) -> set[int]:
    """The inodes of a process's sockets that are not Unix sockets."""
    inodes = set()
    with contextlib.suppress(OSError):
        for link in Path(f"/proc/{pid}/fd").iterdir():
            with contextlib.suppress(OSError):
                is_socket = os.readlink(link).startswith("socket:")
                if is_socket and not os.getxattr(link, "system.sockprotoname").startswith(b"UNIX"):
                    inodes.add(link.stat().st_ino)
    return inodes
