"""`cache=` and `@stoker.cached`.

The image rows are those of `image-pipelines`, on files that all differ. torch's loader is compared
with stoker's epochs after the first, and with a first epoch, for which the store is emptied.

`volumes` is compared with MONAI's CacheDataset under torch's loader, with 2 workers. Its memory is
the PSS that two ranks and their workers add, with the store, after an epoch. `small-entries` calls
a cached function in one process.
"""

import gzip
import os
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
from torch.utils.data import Dataset, DistributedSampler
from torchvision import transforms
from torchvision.datasets import ImageFolder

import stoker
from benchmarks.files import write_jpegs
from benchmarks.harness import Bench, ratios, row
from benchmarks.process import Process, isolated
from stoker.cache import files, host

WORKERS = 2
CROP = 96
VOLUME = 256, 256, 128
AUGMENT = [
    transforms.RandomHorizontalFlip(),
    transforms.ToTensor(),
    transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
]


def write_photos(folder: Path, distinct: int, count: int, size: Any, tiles: int = 1) -> None:
    """Copies differ in bytes after the image's end, or the cache would keep just one of them."""
    (folder / "0").mkdir()
    write_jpegs(folder / "0", distinct, size, tiles)
    for number in range(distinct, count):
        data = (folder / "0" / f"{number % distinct:04}.jpg").read_bytes()
        (folder / "0" / f"{number:04}.jpg").write_bytes(data + b"%d" % number)
    time.sleep(files.MIN_AGE)  # as old as a dataset's files are


def epochs(
    kind: Any, dataset: Any, batch_size: int, *, is_first: bool = False, **options: Any
) -> Any:
    torch.manual_seed(0)
    torch.set_num_threads(1)
    loader = kind(dataset, batch_size, shuffle=True, num_workers=WORKERS, **options)

    def epoch() -> list[float]:
        if is_first:
            host.forget()
        return [images.sum().item() for images, _ in loader]

    return epoch


def compare(bench: Bench, dataset: Any, batch_size: int, ours: dict[str, Any]) -> None:
    """`ours` gives each contender's target and arguments."""
    contenders = {"torch": partial(epochs, torch.utils.data.DataLoader, dataset, batch_size)}
    for name, (_, options) in ours.items():
        contenders[name] = partial(epochs, stoker.DataLoader, dataset, batch_size, **options)
    runs = bench.compare(contenders)
    for name, (target, _) in ours.items():
        if [run.value for run in runs[name]] != [run.value for run in runs["torch"]]:
            raise RuntimeError(f"{name}: the batches differ from torch's")
        bench.report(f"{name}: speed-up", ratios(runs["torch"], runs[name]), at_least=target)
    for name, own in runs.items():
        bench.report(f"{name}: CPU ms", [1e3 * run.cpu_seconds / len(dataset) for run in own])


@row("photos", "ImageNet-sized JPEGs, the usual augmentation")
def photos(bench: Bench) -> None:
    count = 3584
    write_photos(bench.folder, 64, count, (500, 375))
    steps = transforms.Compose([transforms.RandomResizedCrop(224), *AUGMENT])
    ours = {
        "all cached": (6, {"cache": "3G"}),
        "half cached": (3.2, {"cache": count // 2 * 500 * 375 * 3}),
        "first epoch": (1.7, {"cache": "3G", "is_first": True}),
    }
    compare(bench, ImageFolder(bench.folder, steps), 64, ours)


@row("large-photos", "3-megapixel photographs, Resize(256), random crops")
def large_photos(bench: Bench) -> None:
    write_photos(bench.folder, 8, 512, (2048, 1536), tiles=4)
    steps = transforms.Compose([transforms.Resize(256), transforms.RandomCrop(224), *AUGMENT])
    ours = {
        "all cached": (20, {"cache": "1G"}),
        "first epoch": (1.7, {"cache": "1G", "is_first": True}),
    }
    compare(bench, ImageFolder(bench.folder, steps), 16, ours)


def read_volume(path: Path) -> Any:
    raw = np.frombuffer(gzip.decompress(path.read_bytes()), np.int16).reshape(VOLUME)
    return (raw / np.float32(1000)).clip(0, 1)


def random_crop(volume: Any) -> Any:
    corner = [torch.randint(side - CROP + 1, ()).item() for side in VOLUME]
    return torch.from_numpy(volume[tuple(slice(at, at + CROP) for at in corner)].copy()), 0


class Volumes(Dataset[Any]):
    """Gzip volumes of 32 MiB as floats, and a random crop of each."""

    def __init__(self, paths: list[Path]) -> None:
        self.paths = paths

    def __len__(self) -> int:
        return len(self.paths)

    @stoker.cached
    def load(self, index: int) -> Any:
        return read_volume(self.paths[index])

    def __getitem__(self, index: int) -> Any:
        return random_crop(self.load(index))


def monai_volumes(paths: list[Path], **options: Any) -> Any:
    from monai.data import CacheDataset
    from monai.transforms import Compose, Randomizable, Transform

    class Read(Transform):  # it caches what comes before the first random Transform
        def __call__(self, path: Path) -> Any:
            return read_volume(path)

    class Crop(Randomizable, Transform):
        def __call__(self, volume: Any) -> Any:
            return random_crop(volume)

    return CacheDataset(paths, Compose([Read(), Crop()]), progress=False, **options)


def memory_of_two_ranks(make: Callable[[], Any]) -> tuple[float, float]:
    """MiB in all, and in the store. A store's pages are left out of the processes' PSS."""

    def pss(process: psutil.Process) -> int:
        return sum(each.pss for each in process.memory_maps() if "stoker-cache" not in each.path)

    kept = []

    def rank(own: int | None = None) -> int:
        if own is None:
            return 0
        os.environ.update(RANK=str(own), WORLD_SIZE="2", MASTER_PORT=str(os.getppid()))
        torch.set_num_threads(1)
        kind, dataset = make()
        sampler = DistributedSampler(dataset, 2, own)
        kept.append(kind(dataset, 2, sampler=sampler, num_workers=1, persistent_workers=True))
        for epoch in range(2):
            sampler.set_epoch(epoch)
            list(kept[0])
        return kept[0].stats().cache_bytes if hasattr(kept[0], "stats") else 0

    with ExitStack() as stack:
        ranks = [stack.enter_context(Process(f"rank {own}", rank)) for own in range(2)]
        here = psutil.Process()
        before = sum(map(pss, [here, *here.children(recursive=True)]))
        store = max(process.call(own) for own, process in enumerate(ranks))
        after = sum(map(pss, [here, *here.children(recursive=True)]))
        return (after - before + store) / 2**20, store / 2**20


@row("volumes", "@cached gzip volumes with a random 96^3 crop, against MONAI's CacheDataset")
def volumes(bench: Bench) -> None:
    import monai.data  # noqa: F401 (before any fork, so that its memory is not the ranks')

    noise = np.random.default_rng(0).integers(0, 64, VOLUME, np.int16)
    paths = [bench.folder / f"{number}.gz" for number in range(8)]
    data = gzip.compress(noise.tobytes(), 1)
    for path in paths:
        path.write_bytes(data)
    theirs, ours = torch.utils.data.DataLoader, partial(stoker.DataLoader, cache="1G")
    makers = {
        "stoker": lambda: (ours, Volumes(paths)),
        "MONAI": lambda: (theirs, monai_volumes(paths)),
        "MONAI, copy_cache=False": lambda: (theirs, monai_volumes(paths, copy_cache=False)),
    }

    def contender(make: Callable[[], Any]) -> Any:
        kind, dataset = make()
        return epochs(kind, torch.utils.data.Subset(dataset, [*range(len(paths))] * 24), 4)

    runs = bench.compare({name: partial(contender, make) for name, make in makers.items()})
    for name in list(makers)[1:]:
        if [run.value for run in runs[name]] != [run.value for run in runs["stoker"]]:
            raise RuntimeError(f"the batches differ from those of {name}")
        bench.report(f"speed-up over {name}", ratios(runs[name], runs["stoker"]), at_least=1)
    for number in range(len(paths), 24):  # enough to outweigh the processes themselves
        paths.append(bench.folder / f"{number}.gz")
        paths[-1].write_bytes(data)
    bench.report("one copy, MiB", [len(paths) * 4 * np.prod(VOLUME) / 2**20])
    for name in ("stoker", "MONAI"):
        total, store = isolated(partial(memory_of_two_ranks, makers[name]))
        bench.report(f"{name}, 2 ranks, MiB", [total])
        if store:
            bench.report("of which the store, MiB", [store])


@stoker.cached
def tokens(index: int) -> Any:
    return np.full(64, index, np.int32)


class Tokens(Dataset[int]):
    """Each sample is a thousand calls, so that the loader's own time does not count."""

    def __getitem__(self, first: int) -> int:
        return sum(len(tokens(index)) for index in range(first, first + 1000))


@row("small-entries", "A million entries of 256 bytes, against a thousand", runs=1)
def small_entries(bench: Bench) -> None:
    def measure(count: int) -> tuple[float, float, float]:
        def seconds(starts: Any) -> float:
            began = time.process_time()
            list(loader := stoker.DataLoader(Tokens(), sampler=starts, cache="1G"))
            used.append(loader.stats().cache_bytes)
            return (time.process_time() - began) / len(starts) / 1000

        used: list[int] = []
        starts = range(0, count, 1000)
        seconds([-1000])  # the first use imports
        host.forget()
        miss = seconds(starts)
        return miss, seconds([starts[n * 7919 % len(starts)] for n in range(50)]), used[-1] / count

    few, many = (isolated(partial(measure, n)) for n in (1000, 100_000 if bench.quick else 10**6))
    bench.report("bytes over their size", [many[2] / 256], at_most=1.2)
    for place, name in enumerate(("miss", "hit")):
        bench.report(f"a {name}, microseconds: of a thousand", [1e6 * few[place]])
        bench.report(f"a {name}, microseconds: of a million", [1e6 * many[place]])
