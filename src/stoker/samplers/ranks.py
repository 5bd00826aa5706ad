"""Which of a distributed job's processes this is."""

from __future__ import annotations

import os
from typing import NamedTuple

import torch.distributed


class Ranks(NamedTuple):
    """A process's rank, and the number of ranks."""

    own: int
    total: int


def current() -> Ranks:
    """From the process group or, before there is one, from what the launcher has set."""
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return Ranks(torch.distributed.get_rank(), torch.distributed.get_world_size())
    own, count = (os.environ.get(name, "") for name in ("RANK", "WORLD_SIZE"))
    rank = int(own) if own.isdecimal() else 0
    return Ranks(rank, max(rank + 1, int(count) if count.isdecimal() else 1))


def label() -> str:
    """What a report starts with. Nothing in a job of one process."""
    own, total = current()
    return f"[rank {own}] " if total > 1 else ""
