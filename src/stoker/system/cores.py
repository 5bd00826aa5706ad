"""How many cores this process can really use."""

from __future__ import annotations

import contextlib
import math
import os
import time

import torch

from stoker.samplers import ranks
from stoker.system import cgroups

_RANKS_ON_HOST = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "SLURM_NTASKS_PER_NODE")
_THIS_HOST = ("127.", "localhost", "::1")


def available() -> int:
    machine = os.cpu_count() or 1
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else machine
    return share(machine, allowed, _quota(), ranks_on_host())


def ranks_on_host() -> int:
    """The same on each of them, since a stream's split may rely on equal numbers of workers."""
    for name in _RANKS_ON_HOST:
        if (text := os.environ.get(name, "")).isdecimal() and int(text):
            return int(text)
    # Lightning's launchers and mp.spawn tell only how many ranks there are in all.
    total = ranks.current().total
    if total == 1 or os.environ.get("MASTER_ADDR", "localhost").startswith(_THIS_HOST):
        return total
    return min(total, torch.cuda.device_count() or total)


def share(machine: int, allowed: int, quota: float, ranks: int) -> int:
    """An affinity no wider than one rank's share of the machine is taken to be this rank's own."""
    own = allowed if allowed * ranks <= machine else allowed / ranks
    return max(1, math.ceil(min(own, quota / ranks) - 0.5))


def _quota() -> float:
    quota = math.inf
    for folder in cgroups.folders("cpu"):
        for files in (("cpu.max",), ("cpu.cfs_quota_us", "cpu.cfs_period_us")):
            with contextlib.suppress(OSError, ValueError):  # "max" is no number, and no limit
                text = " ".join((folder / name).read_text() for name in files)
                allowed, period = map(int, text.split())
                if allowed > 0:
                    quota = min(quota, allowed / period)
    return quota


class IdleMeter:
    """A meter of the cores that have been idle since its last reading."""

    def __init__(self) -> None:
        self._reading = 0.0, time.monotonic()
        self.since_last()

    def since_last(self) -> float:
        """How many of the machine's cores have been idle since the last call, on average."""
        import psutil  # here, as importing stoker reaches this file

        times = psutil.cpu_times()
        before = self._reading
        self._reading = (times.idle + getattr(times, "iowait", 0), time.monotonic())
        idle, seconds = (now - then for now, then in zip(self._reading, before, strict=True))
        # Some sandboxes report no times at all.
        return idle / seconds if seconds and self._reading[0] else math.inf
