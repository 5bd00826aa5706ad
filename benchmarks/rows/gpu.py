"""Feeding a GPU, with a worker for each core. Where there is none, the same steps run on the CPU.

The baseline is torch's loader with pin_memory, and a non-blocking copy in the loop. stoker's is
given `device=`. Workers persist, and a run is one epoch after a first, up to the end of the
device's work. Peak memory is what torch has allocated on the device. The photos are synthetic
JPEGs of 500x375, so these rows need no package beyond torchvision and Pillow.
"""

import io
import time
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil
import torch
from PIL import Image
from torch.utils.data import Dataset, RandomSampler
from torchvision import models, transforms
from torchvision.datasets import ImageFolder

from benchmarks.harness import LOADERS, Bench, ratios, row, usable_cores
from benchmarks.process import isolated
from tests.device.checks import encoded

WIDTH, HEIGHT = 500, 375
BYTES_IN_CACHE = 4 * WIDTH * HEIGHT  # for a photo, with room to spare
MAX_WORKERS = 64
MAX_RUN_SECONDS = 6  # a slow device gets through only a part of the epoch


class Setup(NamedTuple):
    """What suits this machine."""

    device: str
    workers: int
    batch_size: int
    quick: bool

    @classmethod
    def find(cls, bench: Bench) -> "Setup":
        has_gpu = isolated(torch.cuda.is_available)
        if not has_gpu:
            bench.note("On the CPU: there is no CUDA device.")
        # A contender's worker has some 256 MiB of batches, and three contenders are alive at once.
        workers = min(usable_cores(), MAX_WORKERS, max(1, psutil.virtual_memory().available >> 30))
        return cls("cuda" if has_gpu else "cpu", workers, 64 if has_gpu else 8, bench.quick)

    def samples(self, batches_per_worker: int) -> int:
        return self.workers * self.batch_size * (2 if self.quick else batches_per_worker)

    def loader(self, name: str, dataset: Any, samples: int, **options: Any) -> Any:
        options["sampler"] = RandomSampler(dataset, num_samples=samples)
        options |= {"num_workers": self.workers, "persistent_workers": True}
        if name == "torch":
            options["pin_memory"] = self.device != "cpu"
            return torch.utils.data.DataLoader(dataset, self.batch_size, **options)
        import stoker

        return stoker.DataLoader(dataset, self.batch_size, device=self.device, **options)


class Outcome(NamedTuple):
    """Of one run."""

    rate: float
    peak_bytes: int
    remark: str


class Arrays(Dataset[Any]):
    """Images that are in memory already, and too many for the processor's cache."""

    def __init__(self, count: int) -> None:
        self.images = torch.rand(count, 3, 224, 224)

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> Any:
        return self.images[index], 0


class EncodedPhotos(ImageFolder):
    """As Images(folder, 224, "random", flip=True).encoded()."""

    def __getitem__(self, index: int) -> Any:
        path, label = self.samples[index]
        return encoded(Path(path).read_bytes(), 224, "random", flip=True), label


def write_photos(folder: Path, count: int) -> None:
    """Noise of every scale, which compresses as a photograph does. No two files are the same."""
    rng = np.random.default_rng(0)
    files = []
    for _ in range(min(count, 32)):
        pixels = np.full((HEIGHT, WIDTH, 3), 128.0)
        for cell in (128, 32, 8, 2):
            noise = rng.integers(0, 256, (HEIGHT // cell + 1, WIDTH // cell + 1, 3), np.uint8)
            layer = np.asarray(Image.fromarray(noise).resize((WIDTH, HEIGHT)), float)
            pixels += (layer - 128) * 0.17 * cell**0.2
        file = io.BytesIO()
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(file, "JPEG", quality=92)
        files.append(file.getvalue())
    for number in range(count):
        data = files[number % len(files)]
        comment = b"\xff\xfe\x00\x0a%08d" % number
        path = folder / f"{number % 4}" / f"{number}.jpg"
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(data[:20] + comment + data[20:])  # after the JFIF segment


def photo_loaders(bench: Bench, setup: Setup, samples: int) -> dict[str, Callable[[], Any]]:
    """The usual ImageNet recipe, unchanged."""
    count = min(samples, 2048)
    write_photos(bench.folder, count)
    steps = [transforms.RandomResizedCrop(224), transforms.RandomHorizontalFlip()]
    steps += [transforms.ToTensor(), transforms.Normalize([0.5] * 3, [0.25] * 3)]
    dataset = ImageFolder(bench.folder, transforms.Compose(steps))
    loaders = {name: partial(setup.loader, name, dataset, samples) for name in LOADERS}
    loaders["stoker, cache="] = partial(loaders["stoker"], cache=count * BYTES_IN_CACHE)
    return loaders


def summing(device: str) -> Callable[[Any, Any], Any]:
    return lambda images, labels: images.sum()


def training(device: str) -> Callable[[Any, Any], Any]:
    torch.backends.cudnn.benchmark = True
    model = models.resnet18().to(device, memory_format=torch.channels_last)
    optimiser = torch.optim.SGD(model.parameters(), 1e-3, momentum=0.9)

    def step(images: torch.Tensor, labels: torch.Tensor) -> Any:
        with torch.autocast(device, enabled=device != "cpu"):
            loss = torch.nn.functional.cross_entropy(model(images), labels)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        return loss.detach()

    return step


def _prepare(setup: Setup, make_loader: Any, make_step: Any) -> Callable[[], Outcome]:
    torch.set_num_threads(1)  # idle OpenMP threads would spin on the workers' cores
    return partial(_epoch, setup, make_loader(), make_step(setup.device))


def _epoch(setup: Setup, loader: Iterable[Any], step: Any) -> Outcome:
    count, started = 0, time.perf_counter()
    for batch in loader:
        result = step(*(field.to(setup.device, non_blocking=True) for field in batch))
        count += len(batch[0])
        if time.perf_counter() - started > MAX_RUN_SECONDS:
            break
    if not result.isfinite().item():  # which also waits for the device
        raise RuntimeError(f"the last step gave {result}")
    rate = count / (time.perf_counter() - started)
    peak = 0
    if setup.device != "cpu":
        peak = torch.cuda.max_memory_allocated()
        torch.cuda.reset_peak_memory_stats()  # the first epoch's includes cuDNN's trials
    remark = ""
    if hasattr(loader, "stats"):
        stats = loader.stats()
        remark = f"{stats.device_route} copies. {stats.device_note} {stats.fast_image_note}".strip()
    return Outcome(rate, peak, remark)


def _compare(
    bench: Bench, setup: Setup, loaders: dict[str, Any], make_step: Any, target: float | None = None
) -> None:
    runs = bench.compare(
        {n: partial(_prepare, setup, make, make_step) for n, make in loaders.items()}
    )
    rates = {name: [run.value.rate for run in own] for name, own in runs.items()}
    for name, own in runs.items():
        bench.report(f"{name}, samples/s", rates[name])
        if setup.device != "cpu":
            bench.report(
                f"{name}, peak MiB on the device", [r.value.peak_bytes / 2**20 for r in own]
            )
        if name != "torch":
            bench.note(f"{name}: {own[-1].value.remark}")
            least = None if setup.device == "cpu" else target
            bench.report(f"{name} / torch", ratios(rates[name], rates["torch"]), at_least=least)


@row("arrays", "In-memory 3x224x224 float32 to the GPU")
def arrays(bench: Bench) -> None:
    setup = Setup.find(bench)
    torch.set_num_threads(1)  # contenders are forked from here, and a team of threads is not
    dataset = Arrays(16 if bench.quick else 512)
    samples = setup.samples(max(4, 256 // setup.workers))
    loaders = {name: partial(setup.loader, name, dataset, samples) for name in LOADERS}
    _compare(bench, setup, loaders, summing, target=4.5)


@row("photos", "An unchanged ImageFolder pipeline to the GPU, with and without cache=")
def photos(bench: Bench) -> None:
    setup = Setup.find(bench)
    _compare(bench, setup, photo_loaders(bench, setup, setup.samples(12)), summing)


@row("nvjpeg", "The same photos through DecodeBatch")
def nvjpeg(bench: Bench) -> None:
    setup = Setup.find(bench)
    samples = setup.samples(12)

    def decoding() -> Any:
        from stoker.readers import DecodeBatch, Normalize

        last = transforms.Compose([DecodeBatch(setup.device), Normalize(0.5, 0.25)])
        return setup.loader("stoker", EncodedPhotos(bench.folder), samples, batch_transform=last)

    loaders = {"torch": photo_loaders(bench, setup, samples)["torch"], "DecodeBatch": decoding}
    _compare(bench, setup, loaders, summing)


@row("resnet", "ResNet-18 trained on those photos, in mixed precision")
def resnet(bench: Bench) -> None:
    setup = Setup.find(bench)
    if setup.device == "cpu":
        setup = setup._replace(batch_size=2)
    _compare(bench, setup, photo_loaders(bench, setup, setup.samples(12)), training)
