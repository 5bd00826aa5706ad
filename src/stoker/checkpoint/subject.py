"""A loader's arguments, as far as they decide its batches and so concern a checkpoint."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch.utils.data import Subset

from stoker.checkpoint import pulls
from stoker.checkpoint.sampler_state import SamplerInfo
from stoker.checkpoint.state import LoaderSignature
from stoker.fetch.spec import FetchSpec, length_of
from stoker.samplers import ranks


@dataclass(frozen=True)
class Subject:
    spec: FetchSpec
    sampling: SamplerInfo
    workers: int
    auto_workers: bool
    persistent: bool
    batch_transform: Callable[[Any], Any] | None

    def shape(self) -> LoaderSignature:
        spec, sampling = self.spec, self.sampling
        return LoaderSignature(
            spec.is_iterable,
            length_of(spec.dataset),
            _subset_digest(spec.dataset),
            sampling.name,
            None if spec.is_iterable else length_of(sampling.sampler),
            sampling.batch_size,
            sampling.drop_last,
            spec.by_sample,
            self.workers,
            *(sampling.split() or ranks.current()),
        )


def _subset_digest(dataset: Any) -> int | None:
    if not isinstance(dataset, Subset):
        return None
    return pulls.digest(
        [int(index) for index in dataset.indices[:64] if hasattr(index, "__index__")]
    )
