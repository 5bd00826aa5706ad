"""Datasets that several workers would get wrong lose workers; PerWorker gives them back."""

import collections
import itertools
import os
import queue
import threading

import pytest
from torch.utils.data import Dataset, IterableDataset, Subset

from stoker import DataLoader, PerWorker
from tests.support.compare import assert_like_torch, assert_same, record_run, values
from tests.support.datasets import Computed, InWorkers, Stream, share, with_draws, worker_id
from tests.support.messages import assert_mentions, stoker_warnings, warns_once
from tests.support.optional import optional
from tests.support.processes import linux_only

lmdb = optional("lmdb")

COUNT = 32
EVERYTHING = list(range(COUNT))


class Records(Dataset):
    def __len__(self):
        return COUNT


class FromIterator(Records):
    def __init__(self, _=None):
        self.source = (number for number in EVERYTHING)

    def __getitem__(self, index):
        return next(self.source)


class FromCounter(Records):
    def __init__(self, _=None):
        self.source = 0

    def __getitem__(self, _):
        self.source += 1
        return self.source - 1


class FromList(Records):
    def __init__(self, _=None):
        self.source = list(EVERYTHING)

    def __getitem__(self, index):
        return self.source.pop(0)


class FromFile(Records):
    def __init__(self, directory):
        (directory / "lines").write_text("".join(f"{n}\n" for n in EVERYTHING))
        self.source = (directory / "lines").open()

    def __getitem__(self, index):
        return int(self.source.readline())


class FromShards(Records):
    def __init__(self, directory):
        self.source = []
        for first in (0, COUNT // 2):
            env = lmdb.open(str(directory / f"shard{first}"))
            with env.begin(write=True) as writer:
                for number in range(first, first + COUNT // 2):
                    writer.put(bytes([number]), bytes([number]))
            self.source.append(env.begin().cursor())

    def __getitem__(self, index):
        return self.advance()

    def advance(self):
        if not self.source[0].next():
            del self.source[0]
            return self.advance()
        return self.source[0].value()[0]


class FromQueue(Records):
    def __init__(self, numbers=EVERYTHING):
        self.source = queue.Queue(4)
        threading.Thread(target=self.refill, args=(numbers,), daemon=True).start()

    def refill(self, numbers):
        for number in numbers:
            self.source.put(number)

    def __getitem__(self, index):
        return self.source.get()


class FromThreadsList(Records):
    def __init__(self):
        self.source = collections.deque()
        self.changed = threading.Condition()
        threading.Thread(target=self.refill, daemon=True).start()

    def refill(self):
        for number in EVERYTHING:
            with self.changed:
                self.changed.wait_for(lambda: len(self.source) < 4)
                self.source.append(number)
                self.changed.notify_all()

    def __getitem__(self, index):
        with self.changed:
            self.changed.wait_for(lambda: self.source)
            self.changed.notify_all()
            return self.source.popleft()


@linux_only
@pytest.mark.parametrize("kind", [FromIterator, FromCounter, FromList, FromFile, FromShards])
def test_a_cursor_is_read_by_one_worker(kind, tmp_path):
    with warns_once("source", "get_worker_info|split"):
        loader = DataLoader(kind(tmp_path), 4, num_workers=3)
        assert values(loader) == EVERYTHING
    assert loader.stats().workers == 1


@linux_only
def test_a_wrapped_cursor_is_found_and_reported_once_over_epochs():
    with warns_once("source"):
        loader = DataLoader(Subset(FromCounter(), range(COUNT)), 4, num_workers=2)
        assert [len(set(values(loader))) for _ in range(2)] == [COUNT, COUNT]


@pytest.mark.parametrize("kind", [FromQueue, FromThreadsList])
def test_a_dataset_fed_by_a_thread_is_read_in_the_training_process(kind, journal):
    with warns_once("source|refill", "worker_init_fn", "timeout", "get_worker_info|split"):
        loader = DataLoader(kind(), 4, num_workers=2, worker_init_fn=journal.add, timeout=20)
        assert values(loader) == EVERYTHING
    assert (loader.stats().workers, loader.stats().start_method) == (0, "none")
    assert journal.entries() == []


def test_a_stream_fed_by_a_thread():
    class Fed(FromQueue, IterableDataset):
        def __iter__(self):
            return (self.source.get() for _ in EVERYTHING)

    with warns_once("source|refill"):
        assert values(DataLoader(Fed(), 4, num_workers=2)) == EVERYTHING


class Constant(Records):
    def __init__(self):
        self.table = [7]

    def __getitem__(self, index):
        return self.table[0]


class Synthetic(Records):
    def __getitem__(self, index):
        return with_draws(0)


class Counting(Records):
    def __init__(self):
        self.calls = 0
        self.seen = []

    def __getitem__(self, index):
        self.calls += 1
        self.seen.append(index)
        return index


class Cycling(Records):
    """Takes its sample by index, and only an augmentation from an iterator."""

    def __init__(self):
        self.flips = itertools.cycle([False, True])

    def __getitem__(self, index):
        return index, next(self.flips)


class Locking(Records):
    def __init__(self):
        self.lock = threading.Lock()
        self.spare = queue.Queue()
        self.spare.put([0])

    def __getitem__(self, index):
        with self.lock:
            scratch = self.spare.get()
            scratch[0] = index
            self.spare.put(scratch)
            return scratch[0]


@linux_only
@pytest.mark.parametrize("kind", [Constant, Synthetic, Counting, Cycling, Locking])
def test_a_look_alike_keeps_its_workers(kind):
    assert_like_torch(InWorkers(kind()), batch_size=4, num_workers=2)


@linux_only
def test_a_bound_thread_that_feeds_nothing_costs_no_workers():
    class Monitored(Counting):
        def watch(self, stop):
            stop.wait()

    dataset, stop = Monitored(), threading.Event()
    threading.Thread(target=dataset.watch, args=(stop,), daemon=True).start()
    assert values(DataLoader(InWorkers(dataset), 4, num_workers=2)) == EVERYTHING
    stop.set()


class Built(Computed):
    def __init__(self, journal, *, offset):
        journal.add(os.getpid())
        super().__init__(lambda index: offset + index)
        self.owner = os.getpid()

    def __getitem__(self, index):
        assert self.owner == os.getpid()
        return super().__getitem__(index)


@pytest.mark.usefixtures("route")
@pytest.mark.parametrize(("persistent", "builds"), [(False, 4), (True, 2)])
def test_per_worker_builds_once_in_each_worker(persistent, builds, journal):
    dataset = PerWorker(Built, journal, offset=100)
    loader = DataLoader(dataset, 4, num_workers=2, persistent_workers=persistent)
    assert len(loader) == 4
    (surveyor,) = journal.entries()
    assert surveyor != os.getpid()
    assert values(loader) == values(loader) == list(range(100, 116))
    in_workers = [pid for pid in journal.entries() if pid != surveyor]
    assert len(in_workers) == len(set(in_workers)) == builds


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(("kind", "shuffle"), [(Computed, True), (Stream, None)])
def test_per_worker_gives_the_batches_of_the_plain_dataset(kind, shuffle, workers):
    wrapped, plain = (
        record_run(DataLoader(dataset, 3, shuffle, num_workers=workers))
        for dataset in (PerWorker(kind, with_draws, size=10), kind(with_draws, size=10))
    )
    assert_same(wrapped, plain)


def test_per_worker_takes_any_callable_and_can_be_wrapped():
    dataset = Subset(PerWorker(lambda: InWorkers(Computed())), [3, 1, 2])
    assert values(DataLoader(dataset, num_workers=2)) == [3, 1, 2]


class SplitQueue(FromQueue):
    def __init__(self):
        super().__init__(share(EVERYTHING))

    def __getitem__(self, index):
        return self.source.get(), worker_id()


def test_per_worker_threads_run_in_the_workers():
    batches = list(DataLoader(PerWorker(SplitQueue), 4, num_workers=4))
    assert sorted(values(numbers for numbers, _ in batches)) == EVERYTHING
    assert set(values(owners for _, owners in batches)) == {0, 1, 2, 3}


@pytest.mark.parametrize("kind", [FromQueue, FromIterator])
def test_per_worker_copies_that_all_start_at_the_first_record_are_reported(kind):
    with stoker_warnings() as texts:
        list(DataLoader(PerWorker(kind), 4, num_workers=2))
    assert len(texts) == 1
    assert_mentions(texts[0], "get_worker_info|split")


def test_an_error_in_a_per_worker_factory_keeps_its_type():
    def build():
        if worker_id() >= 0:
            raise FileNotFoundError("no such shard")
        return Computed()

    with pytest.raises(FileNotFoundError, match="no such shard"):
        list(DataLoader(PerWorker(build), num_workers=2))
