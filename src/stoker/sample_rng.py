"""The current sample's own random generator."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar

import numpy as np
import torch

# Set by whatever is loading a sample, in its thread or asyncio task.
source: ContextVar[Callable[[], np.random.Generator] | None] = ContextVar(
    "stoker.rng", default=None
)


def rng() -> np.random.Generator:
    """A numpy Generator that belongs to the sample being loaded.

    Its draws depend only on the loader's seed, the epoch, the rank and the sample's place in the
    epoch. Outside stoker's loader, each call gives a new one seeded from torch's global generator.
    """
    provide = source.get()
    if provide is not None:
        return provide()
    return np.random.default_rng(torch.empty(2, dtype=torch.int64, device="cpu").random_().tolist())
