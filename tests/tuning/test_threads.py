"""threads=: the samples of one batch load at once, on threads or on an event loop."""

import asyncio
import os
import threading
import time

import pytest
import threadpoolctl
import torch
from torch.utils.data import ConcatDataset, Subset

import stoker
from stoker import DataLoader, PerWorker
from tests.support.compare import assert_same, record_run, values
from tests.support.datasets import BAD, SIZE, Computed, Stream, faulty, image, raiser
from tests.support.events import block_forever, eventually
from tests.support.messages import (
    assert_mentions,
    last_line_of,
    stall_reports,
    stoker_warnings,
    warns_once,
)
from tests.support.optional import optional
from tests.support.processes import die

cv2 = optional("cv2")

pytestmark = pytest.mark.usefixtures("one_torch_thread")

with_and_without_workers = pytest.mark.parametrize("workers", [0, 2])


class Awaited(Computed):
    async def __getitem__(self, index):
        await asyncio.sleep(0)
        return self.function(index)


def awaited(dataset):
    return Awaited(dataset.function, dataset.size)


on_threads_and_tasks = pytest.mark.parametrize(
    "kind", [lambda dataset: dataset, awaited], ids=["threads", "async"]
)


def meeting(journal, count):
    """A sample function that returns only once its whole group of `count` has begun."""

    def load(index):
        journal.add(index)
        group = {*range(index - index % count, index - index % count + count)}
        assert eventually(lambda: group <= {*journal.entries()})
        return index

    return load


@pytest.mark.usefixtures("route")
@pytest.mark.parametrize(("workers", "schedule"), [(0, "batch"), (1, "batch"), (2, "sample")])
def test_the_samples_of_a_batch_load_at_once(workers, schedule, journal):
    dataset = Computed(meeting(journal, 4))
    loader = DataLoader(dataset, 4, num_workers=workers, threads=4, schedule=schedule)
    assert values(loader) == sorted(journal.entries()) == list(range(16))


def test_no_more_threads_are_used_than_asked_for_and_none_outlives_the_epoch():
    before, used = set(threading.enumerate()), set()
    dataset = Computed(lambda index: used.add(threading.current_thread()) or index, 200)
    assert values(DataLoader(dataset, 50, threads=3)) == list(range(200))
    assert len(used) <= 3
    assert set(threading.enumerate()) <= before


@on_threads_and_tasks
def test_no_thread_outlives_a_break(kind):
    before = set(threading.enumerate())
    assert next(iter(DataLoader(kind(Computed()), 4, threads=3))).tolist() == [0, 1, 2, 3]
    assert eventually(lambda: set(threading.enumerate()) <= before, within=3)


@on_threads_and_tasks
@pytest.mark.parametrize(("workers", "threads"), [(0, 4), (1, 1), (2, "auto")])
def test_batches_and_rng_are_those_of_a_plain_loop(kind, workers, threads):
    def load(index):
        return {"image": image(index), "noise": stoker.rng().random(2), "name": str(index)}

    dataset, options = Computed(load, 21), {"shuffle": True, "schedule": "sample"}
    loader = DataLoader(kind(dataset), 8, num_workers=workers, threads=threads, **options)
    assert_same(record_run(loader, [None]), record_run(DataLoader(dataset, 8, **options), [None]))


@on_threads_and_tasks
def test_without_batching(kind):
    assert list(DataLoader(kind(Computed()), None, threads=4)) == list(range(16))


def test_the_documentation_says_that_only_rng_is_reproducible():
    assert_mentions(DataLoader.__doc__, r"only `stoker\.rng\(\)`")


def native_threads(_=None):
    torch.ones(4).sum()
    pools = threadpoolctl.threadpool_info()
    blas = max((pool["num_threads"] for pool in pools if pool["user_api"] == "blas"), default=1)
    return torch.get_num_threads(), cv2.getNumThreads(), blas


@pytest.mark.parametrize("workers", [0, 1])
def test_native_pools_are_capped_while_loading_and_not_during_the_step(workers):
    torch.set_num_threads(2)
    before = native_threads()
    for batch in DataLoader(Computed(native_threads, 4), 2, num_workers=workers, threads=2):
        assert values(batch) == [1] * 6
        assert native_threads() == before


@pytest.mark.parametrize("workers", [0, 1])
def test_auto_adds_threads_for_samples_that_wait(workers):
    dataset = Computed(lambda index: time.sleep(0.005) or (index, threading.get_ident()), 256)
    batches = list(DataLoader(dataset, 64, num_workers=workers, threads="auto"))
    assert values(batch[0] for batch in batches) == list(range(256))
    assert len(set(values(batch[1] for batch in batches))) >= 4


class Counting(Computed):
    def __init__(self):
        super().__init__(size=24)
        self.active = self.most = 0

    async def __getitem__(self, index):
        first = stoker.rng()
        self.active += 1
        self.most = max(self.most, self.active)
        for _ in range(3):
            await asyncio.sleep(0)
        self.active -= 1
        assert stoker.rng() is first
        return index, self.most, f"{os.getpid()}/{id(asyncio.get_running_loop())}"


@with_and_without_workers
@pytest.mark.parametrize("threads", [1, 3])
def test_coroutines_run_so_many_at_a_time_on_one_loop_per_worker(workers, threads):
    batches = list(DataLoader(Counting(), 6, num_workers=workers, threads=threads))
    assert values(batch[0] for batch in batches) == list(range(24))
    assert max(values(batch[1] for batch in batches)) == threads
    assert len({loop for batch in batches for loop in batch[2]}) == max(1, workers)


@pytest.mark.parametrize(
    "wrap",
    [lambda: Subset(Awaited(), range(16)), lambda: ConcatDataset([Awaited(), []])],
    ids=["Subset", "ConcatDataset"],
)
def test_a_wrapped_async_dataset(wrap):
    assert values(DataLoader(wrap(), 4, threads=2)) == list(range(16))


def test_an_async_dataset_under_a_running_loop_as_in_a_notebook():
    async def cell():
        return values(DataLoader(Awaited(), 4, threads=2))

    assert asyncio.run(cell()) == list(range(16))


class Seeking(Computed):
    def __init__(self, path):
        super().__init__()
        self.file = open(path, "rb", buffering=0)  # noqa: SIM115

    def __getitem__(self, index):
        self.file.seek(index)
        return self.file.read(1)[0]


class SeekingLater(Computed):
    def __init__(self, path):
        super().__init__()
        self.path, self.file = path, None

    def __getitem__(self, index):
        if self.file is None:
            self.file = open(self.path, "rb")  # noqa: SIM115
        self.file.seek(index)
        return self.file.read(1)[0]


class SeekingByDescriptor(Seeking):
    def __getitem__(self, index):
        os.lseek(self.file.fileno(), index, os.SEEK_SET)
        return os.read(self.file.fileno(), 1)[0]


class Locked(Seeking):
    lock = threading.Lock()

    def __getitem__(self, index):
        with self.lock:
            self.file.seek(index)
            return self.file.read(1)[0]


class Positioned(Seeking):
    def __getitem__(self, index):
        return os.pread(self.file.fileno(), 1, index)[0]


class Logging(Computed):
    def __init__(self, path):
        super().__init__()
        self.log = open(path.with_suffix(".log"), "a")  # noqa: SIM115

    def __getitem__(self, index):
        print(index, file=self.log)
        return index


@pytest.fixture
def path(tmp_path):
    (tmp_path / "data").write_bytes(bytes(range(16)))
    return tmp_path / "data"


@pytest.mark.parametrize(("workers", "threads"), [(0, 2), (2, "auto")])
@pytest.mark.parametrize(
    "make",
    [Seeking, SeekingLater, SeekingByDescriptor, lambda path: Subset(Seeking(path), range(8))],
)
def test_a_shared_handle_is_refused_with_the_fix(make, workers, threads, path):
    with pytest.raises(ValueError) as caught:
        list(DataLoader(make(path), 4, num_workers=workers, threads=threads))
    assert_mentions(caught.value, "threads", "file", "PerWorker")


@pytest.mark.parametrize("make", [Locked, Positioned, Logging])
def test_a_handle_that_is_used_safely_is_accepted(make, path):
    assert values(DataLoader(make(path), 4, threads=4)) == list(range(16))


class Owned(Seeking):
    def __init__(self, path, meet):
        super().__init__(path)
        self.owner, self.meet = (os.getpid(), threading.get_ident()), meet

    def __getitem__(self, index):
        assert self.owner == (os.getpid(), threading.get_ident())
        self.file.seek(index)
        self.meet(index)
        return self.file.read(1)[0]


@with_and_without_workers
@pytest.mark.parametrize("schedule", ["batch", "sample"])
def test_per_worker_gives_each_thread_its_own_copy(workers, schedule, path, journal):
    dataset = PerWorker(Owned, path, meeting(journal, 4))
    loader = DataLoader(dataset, 4, num_workers=workers, threads=4, schedule=schedule)
    assert values(loader) == values(loader) == list(range(16))


@with_and_without_workers
def test_the_earliest_bad_sample_is_raised_even_if_it_fails_last(workers, flag):
    def load(index):
        if index == BAD:
            flag.wait()
            raise KeyError("slowly")
        if index == BAD + 1:
            flag.set()
            raise OSError("at once")
        return index

    iterator = iter(DataLoader(Computed(load, SIZE), 8, num_workers=workers, threads=4))
    with pytest.raises(KeyError) as caught:
        list(iterator)
    assert_mentions(caught.value, f"sample {BAD}")
    assert values(iterator) == list(range(BAD + 7, SIZE))


@on_threads_and_tasks
@with_and_without_workers
@pytest.mark.parametrize("policy", ["skip", "replace"])
def test_error_policies_are_those_of_a_plain_loop(kind, workers, policy):
    dataset = faulty(raiser(OSError), [0, 2, *range(8, 16)], 32, lambda n: (image(n), n))
    loader = DataLoader(kind(dataset), 8, num_workers=workers, threads=4, on_error=policy)
    plain = DataLoader(dataset, 8, on_error=policy)
    with stoker_warnings():
        assert_same(record_run(loader, [None]), record_run(plain, [None]))
    assert loader.stats().errors == plain.stats().errors


def crowded(fault, journal):
    """Sample BAD meets its fault while the one before it is still in flight, at least at first."""

    def load(index):
        if index == BAD - 1:
            seen = len(journal.entries())
            eventually(lambda: len(journal.entries()) > seen + 1, within=0.1)
        if index == BAD:
            journal.add(index)
            fault()
        return index

    return Computed(load, SIZE)


def test_a_crash_among_several_samples_is_survived(flag, journal):
    dataset = crowded(lambda: flag.claim() and die(), journal)
    with warns_once("SIGKILL"):
        assert values(DataLoader(dataset, 8, num_workers=2, threads=4)) == list(range(SIZE))


@on_threads_and_tasks
def test_only_the_sample_that_crashes_is_skipped(kind, journal):
    loader = DataLoader(kind(crowded(die, journal)), 8, num_workers=2, threads=4, on_error="skip")
    with stoker_warnings():
        assert values(loader) == [index for index in range(SIZE) if index != BAD]
    assert loader.stats().errors == [BAD]


def test_the_sample_that_crashes_is_the_one_named(journal):
    with stoker_warnings(), pytest.raises(RuntimeError) as caught:
        list(DataLoader(crowded(die, journal), 8, num_workers=2, threads=4))
    assert_mentions(caught.value, BAD, "SIGKILL")


def wait_for_storage(flag):
    flag.wait()


async def await_storage(flag):
    while not flag.is_set():
        await asyncio.sleep(0.2)


class AwaitsStorage(Computed):
    def __init__(self, flag, at=(BAD,)):
        super().__init__(size=SIZE)
        self.flag, self.at = flag, at

    async def __getitem__(self, index):
        if index in self.at:
            await await_storage(self.flag)
        return index


@with_and_without_workers
@pytest.mark.parametrize("waiter", [wait_for_storage, await_storage])
def test_a_stall_names_the_sample_and_its_line(workers, waiter, flag):
    dataset = AwaitsStorage(flag) if waiter is await_storage else faulty(lambda: waiter(flag))
    loader = DataLoader(dataset, 8, num_workers=workers, threads=4, stall_warning=0.3)
    with stall_reports(flag) as texts:
        assert values(loader) == list(range(SIZE))
    assert_mentions(texts[0], BAD, last_line_of(waiter))


@pytest.mark.quick_start
def test_a_timeout_names_the_sample():
    with pytest.raises(RuntimeError) as caught:
        list(DataLoader(faulty(block_forever), 8, num_workers=1, threads=4, timeout=1))
    assert_mentions(caught.value, "timed out", BAD)


@pytest.mark.quick_start
@pytest.mark.parametrize("is_async", [False, True])
def test_each_sample_in_flight_that_times_out_is_skipped(is_async, flag):
    stuck = [BAD, BAD + 2]
    dataset = AwaitsStorage(flag, stuck) if is_async else faulty(block_forever, stuck)
    loader = DataLoader(dataset, 8, num_workers=1, threads=4, timeout=1, on_error="skip")
    with stoker_warnings():
        assert values(loader) == [index for index in range(SIZE) if index not in stuck]
    assert loader.stats().errors == stuck


@pytest.mark.parametrize("threads", [0, -1, 2.0, True, None, "many", 10**6])
def test_a_bad_count_is_refused(threads):
    with pytest.raises(ValueError, match="threads must be"):
        DataLoader(Computed(), threads=threads)


def test_an_iterable_dataset_refuses_a_count_but_takes_auto():
    with pytest.raises(ValueError, match="map-style"):
        DataLoader(Stream(), threads=2)
    assert values(DataLoader(Stream(), 4, threads="auto")) == list(range(16))


def test_the_samples_of_a_stack_of_datasets_overlap():
    together = threading.Barrier(4, timeout=20)
    meeting = Computed(lambda index: (together.wait(), index)[1], 4)
    (batch,) = DataLoader(torch.utils.data.StackDataset(a=meeting, b=range(4)), 4, threads=4)
    assert batch["a"].tolist() == batch["b"].tolist() == [0, 1, 2, 3]
