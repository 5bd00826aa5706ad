"""Dead and deadlocked workers are replaced, and the epoch goes on as if nothing had happened."""

import os
import threading
import time

import psutil
import pytest
import torch

from stoker import DataLoader
from tests.support.compare import assert_same, record_run, values
from tests.support.datasets import (
    BAD,
    SIZE,
    Augmented,
    Computed,
    InWorkers,
    Stream,
    draws,
    faulty,
    image,
    seed_own_generators,
)
from tests.support.events import Flag
from tests.support.messages import assert_mentions, last_line_of, stoker_warnings, warns_once
from tests.support.processes import (
    all_exit,
    die,
    linux_only,
    segfault,
    wait_until_idle,
    worker_pids,
)

IMPORTED_BY = os.getpid()
CACHE_LOCK = threading.Lock()
PROOF_DEADLINE = 8  # five seconds are promised; the rest is room for a busy machine


def once(flag, fault):
    return lambda: flag.claim() and fault()


def deadlock():
    threading.Event().wait()


@pytest.mark.usefixtures("route")
@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("index", [0, BAD, SIZE - 1])
def test_a_killed_worker_gives_the_same_batches_and_draws(index, persistent, flag):
    def run():
        dataset = Augmented(faulty(once(flag, die), at=[index]).function)
        options = {"worker_init_fn": seed_own_generators, "persistent_workers": persistent}
        return record_run(DataLoader(dataset, 8, num_workers=2, **options))

    with warns_once("SIGKILL", index, "state"):
        disturbed = run()
    assert_same(disturbed, run())


@pytest.mark.parametrize("in_order", [True, False])
@pytest.mark.parametrize(
    "death", [segfault, lambda: os._exit(0), lambda: os._exit(3)], ids=["segv", "exit 0", "exit 3"]
)
def test_any_death_is_survived(death, in_order, flag):
    loader = DataLoader(faulty(once(flag, death)), 8, num_workers=2, in_order=in_order)
    with warns_once(BAD):
        assert sorted(values(loader)) == list(range(SIZE))
    assert (loader.stats().restarts, loader.stats().errors, loader.stats().workers) == (1, [], 2)


@pytest.mark.parametrize("hook", ["worker_init_fn", "collate_fn"])
def test_a_death_in_a_hook_is_survived(hook, flag):
    def pass_on(argument):
        once(flag, die)()
        return argument

    with warns_once("SIGKILL"):
        got = list(DataLoader(Computed(), None, num_workers=2, **{hook: pass_on}))
    assert got == list(range(16))


@linux_only
def test_a_death_is_seen_while_a_child_of_the_worker_holds_its_pipes(flag, tmp_path):
    finished = Flag(tmp_path / "finished")

    def die_before_a_child():
        if os.fork() == 0:
            try:
                finished.wait()
            finally:
                os._exit(0)
        die()

    loader = DataLoader(faulty(once(flag, die_before_a_child)), 8, num_workers=2, timeout=5)
    with warns_once("SIGKILL"):
        assert values(loader) == list(range(SIZE))
    finished.set()


@pytest.mark.usefixtures("route")
@pytest.mark.parametrize(
    "load", [lambda n: bytes([n]) * 6_000_000, image], ids=["bytes", "tensors"]
)
def test_a_worker_killed_with_results_on_their_way(load):
    iterator = iter(DataLoader(Computed(load, 12), None, num_workers=2))
    got = [next(iterator)]
    wait_until_idle(worker_pids(iterator))
    with warns_once("SIGKILL"):
        psutil.Process(worker_pids(iterator)[0]).kill()
        got += iterator
    assert_same(got, [load(index) for index in range(12)])


def test_a_persistent_worker_killed_between_epochs():
    def run(kill):
        options = {"worker_init_fn": seed_own_generators, "persistent_workers": True}
        loader = DataLoader(Augmented(int), 16, num_workers=2, **options)
        torch.manual_seed(0)
        first = list(iterator := iter(loader))
        if kill:
            victim = worker_pids(iterator)[1]
            psutil.Process(victim).kill()
            assert all_exit([victim])
        return first, list(loader)

    with warns_once("SIGKILL"):
        disturbed = run(kill=True)
    assert_same(disturbed, run(kill=False))


@pytest.mark.usefixtures("route")
@pytest.mark.parametrize(
    ("death", "cause", "in_a_spawned_worker_too"),
    [(segfault, "SIGSEGV", True), (die, r"SIGKILL[\s\S]*memory|memory[\s\S]*SIGKILL", False)],
    ids=["crash", "out of memory"],
)
def test_a_sample_that_kills_each_time_raises(
    death, cause, in_a_spawned_worker_too, journal, start_method
):
    dataset = faulty(lambda: (journal.add("attempt"), death()))
    with (
        stoker_warnings(),
        pytest.raises(RuntimeError, match=r"^DataLoader worker \(pid") as caught,
    ):
        list(DataLoader(dataset, 8, num_workers=2))
    assert_mentions(caught.value, BAD, cause)
    assert len(journal.entries()) == 2 + (in_a_spawned_worker_too and start_method == "fork")


def dying_once_at(indices, directory):
    def load(index):
        if index in indices and Flag(directory / f"died at {index}").claim():
            die()
        return index

    return Computed(load, 64)


@pytest.mark.parametrize("allowed", [0, 2])
def test_one_death_more_than_max_restarts_raises(allowed, tmp_path):
    dataset = dying_once_at([5, 25, 45][: allowed + 1], tmp_path)
    loader = DataLoader(dataset, 2, num_workers=2, max_restarts=allowed)
    with (
        stoker_warnings(),
        pytest.raises(RuntimeError, match=r"^DataLoader worker \(pid") as caught,
    ):
        list(loader)
    assert_mentions(caught.value, "SIGKILL", "max_restarts")
    assert loader.stats().restarts == allowed


@pytest.mark.parametrize("persistent", [False, True])
def test_max_restarts_counts_each_epoch_anew(persistent, tmp_path):
    dataset = dying_once_at([5, 45], tmp_path)
    loader = DataLoader(dataset, 2, num_workers=2, max_restarts=2, persistent_workers=persistent)
    for _ in range(2):
        with stoker_warnings() as texts:
            assert values(loader) == list(range(64))
        assert len(texts) == 2
        for mark in tmp_path.glob("died at *"):
            mark.unlink()


def test_a_worker_that_always_dies_at_start_raises():
    loader = DataLoader(Computed(), num_workers=2, worker_init_fn=lambda _: os._exit(3))
    with stoker_warnings(), pytest.raises(RuntimeError) as caught:
        list(loader)
    assert_mentions(caught.value, "worker_init_fn")


@pytest.mark.usefixtures("route")
def test_a_stream_that_has_delivered_is_never_replayed(flag):
    stream = Stream(faulty(once(flag, die)).function, SIZE)
    got = []
    with pytest.raises(RuntimeError, match="SIGKILL"):
        for batch in DataLoader(stream, 4, num_workers=2):
            got += batch.tolist()
    assert len(got) == len(set(got)) > 0


def locked(index):
    with CACHE_LOCK:
        return index


@linux_only
def test_a_lock_held_at_the_fork():
    loader = DataLoader(InWorkers(Computed(locked)), 4, num_workers=2)
    with stoker_warnings() as texts:
        with CACHE_LOCK:
            iterator = iter(loader)
        start = time.monotonic()
        got = [next(iterator)]
        assert time.monotonic() - start < PROOF_DEADLINE
        assert values([*got, *iterator]) == list(range(16))
    assert_mentions(texts[0], "deadlock", r"test_recovery\.py")
    assert loader.stats().start_method == "fork"


@linux_only
def test_a_deadlocked_sample_is_loaded_again_with_the_same_draws(flag):
    def run():
        dataset = Augmented(faulty(once(flag, deadlock)).function)
        return record_run(DataLoader(dataset, 8, num_workers=2, worker_init_fn=seed_own_generators))

    with warns_once("deadlock", BAD, last_line_of(deadlock)):
        disturbed = run()
    assert_same(disturbed, run())


@linux_only
@pytest.mark.usefixtures("quick_spawn")
def test_a_sample_that_deadlocks_wherever_it_runs_raises():
    with stoker_warnings(), pytest.raises(RuntimeError) as caught:
        list(DataLoader(faulty(deadlock), 8, num_workers=1, max_restarts=1))
    assert_mentions(caught.value, "deadlock", BAD, last_line_of(deadlock))


@linux_only
def test_a_deadlocked_stream_raises():
    with pytest.raises(RuntimeError) as caught:
        list(DataLoader(Stream(faulty(deadlock).function, SIZE), 4, num_workers=2))
    assert_mentions(caught.value, "deadlock", last_line_of(deadlock))


def deadlocks_in_forks(index):
    if os.getpid() != IMPORTED_BY:
        deadlock()
    return index, draws()


def needs_cuda(index):
    if os.getpid() != IMPORTED_BY:
        raise RuntimeError(
            "Cannot re-initialize CUDA in forked subprocess. To use CUDA with multiprocessing, "
            "you must use the 'spawn' start method"
        )
    return index, draws()


def holds_cuda_tensors(index):
    if os.getpid() != IMPORTED_BY:
        raise RuntimeError("CUDA error: initialization error")
    return index, draws()


@linux_only
@pytest.mark.parametrize("load", [deadlocks_in_forks, needs_cuda, holds_cuda_tensors])
@pytest.mark.usefixtures("quick_spawn")
def test_forks_that_cannot_work_give_way_to_fresh_interpreters_for_good(load):
    loader = DataLoader(InWorkers(Computed(load)), 4, num_workers=2)
    with stoker_warnings():
        got = record_run(loader, [None])
    assert loader.stats().start_method in ("spawn", "forkserver")
    healthy = DataLoader(Computed(lambda index: (index, draws())), 4, num_workers=2)
    assert_same(got, record_run(healthy, [None]))
    assert_same(record_run(loader, [None]), got)
