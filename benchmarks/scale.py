"""Each dimension of a job at a usual size and at ten times that: `python -m benchmarks.scale`.

Each run is one epoch in a forked process. Memory is the peak PSS of it and its workers, less what
it began with. It fails if time or memory grows by more than twice as much as the job.
"""

import contextlib
import multiprocessing
import sys
import time
import warnings
from collections.abc import Callable
from typing import Any

import psutil
import torch

from stoker import DataLoader

NOISE_BYTES = 16 * 2**20


class Filled:
    def __init__(self, length: int, size: int = 0, seconds: float = 0) -> None:
        self.length, self.size, self.seconds = length, size, seconds

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> Any:
        time.sleep(self.seconds)
        return torch.full((self.size,), index % 256, dtype=torch.uint8)


DIMENSIONS: dict[str, tuple[int, int, Callable[[int], DataLoader[Any]]]] = {
    "samples": (10**6, 10**7, lambda n: DataLoader(range(n), 1000, True, num_workers=2)),
    "workers": (6, 64, lambda n: DataLoader(Filled(320 * n, 64, 0.002), 32, num_workers=n)),
    "MB a batch": (100, 1000, lambda n: DataLoader(Filled(6 * n, 10**6), n, num_workers=2)),
    "batches": (10**4, 10**5, lambda n: DataLoader(range(n), num_workers=2)),
}


def _epoch(name: str, size: int, results: Any) -> None:
    warnings.filterwarnings("ignore", "This DataLoader will create")
    loader, began = DIMENSIONS[name][2](size), time.monotonic()
    if sum(map(len, loader)) != len(loader.dataset):
        raise SystemExit("samples are missing")
    results.send(time.monotonic() - began)


def _pss() -> int:
    own, total = psutil.Process(), 0
    for process in (own, *own.children(recursive=True)):
        with contextlib.suppress(psutil.Error):
            total += process.memory_full_info().pss
    return total


def measure(name: str, size: int) -> tuple[float, int]:
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe(duplex=False)
    before = peak = _pss()
    process = context.Process(target=_epoch, args=(name, size, theirs))
    process.start()
    theirs.close()
    while not ours.poll(0.25):
        peak = max(peak, _pss())
    seconds = ours.recv()
    process.join()
    return seconds, peak - before


def main() -> int:
    print("| Dimension | Sizes | Seconds | MiB |\n| --- | ---: | ---: | ---: |")
    too_fast = False
    for name, (small, large, _) in DIMENSIONS.items():
        (time_1, bytes_1), (time_10, bytes_10) = measure(name, small), measure(name, large)
        print(
            f"| {name} | {small:,}; {large:,} | {time_1:.1f}; {time_10:.1f} "
            f"| {bytes_1 / 2**20:,.0f}; {bytes_10 / 2**20:,.0f} |",
            flush=True,
        )
        most = 2 * large / small
        too_fast |= time_10 > most * time_1 or bytes_10 > most * max(bytes_1, NOISE_BYTES)
    return int(too_fast)


if __name__ == "__main__":
    sys.exit(main())
