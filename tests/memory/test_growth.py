"""Growing workers: the decisions, and real workers under a limit that the test keeps."""

import ctypes
import itertools
import math
import mmap
import multiprocessing

import numpy as np
import psutil
import pytest
import torch

from stoker import DataLoader
from stoker.engine import growth
from stoker.scheduling.memory_growth import GrowthTracker, MemoryReading
from stoker.system import memory
from tests.support.compare import assert_same
from tests.support.datasets import Computed, Stream, with_draws
from tests.support.messages import warns_once

MIB = 1 << 20
ROOM = 8000 * MIB


def simulate(size_after, batches=5000, workers=4, ranks=1, is_bounded=False, others=lambda n: 0):
    """A worker has `size_after(n)` bytes after n of its batches. Returns forecasts, least free."""
    tracker, pids = GrowthTracker(ranks), itertools.count(workers)
    loaded = dict.fromkeys(range(workers), 0)
    forecasts, least = [], ROOM
    for batch in range(batches):
        loaded[list(loaded)[batch % workers]] += 1
        sizes = {pid: int(size_after(count)) for pid, count in loaded.items() if count}
        free = ROOM - ranks * sum(sizes.values()) - others(batch)
        least = min(least, free)
        left = batches - batch if is_bounded else math.inf
        forecast = tracker.observe(MemoryReading(batch, free, sizes, batch, left, 2 * workers))
        if forecast and forecast.is_near:
            forecasts.append((free, forecast))
            loaded = {
                **{pid: count for pid, count in loaded.items() if pid not in forecast.to_replace},
                **{next(pids): 0 for _ in forecast.to_replace},
            }
    return forecasts, least


@pytest.mark.parametrize("ranks", [1, 8])
@pytest.mark.parametrize("workers", [1, 4, 16])
@pytest.mark.parametrize("leak", [4 * MIB, 64 * MIB])
def test_a_leak_is_told_in_good_time_and_never_exhausts_memory(leak, workers, ranks):
    forecasts, least = simulate(lambda n: n * leak // ranks, workers=workers, ranks=ranks)
    free, first = forecasts[0]
    assert free > 0.3 * ROOM and least > 0.05 * ROOM
    assert first.bytes_per_second == pytest.approx(leak / ranks, rel=0.1)
    assert first.seconds_left == pytest.approx(free / leak, rel=0.1)
    assert any(forecast.to_replace for _, forecast in forecasts)


@pytest.mark.parametrize(
    "case",
    [
        {"size_after": lambda n: min(n * 4 * MIB, ROOM // 8)},
        {"size_after": lambda n: ROOM // 8 * (1 - math.exp(-n / 100))},
        {"size_after": lambda n: ROOM // 5 + n % 3 * 100 * MIB},
        {"size_after": lambda n: n * MIB, "batches": 7000, "is_bounded": True},
        {"size_after": lambda n: 100 * MIB, "others": lambda batch: batch * 3 * MIB // 2},
    ],
    ids=["a full cache", "a copied list", "large batches", "the epoch ends first", "another leak"],
)
def test_growth_that_will_fit_says_nothing(case):
    forecasts, least = simulate(**case)
    assert least > 0 and not forecasts


def anonymous_bytes(pid):
    try:
        found = psutil.Process(pid).memory_info()
    except psutil.NoSuchProcess:
        return 0
    return found.rss - found.shared


@pytest.fixture
def limit(monkeypatch):
    """Makes it seem that the workers may grow by 100 MiB in all. Holds the least that was free."""
    least = [100 * MIB]
    inherited = {}

    def growth_of(pid):
        size = anonymous_bytes(pid)
        return max(0, size - inherited.setdefault(pid, size))

    def available():
        free = 100 * MIB - sum(growth_of(one.pid) for one in multiprocessing.active_children())
        least[0] = min(least[0], free)
        return max(free, 0)

    monkeypatch.setattr(memory, "available", available)
    monkeypatch.setattr(memory, "private_bytes", growth_of)
    for name in ("_FIRST_INTERVAL", "_MIN_INTERVAL", "_MIN_CALM_INTERVAL", "_MAX_INTERVAL"):
        monkeypatch.setattr(growth, name, 0)  # so that the machine's speed plays no part
    return least


def new_pages():
    """Memory that is sure to add to a worker's size. malloc may reuse what earlier tests freed."""
    view = mmap.mmap(-1, MIB, mmap.MAP_PRIVATE)
    view.write(bytes(MIB))
    return view


class Caching(Computed):
    def __init__(self, size):
        super().__init__(with_draws, size)
        self.decoded = {}

    def __getitem__(self, index):
        self.decoded[index] = np.frombuffer(new_pages(), np.uint8)
        return super().__getitem__(index)


def leak_natively(index):
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(new_pages()))
    return index


@pytest.mark.linux_only
@pytest.mark.parametrize("schedule", ["batch", "sample"])
def test_growing_workers_are_replaced_with_the_same_batches_and_draws(schedule, limit):
    def epoch(dataset):
        torch.manual_seed(0)
        loader = DataLoader(dataset, 1, True, num_workers=2, schedule=schedule, max_restarts=0)
        return list(loader), loader.stats()

    rate, time_left = r"grow by [\d.]+ \w+ (a second|an hour)", r"in about [\d.]+ \w+"
    with warns_once(rate, time_left, r"dataset\.decoded has grown to \d+ items"):
        batches, stats = epoch(Caching(240))
    assert limit[0] > 0 and stats.memory_restarts >= 2 and stats.restarts == 0
    assert_same(batches, epoch(Computed(with_draws, 240))[0])


@pytest.mark.linux_only
def test_a_streams_workers_are_only_warned_of(limit):
    loader = DataLoader(Stream(leak_natively, 96), 1, num_workers=2)
    with warns_once("cannot be replaced", "native library"):
        assert sorted(torch.cat(list(loader)).tolist()) == list(range(96))
    assert loader.stats().memory_restarts == 0
