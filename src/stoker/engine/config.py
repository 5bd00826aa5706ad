"""A loader's arguments as an iterator reads them, once, when it is made."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from stoker.checkpoint.subject import Subject
from stoker.engine.staging import Stage
from stoker.pool.supervisor import Limits


@dataclass(frozen=True)
class Settings(Subject):
    prefetch: int
    in_order: bool
    context: Any
    stage: Stage | None
    memory_limit: int | None
    progress: bool
    limits: Limits

    @property
    def scales(self) -> bool:
        """Whether the number of workers changes while they run."""
        return self.auto_workers and self.spec.by_sample and self.spec.executor == "local"
