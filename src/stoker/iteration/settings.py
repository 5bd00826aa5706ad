"""A loader's arguments as an iterator reads them, once, when it is made."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from stoker.fetching.job import Job
from stoker.iteration.staging import Stage
from stoker.resume.sampling import Sampling
from stoker.workers.supervisor import Limits


@dataclass(frozen=True)
class Settings:
    job: Job
    sampling: Sampling
    sampler: Any  # the batch sampler, if there is batching
    generator: Any
    workers: int
    auto_workers: bool  # their number changes while they run
    prefetch: int
    persistent: bool
    in_order: bool
    context: Any
    stage: Stage | None
    batch_transform: Callable[[Any], Any] | None
    memory_limit: int | None
    progress: bool
    limits: Limits
