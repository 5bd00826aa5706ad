"""What Linux tells of a process's threads, files and libraries. Unreadable means unknown."""

from __future__ import annotations

import contextlib
import os
import platform
import stat
import threading
import time
import weakref
from collections.abc import Iterable
from pathlib import Path

from stoker.system import on_linux_route

_FUTEX_CALL = {"x86_64": 202, "ppc64le": 221, "s390x": 238}
_FUTEX_CALL |= dict.fromkeys(("aarch64", "riscv64", "loongarch64"), 98)
_FUTEX_PRIVATE = 128
_FUTEX_COMMAND = 127
_FUTEX_WAITS = (0, 9)  # FUTEX_WAIT, FUTEX_WAIT_BITSET
_FORKED_WITHOUT_EXEC = 0x40
_STACK_READ = 1024
_MAX_LOOKS = 40
_OWN_BUFFERS = ("/memfd:stoker", "/dev/shm/stoker")
_BYSTANDER = "stoker-sampler"


def shows_our_pids() -> bool:
    """Not in a pid namespace that has kept the outer /proc, where a number means a stranger."""
    try:
        return os.readlink("/proc/self") == str(os.getpid())
    except OSError:
        return False


def is_endless_private_wait(syscall: str, futex_call: int) -> bool:
    """Whether a line of /proc/PID/syscall is a wait that only the process itself could end."""
    fields = syscall.split()
    if len(fields) < 5 or fields[0] != str(futex_call):
        return False
    operation = int(fields[2], 16)
    timeout = int(fields[4], 16)
    waits = operation & _FUTEX_COMMAND in _FUTEX_WAITS
    return waits and bool(operation & _FUTEX_PRIVATE) and not timeout


def thread_status(task: Path) -> dict[str, str]:
    # A thread's name is any 15 bytes, and may end in half a character.
    lines = (task / "status").read_bytes().decode("latin-1").split("\n")
    return dict(line.partition(":")[::2] for line in lines)


def is_bystander(status: dict[str, str]) -> bool:
    return status["Name"].strip() == _BYSTANDER


def blocked_threads(pid: int, ignoring: int) -> dict[int, int] | None:
    """Each thread's count of context switches, if all of them wait on one another."""
    futex_call = _FUTEX_CALL.get(platform.machine())
    if futex_call is None or not on_linux_route() or not shows_our_pids():
        return None
    switches = {}
    try:
        for task in Path(f"/proc/{pid}/task").iterdir():
            if int(task.name) == ignoring:
                continue
            syscall = (task / "syscall").read_text()
            status = thread_status(task)
            if is_bystander(status):
                continue
            if not is_endless_private_wait(syscall, futex_call):
                return None
            if not status["State"].strip().startswith("S"):
                return None
            switches[int(task.name)] = sum(
                int(status[f"{kind}_ctxt_switches"]) for kind in ("voluntary", "nonvoluntary")
            )
    except (OSError, KeyError, ValueError):
        return None
    return switches if switches and not _has_posix_timer(pid) else None


def _has_posix_timer(pid: int) -> bool:
    """Its signal would end a wait. getitimer, which the worker is asked for, does not show it."""
    try:
        return bool(Path(f"/proc/{pid}/timers").read_bytes())
    except OSError:
        return False


def has_pending_signal(thread: int, number: int) -> bool:
    """Whether a signal waits that was sent to this very thread of ours, as raise() sends it."""
    try:
        status = Path(f"/proc/self/task/{thread}/status").read_bytes()
        return bool(int(status.partition(b"SigPnd:")[2].split()[0], 16) >> (number - 1) & 1)
    except (OSError, IndexError, ValueError):
        return False


def become_bystander() -> None:
    """Mark the calling thread as one that never wakes another, and so cannot end a deadlock."""
    with contextlib.suppress(OSError):
        Path("/proc/thread-self/comm").write_text(_BYSTANDER)


def other_threads() -> list[str]:
    """The names of this process's other threads, native ones included, but for stoker's."""
    names = {thread.native_id: thread.name for thread in threading.enumerate()}
    found = [
        names.get(thread, "native")
        for thread in own_threads() or names
        if thread != threading.get_native_id()
    ]
    return [name for name in found if not name.startswith("stoker-")]


def own_threads() -> list[int]:
    if not on_linux_route() or not shows_our_pids():
        return []
    try:
        return list(map(int, os.listdir("/proc/self/task")))
    except OSError:
        return []


class ThreadTimes:
    """A reader of the seconds that a thread of this process has run, and waited for a core.

    The second is 0 where the kernel does not count it. Off Linux, the first is the whole process's.
    """

    def __init__(self, thread: int) -> None:
        self._descriptor: int | None = None
        self._last = 0.0, 0.0
        # As pthread_getcpuclockid makes it. Unlike the file, it includes the current time slice.
        self._clock = (~thread << 3) | 6 if on_linux_route() else None
        if on_linux_route():
            with contextlib.suppress(OSError):
                self._descriptor = os.open(f"/proc/self/task/{thread}/schedstat", os.O_RDONLY)
                weakref.finalize(self, os.close, self._descriptor).atexit = False

    def __call__(self) -> tuple[float, float]:
        if self._clock is None:
            return time.process_time(), 0.0
        with contextlib.suppress(OSError, IndexError, ValueError):  # the thread has ended
            queued = 0.0
            if self._descriptor is not None:
                queued = int(os.pread(self._descriptor, 64, 0).split()[1]) / 1e9
            self._last = time.clock_gettime(self._clock), queued
        return self._last


def waits_for_thread(thread: int) -> bool:
    """Whether a thread of this process is in a futex wait, as it is while a native pool works."""
    try:
        call = Path(f"/proc/self/task/{thread}/syscall").read_text().split()[0]
    except (OSError, IndexError):
        return False
    return call == str(_FUTEX_CALL.get(platform.machine()))


def allocated_bytes() -> int | None:
    """This process's resident memory that is backed by no file and no shared buffer."""
    try:
        _, resident, shared, *_ = map(int, Path("/proc/self/statm").read_bytes().split())
    except (OSError, ValueError):
        return None
    return (resident - shared) * os.sysconf("SC_PAGE_SIZE")


def unshared_bytes() -> int | None:
    """Of `allocated_bytes`, those that a fork has made or copied. It takes milliseconds."""
    try:
        lines = Path("/proc/self/smaps_rollup").read_text().splitlines()[1:]
        sizes = {name: int(size) * 1024 for name, size, _ in map(str.split, lines)}
        return max(0, sizes["Private_Dirty:"] - sizes.get("Pss_Shmem:", 0))
    except (OSError, ValueError, KeyError):
        return None


def open_regular_files() -> list[int]:
    """This process's descriptors of ordinary files, without the standard streams."""
    found = []
    if on_linux_route() and os.path.isdir("/proc/self/fd"):
        for descriptor in map(int, os.listdir("/proc/self/fd")):
            with contextlib.suppress(OSError):
                if descriptor > 2 and stat.S_ISREG(os.fstat(descriptor).st_mode):
                    found.append(descriptor)
    return found


def sockets(pid: int | str) -> set[str]:
    """The names of the sockets that a process has open."""
    found = set()
    with contextlib.suppress(OSError):
        for name in os.listdir(f"/proc/{pid}/fd") if on_linux_route() else ():
            with contextlib.suppress(OSError):
                found.add(os.readlink(f"/proc/{pid}/fd/{name}"))
    return {name for name in found if name.startswith("socket:")}


def files_being_changed(pid: int) -> set[str]:
    """The ordinary files that a process may write to, or has locked. Raises OSError if unknown."""
    found = set()
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):  # closed meanwhile
            info = Path(f"/proc/{pid}/fdinfo/{link.name}").read_bytes()
            flags = int(info.partition(b"flags:")[2].partition(b"\n")[0] or b"0", 8)
            if b"\nlock:" in info:
                found.add(f"{os.readlink(link)} (locked by {pid})")
            elif flags & os.O_ACCMODE != os.O_RDONLY and link.is_file():
                found.add(os.readlink(link))
    return {name for name in found if not name.startswith(_OWN_BUFFERS)}


def has_shared_memory(pid: int) -> bool:
    """Whether it can write to memory that others see, as multiprocessing's locks and queues have.

    stoker's own buffers and the mappings of devices do not count. Raises OSError if unknown.
    """
    lines = os.fsdecode(Path(f"/proc/{pid}/maps").read_bytes()).splitlines()
    paths = (line.split(maxsplit=5)[-1] for line in lines if " rw-s " in line)
    return any(
        path.startswith(("/dev/shm/", "/dev/zero")) or not path.startswith("/dev/")
        for path in paths
        if not path.startswith(_OWN_BUFFERS)
    )


def path_of(descriptor: int) -> str:
    """A name that opens the descriptor's file anew, even after it was deleted."""
    return f"/proc/self/fd/{descriptor}"


def code_ranges(name: str, pid: int | str = "self") -> dict[str, range]:
    """Where each loaded library whose path contains `name` has its code."""
    try:
        maps = os.fsdecode(Path(f"/proc/{pid}/maps").read_bytes()) if on_linux_route() else ""
    except OSError:
        return {}
    found = {}
    for line in maps.split("\n"):
        if name in line and (fields := line.split(maxsplit=5))[1].startswith("r-x"):
            path = fields[-1].removesuffix(" (deleted)")  # as after an upgrade during the run
            found[path] = range(*(int(bound, 16) for bound in fields[0].split("-")))
    return found


def was_forked() -> bool:
    """Whether this process is a fork that has run no new program since."""
    try:
        flags = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6])
        # gVisor shows no flags at all.
        return bool(flags & _FORKED_WITHOUT_EXEC) if flags else has_layout_of(os.getppid())
    except OSError:
        return False


def has_layout_of(pid: int) -> bool:
    """The auxiliary vector holds addresses that are drawn anew for each program that is run."""
    return Path("/proc/self/auxv").read_bytes() == Path(f"/proc/{pid}/auxv").read_bytes()


def has_native_thread_in(code: Iterable[range]) -> bool:
    """Whether a thread that Python did not start has a return address in this code on its stack."""
    pythons = {str(thread.native_id) for thread in threading.enumerate()}
    for task in Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError, ValueError, IndexError):
            for _ in range(0 if task.name in pythons else _MAX_LOOKS):
                fields = (task / "syscall").read_text().split()
                if fields != ["running"]:
                    with open("/proc/self/mem", "rb", buffering=0) as memory:
                        stack = os.pread(memory.fileno(), _STACK_READ, int(fields[-2], 16) & ~7)
                    if any(word in span for span in code for word in memoryview(stack).cast("Q")):
                        return True
                    break
                time.sleep(0.005)  # an idle pool spins for a while before it sleeps
    return False
