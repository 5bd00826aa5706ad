"""The most samples per second that the machine allows."""

import ctypes
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from benchmarks.report import usable_cores

TRIES = 3
TRY_SECONDS = 0.25
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


@dataclass(frozen=True)
class Limit:
    rate: float
    basis: str


def decoding(dataset: Any) -> Limit:
    # glibc would give each large sample new pages, a cost that a loader can avoid.
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 1 << 30)
    cores = usable_cores() or 1
    return Limit(cores * _best_rate(dataset.__getitem__), f"{cores} cores x one core's rate")


def copying(dataset: Any) -> Limit:
    cores = usable_cores() or 1
    # As large as a batch, so that the copies go to memory and not to the processor's cache.
    batch = torch.zeros(128, *dataset[0][0].shape)
    rate = _best_rate(lambda n: batch[n % len(batch)].copy_(dataset[n % len(dataset)][0]))
    return Limit(cores * rate, f"{cores} cores x one core's memory copy rate")


def uploading(dataset: Any) -> Limit:
    pinned = torch.zeros(128, *dataset[0][0].shape).pin_memory()
    on_device = pinned.cuda()
    rate = len(pinned) * _best_rate(lambda _: on_device.copy_(pinned))
    return Limit(rate, "copy rate from pinned memory to the GPU")


def waiting(concurrency: int, latency: float) -> Callable[[Any], Limit]:
    return lambda _: Limit(concurrency / latency, f"{concurrency} at once / {latency * 1e3:.2g} ms")


def _best_rate(step: Callable[[int], object]) -> float:
    rates = []
    for _ in range(TRIES):
        started, steps = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - started) < TRY_SECONDS:
            step(steps)
            steps += 1
        rates.append(steps / elapsed)
    return max(rates)
