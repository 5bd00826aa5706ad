"""Photos to batches of 224x224 random resized crops, half of them mirrored.

Each run is one epoch in a new process, timed from before the loader is built. So it includes
starting the workers, but not indexing the files.
"""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torchvision import transforms
from torchvision.datasets import ImageFolder

from benchmarks.files import write_image_folder
from benchmarks.harness import Bench, rate, row
from stoker import DataLoader
from stoker.readers import Images, Normalize

WORKERS = 2
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


@row("photos", "Images on 500x375 JPEGs")
def photos(bench: Bench) -> None:
    write_image_folder(bench.folder, 64, 1536, (500, 375), tiles=1)
    _on_cpu(bench, (500, 375), batch_size=64, target=2)


@row("large-photos", "Images on 2000x1500 JPEGs")
def large_photos(bench: Bench) -> None:
    write_image_folder(bench.folder, 16, 512, (2000, 1500), tiles=4)
    _on_cpu(bench, (2000, 1500), batch_size=16, target=4)


def _on_cpu(bench: Bench, size: Any, batch_size: int, target: float) -> None:
    folder = bench.folder
    options = {"batch_size": batch_size, "num_workers": WORKERS, "shuffle": True}

    def theirs(as_float: bool, kind: Any = torch.utils.data.DataLoader) -> float:
        dataset = _image_folder(folder, as_float)
        return rate(lambda: kind(dataset, **options), len(dataset))

    def ours(as_float: bool) -> float:
        dataset = Images(folder, 224, "random", flip=True)
        last = Normalize(MEAN, STD) if as_float else None
        return rate(lambda: DataLoader(dataset, batch_transform=last, **options), len(dataset))

    contenders = {
        "ImageFolder, float": partial(theirs, True),
        "Images, float": partial(ours, True),
        "ImageFolder, uint8": partial(theirs, False),
        "ImageFolder in stoker, uint8": partial(theirs, False, DataLoader),
        "Images, uint8": partial(ours, False),
        "SPDL, uint8": partial(_spdl, folder, size, batch_size),
    }
    pairs = [
        ("Images, float", "ImageFolder, float", target),
        ("Images, uint8", "ImageFolder, float", None),
        ("Images, uint8", "ImageFolder, uint8", None),
        ("ImageFolder in stoker, uint8", "ImageFolder, uint8", None),
        ("SPDL, uint8", "ImageFolder, uint8", None),
        ("Images, uint8", "SPDL, uint8", 1),
    ]
    bench.report_rates(bench.compare_isolated(contenders, ["SPDL, uint8"]), "images/s", pairs)


def _image_folder(folder: Path, as_float: bool) -> ImageFolder:
    steps = [transforms.RandomResizedCrop(224), transforms.RandomHorizontalFlip()]
    floats = [transforms.ToTensor(), transforms.Normalize(MEAN, STD)]
    steps += floats if as_float else [transforms.PILToTensor()]
    return ImageFolder(folder, transforms.Compose(steps))


def _spdl(folder: Path, size: tuple[int, int], batch_size: int) -> float:
    """Its FFmpeg decoder and filters in its thread pipeline. Crops are drawn off the clock."""
    import spdl.io
    from spdl.pipeline import PipelineBuilder

    blank, jobs = torch.empty(3, size[1], size[0]), []
    for number, path in enumerate(sorted(folder.glob("*/*.jpg"))):
        y, x, h, w = transforms.RandomResizedCrop.get_params(blank, (0.08, 1), (3 / 4, 4 / 3))
        flip = "hflip," if number % 2 else ""
        filters = f"crop={w}:{h}:{x}:{y},scale=224:224:flags=bilinear,{flip}format=rgb24"
        jobs.append((str(path), filters))

    def decode(job: tuple[str, str]) -> Any:
        return spdl.io.decode_packets(spdl.io.demux_image(job[0]), filter_desc=job[1])

    def batches() -> Iterator[Any]:
        pipeline = (
            PipelineBuilder()
            .add_source(jobs)
            .pipe(decode, concurrency=2 * WORKERS)
            .aggregate(batch_size)
            .pipe(lambda frames: spdl.io.to_torch(spdl.io.convert_frames(frames)))
            .add_sink(4)
            .build(num_threads=WORKERS)
        )
        with pipeline.auto_stop():
            yield from pipeline

    return rate(batches, len(jobs))
