"""A loader's arguments, resolved."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.utils.data import Subset

from stoker.checkpoint.sampler_state import SamplerInfo, digest
from stoker.checkpoint.state import LoaderSignature
from stoker.fetch.spec import FetchSpec, length_of
from stoker.inspect.length import known_length
from stoker.samplers import ranks
from stoker.scheduling.uneven_ranks import UnevenRanks


class LoaderConfig(NamedTuple):
    """Every argument of a loader, as read once for an iterator or a checkpoint."""

    spec: FetchSpec
    sampler: SamplerInfo
    workers: int
    auto_workers: bool
    persistent: bool
    prefetch: int
    in_order: bool
    timeout: float
    multiprocessing_context: Any
    pin_memory: bool
    pin_memory_device: str
    device: torch.device | None
    batch_transform: Callable[[Any], Any] | None
    max_restarts: int
    stall_warning: float
    memory_limit: int | None
    progress: bool
    ranks: ranks.Ranks
    uneven_ranks: UnevenRanks

    @property
    def evens_ranks(self) -> bool:
        """Whether the other ranks have a say in where an epoch ends."""
        return self.uneven_ranks != "warn" and self.spec.is_iterable and self.spec.has_peers

    @property
    def scales(self) -> bool:
        """Whether the number of workers changes while they run."""
        return self.auto_workers and self.spec.by_sample and self.spec.executor == "local"

    def signature(self, length_told: int | None) -> LoaderSignature:
        """`length_told` is what an IterableDataset last answered to len(loader)."""
        spec = self.spec
        sampler = self.sampler
        dataset = spec.dataset
        length = known_length(dataset, length_told) if spec.is_iterable else length_of(dataset)
        return LoaderSignature(
            spec.is_iterable,
            length,
            _subset_digest(spec.dataset),
            sampler.name,
            None if spec.is_iterable else length_of(sampler.sampler),
            sampler.batch_size,
            sampler.drop_last,
            spec.by_sample,
            self.workers,
            *(sampler.split() or self.ranks),
        )


def _subset_digest(dataset: Any) -> int | None:
    if not isinstance(dataset, Subset):
        return None
    return digest([int(index) for index in dataset.indices[:64] if hasattr(index, "__index__")])
