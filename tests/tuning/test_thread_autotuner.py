"""threads="auto" against modelled reads, in simulated time."""

import math
import random

import pytest

from stoker.scheduling.thread_autotuner import MAX_THREADS, ThreadAutotuner


def seconds_for(samples, threads, cpu, latency):
    """Threads beyond those that fill the core slow each other down."""
    crowding = 1 + 0.3 * max(0, threads * cpu / (latency + cpu) - 1)
    return max(math.ceil(samples / threads) * (latency + cpu), samples * cpu * crowding)


@pytest.mark.parametrize("batch", [8, 100, 500])
@pytest.mark.parametrize(
    ("cpu", "latency"), [(6e-5, 0.005), (2e-4, 0.02), (0.003, 0), (1e-3, 1e-3)]
)
def test_it_settles_near_the_best_fixed_count(batch, cpu, latency):
    pacer, draw, clock, settled = ThreadAutotuner(1, cores=1), random.Random(0), 0.0, 0
    while clock < 15:
        left = batch
        while left:
            size, threads = pacer.plan(left)
            assert 1 <= threads <= size <= left
            seconds = seconds_for(size, threads, cpu, latency) * draw.uniform(0.95, 1.05)
            pacer.ran(size, seconds, size * cpu, batch)
            clock, left, settled = clock + seconds, left - size, settled + size * (clock > 5)
    best = min(seconds_for(batch, count, cpu, latency) for count in range(1, MAX_THREADS + 1))
    assert settled / 10 >= 0.8 * batch / best


def test_it_starts_where_the_last_epoch_ended():
    assert ThreadAutotuner(100, cores=1).plan(200) == (200, 100)


def test_it_adds_no_threads_once_its_share_of_the_cores_is_used():
    alone, sharing = ThreadAutotuner(50, cores=1), ThreadAutotuner(50, cores=1)
    sharing.allow(0.5)
    for pacer in (alone, sharing):
        pacer.ran(1000, 0.2, 0.1, 1000)
    assert sharing.threads <= 50 < alone.threads
