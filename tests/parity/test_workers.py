"""How workers start, what they see, and what persistent ones carry over."""

import gc
import itertools
import multiprocessing
import os
import random
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch.utils.data import get_worker_info

from stoker import DataLoader
from tests.support.compare import assert_like_torch, assert_scenario_like_torch, values
from tests.support.datasets import Computed, InWorkers, Stream, draws, with_draws, worker_id
from tests.support.leaks import running
from tests.support.processes import isolated, linux_only, wait_until_idle, worker_pids

FACTOR = 1


class Introspective(Computed):
    def __getitem__(self, index):
        info = get_worker_info()
        return {
            "info": (info.id, info.num_workers, info.seed, info.dataset is self),
            "newer info": (hasattr(info, "rng"), getattr(info, "worker_method", None)),
            "seeds": (torch.initial_seed(), np.random.get_state()[1], random.getstate()),
            "threads": torch.get_num_threads(),
        }


def test_worker_info_seeds_and_thread_count():
    assert_like_torch(Introspective(size=4), num_workers=2, collate_fn=list)
    assert get_worker_info() is None


def test_worker_init_comes_after_seeding_and_nothing_reseeds():
    def init(worker):
        first = draws()
        get_worker_info().dataset.function = lambda _: (first, draws())
        random.seed(worker)
        np.random.seed(worker)
        torch.manual_seed(worker)

    assert_like_torch(Computed(), batch_size=2, num_workers=2, worker_init_fn=init)


@pytest.mark.parametrize(
    ("options", "calls"),
    [
        ({}, []),
        ({"num_workers": 2}, [0, 0, 1, 1]),
        ({"num_workers": 2, "persistent_workers": True}, [0, 1]),
    ],
)
def test_worker_init_runs_once_in_each_process(options, calls, journal):
    loader = DataLoader(Computed(), worker_init_fn=journal.add, **options)
    list(loader), list(loader)
    assert sorted(journal.entries()) == calls


def test_workers_start_inside_iter_and_see_the_dataset_as_it_is_then():
    dataset = Computed(lambda _: 1)
    loader = DataLoader(dataset, 4, num_workers=2)
    dataset.function = lambda _: os.getpid()
    iterator = iter(loader)
    dataset.function = lambda _: 3
    pids = worker_pids(iterator)
    assert len(pids) == 2
    assert all(map(running, pids))
    assert set(values(iterator)) == set(pids)


@linux_only
def test_each_epoch_sees_the_current_globals(monkeypatch):
    loader = DataLoader(InWorkers(Computed(lambda index: index * FACTOR)), 4, num_workers=2)
    for factor in (2, 30):
        monkeypatch.setattr(sys.modules[__name__], "FACTOR", factor)
        assert values(loader) == [index * factor for index in range(16)]


@linux_only
def test_the_collector_is_frozen_in_workers_only():
    before = gc.get_freeze_count(), gc.isenabled()
    frozen = values(DataLoader(Computed(lambda _: gc.get_freeze_count(), 2), num_workers=2))
    assert min(frozen) > before[0]
    assert (gc.get_freeze_count(), gc.isenabled()) == before


def test_persistent_workers_reuse_the_iterator_and_the_processes():
    loader = DataLoader(Computed(lambda _: os.getpid()), 4, num_workers=2, persistent_workers=True)
    assert iter(loader) is iter(loader)
    assert values(loader) == values(loader)


@pytest.mark.usefixtures("route")
@pytest.mark.parametrize("epochs", [(1, None), (0, 3, 1, None), (8, None)], ids=str)
def test_an_abandoned_epoch_is_dropped_but_its_draws_count(epochs):
    assert_like_torch(
        Computed(with_draws),
        epochs,
        batch_size=2,
        shuffle=True,
        num_workers=2,
        persistent_workers=True,
    )


def test_an_abandoned_stream_starts_again():
    loader = DataLoader(Stream(size=40), 2, num_workers=2, persistent_workers=True)
    whole = values(loader)
    next(iter(loader))
    assert values(loader) == whole
    assert sorted(whole) == list(range(40))


class Caching(Computed):
    def __init__(self):
        super().__init__()
        self.cache = {}

    def __getitem__(self, index):
        was_cached = index in self.cache
        self.cache[index] = True
        return index, was_cached


def test_persistent_copies_carry_over_and_sampler_changes_take_effect():
    def scenario(cls):
        keys = [0, 1, 2, 3]
        loader = cls(Caching(), 2, sampler=keys, num_workers=2, persistent_workers=True)
        first = list(loader)
        keys[:] = [1, 9, 3, 2, 8]
        return first, list(loader)

    assert_scenario_like_torch(scenario)


def test_a_loader_works_off_the_main_thread():
    loader = DataLoader(InWorkers(Computed()), 4, num_workers=2)
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(values, loader).result() == list(range(16))


def test_workers_outlive_the_thread_that_started_them():
    loader = DataLoader(InWorkers(Computed(size=64)), 4, num_workers=2, persistent_workers=True)
    starter = threading.Thread(target=iter, args=(loader,))
    starter.start()
    starter.join()
    assert values(loader) == values(loader) == list(range(64))
    assert loader.stats().restarts == 0


def test_loaders_on_several_threads_at_once():
    def load(offset):
        loader = DataLoader(Computed(lambda index: offset + index), 4, num_workers=2)
        return [values(loader) for _ in range(3)]

    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(load, [0, 100, 200]))
    assert results == [[list(range(offset, offset + 16))] * 3 for offset in (0, 100, 200)]


def load_with_workers():
    return values(DataLoader(InWorkers(Computed()), 4, num_workers=2))


def load_in_a_daemon():
    with multiprocessing.Pool(1) as pool:
        return pool.apply(load_with_workers)


def test_a_loader_works_inside_a_daemon_process():
    assert isolated(load_in_a_daemon) == list(range(16))


@linux_only
def test_a_dataset_may_start_processes():
    def exit_code(index):
        child = multiprocessing.get_context("fork").Process(target=os._exit, args=(index,))
        child.start()
        child.join()
        return child.exitcode

    assert values(DataLoader(InWorkers(Computed(exit_code, 4)), num_workers=2)) == [0, 1, 2, 3]


@linux_only
def test_a_dataset_may_use_a_loader_of_its_own():
    def total(index):
        return sum(values(DataLoader(Computed(size=index + 1), num_workers=1))), worker_id()

    loader = DataLoader(Computed(total, 4), None, num_workers=2)
    assert list(loader) == [[0, 0], [1, 1], [3, 0], [6, 1]]


def test_draws_after_a_break_in_streams_of_unequal_length():
    class Noise(torch.utils.data.IterableDataset):
        def __iter__(self):
            for _ in range(7 + 3 * torch.utils.data.get_worker_info().id):
                yield torch.rand(())

    def epochs(kind):
        loader, run = kind(Noise(), 4, num_workers=3, persistent_workers=True), []
        for stop in (None, 2, None):
            iterator = iter(loader)
            for batch in itertools.islice(iterator, stop):
                run.append(batch)
                wait_until_idle(worker_pids(iterator))  # or torch's result depends on a race
        return run

    assert_scenario_like_torch(epochs)
