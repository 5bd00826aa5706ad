"""executor="ray" against local workers, and its growth with the number of actors.

Run `python -m benchmarks.cluster --help` from the repository's root. The actors join RAY_ADDRESS,
or else a cluster that stoker starts on this machine.

Each run is a process of its own, so local workers never share the cores with Ray's servers.
Contenders take turns. A run has a short warm-up epoch, in which the cluster and the actors start,
then timed epochs, from `iter()` to the end. Workers are not persistent unless the name says so. The
loop sums every batch, and the sums of Ray's workers must equal those of the local ones.
"""

import argparse
import functools
import statistics
import sys
import tempfile
import time
import warnings
from pathlib import Path
from typing import Any

import torch

import stoker
from benchmarks import datasets, report
from benchmarks.arguments import parse
from benchmarks.photos import write_jpegs
from benchmarks.readers import contest

PHOTOS, PHOTO_BATCH, PHOTO_TARGET = 1536, 128, 0.8
LATENCY, SAMPLES_PER_ACTOR, LATENCY_BATCH = 0.02, 128, 16
ACTORS = (1, 2, 4, 8)
NEAR_LINEAR = 0.85


class SlowStorage(torch.utils.data.Dataset[tuple[torch.Tensor, int]]):
    def __init__(self, length: int) -> None:
        self.length = length

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        time.sleep(LATENCY)
        return torch.full((3, 224, 224), index % 256, dtype=torch.uint8), index


def epoch(loader: Any) -> tuple[float, list[float]]:
    """Samples per second, and each batch's sum."""
    began = time.perf_counter()
    sums = [images.sum(dtype=images.dtype).item() for images, _ in loader]
    return len(loader.dataset) / (time.perf_counter() - began), sums


def leave_ray() -> None:
    if "ray" in sys.modules:
        sys.modules["ray"].shutdown()


def photo_run(folder: Path, executor: Any) -> dict[bool, tuple[float, list[float]]]:
    """By whether the workers are persistent."""
    torch.set_num_threads(1)
    torch.manual_seed(0)
    dataset = datasets.AugmentedPhotos(folder, PHOTOS)
    keys: list[int] = []
    options = {"sampler": keys, "num_workers": 2, "executor": executor}
    loader = stoker.DataLoader(dataset, PHOTO_BATCH, **options)
    persistent = stoker.DataLoader(dataset, PHOTO_BATCH, persistent_workers=True, **options)
    found = {}
    for each in (loader, persistent):
        keys[:] = range(4 * PHOTO_BATCH)
        epoch(each)
        keys[:] = torch.randperm(PHOTOS).tolist()
        found[each.persistent_workers] = epoch(each)
    loader.close()
    persistent.close()
    leave_ray()
    return found


def photos(runs: int) -> None:
    found: dict[str, list[Any]] = {"local": [], "ray": []}
    with tempfile.TemporaryDirectory(prefix="stoker-benchmark-") as folder:
        write_jpegs(Path(folder), 128, (500, 375))
        for turn in range(runs):
            for executor in list(found)[:: -1 if turn % 2 else 1]:
                run = functools.partial(photo_run, Path(folder), executor)
                found[executor].append(contest.isolated(run))
    print("| 2 workers | Local, samples/s | Ray, samples/s | Ray / local | Target |")
    print("|---|--:|--:|--:|---|")
    for persistent in (False, True):
        local, ray = ([run[persistent] for run in found[name]] for name in ("local", "ray"))
        if [sums for _, sums in local] != [sums for _, sums in ray]:
            raise RuntimeError("Ray's workers gave other batches than the local ones.")
        ratios = [theirs[0] / ours[0] for ours, theirs in zip(local, ray, strict=True)]
        rates = (statistics.median(rate for rate, _ in each) for each in (local, ray))
        cells = ["Persistent" if persistent else "New each epoch", *(f"{r:,.0f}" for r in rates)]
        print(row(cells, ratios, PHOTO_TARGET))


def latency_epoch(loader: Any) -> tuple[float, float]:
    """Samples per second in the whole epoch, and once every worker has given its first batch."""
    began, arrivals = time.perf_counter(), []
    for images, _ in loader:
        images.sum(dtype=images.dtype)
        arrivals.append(time.perf_counter())
    whole = len(loader.dataset) / (time.perf_counter() - began)
    later = arrivals[loader.num_workers - 1 :]
    return whole, (len(later) - 1) * LATENCY_BATCH / (later[-1] - later[0])


def latency_run(runs: int) -> dict[int, list[tuple[float, float]]]:
    """The loaders hand their actors on to one another, so these start once."""
    torch.set_num_threads(1)
    loaders = {
        count: stoker.DataLoader(
            SlowStorage(count * SAMPLES_PER_ACTOR), LATENCY_BATCH, num_workers=count, executor="ray"
        )
        for count in ACTORS
    }
    epoch(loaders[max(ACTORS)])
    rates: dict[int, list[tuple[float, float]]] = {count: [] for count in ACTORS}
    for turn in range(runs):
        for count in ACTORS[:: -1 if turn % 2 else 1]:
            rates[count].append(latency_epoch(loaders[count]))
    for loader in loaders.values():
        loader.close()
    leave_ray()
    return rates


def latency(runs: int) -> None:
    rates = contest.isolated(functools.partial(latency_run, runs))
    print("| Timed | Actors | Samples/s | Against one actor | Target |\n|---|--:|--:|--:|---|")
    for place, timed in enumerate(("Whole epoch", "After start-up")):
        single = [pair[place] for pair in rates[1]]
        for count, pairs in rates.items():
            found = [pair[place] for pair in pairs]
            ratios = [many / one for many, one in zip(found, single, strict=True)]
            cells = [timed, str(count), f"{statistics.median(found):,.0f}"]
            print(row(cells, ratios, NEAR_LINEAR * count))


def row(cells: list[str], ratios: list[float], target: float) -> str:
    ratio = statistics.median(ratios)
    spread = f"{ratio:.2f}x ({min(ratios):.2f}-{max(ratios):.2f})"
    verdict = f"{target:g}x: {'met' if ratio >= target else 'MISSED'}"
    return f"| {' | '.join([*cells, spread, verdict])} |"


BENCHMARKS = {"photos": photos, "latency": latency}


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.cluster", description="Measure executor='ray'; print Markdown."
    )
    arguments = parse(parser, BENCHMARKS, runs=3)
    warnings.filterwarnings("ignore", "This DataLoader will create")
    print(report.setting(("torch", "ray")))
    for name in arguments.names:
        print(f"\n## {name}\n", flush=True)
        BENCHMARKS[name](arguments.runs)


if __name__ == "__main__":
    main()
