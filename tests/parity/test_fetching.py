"""Which worker loads what, for map-style datasets, streams and DataPipes."""

import os
import threading

import pytest
from torch.utils import data
from torch.utils.data.datapipes.iter import IterableWrapper
from torch.utils.data.datapipes.map import SequenceWrapper

from stoker import DataLoader
from tests.support.compare import assert_like_torch, assert_scenario_like_torch, values
from tests.support.datasets import Computed, Stream, faulty, with_worker, worker_id

any_workers = pytest.mark.parametrize("workers", [0, 2])


@pytest.mark.parametrize("persistent", [False, True])
def test_batches_go_round_the_workers_from_the_first_in_each_epoch(persistent):
    loader = DataLoader(Computed(with_worker, 14), 2, num_workers=3, persistent_workers=persistent)
    for _ in range(2):
        assert [owners.tolist() for _, owners in loader] == [[k % 3] * 2 for k in range(7)]


def test_a_worker_loads_each_key_once_in_order_on_its_main_thread_then_collates(journal):
    def note(event):
        assert threading.current_thread() is threading.main_thread()
        journal.add([worker_id(), event])
        return event

    list(DataLoader(Computed(note, 6), 2, num_workers=2, collate_fn=note))
    events = [[event for owner, event in journal.entries() if owner == n] for n in range(2)]
    assert events == [[0, 1, [0, 1], 4, 5, [4, 5]], [2, 3, [2, 3]]]


class Wholesale(Computed):
    def __getitems__(self, keys):
        return {"keys": keys, "pid": os.getpid() if worker_id() < 0 else None}


class Retail(Computed):
    __getitems__ = None


@any_workers
@pytest.mark.parametrize(
    "dataset",
    [Wholesale(), Retail(), data.Subset(Wholesale(), range(3, 12))],
    ids=["getitems", "getitems is None", "subset"],
)
def test_the_result_of_getitems_goes_to_collate_untouched(dataset, workers):
    assert_like_torch(dataset, [None], batch_size=4, num_workers=workers, collate_fn=lambda x: [x])


@any_workers
def test_without_batching_a_key_may_be_a_list_and_getitems_is_not_used(workers):
    loader = DataLoader(
        Wholesale(sum), None, sampler=[[1, 2], [3, 4]], num_workers=workers, collate_fn=str
    )
    assert list(loader) == ["3", "7"]


@any_workers
def test_a_failed_sample_is_not_retried(workers, journal):
    def fail():
        journal.add("attempt")
        raise OSError("unreadable")

    with pytest.raises(OSError, match="unreadable"):
        list(DataLoader(faulty(fail, at=[5]), 4, num_workers=workers))
    assert journal.entries() == ["attempt"]


class Uneven(data.IterableDataset):
    def __init__(self, *counts):
        self.counts = counts

    def __iter__(self):
        first = 100 * worker_id()
        return iter(range(first, first + self.counts[worker_id()]))


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("counts", [(7, 0, 3), (1, 2, 11), (0, 0, 0)], ids=str)
def test_workers_take_turns_and_each_has_its_own_last_batch(counts, drop_last):
    assert_like_torch(
        Uneven(*counts), batch_size=2, num_workers=3, drop_last=drop_last, persistent_workers=True
    )


class Announcing(Stream):
    def __iter__(self):
        self.function([worker_id(), "iter"])
        return iter([worker_id()])


def test_a_stream_is_opened_in_each_epoch_after_a_single_worker_init(journal):
    loader = DataLoader(
        Announcing(journal.add),
        num_workers=2,
        persistent_workers=True,
        worker_init_fn=lambda worker: journal.add([worker, "init"]),
    )
    assert values(loader) == values(loader) == [0, 1]
    for worker in range(2):
        events = [event for owner, event in journal.entries() if owner == worker]
        assert events == ["init", "iter", "iter"]


def test_without_workers_a_stream_is_opened_inside_iter(journal):
    iter(DataLoader(Announcing(journal.add)))
    assert journal.entries() == [[-1, "iter"]]


def test_out_of_order_batches_pass_a_slow_one(flag):
    dataset = faulty(flag.wait, at=[0], size=40)
    iterator = iter(DataLoader(dataset, 2, num_workers=2, in_order=False))
    # The slow worker holds two batches, its share of the window, and is given no more.
    early = [next(iterator) for _ in range(18)]
    flag.set()
    assert values(iterator) == [0, 1, 4, 5]
    assert values(early) == [2, 3, *range(6, 40)]


@pytest.mark.parametrize("dataset", [Computed(), Stream()], ids=["map", "stream"])
def test_out_of_order_epochs_are_complete(dataset):
    loader = DataLoader(dataset, 3, num_workers=2, in_order=False, persistent_workers=True)
    next(iter(loader))
    assert sorted(values(loader)) == sorted(values(loader)) == list(range(16))


def test_in_order_has_no_effect_without_workers():
    assert values(DataLoader(Computed(), 3, in_order=False)) == list(range(16))


@any_workers
@pytest.mark.parametrize("shuffle", [None, True, False])
def test_a_datapipe_is_shuffled_and_sharded_as_under_torch(shuffle, workers):
    def scenario(cls):
        pipe = IterableWrapper(range(20)).shuffle().sharding_filter()
        loader = cls(pipe, 4, shuffle=shuffle, num_workers=workers)
        return type(loader.dataset), list(loader), list(loader)

    assert_scenario_like_torch(scenario)


@any_workers
def test_a_map_datapipe(workers):
    assert_like_torch(SequenceWrapper(range(9)), batch_size=4, shuffle=True, num_workers=workers)
