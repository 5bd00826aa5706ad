"""The ways in which SPDL, Grain and torchdata can load a map-style dataset.

Each builder takes a count of threads or processes, the dataset, the sampler and the batch size.
"""

import importlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch.utils.data import BatchSampler, default_collate

MODULES = {"SPDL": "spdl.pipeline", "Grain": "grain", "torchdata": "torchdata.nodes"}
_GRAIN_PROCESSES = 2
_CHUNK = 8


@dataclass
class Indices:
    """A sequential sampler that can be shortened between epochs without touching the dataset."""

    count: int

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[int]:
        return iter(range(self.count))


@dataclass(frozen=True)
class Setup:
    """One library with one choice of settings."""

    library: str
    settings: str
    build: Callable[[Any, Indices, int], Iterable[Any]]  # from dataset, sampler and batch size
    one_thread: bool = True  # for torch and OpenCV
    in_order: bool = True
    keeps_workers: bool = True  # if not, a warm-up would be lost

    def __str__(self) -> str:
        return f"{self.library} ({self.settings})"


@dataclass(frozen=True)
class Variant:
    """One way to use a peer, with any count of threads or processes."""

    library: str
    label: str  # with a place for the count
    build: Callable[[int, Any, Indices, int], Iterable[Any]]
    whole_batches: bool = False  # one thread or process loads all of a batch
    counts_processes: bool = False
    uses_processes: bool = False
    for_reads_only: bool = False
    in_order: bool = True
    keeps_workers: bool = True

    def at(self, count: int) -> Setup:
        return Setup(
            self.library,
            self.label.format(count),
            partial(self.build, count),
            in_order=self.in_order,
            keeps_workers=self.keeps_workers,
        )


def is_installed(library: str) -> bool:
    """Imports it, which also saves every forked process from doing so."""
    try:
        importlib.import_module(MODULES[library])
    except ModuleNotFoundError:
        return False
    return True


def _load_batch(dataset: Any, batch: list[int]) -> Any:
    return default_collate([dataset[index] for index in batch])


def _spdl_sample_stages(threads: int, dataset: Any, indices: Indices, size: int) -> Any:
    from spdl.pipeline import PipelineBuilder

    stages = PipelineBuilder().add_source(indices)
    stages.pipe(dataset.__getitem__, concurrency=threads, output_order="input")
    return stages.aggregate(size).pipe(default_collate).add_sink(3)


def _spdl_batch_stages(threads: int, dataset: Any, indices: Indices, size: int) -> Any:
    from spdl.pipeline import PipelineBuilder

    stages = PipelineBuilder().add_source(BatchSampler(indices, size, drop_last=False))
    stages.pipe(partial(_load_batch, dataset), concurrency=threads, output_order="input")
    return stages.add_sink(3)


class _SpdlThreads:
    """A pipeline runs only once, so each epoch builds its own."""

    def __init__(self, stages: Callable[..., Any], threads: int, *source: Any) -> None:
        self._stages = partial(stages, threads, *source)
        self._threads = threads + 1  # one to collate

    def __iter__(self) -> Iterator[Any]:
        # By default SPDL drops the samples that fail.
        pipeline = self._stages().build(num_threads=self._threads, max_failures=0)
        with pipeline.auto_stop():
            yield from pipeline


def _spdl_subprocess(threads: int, dataset: Any, indices: Indices, size: int) -> Any:
    from spdl.pipeline import run_pipeline_in_subprocess

    # A continuous source would load the start of each epoch during another set-up's turn.
    config = _spdl_sample_stages(threads, dataset, indices, size).get_config()
    return run_pipeline_in_subprocess(config, num_threads=threads + 1, max_failures=0)


def _spdl_processes(processes: int, dataset: Any, _: Indices, size: int) -> Any:
    from spdl.dataloader import get_pytorch_dataloader

    return get_pytorch_dataloader(dataset, size, num_workers=processes, in_order=True)


def _grain_source(dataset: Any) -> Any:
    import grain
    from absl import flags

    # Grain reads flags, which only absl's own entry point would have parsed.
    flags.FLAGS.mark_as_parsed()
    return grain.MapDataset.source(dataset)


def _grain_read(source: Any, threads: int, buffered: int) -> Any:
    import grain

    return source.to_iter_dataset(grain.ReadOptions(threads, prefetch_buffer_size=buffered))


def _grain_spread(batches: Any, processes: int) -> Any:
    import grain

    return batches.mp_prefetch(grain.MultiprocessingOptions(processes, per_worker_buffer_size=2))


def _as_numpy(sample: tuple[Any, ...]) -> tuple[Any, ...]:
    """Grain's own batching, and with it its shared memory, is for numpy's arrays."""
    return sample[0].numpy(), *sample[1:]


def _grain_threads(threads: int, dataset: Any, _: Indices, size: int) -> Any:
    samples = _grain_read(_grain_source(dataset), threads, max(2 * size, threads))
    return samples.batch(size, batch_fn=default_collate)


def _grain_processes(processes: int, dataset: Any, _: Indices, size: int) -> Any:
    batches = _grain_source(dataset).batch(size, batch_fn=default_collate)
    return _grain_spread(_grain_read(batches, 0, 0), processes)


def _grain_numpy_processes(processes: int, dataset: Any, _: Indices, size: int) -> Any:
    batches = _grain_source(dataset).map(_as_numpy).batch(size)
    return _grain_spread(_grain_read(batches, 0, 0), processes)


def _grain_threads_in_processes(threads: int, dataset: Any, indices: Indices, size: int) -> Any:
    batches = _grain_threads(threads // _GRAIN_PROCESSES, dataset, indices, size)
    return _grain_spread(batches, _GRAIN_PROCESSES)


def _nodes_samples(
    chunk: int | None, threads: int, dataset: Any, indices: Indices, size: int
) -> Any:
    from torchdata import nodes

    source = nodes.SamplerWrapper(indices)
    samples = nodes.ParallelMapper(source, dataset.__getitem__, threads, prebatch=chunk)
    batches = nodes.Mapper(nodes.Batcher(samples, size, drop_last=False), default_collate)
    return nodes.Loader(nodes.Prefetcher(batches, prefetch_factor=3))


def _nodes_batches(method: str, count: int, dataset: Any, indices: Indices, size: int) -> Any:
    from torchdata import nodes

    source = nodes.Batcher(nodes.SamplerWrapper(indices), size, drop_last=False)
    batches = nodes.ParallelMapper(source, partial(_load_batch, dataset), count, method=method)
    return nodes.Loader(nodes.Prefetcher(batches, prefetch_factor=2 * count))


def _stateful(processes: int, dataset: Any, _: Indices, size: int) -> Any:
    from torchdata.stateful_dataloader import StatefulDataLoader

    return StatefulDataLoader(dataset, size, num_workers=processes, persistent_workers=True)


_pool = partial(
    Variant, whole_batches=True, counts_processes=True, uses_processes=True, keeps_workers=False
)

VARIANTS = (
    Variant("SPDL", "{} threads, by sample", partial(_SpdlThreads, _spdl_sample_stages)),
    Variant(
        "SPDL",
        "{} threads, by batch",
        partial(_SpdlThreads, _spdl_batch_stages),
        whole_batches=True,
    ),
    Variant("SPDL", "{} threads in a subprocess", _spdl_subprocess, uses_processes=True),
    _pool("SPDL", "{} processes", _spdl_processes),
    Variant("Grain", "{} threads", _grain_threads),
    _pool("Grain", "{} processes", _grain_processes),
    _pool("Grain", "{} processes, numpy batches", _grain_numpy_processes),
    Variant(
        "Grain",
        f"{{}} threads over {_GRAIN_PROCESSES} processes",
        _grain_threads_in_processes,
        uses_processes=True,
        for_reads_only=True,
        in_order=False,
        keeps_workers=False,
    ),
    Variant("torchdata", "{} threads, by sample", partial(_nodes_samples, None)),
    Variant(
        "torchdata",
        f"{{}} threads, prebatch={_CHUNK}",
        partial(_nodes_samples, _CHUNK),
        for_reads_only=True,
    ),
    Variant(
        "torchdata", "{} threads, by batch", partial(_nodes_batches, "thread"), whole_batches=True
    ),
    _pool("torchdata", "{} processes", partial(_nodes_batches, "process")),
    _pool("torchdata", "StatefulDataLoader, {} workers", _stateful, keeps_workers=True),
)
