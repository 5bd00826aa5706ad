"""What is measured: each row's data, set-ups and targets."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.datasets import Arrays, AugmentedPhotos, LargePhotos
from benchmarks.photos import write_jpegs
from benchmarks.tuned import limits, server
from benchmarks.tuned.datasets import HttpRecords, PillowImages, Sleeps
from benchmarks.tuned.peers import Variant
from benchmarks.tuned.setups import Setup, plain_loop, stoker_loader, torch_loader


@dataclass(frozen=True)
class Targets:
    """The least ratios of stoker's result to the others', apart from the last."""

    over_baseline: float | None = None
    over_peers: float | None = None
    first_batch_sooner: float | None = None
    most_unevenness: float | None = None


@dataclass(frozen=True)
class Workload:
    name: str
    title: str
    samples: int  # per epoch, in whole batches
    batch_size: int
    open_dataset: Callable[[int], AbstractContextManager[Any]]  # from `samples`
    distinct: int | None  # how many samples the dataset goes round; None if they are random
    limit: Callable[[Any], limits.Limit]
    baselines: tuple[Setup, ...]  # the fastest is used
    subject: Setup
    targets: Targets
    peer_counts: Callable[[Variant], tuple[int, ...]] | None  # of threads or processes, rising
    sleeps: bool = False
    settles: bool = False  # the subject has an "auto"
    baseline_samples: int | None = None
    baseline_runs: int | None = None
    device: str = "cpu"


@contextmanager
def _jpegs(kind: Any, count: int, size: tuple[int, int], tiles: int, samples: int) -> Iterator[Any]:
    with tempfile.TemporaryDirectory(prefix="stoker-benchmark-") as folder:
        write_jpegs(Path(folder), count, size, tiles)
        yield kind(Path(folder), samples)


@contextmanager
def _served(samples: int) -> Iterator[Any]:
    with server.running() as port:
        yield HttpRecords(port, samples)


def _two_workers(variant: Variant) -> tuple[int, ...]:
    if variant.for_reads_only:
        return ()
    return (2,) if variant.counts_processes else (2, 4)


def _no_workers(variant: Variant) -> tuple[int, ...]:
    return () if variant.uses_processes else _two_workers(variant)


def _eight_at_once(variant: Variant) -> tuple[int, ...]:
    return () if variant.for_reads_only else (8,)


def _four_in_a_batch(variant: Variant) -> tuple[int, ...]:
    return () if variant.for_reads_only or variant.whole_batches else (4,)


def _many_threads(variant: Variant) -> tuple[int, ...]:
    if variant.whole_batches:
        return ()
    # Spawning takes seconds, so fewer counts are tried.
    return (32, 64, 128, 256, 512) if variant.keeps_workers else (64, 128, 256)


def _by_sample(workers: int | str, **settings: Any) -> Setup:
    return stoker_loader(num_workers=workers, schedule="sample", **settings)


PHOTOS = Workload(
    name="photos",
    title="500x375 JPEGs with the ImageNet recipe",
    samples=768,
    batch_size=128,
    open_dataset=partial(_jpegs, AugmentedPhotos, 128, (500, 375), 1),
    distinct=None,
    limit=limits.decoding,
    baselines=(torch_loader(num_workers=2),),
    subject=_by_sample(2),
    targets=Targets(1.3, over_peers=1),
    peer_counts=_two_workers,
)
LARGE_PHOTOS = replace(
    PHOTOS,
    name="large-photos",
    title="1024x1024 JPEGs with cv2 and ToTensor",
    samples=128,
    batch_size=16,
    open_dataset=partial(_jpegs, LargePhotos, 16, (1024, 1024), 2),
    distinct=16,
    targets=Targets(1.9, over_peers=1),
)
ARRAYS = replace(
    PHOTOS,
    name="arrays",
    title="In-memory 3x224x224 float32",
    samples=2560,
    open_dataset=lambda samples: nullcontext(Arrays(samples)),
    distinct=512,
    limit=limits.copying,
    targets=Targets(5, over_peers=1),
)
STRAGGLER_LATENCY = 0.996 * 0.002 + 0.004 * 0.5
STRAGGLERS = Workload(
    name="stragglers",
    title="2 ms samples, 0.4% of them 500 ms",
    samples=4000,
    batch_size=32,
    open_dataset=lambda samples: nullcontext(Sleeps(samples, 0.002, slow_share=0.004, slow=0.5)),
    distinct=server.RECORDS,
    limit=limits.waiting(8, STRAGGLER_LATENCY),
    baselines=(torch_loader(num_workers=8),),
    subject=_by_sample(8),
    targets=Targets(1.5),
    peer_counts=_eight_at_once,
    sleeps=True,
)
EVENNESS = replace(
    STRAGGLERS,
    name="evenness",
    title="5 ms samples",
    samples=2048,
    batch_size=256,
    open_dataset=lambda samples: nullcontext(Sleeps(samples, 0.005)),
    limit=limits.waiting(4, 0.005),
    baselines=(torch_loader(num_workers=4),),
    subject=_by_sample(4),
    targets=Targets(first_batch_sooner=3, most_unevenness=1.3),
    peer_counts=_four_in_a_batch,
)
READS = replace(
    EVENNESS,
    name="reads",
    title="5 ms reads",
    samples=20_000,
    batch_size=500,
    limit=limits.waiting(500, 0.005),
    subject=stoker_loader(num_workers="auto", threads="auto"),
    targets=Targets(15, over_peers=1.2),
    peer_counts=_many_threads,
    settles=True,
    baseline_samples=2000,
)
HTTP = replace(
    READS,
    name="http",
    title="Reads from an HTTP server on loopback that adds 20 ms",
    samples=10_000,
    open_dataset=_served,
    limit=limits.waiting(500, server.DELAY),
    targets=Targets(over_peers=1),
    baseline_runs=1,
)
THREADS = replace(
    LARGE_PHOTOS,
    name="threads",
    title="128 1024x1024 JPEGs with Pillow and ToTensor, no workers",
    batch_size=8,
    open_dataset=partial(_jpegs, PillowImages, 16, (1024, 1024), 2),
    baselines=(plain_loop(one_thread=False), plain_loop(one_thread=True)),
    subject=stoker_loader(threads=2, one_thread=False),
    targets=Targets(1.5),
    peer_counts=_no_workers,
)
GPU = replace(
    ARRAYS,
    name="gpu",
    title="In-memory 3x224x224 float32 to the GPU",
    samples=10_240,
    limit=limits.uploading,
    baselines=(torch_loader(num_workers=4, pin_memory=True),),
    subject=_by_sample(4, device="cuda"),
    targets=Targets(4.5),
    peer_counts=None,
    device="cuda",
)


def _auto(workload: Workload, fixed: list[Setup], subject: Setup, **changes: Any) -> Workload:
    return replace(
        workload,
        name=f"auto-{workload.name}",
        baselines=tuple(fixed),
        subject=subject,
        targets=Targets(0.9),
        peer_counts=None,
        settles=True,
        baseline_samples=None,
        baseline_runs=None,
        **changes,
    )


def _sweeps() -> list[Workload]:
    auto = stoker_loader(num_workers="auto")
    few = [_by_sample(workers) for workers in (0, 1, 2, 3, 4)]
    many = [_by_sample(workers) for workers in (16, 32, 64)]
    threaded = [
        _by_sample(workers, threads=threads)
        for workers, threads in ((1, 256), (2, 64), (2, 128), (2, 256), (4, 128))
    ]
    # Faster settings need longer epochs, or a run would be mostly its start and its end.
    return [
        _auto(PHOTOS, few, auto),
        _auto(LARGE_PHOTOS, few, auto),
        _auto(ARRAYS, few, auto, samples=5120),
        _auto(STRAGGLERS, many, auto, samples=8000, limit=limits.waiting(64, STRAGGLER_LATENCY)),
        _auto(EVENNESS, many, auto, samples=10_240, limit=limits.waiting(64, 0.005)),
        _auto(READS, threaded, READS.subject),
        _auto(HTTP, threaded, HTTP.subject),
        _auto(THREADS, few, auto, title="1024x1024 JPEGs with Pillow and ToTensor"),
    ]


_ROWS = (PHOTOS, LARGE_PHOTOS, ARRAYS, STRAGGLERS, EVENNESS, READS, HTTP, THREADS, GPU)
WORKLOADS = {workload.name: workload for workload in (*_ROWS, *_sweeps())}
