"""When the sampler runs, and in which order random numbers are drawn."""

import itertools
import os
import threading
import time
from collections import UserList
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from stoker import DataLoader
from tests.support.compare import (
    assert_like_torch,
    assert_scenario_like_torch,
    generator_states,
    values,
)
from tests.support.datasets import Computed, faulty, raiser, with_draws

WORKERS = [
    {},
    {"num_workers": 2},
    {"num_workers": 2, "prefetch_factor": 3},
    {"num_workers": 2, "persistent_workers": True},
]
each_setup = pytest.mark.parametrize("options", WORKERS, ids=str)


class Eager:
    """Draws its order in `__iter__` itself, not at the first pull."""

    def __iter__(self):
        return iter(torch.randperm(16).tolist())


class Watched:
    def __init__(self, events):
        self.events = events

    def __iter__(self):
        self.events.append("iter")
        return self.keys()

    def keys(self):
        for key in range(12):
            self.events.append(("pull", key, os.getpid(), threading.get_ident()))
            yield key


@each_setup
def test_an_eager_sampler_draws_as_often_as_under_torch(options):
    assert_like_torch(Computed(with_draws), batch_size=None, sampler=Eager(), **options)


@each_setup
@pytest.mark.parametrize("own_generator", [False, True])
def test_draws_interleave_with_those_of_the_model(options, own_generator):
    def scenario(cls):
        generator = torch.Generator().manual_seed(5) if own_generator else None
        loader = cls(Computed(with_draws), 2, shuffle=True, generator=generator, **options)
        trace = []
        for limit in (None, 2, 0, None):
            iterator = iter(loader)
            trace.append(generator_states(loader))
            for batch in itertools.islice(iterator, limit):
                trace.append((batch, torch.rand(1), generator_states(loader)))
        return trace

    assert_scenario_like_torch(scenario)


@each_setup
def test_the_sampler_is_pulled_at_the_same_moments_on_the_same_thread(options):
    def scenario(cls):
        events = []
        dataset = faulty(raiser(KeyError), at=[3])
        loader = cls(dataset, batch_size=None, sampler=Watched(events), **options)
        for _ in range(2):
            iterator = iter(loader)
            for _ in range(13):
                events.append("next")
                try:
                    events.append(next(iterator, "end"))
                except KeyError:
                    events.append("failed")
        if options:
            # Left to the collector, as it is after an error, torch takes 5 s for each worker.
            iterator._shutdown_workers()
        return events

    assert_scenario_like_torch(scenario)


@each_setup
def test_a_sampler_error_surfaces_unwrapped(options):
    error = LookupError("no more keys")

    def keys():
        yield from range(9)
        raise error

    with pytest.raises(LookupError) as caught:
        list(DataLoader(Computed(), sampler=keys(), **options))
    assert caught.value is error


@each_setup
def test_an_endless_sampler(options):
    loader = DataLoader(Computed(), 2, sampler=itertools.count(), **options)
    assert values(itertools.islice(loader, 20)) == list(range(40))


@each_setup
def test_a_one_shot_sampler(options):
    loader = DataLoader(Computed(), 2, sampler=iter([4, 2, 7]), **options)
    assert [values(loader) for _ in range(2)] == [[4, 2, 7], []]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    "keys",
    [
        [["a", "b"], ["c"]],
        [((1, 2), (3, 4)), (None, 2.5, frozenset([1]))],
        [[-1, 2**70], [], [3]],
        [np.array([1, 2]), range(3)],
        [],
    ],
    ids=["strings", "tuples", "odd numbers", "not lists", "nothing"],
)
def test_keys_are_any_picklable_objects(keys, workers):
    echo = Computed(lambda key: key)
    assert_like_torch(echo, [None], batch_sampler=keys, collate_fn=list, num_workers=workers)


@pytest.mark.usefixtures("route")
def test_keys_and_results_larger_than_a_pipe():
    keys = [[letter * 600_000, letter] for letter in "abcdefgh"]
    loader = DataLoader(Computed(str.upper), batch_sampler=keys, num_workers=2)
    assert list(loader) == [[key.upper() for key in batch] for batch in keys]


class Refilling:
    """Yields one object again and again."""

    def __init__(self, buffer):
        self.buffer = buffer

    def __iter__(self):
        for first in range(0, 12, 2):
            self.buffer[0], self.buffer[1] = first, first + 1
            yield self.buffer


LOOKING_AHEAD = [{}, {"on_error": "skip"}, {"num_workers": 2, "schedule": "sample"}, {"threads": 2}]


@pytest.mark.parametrize("options", LOOKING_AHEAD, ids=str)
@pytest.mark.parametrize("buffer", [[0, 0], np.zeros(2, int), torch.zeros(2, dtype=int)], ids=type)
def test_a_sampler_that_refills_one_buffer(buffer, options):
    loader = DataLoader(Computed(int), batch_sampler=Refilling(buffer), **options)
    assert values(loader) == list(range(12))
    loader = DataLoader(Computed(torch.as_tensor), None, sampler=Refilling(buffer), **options)
    assert values(loader) == list(range(12))


class Labelled(UserList):
    """Like a pandas Series, it is not indexed by position."""

    def __iter__(self):
        return iter(self.data)

    def __getitem__(self, label):
        return self.data[-1 - label]


class TellsTheType(Computed):
    def __getitems__(self, keys):
        return [type(keys).__name__]


@pytest.mark.parametrize("options", LOOKING_AHEAD, ids=str)
def test_a_batch_of_keys_is_read_in_the_order_that_it_iterates(options):
    batches = [Labelled([5, 6, 7]), dict.fromkeys([9, 8])]
    assert values(DataLoader(Computed(int), batch_sampler=batches, **options)) == [5, 6, 7, 9, 8]
    loader = DataLoader(TellsTheType(), batch_sampler=batches, **options)
    assert list(loader) == [["Labelled"], ["dict"]]


def test_the_batch_size_may_change_in_mid_epoch():
    def scenario(cls):
        loader, sizes = cls(Computed(int), 2, sampler=UserList(range(16))), []
        for batch in loader:
            sizes.append(len(batch))
            loader.batch_sampler.batch_size = 7
        return sizes

    assert_scenario_like_torch(scenario)


def test_threads_may_share_an_iterator():
    def load(index):
        time.sleep(0)  # lets another thread run
        return index

    iterator = iter(DataLoader(Computed(load, 400), 4))
    with ThreadPoolExecutor(4) as pool:
        batches = list(pool.map(lambda _: next(iterator).tolist(), range(100)))
    assert sorted(batches) == np.arange(400).reshape(-1, 4).tolist()


class Sliced(Computed):
    def __getitems__(self, part):
        return list(range(16))[part]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_batch_may_be_whatever_getitems_takes(workers):
    assert_like_torch(Sliced(), batch_sampler=[slice(0, 3), slice(3, 9)], num_workers=workers)
