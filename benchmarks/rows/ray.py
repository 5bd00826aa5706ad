"""executor="ray" against local workers, and its growth with the number of actors.

The actors join RAY_ADDRESS, or else a cluster that stoker starts on this machine. Each run is a
process of its own, so local workers never share the cores with Ray's servers. A run has a short
warm-up epoch, in which the cluster and the actors start, then timed epochs, from `iter()` to the
end. The loop sums every batch, and the sums of Ray's workers must equal those of the local ones.
"""

import sys
import time
from functools import partial
from pathlib import Path
from typing import Any

import torch

import stoker
from benchmarks import datasets
from benchmarks.files import write_jpegs
from benchmarks.harness import Bench, ratios, row

PHOTOS = 1536
PHOTO_BATCH = 128
SAMPLES_PER_ACTOR = 128
LATENCY_BATCH = 16
ACTORS = (1, 2, 4, 8)
NEAR_LINEAR = 0.85


class SlowStorage(torch.utils.data.Dataset[tuple[torch.Tensor, int]]):
    """Images that take 20 ms to arrive."""

    def __init__(self, length: int) -> None:
        self.length = length

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        time.sleep(0.02)
        return torch.full((3, 224, 224), index % 256, dtype=torch.uint8), index


def epoch(loader: Any) -> tuple[float, float, list[float]]:
    """Samples per second, the same once each worker has given a batch, and each batch's sum."""
    began = time.perf_counter()
    sums, arrivals = [], []
    for images, _ in loader:
        sums.append(images.sum(dtype=images.dtype).item())
        arrivals.append(time.perf_counter())
    whole = len(loader.sampler) / (time.perf_counter() - began)
    later = arrivals[loader.num_workers - 1 :]
    return whole, (len(later) - 1) * loader.batch_size / (later[-1] - later[0]), sums


def shut_down(loaders: list[Any]) -> None:
    for loader in loaders:
        loader.close()
    if "ray" in sys.modules:
        sys.modules["ray"].shutdown()


def photo_epochs(folder: Path, executor: Any) -> list[Any]:
    """With new workers, and with persistent ones."""
    torch.set_num_threads(1)
    torch.manual_seed(0)
    dataset = datasets.AugmentedPhotos(folder, PHOTOS)
    keys: list[int] = []
    options = {"batch_size": PHOTO_BATCH, "sampler": keys, "num_workers": 2, "executor": executor}
    loaders = [stoker.DataLoader(dataset, persistent_workers=p, **options) for p in (False, True)]
    found = []
    for loader in loaders:
        keys[:] = range(4 * PHOTO_BATCH)
        epoch(loader)
        keys[:] = torch.randperm(PHOTOS).tolist()
        found.append(epoch(loader))
    shut_down(loaders)
    return found


@row("photos", "Photos with 2 workers on Ray, against local ones")
def photos(bench: Bench) -> None:
    write_jpegs(bench.folder, 128, (500, 375))
    found = bench.compare_isolated(
        {executor: partial(photo_epochs, bench.folder, executor) for executor in ("local", "ray")}
    )
    for position, case in enumerate(("", "persistent: ")):
        local, ray = ([run[position] for run in runs] for runs in found.values())
        if [sums for *_, sums in local] != [sums for *_, sums in ray]:
            raise RuntimeError("Ray's workers gave other batches than the local ones")
        local_rates, ray_rates = ([rate for rate, *_ in each] for each in (local, ray))
        bench.report(f"{case}local, samples/s", local_rates)
        bench.report(f"{case}Ray / local", ratios(ray_rates, local_rates), at_least=0.8)


@row("latency", "Samples that wait 20 ms, with 1 to 8 actors")
def latency(bench: Bench) -> None:
    """The loaders hand their actors on to one another, so these start once."""
    torch.set_num_threads(1)
    loaders = [
        stoker.DataLoader(
            SlowStorage(count * SAMPLES_PER_ACTOR), LATENCY_BATCH, num_workers=count, executor="ray"
        )
        for count in ACTORS
    ]
    epoch(loaders[-1])
    found = bench.take_turns({each.num_workers: partial(epoch, each) for each in loaders})
    shut_down(loaders)
    for position, timed in enumerate(("whole epoch", "after start-up")):
        rates = {count: [run[position] for run in runs] for count, runs in found.items()}
        bench.report(f"{timed}: 1 actor, samples/s", rates[1])
        for count in ACTORS[1:]:
            gain = ratios(rates[count], rates[1])
            bench.report(f"{timed}: {count} actors / 1", gain, at_least=NEAR_LINEAR * count)
