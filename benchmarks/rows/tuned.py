"""stoker's faster settings against torch, SPDL, Grain, torchdata and the machine's limit.

A *set-up* is one library with one choice of settings. All get the same dataset, in sequential
order, and the same loop, which sums every sample of every batch. torch and OpenCV are held to one
thread, as the peers advise, so that the loop costs the same for all. The exception is `threads`,
which is about that very problem: there stoker gets the defaults, and the plain loop whichever of
the two is faster. Workers are persistent wherever a library allows it.

Checks. Every run must give each index once, in order, in full batches of the right shape, and each
sample's sum must match a direct read. `photos` is randomly augmented, so its sums need only be
finite. Grain's processes with threads interleave samples, and may. A peer's variant that fails is
listed with its error; a failure of torch or stoker ends the row.

Clock. A run is one epoch and ends when its last batch has been read. stoker's clock starts at
`iter()`. Everyone else's starts when the first sample begins to load, in whichever process, so they
pay nothing for starting up, which short epochs would exaggerate. Time to the first batch is from
`iter()` for all.

Screening. Every variant of a peer gets about a second, at rising thread counts until one is clearly
slower, and the fastest goes on. Where a row fixes the number of workers, processes are held to it,
and so are threads if samples only sleep. Variants that give a whole batch to one thread are left
out where that alone would outlast an epoch (`reads`, `http`), or where they are torch's scheme
again (`evenness`). On `reads` and `http` they could catch up in a long epoch, with dozens of
batches in memory. `gpu` has no peers.

Timing. Runs follow a warm-up. Where samples sleep, a peer is stopped after 2.5 s. A stopped run
counts at the best average that it reached in its last third, so that stopping between two bursts
costs it nothing. On `reads` and `http` torch's rate is set by the latency alone, so its epoch is
one batch per worker.

"auto". It runs for 5 s before it is timed. The `auto-` rows screen fixed settings, each for a whole
epoch after a warm-up, and time the fastest in turns with it.

Limits. For decoding, the cores times the rate of one that only loads samples. For arrays, the cores
times the rate at which one copies them, or the rate from pinned memory to the GPU. For samples that
wait, concurrency over latency, with a whole batch in flight where threads are free. The first two
are measured, and so as noisy as the rest.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from benchmarks import server
from benchmarks.datasets import (
    Arrays,
    AugmentedPhotos,
    HttpRecords,
    LargePhotos,
    PillowPhotos,
    Sleeps,
)
from benchmarks.files import write_jpegs
from benchmarks.harness import loader_class, row
from benchmarks.peers import Indices, Setup, Variant
from benchmarks.tuning import Workload, copying_limit, decoding_limit, measure, uploading_limit


def _data_loader(library: str, *, one_thread: bool = True, **settings: Any) -> Setup:
    kind = loader_class(library)

    def build(dataset: Any, indices: Indices, batch_size: int) -> Iterable[Any]:
        persistent = bool(settings.get("num_workers"))
        return kind(dataset, batch_size, sampler=indices, persistent_workers=persistent, **settings)

    described = ", ".join(f"{name}={value!r}" for name, value in settings.items())
    return Setup(library, described, build, one_thread)


torch_loader = partial(_data_loader, "torch")
stoker_loader = partial(_data_loader, "stoker")


def plain_loop(*, one_thread: bool) -> Setup:
    settings = "one torch thread" if one_thread else "torch's own threads"
    return Setup("plain loop", settings, _PlainLoop, one_thread)


class _PlainLoop:
    """Batches with no loader at all."""

    def __init__(self, dataset: Any, indices: Indices, batch_size: int) -> None:
        self._dataset = dataset
        self._batches = torch.utils.data.BatchSampler(indices, batch_size, drop_last=False)

    def __iter__(self) -> Iterator[Any]:
        for batch in self._batches:
            yield torch.utils.data.default_collate([self._dataset[index] for index in batch])


@contextmanager
def _jpegs(
    kind: Any, count: int, size: Any, tiles: int, folder: Path, samples: int
) -> Iterator[Any]:
    write_jpegs(folder, count, size, tiles)
    yield kind(folder, samples)


@contextmanager
def _served(_: Path, samples: int) -> Iterator[Any]:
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
    samples=768,
    batch_size=128,
    open_dataset=partial(_jpegs, AugmentedPhotos, 128, (500, 375), 1),
    distinct=None,
    limit=decoding_limit,
    baselines=(torch_loader(num_workers=2),),
    subject=_by_sample(2),
    over_baseline=1.3,
    over_peers=1,
    peer_counts=_two_workers,
)
LARGE_PHOTOS = replace(
    PHOTOS,
    samples=128,
    batch_size=16,
    open_dataset=partial(_jpegs, LargePhotos, 16, (1024, 1024), 2),
    distinct=16,
    over_baseline=1.9,
    over_peers=1,
)
ARRAYS = replace(
    PHOTOS,
    samples=2560,
    open_dataset=lambda _, samples: nullcontext(Arrays(samples)),
    distinct=512,
    limit=copying_limit,
    over_baseline=5,
    over_peers=1,
)
STRAGGLER_LATENCY = 0.996 * 0.002 + 0.004 * 0.5
STRAGGLERS = Workload(
    samples=4000,
    batch_size=32,
    open_dataset=lambda _, samples: nullcontext(Sleeps(samples, 0.002, slow_share=0.004, slow=0.5)),
    distinct=server.RECORDS,
    limit=lambda _: 8 / STRAGGLER_LATENCY,
    baselines=(torch_loader(num_workers=8),),
    subject=_by_sample(8),
    over_baseline=1.5,
    over_peers=None,
    peer_counts=_eight_at_once,
    sleeps=True,
)
EVENNESS = replace(
    STRAGGLERS,
    samples=2048,
    batch_size=256,
    open_dataset=lambda _, samples: nullcontext(Sleeps(samples, 0.005)),
    limit=lambda _: 4 / 0.005,
    baselines=(torch_loader(num_workers=4),),
    subject=_by_sample(4),
    over_baseline=None,
    judges_evenness=True,
    peer_counts=_four_in_a_batch,
)
READS = replace(
    EVENNESS,
    samples=20_000,
    batch_size=500,
    limit=lambda _: 500 / 0.005,
    subject=stoker_loader(num_workers="auto", threads="auto"),
    over_baseline=15,
    over_peers=1.2,
    peer_counts=_many_threads,
    judges_evenness=False,
    baseline_samples=2000,
)
HTTP = replace(
    READS,
    samples=10_000,
    open_dataset=_served,
    limit=lambda _: 500 / server.DELAY,
    over_baseline=None,
    over_peers=1,
)
THREADS = replace(
    LARGE_PHOTOS,
    batch_size=8,
    open_dataset=partial(_jpegs, PillowPhotos, 16, (1024, 1024), 2),
    baselines=(plain_loop(one_thread=False), plain_loop(one_thread=True)),
    subject=stoker_loader(threads=2, one_thread=False),
    over_baseline=1.5,
    over_peers=None,
    peer_counts=_no_workers,
)
GPU = replace(
    ARRAYS,
    samples=10_240,
    limit=uploading_limit,
    baselines=(torch_loader(num_workers=4, pin_memory=True),),
    subject=_by_sample(4, device="cuda"),
    over_baseline=4.5,
    over_peers=None,
    peer_counts=None,
    device="cuda",
)


ROWS = {
    "photos": ("500x375 JPEGs with the ImageNet recipe", PHOTOS),
    "large-photos": ("1024x1024 JPEGs with cv2 and ToTensor", LARGE_PHOTOS),
    "arrays": ("In-memory 3x224x224 float32", ARRAYS),
    "stragglers": ("2 ms samples, 0.4% of them 500 ms", STRAGGLERS),
    "evenness": ("5 ms samples", EVENNESS),
    "reads": ("5 ms reads", READS),
    "http": ("Reads from an HTTP server on loopback that adds 20 ms", HTTP),
    "threads": ("128 1024x1024 JPEGs with Pillow and ToTensor, no workers", THREADS),
    "gpu": ("In-memory 3x224x224 float32 to the GPU", GPU),
}
for name, (title, workload) in ROWS.items():
    row(name, title)(partial(measure, workload))


def _sweep(name: str, fixed: list[Setup], **changes: Any) -> None:
    """Register a row in which "auto" meets the best of these fixed settings."""
    title, workload = ROWS[name]
    subject = READS.subject if workload.baseline_samples else stoker_loader(num_workers="auto")
    workload = replace(
        workload,
        baselines=tuple(fixed),
        subject=subject,
        over_baseline=0.9,
        judges_evenness=False,
        peer_counts=None,
        baseline_samples=None,
        **changes,
    )
    row(f"auto-{name}", f'"auto" against a sweep: {title}')(partial(measure, workload))


FEW = [_by_sample(workers) for workers in (0, 1, 2, 3, 4)]
MANY = [_by_sample(workers) for workers in (16, 32, 64)]
THREADED = [
    _by_sample(workers, threads=threads)
    for workers, threads in ((1, 256), (2, 64), (2, 128), (2, 256), (4, 128))
]
_sweep("photos", FEW)
_sweep("large-photos", FEW)
_sweep("threads", FEW)
_sweep("reads", THREADED)
_sweep("http", THREADED)
# Faster settings need longer epochs, or a run would be mostly its start and its end.
_sweep("arrays", FEW, samples=5120)
_sweep("stragglers", MANY, samples=8000, limit=lambda _: 64 / STRAGGLER_LATENCY)
_sweep("evenness", MANY, samples=10_240, limit=lambda _: 64 / 0.005)
