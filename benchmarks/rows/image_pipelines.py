"""Unchanged Pillow and torchvision pipelines, under torch's loader and under stoker's.

Both get the same dataset, arguments and seed, and 2 workers. The loop sums every batch, and a row
whose sums differ fails. A run is one epoch, with the workers' start, self-tests and stop. CPU time
is that of all processes. `no-gain` compares stoker with itself, on work that the kernels never see.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch.utils.data import Dataset
from torchvision import transforms as v1
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

from benchmarks.files import write_image_folder
from benchmarks.harness import LOADERS, Bench, loader_class, ratios, row

WORKERS = 2
MEAN_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
BICUBIC = v1.InterpolationMode.BICUBIC


class OwnClass(Dataset[Any]):
    """Opens its files itself, and calls each transform in turn."""

    def __init__(self, folder: Path, *steps: Callable[[Any], Any]) -> None:
        self.paths = sorted(folder.glob("*/*.jpg"))
        self.steps = steps

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> Any:
        image = ImageOps.exif_transpose(Image.open(self.paths[index]))
        if image.mode != "RGB":
            image = image.convert("RGB")
        for step in self.steps:
            image = step(image)
        return image, 0


class SmallArrays(Dataset[Any]):
    """As torchvision's CIFAR10, with the usual augmentation."""

    def __init__(self, folder: Path) -> None:
        self.data = np.random.default_rng(0).integers(0, 256, (16_000, 32, 32, 3), np.uint8)
        self.transform = v1.Compose(_then_flip(v1.RandomCrop(32, padding=4)))

    def __len__(self) -> int:
        return len(self.data)

    def __getitem__(self, index: int) -> Any:
        return self.transform(Image.fromarray(self.data[index])), 0


class Thumbnails(OwnClass):
    """Every step is one that the fast path declines."""

    def __getitem__(self, index: int) -> Any:
        with Image.open(self.paths[index]) as image:
            image.draft("RGB", (224, 160))
            return np.array(image.resize((224, 224), Image.Resampling.NEAREST)), 0


def _then_flip(*steps: Any) -> list[Any]:
    return [*steps, v1.RandomHorizontalFlip(), v1.ToTensor(), v1.Normalize(*MEAN_STD)]


def _folder(*steps: Any) -> Callable[[Path], Any]:
    return partial(ImageFolder, transform=v1.Compose(steps))


def _v2(folder: Path, **options: Any) -> Any:
    steps = [v2.RandomResizedCrop(224, **options), v2.RandomHorizontalFlip(), v2.ToImage()]
    steps += [v2.ToDtype(torch.float32, scale=True), v2.Normalize(*MEAN_STD)]
    return ImageFolder(folder, v2.Compose(steps))


def _timm(folder: Path) -> Any:
    from timm.data import create_transform

    options = {"auto_augment": "rand-m9-mstd0.5-inc1", "interpolation": "bicubic"}
    return ImageFolder(folder, create_transform(224, is_training=True, **options))


def _diffusion(folder: Path) -> Any:
    resize = v1.Resize(512, v1.InterpolationMode.LANCZOS)
    steps = [resize, v1.CenterCrop(512), v1.RandomHorizontalFlip(), v1.ToTensor()]
    return OwnClass(folder, v1.Compose([*steps, v1.Normalize([0.5], [0.5])]))


def _prepare(make_loader: Any, make_dataset: Any, folder: Path, batch_size: int) -> Any:
    torch.manual_seed(0)
    # The sum's idle OpenMP threads would spin on the cores that the workers need.
    torch.set_num_threads(1)
    loader = make_loader()(make_dataset(folder), batch_size, shuffle=True, num_workers=WORKERS)
    return lambda: (len(loader.dataset), [images.sum().item() for images, _ in loader])


def _compare(bench: Bench, loaders: Any, make_dataset: Any, batch_size: int, target: float) -> None:
    arguments = make_dataset, bench.folder, batch_size
    runs = bench.compare({name: partial(_prepare, make, *arguments) for name, make in loaders})
    theirs, ours = runs.values()
    if [run.value for run in theirs] != [run.value for run in ours]:
        raise RuntimeError("the batches differ")
    bench.report("speed-up", ratios(theirs, ours), at_least=target)
    for name, own in runs.items():
        bench.report(f"{name}, images/s", [run.value[0] / run.seconds for run in own])
        bench.report(f"{name}, CPU ms", [1e3 * run.cpu_seconds / run.value[0] for run in own])


def _add_row(name: str, title: str, target: float, make_dataset: Any, **files: Any) -> None:
    def measure(bench: Bench) -> None:
        layout = {"distinct": 64, "count": 1280, "size": (500, 375)} | files
        batch_size = layout.pop("batch_size", 64)
        write_image_folder(bench.folder, **layout)
        loaders = [(name, partial(loader_class, name)) for name in LOADERS]
        _compare(bench, loaders, make_dataset, batch_size, target)

    row(name, title)(measure)


_bilinear = _then_flip(v1.RandomResizedCrop(224))
_bicubic = _then_flip(v1.RandomResizedCrop(224, interpolation=BICUBIC))
_center = v1.Resize(256), v1.CenterCrop(224), v1.ToTensor(), v1.Normalize(*MEAN_STD)
_jitter = v1.RandomApply([v1.ColorJitter(0.4, 0.4, 0.4, 0.1)], 0.8), v1.RandomGrayscale(0.2)
_jittered = _then_flip(v1.RandomResizedCrop(224), *_jitter)
_large = {"distinct": 8, "count": 64, "size": (2048, 1536), "tiles": 4, "batch_size": 4}

_add_row(
    "crop", "ImageFolder: RandomResizedCrop, flip, ToTensor, Normalize", 2.5, _folder(*_bilinear)
)
_add_row("crop-bicubic", "The same, bicubic", 2.5, _folder(*_bicubic))
_add_row("crop-v2", "The same with torchvision's v2", 2.5, _v2)
_add_row("crop-v2-bicubic", "v2 and bicubic", 2.5, partial(_v2, interpolation=BICUBIC))
_add_row("crop-own", "A class of one's own, no Compose", 2.5, lambda f: OwnClass(f, *_bilinear))
_add_row("center", "Resize(256), CenterCrop(224)", 2.2, _folder(*_center))
_add_row("jitter", "With ColorJitter and grayscale", 2, _folder(*_jittered), count=1024)
_add_row("timm", "timm's create_transform with RandAugment", 1.8, _timm, count=1024)
_add_row("lanczos", "3-megapixel photographs, Lanczos to 512", 2, _diffusion, **_large)
_add_row("small", "32x32 arrays", 2, SmallArrays, distinct=0, count=0, batch_size=128)


@row("no-gain", "A pipeline that the kernels cannot help, against fast_images=False", runs=9)
def no_gain(bench: Bench) -> None:
    write_image_folder(bench.folder, 64, 1280, (500, 375))
    loaders = [
        (name, lambda on=on: partial(loader_class("stoker"), fast_images=on))
        for name, on in (("off", False), ("on", True))
    ]
    _compare(bench, loaders, Thumbnails, 64, 0.98)
