"""Each dimension of a job at a usual size and at ten times that.

A run is one epoch in a new process. Memory is the peak that the job adds (see `benchmarks.memory`).
Neither time nor memory should grow by more than twice as much as the job. `--quick` takes a
quarter of both sizes.
"""

import os
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from benchmarks.harness import Bench, row
from benchmarks.memory import MemoryMeter
from benchmarks.process import Process
from stoker import DataLoader

NOISE_MIB = 16
READING_INTERVAL = 0.25  # seconds; a reading of 64 workers is work for the cores too


class Filled:
    """Samples of `size` bytes, each of which takes `seconds`."""

    def __init__(self, length: int, size: int, seconds: float = 0) -> None:
        self.length = length
        self.size = size
        self.seconds = seconds

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> Any:
        time.sleep(self.seconds)
        return torch.full((self.size,), index % 256, dtype=torch.uint8)


def epoch(build: Callable[[int], Any], size: int) -> tuple[float, float]:
    """Its seconds and its MiB."""

    def load() -> float:
        loader = build(size)
        began = time.monotonic()
        if sum(map(len, loader)) != len(loader.dataset):
            raise RuntimeError("samples are missing")
        return time.monotonic() - began

    def take_reading() -> None:
        readings.append(meter.mebibytes())
        time.sleep(READING_INTERVAL)

    meter = MemoryMeter(os.getppid())  # the command's own process, with which all share pages
    readings = [meter.mebibytes()]
    with Process(f"size {size}", load) as process:
        return process.call(meanwhile=take_reading), max(readings) - readings[0]


def growth(sizes: tuple[int, int], build: Callable[[int], Any], bench: Bench) -> None:
    small, large = (size // 4 if bench.quick else size for size in sizes)
    seconds, mebibytes = zip(epoch(build, small), epoch(build, large), strict=True)
    for unit, (less, more), floor in (("seconds", seconds, 0), ("MiB", mebibytes, NOISE_MIB)):
        allowed = round(2 * large / small * max(less, floor), 1)
        bench.report(f"{unit} at {small:,}", [less])
        bench.report(f"{unit} at {large:,}", [more], at_most=allowed)


for name, sizes, build in [
    ("samples", (10**6, 10**7), lambda n: DataLoader(range(n), 1000, True, num_workers=2)),
    ("workers", (6, 64), lambda n: DataLoader(Filled(320 * n, 64, 0.002), 32, num_workers=n)),
    ("batch-megabytes", (100, 1000), lambda n: DataLoader(Filled(6 * n, 10**6), n, num_workers=2)),
    ("batches", (10**4, 10**5), lambda n: DataLoader(range(n), num_workers=2)),
]:
    row(name, f"From {sizes[0]:,} to {sizes[1]:,} {name}")(partial(growth, sizes, build))
