"""What is measured: each workload's data, loader arguments and target."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch.utils.data import Dataset

from benchmarks import datasets
from benchmarks.photos import write_jpegs


@dataclass(frozen=True)
class Workload:
    name: str
    title: str
    target: float  # the least speed-up over torch's loader
    samples: int  # per epoch
    batch_size: int
    make_dataset: Callable[[Path, int], Dataset[Any]]  # from the files' folder and `samples`
    write_files: Callable[[Path], None] | None = None
    collate_fn: Callable[[list[Any]], Any] | None = None
    num_workers: int = 2
    epochs_per_run: int = 1

    def cases(self) -> list["Case"]:
        return [Case(self, False), Case(self, True)] if self.num_workers else [Case(self, False)]


@dataclass(frozen=True)
class Case:
    workload: Workload
    persistent: bool

    @property
    def workers(self) -> str:
        count = self.workload.num_workers
        return f"{count}, persistent" if self.persistent else str(count)

    def loader_arguments(self) -> dict[str, Any]:
        return {
            "batch_size": self.workload.batch_size,
            "shuffle": True,
            "num_workers": self.workload.num_workers,
            "collate_fn": self.workload.collate_fn,
            "persistent_workers": self.persistent,
        }


WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload(
            name="photos",
            title="500x375 JPEGs: Pillow, RandomResizedCrop, flip, ToTensor, Normalize",
            target=1.2,
            samples=768,
            batch_size=128,
            make_dataset=datasets.AugmentedPhotos,
            write_files=lambda folder: write_jpegs(folder, 128, (500, 375)),
        ),
        Workload(
            name="large-photos",
            title="1024x1024 JPEGs: cv2 and ToTensor",
            target=1.3,
            samples=96,
            batch_size=16,
            make_dataset=datasets.LargePhotos,
            write_files=lambda folder: write_jpegs(folder, 32, (1024, 1024), tiles=2),
        ),
        Workload(
            name="arrays",
            title="In-memory 3x224x224 float32",
            target=3.5,
            samples=2560,
            batch_size=128,
            make_dataset=lambda _, samples: datasets.Arrays(samples),
        ),
        Workload(
            name="rows",
            title="Rows of 64 floats from a custom Dataset",
            target=3,
            samples=163_840,
            batch_size=256,
            make_dataset=lambda _, samples: datasets.Rows(samples),
        ),
        Workload(
            name="detection",
            title="Detection targets: lists of dicts of 4 small tensors",
            target=20,
            samples=1536,
            batch_size=32,
            make_dataset=lambda _, samples: datasets.DetectionTargets(samples),
            collate_fn=list,
        ),
        Workload(
            name="tensor-dataset",
            title="TensorDataset 20,000x20",
            target=8,
            samples=20_000,
            batch_size=256,
            make_dataset=lambda _, samples: datasets.table(samples),
            num_workers=0,
            epochs_per_run=16,
        ),
    )
}
