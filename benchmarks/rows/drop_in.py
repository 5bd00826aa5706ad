"""stoker against torch's loader, with only the import changed.

Both get the same dataset, arguments and seed. The loop sums every tensor of every batch, which
reads each byte once. The sums are hashed in order, and a row whose hashes differ fails.

Speed. A run is a fixed number of whole epochs, timed from `iter()` until the iterator is gone, so
it includes starting and stopping workers that are not persistent. Epochs this short weigh start-up
more than real ones do. `--quick` leaves out persistent workers.

First batch. *Cold* is one measurement, and so noisy: from the loader's constructor to the first
batch of the warm-up. *Later* is from `iter()` to the first batch, in the timed runs.
"""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from benchmarks import datasets
from benchmarks.files import write_jpegs
from benchmarks.harness import LOADERS, Bench, loader_class, ratios, row

MAX_FIRST_BATCH_DELAY_MS = 50


@dataclass(frozen=True)
class Workload:
    """A dataset, the loader's arguments, and the least speed-up over torch's loader."""

    title: str
    target: float
    samples: int  # per epoch
    batch_size: int
    make_dataset: Callable[[Path, int], Any]  # from the files' folder and `samples`
    write_files: Callable[[Path], None] = lambda folder: None
    collate_fn: Callable[[list[Any]], Any] | None = None
    num_workers: int = 2
    epochs_per_run: int = 1

    def persistence(self, bench: Bench) -> list[bool]:
        return [False, True] if self.num_workers and not bench.quick else [False]


class Result(NamedTuple):
    """What a run has seen."""

    checksum: int
    first_batch_seconds: float
    cold_first_batch_seconds: float


class Training:
    """One loader, and a loop that reads its batches at each call."""

    def __init__(self, workload: Workload, loader: str, folder: Path, persistent: bool) -> None:
        self._workload = workload
        torch.manual_seed(0)
        self._build = partial(
            loader_class(loader),
            workload.make_dataset(folder, workload.samples),
            batch_size=workload.batch_size,
            shuffle=True,
            num_workers=workload.num_workers,
            collate_fn=workload.collate_fn,
            persistent_workers=persistent,
        )
        self._loader: Any = None
        self._cold: float | None = None

    def __call__(self, pause: float = 0.0) -> Result:
        workload = self._workload
        halfway = math.ceil(workload.samples / workload.batch_size) // 2
        started = time.perf_counter()
        if self._loader is None:  # on the clock, for the cold first batch
            self._loader = self._build()
        first_batch = None
        checksum = 0
        for _ in range(1 if pause else workload.epochs_per_run):
            for step, batch in enumerate(self._loader):
                first_batch = first_batch or time.perf_counter() - started
                checksum = hash((checksum, read(batch)))
                if pause and step == halfway:
                    time.sleep(pause)
        self._cold = self._cold or first_batch
        return Result(checksum, first_batch, self._cold)


def read(batch: Any) -> float:
    """Sum every tensor in the batch."""
    if isinstance(batch, torch.Tensor):
        return batch.sum().item()
    return sum(map(read, batch.values() if isinstance(batch, dict) else batch))


def speed(workload: Workload, bench: Bench) -> None:
    workload.write_files(bench.folder)
    samples = workload.samples * workload.epochs_per_run
    for persistent in workload.persistence(bench):
        case = "persistent: " * persistent
        contenders = {n: partial(Training, workload, n, bench.folder, persistent) for n in LOADERS}
        theirs, ours = bench.compare(contenders).values()
        pairs = [(a.value, b.value) for a, b in zip(theirs, ours, strict=True)]
        if any(a.checksum != b.checksum for a, b in pairs):
            raise RuntimeError("stoker's batches differ from torch's")
        bench.report(f"{case}torch, samples/s", [samples / run.seconds for run in theirs])
        bench.report(f"{case}speed-up", ratios(theirs, ours), at_least=workload.target)
        bench.report(f"{case}CPU time over torch's", ratios(ours, theirs, "cpu_seconds"))
        delays = {
            "cold": [b.cold_first_batch_seconds - a.cold_first_batch_seconds for a, b in pairs[:1]],
            "later": [b.first_batch_seconds - a.first_batch_seconds for a, b in pairs],
        }
        for when, seconds in delays.items():
            measure = f"{case}{when} first batch, ms after torch's"
            bench.report(measure, [1e3 * s for s in seconds], at_most=MAX_FIRST_BATCH_DELAY_MS)


WORKLOADS = {
    "photos": Workload(
        title="500x375 JPEGs: Pillow, RandomResizedCrop, flip, ToTensor, Normalize",
        target=1.2,
        samples=768,
        batch_size=128,
        make_dataset=datasets.AugmentedPhotos,
        write_files=lambda folder: write_jpegs(folder, 128, (500, 375)),
    ),
    "large-photos": Workload(
        title="1024x1024 JPEGs: cv2 and ToTensor",
        target=1.3,
        samples=96,
        batch_size=16,
        make_dataset=datasets.LargePhotos,
        write_files=lambda folder: write_jpegs(folder, 32, (1024, 1024), tiles=2),
    ),
    "arrays": Workload(
        title="In-memory 3x224x224 float32",
        target=3.5,
        samples=2560,
        batch_size=128,
        make_dataset=lambda _, samples: datasets.Arrays(samples),
    ),
    "rows": Workload(
        title="Rows of 64 floats from a custom Dataset",
        target=3,
        samples=163_840,
        batch_size=256,
        make_dataset=lambda _, samples: datasets.Rows(samples),
    ),
    "detection": Workload(
        title="Detection targets: lists of dicts of 4 small tensors",
        target=20,
        samples=1536,
        batch_size=32,
        make_dataset=lambda _, samples: datasets.DetectionTargets(samples),
        collate_fn=list,
    ),
    "tensor-dataset": Workload(
        title="TensorDataset 20,000x20",
        target=8,
        samples=20_000,
        batch_size=256,
        make_dataset=lambda _, samples: datasets.table(samples),
        num_workers=0,
        epochs_per_run=16,
    ),
}
for name, workload in WORKLOADS.items():
    row(name, workload.title, runs=5)(partial(speed, workload))
