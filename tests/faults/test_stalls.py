"""A stall is reported with its sample and line, and is never taken for a deadlock."""

import multiprocessing
import os
import signal
import threading
import time

import psutil
import pytest

from stoker import DataLoader
from tests.support.compare import values
from tests.support.datasets import BAD, SIZE, Computed, Stream, faulty
from tests.support.events import block_forever
from tests.support.messages import assert_mentions, last_line_of, stoker_warnings
from tests.support.processes import all_exit, linux_only, worker_pids

SOON = 0.5


def wait_for_storage(flag):
    flag.wait()


def first_report(loader, flag):
    """Run an epoch whose stall ends once it is reported."""
    with stoker_warnings(then=lambda _: flag.set()) as texts:
        batches = list(loader)
    assert loader.stats().restarts == 0
    return batches, texts[0]


@pytest.mark.quick_start
@pytest.mark.usefixtures("route")
@pytest.mark.parametrize("workers", [0, 2])
def test_a_report_says_where_and_the_sample_then_finishes(workers, flag):
    dataset = faulty(lambda: wait_for_storage(flag))
    loader = DataLoader(dataset, 8, num_workers=workers, stall_warning=SOON)
    batches, report = first_report(loader, flag)
    assert values(batches) == list(range(SIZE))
    assert_mentions(report, BAD, last_line_of(wait_for_storage), r"\d ?s")
    if workers:
        assert_mentions(report, r"worker 1\b")


@pytest.mark.quick_start
@pytest.mark.parametrize("hook", ["worker_init_fn", "collate_fn"])
def test_a_stall_in_a_hook(hook, flag):
    options = {hook: lambda _: wait_for_storage(flag)}
    loader = DataLoader(Computed(), 8, num_workers=1, stall_warning=SOON, **options)
    batches, report = first_report(loader, flag)
    assert len(batches) == 2
    assert_mentions(report, hook.removesuffix("_fn"), last_line_of(wait_for_storage))


@pytest.mark.quick_start
@pytest.mark.parametrize("workers", [0, 2])
def test_a_stall_in_a_stream(workers, flag):
    stream = Stream(faulty(lambda: wait_for_storage(flag), at=[5]).function)
    batches, report = first_report(
        DataLoader(stream, num_workers=workers, stall_warning=SOON), flag
    )
    assert values(batches) == list(range(16))
    assert_mentions(report, last_line_of(wait_for_storage))


class SlowSampler:
    def __init__(self, flag, *, eager):
        self.flag, self.eager = flag, eager

    def __iter__(self):
        keys = (wait_for_storage(self.flag) or key if key == 9 else key for key in range(16))
        return iter(list(keys)) if self.eager else keys


@pytest.mark.quick_start
@pytest.mark.parametrize("eager", [False, True])
@pytest.mark.parametrize("workers", [0, 1])
def test_a_stall_in_the_sampler(workers, eager, flag):
    sampler = SlowSampler(flag, eager=eager)
    loader = DataLoader(Computed(), 2, sampler=sampler, num_workers=workers, stall_warning=SOON)
    batches, report = first_report(loader, flag)
    assert values(batches) == list(range(16))
    assert_mentions(report, "in its sampler", last_line_of(wait_for_storage))


class SlowToArrive(Computed):
    def __init__(self, flag):
        super().__init__()
        self.flag = flag

    def __setstate__(self, state):
        wait_for_storage(state["flag"])
        vars(self).update(state)


def test_a_stall_at_start_up(flag):
    loader = DataLoader(
        SlowToArrive(flag),
        8,
        num_workers=1,
        multiprocessing_context="forkserver",
        stall_warning=SOON,
    )
    batches, report = first_report(loader, flag)
    assert values(batches) == list(range(16))
    assert_mentions(report, "worker 0", "start")


def test_reports_repeat_at_growing_intervals(flag):
    moments = []

    def note(_):
        moments.append(time.monotonic())
        if len(moments) == 4:
            flag.set()

    with stoker_warnings(then=note):
        list(DataLoader(faulty(flag.wait, at=[0], size=1), num_workers=1, stall_warning=0.2))
    assert moments[3] - moments[2] > 1.5 * (moments[1] - moments[0])


@linux_only
def test_a_stopped_worker_is_reported_and_not_replaced(flag):
    iterator = iter(loader := DataLoader(Computed(size=40), num_workers=2, stall_warning=SOON))
    first = next(iterator)
    worker = psutil.Process(worker_pids(iterator)[0])
    worker.suspend()
    with stoker_warnings(then=lambda _: worker.resume()) as texts:
        assert values([first, *iterator]) == list(range(40))
    assert_mentions(texts[0], r"worker 0\b")
    assert loader.stats().restarts == 0


@pytest.mark.parametrize("workers", [0, 2])
def test_a_slow_training_step_is_no_stall(workers):
    iterator = iter(
        DataLoader(Computed(), 2, num_workers=workers, stall_warning=SOON, timeout=workers / 2)
    )
    first = next(iterator)
    time.sleep(1.2)  # the step
    assert values([first, *iterator]) == list(range(16))


@pytest.mark.quick_start
@pytest.mark.parametrize("workers", [0, 1])
def test_a_long_batch_that_makes_progress_is_no_stall(workers):
    dataset = faulty(lambda: time.sleep(0.03), at=range(40), size=40)
    loader = DataLoader(dataset, 40, num_workers=workers, stall_warning=SOON)
    assert values(loader) == list(range(40))


LONGER_THAN_A_PROOF = 5.5


def wait_for_a_timer():
    done = threading.Event()
    threading.Timer(LONGER_THAN_A_PROOF, done.set).start()
    done.wait()


def wait_for_an_alarm():
    lock = threading.Lock()
    lock.acquire()
    signal.signal(signal.SIGALRM, lambda *_: lock.release())
    signal.setitimer(signal.ITIMER_REAL, LONGER_THAN_A_PROOF)
    lock.acquire()


def wait_with_a_time_limit():
    threading.Event().wait(LONGER_THAN_A_PROOF)


@linux_only
def test_slow_samples_that_look_like_deadlocks_are_left_to_finish(journal):
    shared = multiprocessing.get_context("fork").Semaphore(0)
    waits = [wait_for_an_alarm, wait_for_a_timer, wait_with_a_time_limit, shared.acquire]

    def load(index):
        journal.add(index)
        waits[index]()
        return index

    iterator = iter(DataLoader(Computed(load, 4), num_workers=4))
    threading.Timer(LONGER_THAN_A_PROOF, lambda: shared.release()).start()
    assert values(iterator) == [0, 1, 2, 3]
    assert sorted(journal.entries()) == [0, 1, 2, 3]


def read_from_nobody():
    os.read(os.pipe()[0], 1)


def spin_in_native_code():
    sum(range(10**15))


@pytest.mark.quick_start
@pytest.mark.usefixtures("route")
@pytest.mark.parametrize("stuck", [read_from_nobody, spin_in_native_code])
def test_timeout_raises_with_the_sample_and_line(stuck):
    with DataLoader(faulty(stuck), 8, num_workers=2, timeout=1) as loader:
        iterator = iter(loader)
        pids = worker_pids(iterator)
        with pytest.raises(RuntimeError, match="DataLoader timed out after 1 seconds") as caught:
            list(iterator)
    assert_mentions(caught.value, BAD, last_line_of(stuck))
    assert all_exit(pids)


@pytest.mark.quick_start
def test_timeout_covers_worker_init():
    loader = DataLoader(
        Computed(), num_workers=1, timeout=SOON, worker_init_fn=lambda _: block_forever()
    )
    with pytest.raises(RuntimeError, match="timed out") as caught:
        list(loader)
    assert_mentions(caught.value, "worker_init_fn", last_line_of(block_forever))


@pytest.mark.quick_start
def test_timeout_bounds_each_wait_and_not_the_age_of_a_batch():
    dataset = faulty(lambda: time.sleep(0.2), at=range(8), size=8)
    assert values(DataLoader(dataset, num_workers=1, prefetch_factor=8, timeout=1)) == [*range(8)]


@pytest.mark.quick_start
def test_under_skip_a_long_batch_that_makes_progress_does_not_time_out_between_samples():
    def collate(samples):
        time.sleep(0.4)
        return samples

    dataset = faulty(lambda: time.sleep(0.15), at=range(8), size=8)
    loader = DataLoader(dataset, 8, num_workers=1, collate_fn=collate, timeout=1, on_error="skip")
    assert list(loader) == [[*range(8)]]


@pytest.mark.quick_start
def test_under_skip_a_stuck_collate_fn_still_times_out():
    options = {"collate_fn": lambda _: block_forever(), "timeout": SOON, "on_error": "skip"}
    with pytest.raises(RuntimeError, match="timed out"):
        list(DataLoader(Computed(), num_workers=1, **options))
