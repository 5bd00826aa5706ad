"""Sample the memory of a training process and its workers, from outside."""

import time
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.trainer import REPLY_DEADLINE, Trainer, TrainerError
from benchmarks.workloads import Case

AVAILABLE = Path("/proc/self/smaps_rollup").exists()

EARLY_EPOCHS = 3
ALL_EPOCHS = 20
INTERVAL_SECONDS = 0.02
PAUSE_SECONDS = 0.1


def measure(case: Case, loader: str, folder: Path, epochs: int) -> dict[int, int]:
    """Return the peaks in bytes of the early epochs and the last, by their numbers from 1."""
    peaks = {}
    with Trainer(case, loader, folder) as trainer:
        trainer.wait_until_ready()
        shared_before = _machine_shared_bytes()
        for epoch in range(1, epochs + 1):
            if epoch <= EARLY_EPOCHS or epoch == epochs:
                peaks[epoch] = _epoch_peak(trainer, shared_before)
            else:
                trainer.run(epochs=1)
    return peaks


def _epoch_peak(trainer: Trainer, shared_before: int) -> int:
    trainer.start(epochs=1, pause=PAUSE_SECONDS)
    deadline = time.monotonic() + REPLY_DEADLINE
    peak = 0
    while not trainer.has_replied(within=INTERVAL_SECONDS):
        if time.monotonic() > deadline:
            raise TrainerError(f"an epoch did not end in {REPLY_DEADLINE:.0f} s")
        unshared = _unshared_bytes(trainer.pid)
        if unshared is not None:
            peak = max(peak, unshared + max(0, _machine_shared_bytes() - shared_before))
    trainer.result()
    return peak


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
