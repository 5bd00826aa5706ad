"""A TensorDataset is indexed a batch at a time, and nobody can tell."""

import numpy as np
import pytest
import torch
from torch.utils.data import Subset, TensorDataset, random_split

from stoker import DataLoader
from tests.support.compare import assert_like_torch, assert_same

any_workers = pytest.mark.parametrize("workers", [0, 2])


def columns():
    return torch.arange(120.0).reshape(3, 40).T, torch.arange(40), torch.arange(40) % 3 == 0


class Doubled(TensorDataset):
    def __getitem__(self, index):
        return [2 * column for column in super().__getitem__(index)], type(index).__name__


class Wholesale(TensorDataset):
    def __getitems__(self, indices):
        return [self[0] for _ in indices]


class Mirrored(Subset):
    def __getitem__(self, index):
        return super().__getitem__(len(self) - 1 - index)

    def __getitems__(self, indices):
        return [self[index] for index in indices]


def with_own_getitems():
    dataset = TensorDataset(*columns())
    dataset.__getitems__ = lambda indices: [-index for index in indices]
    return dataset


PLAIN = {
    "table": lambda: TensorDataset(*columns()),
    "one column": lambda: TensorDataset(torch.arange(40)),
    "subset by list": lambda: Subset(TensorDataset(*columns()), [5, -1, 3, 3, *range(30)]),
    "subset by array": lambda: Subset(TensorDataset(*columns()), np.arange(39, 3, -1)),
    "subset by tensor": lambda: Subset(TensorDataset(*columns()), torch.arange(4, 40)),
    "split twice": lambda: random_split(PLAIN["subset by list"](), [32, 2])[0],
}
CHANGED = {
    "own getitem": lambda: Doubled(*columns()),
    "own getitems": lambda: Wholesale(*columns()),
    "getitems on the instance": with_own_getitems,
    "subset of a subclass": lambda: Subset(Doubled(*columns()), range(9)),
    "subclass of subset": lambda: Mirrored(TensorDataset(*columns()), range(9)),
}


@any_workers
@pytest.mark.parametrize("name", PLAIN | CHANGED)
def test_same_batches_as_torch(name, workers):
    dataset = (PLAIN | CHANGED)[name]()
    assert_like_torch(dataset, [None], batch_size=7, shuffle=True, num_workers=workers)


@pytest.mark.parametrize("name", PLAIN)
def test_rows_are_not_read_one_by_one(name):
    iterator = iter(DataLoader(PLAIN[name](), 32))
    with torch.autograd.profiler.profile() as profile:
        next(iterator)
    assert "aten::stack" not in {event.name for event in profile.function_events}


@any_workers
@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 4, "collate_fn": list},
        {"batch_size": None, "sampler": [3, [1, 2], slice(2, 5)]},
        {"batch_sampler": [[-1, 0], [np.int64(3), np.array(4)]]},
        {"batch_sampler": [[[1, 2], [3, 4]], [slice(0, 2), slice(4, 6)]]},
        {"batch_sampler": [[True, True]]},
    ],
    ids=["custom collate", "no batching", "odd integers", "compound keys", "booleans"],
)
def test_unusual_keys_and_collates(options, workers):
    assert_like_torch(TensorDataset(*columns()), [None], num_workers=workers, **options)


@any_workers
@pytest.mark.parametrize("key", [40, -41, 1.5])
def test_a_bad_key_is_an_index_error(key, workers):
    with pytest.raises(IndexError):
        list(DataLoader(TensorDataset(*columns()), batch_sampler=[[0, key]], num_workers=workers))


def test_a_batch_is_a_contiguous_copy():
    dataset = TensorDataset(*columns())
    for batch in DataLoader(dataset, 8):
        for column in batch:
            assert column.is_contiguous()
            column.zero_()
    assert_same(dataset.tensors, columns())


def test_gradients_reach_the_table():
    table = torch.ones(6, 2, requires_grad=True)
    for (batch,) in DataLoader(TensorDataset(table), 4):
        batch.sum().backward()
    assert_same(table.grad, torch.ones(6, 2))


def test_changes_between_steps_are_seen_without_workers():
    subset = Subset(TensorDataset(torch.arange(4)), [0, 1, 2, 3])
    iterator = iter(DataLoader(subset, 2))
    next(iterator)
    subset.indices.reverse()
    subset.dataset.tensors = (torch.arange(4) + 10,)
    assert next(iterator)[0].tolist() == [11, 10]
