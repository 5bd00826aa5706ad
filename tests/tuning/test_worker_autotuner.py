"""The tuner against modelled workloads, in simulated time."""

import collections
import random
from typing import NamedTuple

import pytest

from stoker.scheduling.worker_autotuner import MAX_WORKERS, WorkerAutotuner

TICK = 0.02
START_UP = 5  # ticks that are lost, and not measured, whenever workers are added
SETTLED = round(5 / TICK)
BATCH = 32


class Workload(NamedTuple):
    cores: int
    cpu: float  # seconds per sample
    latency: float = 1e-9
    step: float = 1e-4  # seconds per batch
    served: int = 1000  # reads at once

    def supply(self, workers):
        alone = workers / (self.cpu + self.latency)
        return min(alone, self.cores / self.cpu, self.served / self.latency)

    def rate(self, workers):
        return min(self.supply(workers), BATCH / self.step)


def simulate(load, seconds=30, tuner=None, room=1000, threads=1):
    """The number of workers at each tick. Rounds vary by a few percent."""
    tuner, draw = tuner or WorkerAutotuner(load.cores), random.Random(0)
    counts, undelivered, luck = [], 0.0, 1.0
    while len(counts) < seconds / TICK:
        workers = tuner.workers
        supply = load.supply(workers) * luck
        rate = min(supply, BATCH / load.step)
        busy = workers if rate == supply else min(workers, rate * (load.cpu + load.latency))
        stepping = min(1, rate * load.step / BATCH)
        tuner.worked(rate * TICK, busy * TICK, rate * load.cpu * TICK)
        tuner.elapsed(stepping * TICK, waiting=False)
        tuner.elapsed((1 - stepping) * TICK, waiting=True)
        batches, undelivered = divmod(undelivered + rate * TICK, BATCH)
        for _ in range(int(batches)):
            tuner.delivered()
        counts.append(workers)
        if tuner.round_is_over:
            luck = draw.uniform(0.97, 1.03)
            if tuner.decide(room, threads=threads) > workers:
                counts += [workers] * START_UP
    return counts


def settled(counts):
    """The count that is reached within 5 s, and from then on left only for brief trials."""
    count, ticks = collections.Counter(counts[SETTLED:]).most_common(1)[0]
    assert count in counts[:SETTLED]
    assert ticks >= 0.9 * len(counts[SETTLED:])
    return count


CPU_BOUND = [Workload(cores, cpu) for cores in (1, 2, 16, 96) for cpu in (0.002, 0.05)]
LATENCY_BOUND = [
    *(Workload(cores, 1e-4, latency) for cores in (1, 2, 16) for latency in (0.005, 0.1)),
    Workload(2, 0.001, 0.005),
    Workload(2, 1e-4, 0.02, served=12),
    Workload(2, 1e-4, 0.02, step=0.05),
]
MIXED = [Workload(4, 0.004, latency) for latency in (0.001, 0.002, 0.004, 0.012)]
NOT_WAITING = [Workload(16, cpu, step=step) for cpu in (1e-4, 0.004) for step in (0.05, 0.5)]


@pytest.mark.parametrize("load", CPU_BOUND + LATENCY_BOUND + MIXED + NOT_WAITING, ids=str)
def test_it_settles_within_five_seconds_at_nine_tenths_of_the_best_fixed_count(load):
    best = max(map(load.rate, range(1, max(MAX_WORKERS, load.cores) + 1)))
    assert load.rate(settled(simulate(load))) >= 0.9 * best


@pytest.mark.parametrize("load", CPU_BOUND, ids=str)
def test_busy_cores_are_not_crowded(load):
    assert max(simulate(load, 10)) <= 2 * load.cores


@pytest.mark.parametrize("load", NOT_WAITING, ids=str)
def test_workers_are_given_back_when_the_loop_is_not_waiting(load):
    assert 1 <= settled(simulate(load)) <= 1 + 2 * BATCH * load.cpu / load.step


@pytest.mark.parametrize(("queued", "grows"), [(0.9, False), (0.0, True)])
def test_time_in_the_queue_for_a_core_is_not_taken_for_waiting(queued, grows):
    """Other programs fill both cores, and each worker computes for a tenth of its time."""
    tuner = WorkerAutotuner(2)
    for _ in range(2):
        tuner.worked(100, 1.0, cpu=0.1, queued=queued)
        tuner.delivered()
    tuner.elapsed(1.0, waiting=True, occupied=2)
    assert (tuner.decide(room=64, idle_cores=0.0) > 2) == grows


def test_they_are_taken_again_when_it_waits():
    tuner = WorkerAutotuner(16)
    assert simulate(Workload(16, 1e-4, step=0.1), 5, tuner)[-1] == 1
    assert settled(simulate(Workload(16, 0.01), tuner=tuner)) >= 15


def test_workers_added_for_cold_storage_go_once_the_cores_are_the_limit():
    tuner = WorkerAutotuner(2)
    assert simulate(Workload(2, 1e-4, 0.1), 5, tuner)[-1] > 16
    assert settled(simulate(Workload(2, 0.005), tuner=tuner)) <= 8


def test_it_keeps_within_the_memory_and_a_cap():
    load, tuner = Workload(2, 1e-4, 0.1), WorkerAutotuner(2)
    assert max(simulate(load, room=5)) == 5
    tuner.cap_at(3)
    assert max(simulate(load, tuner=tuner)) == 3


def test_it_decides_nothing_before_any_work_is_done():
    tuner = WorkerAutotuner(4)
    tuner.elapsed(60, waiting=True)
    assert not tuner.round_is_over


def test_the_last_idle_cores_are_left_to_threads_that_adapt():
    assert (
        max(simulate(Workload(4, 0.004, 0.002), tuner=WorkerAutotuner(4, threads_adapt=True))) == 4
    )
    assert (
        max(simulate(Workload(4, 0.004, 0.05), tuner=WorkerAutotuner(4, threads_adapt=True))) > 16
    )


@pytest.mark.parametrize(("room", "expected"), [(1000, 8), (6, 6)])
def test_workers_with_many_threads_settle_at_two_to_a_core(room, expected):
    tuner = WorkerAutotuner(4, threads_adapt=True)
    counts = simulate(Workload(4, 0.004, 0.001), tuner=tuner, room=room, threads=100)
    assert set(counts[SETTLED:]) == {expected}


def test_workers_on_slow_samples_count_as_employed_before_they_report():
    tuner = WorkerAutotuner(2)
    tuner.worked(100, 0.25, 0.01)
    tuner.elapsed(0.4, waiting=True, occupied=2)
    assert tuner.round_is_over and tuner.decide(room=64) == 16


def test_workers_wait_for_threads_that_are_still_multiplying():
    tuner, counts = WorkerAutotuner(2, threads_adapt=True), []
    for threads in (64, 64):
        tuner.worked(100 * tuner.workers, 0.4 * tuner.workers, 0.05)
        tuner.elapsed(0.4, waiting=True, occupied=tuner.workers)
        counts.append(tuner.decide(room=64, threads=threads))
    assert counts[0] == 4 < counts[1]
