"""Samples the memory of a process and its workers from outside, on Linux.

A reading is their PSS, less their shared-memory pages, plus the growth of `Shmem` in /proc/meminfo.
A shared page thus counts once, be it in /dev/shm or a memfd, mapped or not. `Shmem` is
machine-wide, and PSS splits library pages with every process that uses them, so keep the machine
otherwise idle.
"""

from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from benchmarks.process import Process

AVAILABLE = Path("/proc/self/smaps_rollup").exists()


class MemoryMeter:
    """Reads the process tree below a pid. Make it before the loader is built."""

    def __init__(self, root: int) -> None:
        self._root = root
        self._shared_before = _machine_shared_bytes()

    def mebibytes(self) -> float:
        """Now, or 0 if the tree is changing."""
        if (unshared := _unshared_bytes(self._root)) is None:
            return 0.0
        return (unshared + max(0, _machine_shared_bytes() - self._shared_before)) / 2**20

    def peak_during_call(self, process: Process, *arguments: Any) -> float:
        readings = [0.0]
        process.call(*arguments, meanwhile=lambda: readings.append(self.mebibytes()))
        return max(readings)


def _unshared_bytes(root: int) -> int | None:
    """The PSS of a process tree, without shared memory; None if the tree changed meanwhile.

    A process that exits hands its share of each page to the others, so a reading that spans an
    exit would count those pages twice.
    """
    try:
        pids = _living_pids(root)
        rollups = [_read_sizes(f"/proc/{pid}/smaps_rollup") for pid in pids]
        if _living_pids(root) != pids or not all(rollups):
            return None
    except (FileNotFoundError, ProcessLookupError, PermissionError, psutil.NoSuchProcess):
        return None
    return sum(rollup["Pss"] - rollup["Pss_Shmem"] for rollup in rollups)


def _living_pids(root: int) -> set[int]:
    parent = psutil.Process(root)
    pids = set()
    for process in (parent, *parent.children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            # An exiting process gives up its pages well before it leaves the process table.
            if process.memory_info().rss:
                pids.add(process.pid)
    return pids


def _machine_shared_bytes() -> int:
    return _read_sizes("/proc/meminfo")["Shmem"]


def _read_sizes(path: str) -> dict[str, int]:
    rows = (line.split() for line in Path(path).read_text().splitlines())
    return {row[0].rstrip(":"): int(row[1]) * 1024 for row in rows if row[-1] == "kB"}
