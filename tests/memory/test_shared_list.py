"""SharedList: a read-only list that costs a worker no memory of its own."""

import copy
import gc
import pickle
import threading
from collections.abc import Sequence

import numpy as np
import psutil
import pytest
import torch

from stoker import DataLoader, SharedList
from tests.support.compare import assert_same, values
from tests.support.datasets import Computed, InWorkers
from tests.support.leaks import buffer_mappings
from tests.support.messages import assert_mentions
from tests.support.processes import in_own_process, linux_only

ITEMS = ["é/1.jpg", b"", None, {"boxes": np.ones((2, 4)), "ids": [1]}, torch.arange(3), 2**70]


@pytest.mark.usefixtures("route")
def test_it_reads_like_a_list():
    shared = SharedList(iter(ITEMS))
    assert isinstance(shared, Sequence) and len(shared) == len(ITEMS)
    assert_same(list(shared), ITEMS)
    assert_same(list(reversed(shared)), ITEMS[::-1])
    for key in (0, -1, -6, np.int64(3), torch.tensor(4), slice(1, 99), slice(None, None, -2)):
        assert_same(shared[key], ITEMS[key])


def test_searching():
    shared = SharedList("abca")
    assert (shared.index("c"), shared.count("a"), "z" in shared) == (2, 2, False)


def test_an_empty_one():
    assert not SharedList([])
    assert list(pickle.loads(pickle.dumps(SharedList([])))) == []


@pytest.mark.usefixtures("route")
def test_items_of_megabytes():
    items = [bytes([n]) * (700_001 * n) for n in range(4)]
    assert list(SharedList(items)) == items


@pytest.mark.parametrize(("key", "error"), [(3, IndexError), (-4, IndexError), (1.0, TypeError)])
def test_a_bad_index_raises_as_for_a_list(key, error):
    with pytest.raises(error):
        SharedList("abc")[key]


def test_nothing_changes_it():
    items = [{"ids": [1], "mask": np.zeros(3)}]
    shared = SharedList(items)
    items[0]["ids"].append(2)
    shared[0]["ids"].append(3)
    shared[0]["mask"][:] = 1
    with pytest.raises(TypeError):
        shared[0] = None
    assert_same(shared[0], {"ids": [1], "mask": np.zeros(3)})


def test_an_item_that_cannot_be_pickled_is_named():
    with pytest.raises(TypeError) as caught:
        SharedList([*range(137), threading.Lock()])
    assert_mentions(caught.value, 137, "SharedList")


@pytest.mark.usefixtures("route")
@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda s: pickle.loads(pickle.dumps(s))]
)
def test_a_copy_outlives_the_original(clone):
    cloned = clone(SharedList(ITEMS))
    gc.collect(0)
    assert_same(list(cloned), ITEMS)


@linux_only
def test_its_memory_goes_with_it():
    before = buffer_mappings()
    shared = SharedList(range(10))
    assert buffer_mappings() > before
    del shared
    assert buffer_mappings() <= before


@pytest.mark.usefixtures("route")
@pytest.mark.parametrize("options", [{}, {"threads": 3}, {"schedule": "sample"}])
def test_workers_read_it(options):
    loader = DataLoader(InWorkers(SharedList(range(40))), 8, num_workers=2, **options)
    assert values(loader) == list(range(40))


class Scanning(Computed):
    def __init__(self, paths):
        super().__init__(size=1)
        self.paths = paths

    def __getitem__(self, index):
        process = psutil.Process()
        process.memory_full_info()  # psutil 5.9.0 takes megabytes for its first reading
        before = process.memory_full_info().uss
        # Every tenth item is enough to touch every page.
        last = max(self.paths[n] for n in range(9, len(self.paths), 10))
        return process.memory_full_info().uss - before, last


@linux_only
@in_own_process
def test_a_million_paths_cost_a_worker_under_five_megabytes():
    paths = SharedList(f"train/{n % 1000:04}/{n:08}.jpg" for n in range(10**6))
    ((growth, last),) = DataLoader(Scanning(paths), None, num_workers=1)
    assert last == "train/0999/00999999.jpg"
    assert growth < 5e6
