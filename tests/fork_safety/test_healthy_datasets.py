"""Healthy datasets keep their workers and get no warning, whatever odd things they hold."""

import asyncio
import collections
import io
import itertools
import logging
import random
import tarfile
import threading
import time
import weakref
import zipfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch.utils.data import IterableDataset

from stoker import DataLoader
from stoker.inspect import graph
from tests.support.compare import assert_like_torch, values
from tests.support.datasets import Computed, InWorkers, share
from tests.support.messages import warns_once
from tests.support.processes import linux_only

pytestmark = linux_only

COUNT = 32
EVERYTHING = list(range(COUNT))


class Holds(Computed):
    def __init__(self, held):
        self.size = COUNT
        self.held = held

    def __getitem__(self, index):
        return None if self.held is None else index


class NoDescriptor(io.RawIOBase):
    def readable(self):
        return True

    def fileno(self):
        raise NotImplementedError


class LazyProxy:
    def __getattribute__(self, name):
        raise ZeroDivisionError(name)

    def __call__(self):
        pass


class UnsizedList(list):
    def __len__(self):
        raise NotImplementedError


class UnsizedDict(dict):
    def __len__(self):
        raise TypeError


class Unhashable(type):
    def __eq__(cls, other):
        return cls is other


class NeedsArguments(random.Random):
    def __new__(cls, seed, name):
        return super().__new__(cls)  # Python 3.10's takes one argument at most

    def __init__(self, seed, name):
        super().__init__(seed)


ODD_THINGS = {
    "reader without a descriptor": lambda: io.BufferedReader(NoDescriptor()),
    "sparse tensors": lambda: [torch.eye(3).to_sparse(), torch.eye(3).to_sparse_csr()],
    "tensors without data": lambda: [torch.empty(3, device="meta"), torch.nn.LazyLinear(3)],
    "lazy proxy": LazyProxy,
    "proxies in a list": lambda: [LazyProxy(), weakref.proxy(Computed())],
    "unsized containers": lambda: [UnsizedList([1]), UnsizedDict(a=[1])],
    "unhashable class": lambda: Unhashable("Odd", (), {})(),
    "unprintable key": lambda: {10**5000: [1]},
    "generator that cannot be copied": lambda: NeedsArguments(1, "name"),
}


@pytest.mark.filterwarnings("ignore:Sparse CSR", "ignore:Lazy modules")
@pytest.mark.parametrize("thing", ODD_THINGS)
def test_an_odd_attribute_does_not_stop_the_loader(thing):
    dataset = InWorkers(Holds(ODD_THINGS[thing]()))
    with DataLoader(dataset, 8, num_workers=2, persistent_workers=True) as loader:
        assert values(loader) == values(loader) == EVERYTHING


def test_a_member_of_a_tar_file(tmp_path):
    class Member(Holds):
        def __getitem__(self, index):
            self.held.seek(index)
            return self.held.read(1)[0]

    (tmp_path / "records").write_bytes(bytes(EVERYTHING))
    with tarfile.open(tmp_path / "all.tar", "w") as archive:
        archive.add(tmp_path / "records", "records")
    with tarfile.open(tmp_path / "all.tar") as archive:
        dataset = InWorkers(Member(archive.extractfile("records")))
        assert values(DataLoader(dataset, 4, num_workers=2)) == EVERYTHING


class CountsForTheLog(Holds):
    def __getitem__(self, index):
        self.held += 1
        logging.getLogger(__name__).debug("made %d", self.held)
        return torch.randn(3)


class TakesNext(Holds):
    def __getitem__(self, index):
        return next(self.held)


class CyclesCrops(Holds):
    def __getitem__(self, index):
        return torch.randn(3), next(self.held)


class EvictsOldest(Holds):
    def __getitem__(self, index):
        key = random.randrange(10**6)
        if key not in self.held:
            self.held[key] = key
            if len(self.held) > 4:
                self.held.popitem(last=False)
        return self.held[key]


class ReadsAnyKey(Holds):
    def __getitem__(self, index):
        return self.held.read(str(random.randrange(500)))


class Reseeds(Holds):
    def __getitem__(self, index):
        self.held.manual_seed(index // 16)
        return torch.rand(1, generator=self.held) + index


class WarmsUp(Holds):
    def __getitem__(self, index):
        self.held += 1
        return torch.empty(3).exponential_() * min(1.0, self.held / 10)


class Simulator:
    def __next__(self):
        return np.random.standard_gamma(1.0, 3)


def tasks():
    while True:
        yield torch.distributions.Laplace(0.0, 1.0).sample((3,))


class Store:
    def read(self, key):
        return key


def noise():
    return torch.randn(3)


def endless_noise():
    while True:
        yield noise()


def zipped():
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for name in map(str, range(500)):
            archive.writestr(name, name)
    return zipfile.ZipFile(content)


AT_RANDOM = {
    "logged counter": lambda: CountsForTheLog(0),
    "generator of noise": lambda: TakesNext(endless_noise()),
    "cycle of crops": lambda: CyclesCrops(itertools.cycle(range(10))),
    "warm-up": lambda: WarmsUp(0),
    "simulator": lambda: TakesNext(Simulator()),
    "generator of tasks": lambda: TakesNext(tasks()),
    "mapped draws": lambda: TakesNext(map(torch.poisson, itertools.repeat(torch.ones(9) * 99))),
    "cache": lambda: EvictsOldest(collections.OrderedDict({0: 0})),
    "store": lambda: ReadsAnyKey(Store()),
    "zip": lambda: ReadsAnyKey(zipped()),
    "reseeded generator": lambda: Reseeds(torch.Generator()),
}


@pytest.mark.parametrize("kind", AT_RANDOM)
def test_sampling_at_random_is_no_cursor(kind):
    assert_like_torch(InWorkers(AT_RANDOM[kind]()), [None], batch_size=4, num_workers=2)


def test_a_device_is_no_cursor():
    class Salted(Holds):
        def __getitem__(self, index):
            return index, self.held.read(1)[0]

    with open("/dev/urandom", "rb", 0) as device:
        loader = DataLoader(InWorkers(Salted(device)), 4, num_workers=2)
        assert values(indices for indices, _ in loader) == EVERYTHING


def test_a_file_that_another_method_positions_is_no_cursor(tmp_path):
    class Positioned(Holds):
        def go_to(self, name, index):
            file = self.held.get(name)
            file.seek(index)

        def __getitem__(self, index):
            self.go_to("only", index)
            return self.held["only"].read(1)[0]

    (tmp_path / "records").write_bytes(bytes(EVERYTHING))
    with (tmp_path / "records").open("rb") as file:
        dataset = InWorkers(Positioned({"only": file}))
        assert values(DataLoader(dataset, 4, num_workers=2)) == EVERYTHING


def test_a_thread_that_only_warms_a_cache_costs_no_workers():
    class Cached(Holds):
        def warm(self, go):
            go.wait()
            for index in EVERYTHING:
                self.held[index] = self.load(index)

        def load(self, index):
            time.sleep(0.001)
            return index

        def __getitem__(self, index):
            return self.held[index] if index in self.held else self.load(index)

    dataset, go = Cached({}), threading.Event()
    threading.Thread(target=dataset.warm, args=(go,), daemon=True).start()
    assert values(DataLoader(InWorkers(dataset), 4, num_workers=2)) == EVERYTHING
    go.set()


def test_a_loader_on_another_thread_keeps_its_workers():
    class Chooses(Holds):
        def __getitem__(self, index):
            return random.choice(self.held)

    dataset = Chooses(None)
    dataset.held = list(range(1000))
    with ThreadPoolExecutor(1) as executor:
        loading = executor.submit(values, DataLoader(InWorkers(dataset), 4, num_workers=2))
        assert len(loading.result()) == COUNT


class SharedPermutation(IterableDataset):
    def __init__(self):
        self.rng = np.random.default_rng(0)

    def __iter__(self):
        yield from share(self.rng.permutation(COUNT)).tolist()


class LengthOfOneShare(IterableDataset):
    def __len__(self):
        return COUNT // 2

    def __iter__(self):
        yield from share(EVERYTHING)


@pytest.mark.filterwarnings("ignore:Length of IterableDataset")
@pytest.mark.parametrize("kind", [SharedPermutation, LengthOfOneShare])
def test_a_split_stream_gets_no_warning(kind):
    assert sorted(values(DataLoader(kind(), 4, num_workers=2))) == EVERYTHING


def test_a_random_stream_is_told_only_of_its_length():
    class Noise(IterableDataset):
        def __len__(self):
            return COUNT

        def __iter__(self):
            return (noise() for _ in EVERYTHING)

    with warns_once(r"len\(", COUNT, "^(?!.*the same samples)"):
        list(DataLoader(Noise(), 4, num_workers=2))


def test_the_advice_for_equal_draws_covers_albumentations():
    class Draws(Holds):
        def __getitem__(self, index):
            return index + self.held.random()

    with warns_once("held", "same random draws", "set_random_seed"):
        list(DataLoader(Draws(np.random.default_rng(0)), 4, num_workers=2))


@pytest.mark.parametrize("workers", [0, 2])
def test_a_static_getitem(workers):
    class Static(Computed):
        @staticmethod
        def __getitem__(index):
            return index

    assert values(DataLoader(Static(size=COUNT), 4, num_workers=workers)) == EVERYTHING


def test_a_weakly_cached_tensor_lives_as_long_as_its_batch_needs_it():
    cache = weakref.WeakValueDictionary()
    dataset = Computed(lambda _: cache.setdefault(0, torch.rand(80, 80)), 8)
    assert_like_torch(dataset, [None], batch_size=4, num_workers=1)


def test_a_subclass_keeps_attributes_of_its_own():
    class Own(DataLoader):
        def __init__(self, dataset):
            self.device = torch.device("meta")
            super().__init__(dataset, 4)
            self.schedule = [1, 2]
            self.threads = None
            self.batch_transform = torch.neg

    loader = Own(Computed(size=COUNT))
    assert values(loader) == EVERYTHING
    assert (loader.device, loader.schedule, loader.threads) == (torch.device("meta"), [1, 2], None)


def test_an_async_dataset_without_workers_keeps_its_event_loop():
    loops = set()

    class Async(Computed):
        async def __getitem__(self, index):
            loops.add(asyncio.get_running_loop())
            return index

    with DataLoader(Async(size=COUNT), 4) as loader:
        assert values(loader) == values(loader) == EVERYTHING
    (loop,) = loops
    assert loop.is_closed()


@pytest.mark.parametrize("folders", [1, 1000])
def test_the_audit_of_a_million_paths_visits_few_of_them(folders, monkeypatch):
    visits = itertools.count()

    def counted(function):
        def visit(value):
            next(visits)
            return function(value)

        return visit

    monkeypatch.setattr(graph, "is_atom", counted(graph.is_atom))
    paths = [[f"{n}.jpg" for n in range(10**6 // folders)] for _ in range(folders)]
    assert values(DataLoader(InWorkers(Holds(paths)), 4, num_workers=2)) == EVERYTHING
    assert 0 < next(visits) < 10_000


def test_a_replay_buffer_that_a_thread_adds_to_keeps_its_workers():
    class Replay(Holds):
        def collect(self, stop):
            while not stop.wait(0.01):
                self.held.append(1)

        def __getitem__(self, index):
            return random.choice(self.held)

    dataset, stop = Replay(collections.deque(range(100), maxlen=100)), threading.Event()
    threading.Thread(target=dataset.collect, args=(stop,), daemon=True).start()
    try:
        assert len(values(DataLoader(InWorkers(dataset), 4, num_workers=2))) == COUNT
    finally:
        stop.set()


def test_a_random_stream_may_count_its_steps():
    class Steps(IterableDataset):
        def __iter__(self):
            for step in range(64):
                yield noise(), step

    assert_like_torch(Steps(), [None], batch_size=4, num_workers=2)


def test_later_walks_skip_a_large_part_and_still_find_what_is_stateful():
    layers = [torch.nn.Sequential(torch.nn.Linear(1, 1)) for _ in range(200)]
    dataset = Holds({"model": torch.nn.Sequential(*layers), "rng": random.Random()})
    first, second = (graph.walk({"dataset": dataset}) for _ in range(2))
    assert len(second) < len(first) / 10
    assert "dataset.held['rng']" in [node.path for node in second]
    assert len(graph.walk({"dataset": dataset}, whole=True)) == len(first)
    model = weakref.ref(dataset.held.pop("model"))
    del layers, first, second
    assert model() is None
