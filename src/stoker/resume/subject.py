"""A loader's arguments, as far as they decide its batches and so concern a checkpoint."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch.utils.data import Subset

from stoker.fetching.job import Job, length_of
from stoker.resume import pulls
from stoker.resume.sampling import Sampling
from stoker.resume.state import Shape
from stoker.samplers import ranks


@dataclass(frozen=True)
class Subject:
    job: Job
    sampling: Sampling
    workers: int
    auto_workers: bool
    persistent: bool
    batch_transform: Callable[[Any], Any] | None

    def shape(self) -> Shape:
        job, sampling = self.job, self.sampling
        return Shape(
            job.is_stream,
            length_of(job.dataset),
            _subset_digest(job.dataset),
            sampling.name,
            None if job.is_stream else length_of(sampling.sampler),
            sampling.batch_size,
            sampling.drop_last,
            job.by_sample,
            self.workers,
            *(sampling.split() or ranks.current()),
        )


def _subset_digest(dataset: Any) -> int | None:
    if not isinstance(dataset, Subset):
        return None
    return pulls.digest(
        [int(index) for index in dataset.indices[:64] if hasattr(index, "__index__")]
    )
