"""However a run ends, it ends at once and leaves nothing. Signals stay the script's business."""

import contextlib
import gc
import multiprocessing
import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from stoker import DataLoader
from tests.support.compare import values
from tests.support.datasets import Computed, faulty, image, raiser
from tests.support.events import block_forever, eventually
from tests.support.leaks import Baseline, running
from tests.support.processes import (
    all_exit,
    isolated,
    linux_only,
    run_script,
    training_process,
    worker_pids,
)


def ignore_requests_to_stop():
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    sum(range(10**15))


def busy_after_one_batch(journal, work=block_forever):
    """For batches of 2 and two workers: each adds its pid to the journal and never returns."""
    return faulty(lambda: (journal.add(os.getpid()), work()), range(2, 16), 16, image)


@contextlib.contextmanager
def deadline(seconds):
    """Fail if the block takes this long. One second is promised; the rest is for a busy machine."""
    start = time.monotonic()
    yield
    assert time.monotonic() - start < seconds


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


@linux_only
@pytest.mark.parametrize("work", [block_forever, ignore_requests_to_stop])
@pytest.mark.parametrize("way", ["break", "close", "_shutdown_workers"])
def test_busy_workers_that_share_nothing_are_gone_at_once(way, work, journal):
    isolated(leave_busy_workers, way, work, journal)  # earlier tests leave shared memory mapped


def leave_busy_workers(way, work, journal):
    gc.disable()
    baseline = Baseline()
    loader = DataLoader(busy_after_one_batch(journal, work), 2, num_workers=2)
    iterator = iter(loader)
    next(iterator)
    journal.wait_for(2)
    with deadline(2.5):
        if way == "break":
            del iterator
        elif way == "close":
            loader.close()
        else:
            iterator._shutdown_workers()
        assert all_exit(journal.entries())
    assert eventually(lambda: not baseline.leaks(), within=2), baseline.leaks()


@pytest.mark.usefixtures("no_collector")
@pytest.mark.parametrize("origin", ["step", "sample"])
def test_workers_go_after_an_exception(origin, journal):
    dataset = faulty(raiser(ArithmeticError), at=[9] if origin == "sample" else [])
    loader = DataLoader(
        dataset, 2, num_workers=2, worker_init_fn=lambda _: journal.add(os.getpid())
    )
    with contextlib.suppress(ArithmeticError):
        for batch in loader:
            if batch[0] == 20:
                raise ArithmeticError
    assert len(journal.entries()) == 2
    assert all_exit(journal.entries())


@pytest.mark.parametrize("way", ["exhaust", "drop the iterator", "drop the loader"])
def test_idle_workers_exit_with_code_zero(way):
    loader = DataLoader(Computed(), 2, num_workers=2, persistent_workers=way == "drop the loader")
    iterator = iter(loader)
    workers = list(iterator._workers)
    next(iterator), next(iterator)  # so both have started
    assert all(worker.is_alive() for worker in workers)
    if way == "exhaust":
        list(iterator)
    else:
        del iterator
    if way == "drop the loader":
        assert all(worker.is_alive() for worker in workers)
        del loader
    for worker in workers:
        worker.join(3)
    assert [(worker.is_alive(), worker.exitcode) for worker in workers] == [(False, 0)] * 2


def test_the_context_manager_ends_persistent_workers_and_closing_twice_is_harmless():
    loader = DataLoader(Computed(), 4, num_workers=2, persistent_workers=True)
    loader.close()
    with loader as entered:
        assert entered is loader
        iterator = iter(loader)
        pids = worker_pids(iterator)
        list(iterator)
        assert all(map(running, pids))
    assert all_exit(pids)
    loader.close()
    iterator._shutdown_workers()


def test_a_closed_loader_starts_new_workers_when_used_again():
    loader = DataLoader(Computed(), 4, num_workers=2, persistent_workers=True)
    next(iter(loader))
    loader.close()
    assert values(loader) == list(range(16))


@linux_only
def test_later_workers_neither_end_nor_hold_up_earlier_ones():
    earlier = iter(DataLoader(Computed(size=64), 2, num_workers=2))
    pids = worker_pids(earlier)
    assert len(list(DataLoader(Computed(lambda _: gc.collect(), 2), num_workers=2))) == 2
    later = iter(DataLoader(Computed(), 2, num_workers=2))
    assert values(earlier) == list(range(64))
    assert all_exit(pids)
    assert values(later) == list(range(16))


def train_until_killed(journal, work):
    for _ in DataLoader(busy_after_one_batch(journal, work), 2, num_workers=2):
        block_forever()


# On the portable route a thread ends the worker, which it cannot do while the GIL is held.
@pytest.mark.parametrize(
    ("route", "work"),
    [("native", block_forever), ("native", ignore_requests_to_stop), ("portable", block_forever)],
    indirect=["route"],
)
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_busy_workers_follow_a_killed_parent(route, number, work, journal):
    with training_process(train_until_killed, journal, work) as (pid, _):
        journal.wait_for(2)
        psutil.Process(pid).send_signal(number)
        assert all_exit(journal.entries())


def stuck_after_two_batches(journal, flag):
    """For batches of 2: a worker adds its pid to the journal and hangs, unless `flag` is set."""

    def wait():
        if not flag.is_set():
            journal.add(os.getpid())
            block_forever()

    return faulty(wait, range(4, 16), 16)


def waits_for_workers(thread):
    return sys._current_frames()[thread].f_code.co_name == "wait_for"


def train_through_ctrl_c(journal, flag, persistent):
    def announce_the_wait():
        assert eventually(lambda: waits_for_workers(threading.main_thread().ident))
        journal.add("waiting")

    dataset = stuck_after_two_batches(journal, flag)
    loader = DataLoader(dataset, 2, num_workers=2, persistent_workers=persistent)
    with ThreadPoolExecutor(1) as pool, pytest.raises(KeyboardInterrupt):
        for step, _ in enumerate(loader):
            if step == 1:
                pool.submit(announce_the_wait)
    journal.add("interrupted")
    return values(loader)


@linux_only
@pytest.mark.parametrize("persistent", [False, True])
def test_ctrl_c_is_raised_at_once_and_the_loader_works_afterwards(persistent, journal, flag):
    with training_process(train_through_ctrl_c, journal, flag, persistent) as (group, result):
        journal.wait_for(3)
        flag.set()
        with deadline(2.5):
            os.killpg(group, signal.SIGINT)
            journal.wait_for(4)
        assert result() == list(range(16))


@pytest.mark.parametrize("place", ["sampler", "batch_transform"])
def test_stuck_workers_are_started_anew_after_ctrl_c_outside_the_wait(place, journal, flag):
    def interrupt_once(here):
        if here == place and not flag.is_set():
            journal.wait_for(2)
            flag.set()
            raise KeyboardInterrupt

    class Sampler:
        def __iter__(self):
            for index in range(16):
                if index == 10:
                    interrupt_once("sampler")
                yield index

    loader = DataLoader(
        stuck_after_two_batches(journal, flag),
        2,
        sampler=Sampler(),
        num_workers=2,
        persistent_workers=True,
        timeout=10,
        batch_transform=lambda batch: interrupt_once("batch_transform") or batch,
    )
    with loader:
        with pytest.raises(KeyboardInterrupt):
            list(loader)
        assert values(loader) == list(range(16))


def train_through_a_handled_signal(number, journal):
    signal.signal(number, lambda *_: journal.add(os.getpid()))
    loader = DataLoader(Computed(size=64), 2, num_workers=2)
    got = []
    for batch in loader:
        got += batch.tolist()
        if len(got) == 8:
            os.killpg(os.getpid(), number)
    return got, loader.stats().restarts, journal.entries() == [os.getpid()]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_that_the_script_handles_spares_its_workers(number, journal):
    assert isolated(train_through_a_handled_signal, number, journal) == ([*range(64)], 0, True)


def handlers_before_and_during(workers):
    def handlers():
        with open("/proc/self/status") as status:
            (mask,) = (int(line.split()[1], 16) for line in status if line.startswith("SigCgt"))
        numbers = signal.valid_signals()
        native = [int(number) for number in numbers if mask >> (number - 1) & 1]
        return native, [repr(signal.getsignal(number)) for number in numbers]

    before = handlers()
    return before, [handlers() for _ in DataLoader(Computed(size=2), num_workers=workers)]


@linux_only
@pytest.mark.parametrize("workers", [0, 2])
def test_no_signal_handler_is_taken_over(workers):
    before, during = isolated(handlers_before_and_during, workers)
    assert during == [before, before]


def test_the_interpreter_exits_quietly_with_workers_alive_and_flushes_output_once(tmp_path):
    output = run_script(
        tmp_path,
        """
        import atexit, os, signal, time
        import torch
        from stoker import DataLoader

        class Slow:
            def __len__(self):
                return 16

            def __getitem__(self, index):
                time.sleep(600 if index > 1 else 0)
                return torch.ones(100_000)

        signal.signal(signal.SIGINT, signal.default_int_handler)
        print("buffered")
        atexit.register(print, "exited")
        idle = DataLoader(range(8), num_workers=2, persistent_workers=True)
        list(idle)
        busy = iter(DataLoader(Slow(), num_workers=2))
        kept = next(busy), next(busy)
        try:
            os.killpg(os.getpid(), signal.SIGINT)
            next(busy)
        except KeyboardInterrupt:
            print("interrupted")
        late = iter(DataLoader(Slow(), num_workers=2))
        """,
    )
    assert output == ("buffered\ninterrupted\nexited\n", "")


def close_during_a_wait(source, flag):
    loader = DataLoader(Computed(lambda _: flag.set() or block_forever()), num_workers=2)
    signal.signal(signal.SIGUSR1, lambda *_: loader.close())
    iterator = iter(loader)
    pids, main = worker_pids(iterator), threading.get_ident()

    def close():
        flag.wait()
        assert eventually(lambda: waits_for_workers(main))
        loader.close() if source == "thread" else signal.pthread_kill(main, signal.SIGUSR1)

    with ThreadPoolExecutor(1) as pool, pytest.raises(RuntimeError, match="shut down"):
        pool.submit(close)
        next(iterator)
    return any(map(running, pids)), loader.stats().restarts


@pytest.mark.parametrize("source", ["thread", "signal handler"])
def test_close_while_the_loop_waits(source, flag):
    assert isolated(close_during_a_wait, source, flag) == (False, 0)


def outlast_the_usual_grace():
    time.sleep(1)


@linux_only
def test_a_worker_may_finish_the_file_that_it_is_writing(tmp_path, flag):
    def load(index):
        if index == 1:
            with (tmp_path / "cache").open("w") as file:
                flag.set()
                outlast_the_usual_grace()
                file.write("whole")
        return index

    iterator = iter(DataLoader(Computed(load, 2), num_workers=1))
    flag.wait()
    del iterator
    assert (tmp_path / "cache").read_text() == "whole"


def leave_while_a_lock_is_held(flag):
    lock = multiprocessing.Lock()

    def load(index):
        lock.acquire()
        flag.set()
        outlast_the_usual_grace()
        lock.release()

    iterator = iter(DataLoader(Computed(load, 1), num_workers=1))
    flag.wait()
    del iterator
    return lock.acquire(block=False)


@pytest.mark.usefixtures("route")
def test_a_worker_may_finish_a_sample_that_holds_a_shared_lock(flag):
    assert isolated(leave_while_a_lock_is_held, flag)


def test_a_workers_threads_may_finish_after_a_whole_epoch(flag):
    def load(index):
        threading.Thread(target=lambda: (outlast_the_usual_grace(), flag.set())).start()
        return index

    assert values(DataLoader(Computed(load, 1), num_workers=1)) == [0]
    assert flag.is_set()


@pytest.mark.parametrize("error", [KeyboardInterrupt, TimeoutError])
@pytest.mark.parametrize("schedule", ["batch", "sample"])
def test_an_interruption_just_after_a_send_spoils_no_later_epoch(schedule, error):
    def interrupt(frame, event, function):
        if event == "c_return" and function.__name__ in ("send", "sendmsg"):
            sys.setprofile(None)
            raise error

    options = {"num_workers": 2, "persistent_workers": True, "schedule": schedule}
    with DataLoader(Computed(size=32), 4, **options) as loader:
        assert values(loader) == list(range(32))
        with pytest.raises(error):
            sys.setprofile(interrupt)
            iter(loader)
        assert values(loader) == values(loader) == list(range(32))
