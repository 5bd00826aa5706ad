"""How much memory is free, whether the kernel has killed for it, and the workers' allocator."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

from stoker.system import cgroups, on_linux_route

_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3

# Per cgroup version: the limit and the usage.
_CGROUP_FILES = (
    ("memory.max", "memory.current"),
    ("memory.limit_in_bytes", "memory.usage_in_bytes"),
)


def available() -> int:
    """Bytes that can still be had, on this machine and within every enclosing cgroup."""
    free: int = psutil.virtual_memory().available
    for folder in cgroups.folders("memory"):
        for limit_file, usage_file in _CGROUP_FILES:
            with contextlib.suppress(OSError, ValueError, KeyError):
                room = int((folder / limit_file).read_text())
                room -= int((folder / usage_file).read_text())
                if room < free:
                    free = min(free, room + _droppable(folder))
    return max(free, 0)


def _droppable(group: Path) -> int:
    """The usage includes cached pages, and a kilobyte or more for each file that was opened."""
    counters = _read_counters(group / "memory.stat")
    if "total_active_file" not in counters:
        pages = counters["active_file"] + counters["inactive_file"]
        return pages + counters.get("slab_reclaimable", 0)
    droppable = counters["total_active_file"] + counters["total_inactive_file"]
    # Version 1 has one figure for the kernel's memory. Where that is large, it is such entries.
    with contextlib.suppress(OSError, ValueError):
        droppable += int((group / "memory.kmem.usage_in_bytes").read_text())
    return droppable


def private_bytes(pid: int) -> int | None:
    """What a process shares with no other. None if it has ended."""
    try:
        return int(psutil.Process(pid).memory_full_info().uss)
    except (psutil.Error, OSError):  # psutil passes on that a kernel has no smaps
        return None


def kills_so_far() -> int | None:
    """How often the kernel has killed for memory here; None if it does not say."""
    if not on_linux_route():
        return None
    files = [
        folder / name
        for folder in cgroups.folders("memory")[:1]
        for name in ("memory.events", "memory.oom_control")
    ]
    for file in [*files, Path("/proc/vmstat")]:
        with contextlib.suppress(OSError, ValueError, KeyError):
            return _read_counters(file)["oom_kill"]
    return None


def _read_counters(file: Path) -> dict[str, int]:
    words = file.read_text().split()
    return dict(zip(words[::2], map(int, words[1::2]), strict=True))


def tune_allocator() -> None:
    """Make glibc keep what a sample frees, or every sample pays page faults for its arrays."""
    set_by_user = "MALLOC_MMAP_THRESHOLD_" in os.environ or "MALLOC_TRIM_THRESHOLD_" in os.environ
    if set_by_user or not on_linux_route():
        return
    with contextlib.suppress(AttributeError):  # musl
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)  # the most that glibc accepts
        mallopt(_M_TRIM_THRESHOLD, 256 << 20)


@contextlib.contextmanager
def rarer_collections(*, wanted: bool) -> Iterator[None]:
    """Around a quick batch, whose samples the collector would scan only to find them all alive.

    That is a sixth of the work for small rows. Garbage is still collected when the batch is done.
    """
    before = gc.get_threshold()
    if wanted and before[0]:
        gc.set_threshold(max(before[0], 20_000))
    try:
        yield
    finally:
        if wanted:
            gc.set_threshold(*before)
