"""Small, healthy datasets."""

import random

import numpy as np
import torch
from torch.utils.data import Dataset, IterableDataset, get_worker_info

# An index that no pid, size, count or time in a message is likely to equal.
BAD = 137
SIZE = 160
IMAGE = (3, 160, 160)  # 300 KB of float32: well above what a transport might copy inline


def worker_id():
    info = get_worker_info()
    return -1 if info is None else info.id


def share(items):
    """The calling worker's part of a sequence."""
    info = get_worker_info()
    return items if info is None else items[info.id :: info.num_workers]


def draws():
    return torch.rand(()).item(), np.random.random(), random.random()


def with_draws(index):
    return index, *draws()


def with_worker(index):
    return index, worker_id()


def image(index):
    return torch.full(IMAGE, float(index))


def labelled_image(index):
    return image(index), index


class Computed(Dataset):
    """Sample i is `function(i)`."""

    def __init__(self, function=int, size=16):
        self.function = function
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return self.function(index)


class Stream(IterableDataset):
    """Yields `function(i)` for each i once, whatever the number of workers."""

    def __init__(self, function=int, size=16):
        self.function = function
        self.size = size

    def __iter__(self):
        for index in share(range(self.size)):
            yield self.function(index)


class SizedStream(Stream):
    def __len__(self):
        return self.size


class InWorkers(Dataset):
    """Fails unless the dataset that it wraps is read by the given number of workers."""

    def __init__(self, dataset, workers=2):
        self.dataset = dataset
        self.workers = workers

    def __len__(self):
        return len(self.dataset)

    def __getitem__(self, index):
        info = get_worker_info()
        assert info is not None and info.num_workers == self.workers, "workers were taken away"
        return self.dataset[index]


class Augmented(Computed):
    """Draws from the three global generators and from four of its own."""

    def __init__(self, function=int, size=SIZE):
        super().__init__(function, size)
        self.modern, self.legacy = np.random.default_rng(), np.random.RandomState()
        self.transform = {"python": random.Random(), "torch": torch.Generator()}

    def __getitem__(self, index):
        own = self.modern.random(), self.legacy.randn(), self.transform["python"].gauss(0, 1)
        noise = torch.randn(1, generator=self.transform["torch"])
        return draws(), own, noise, self.function(index)


def seed_own_generators(worker):
    dataset = get_worker_info().dataset
    dataset.modern = np.random.default_rng(worker)
    dataset.legacy.seed(worker)
    dataset.transform["python"].seed(worker)
    dataset.transform["torch"].manual_seed(worker)


def faulty(fault, at=(BAD,), size=SIZE, function=int):
    """A dataset that calls `fault()` before it gives the samples in `at`."""

    def load(index):
        if index in at:
            fault()
        return function(index)

    return Computed(load, size)


def raiser(error_type, *args):
    def fail(*_):
        raise error_type(*args)

    return fail
