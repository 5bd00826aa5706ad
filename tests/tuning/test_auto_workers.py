"""num_workers="auto": the count follows the work, and the results do not."""

import copy
import inspect
import itertools
import os
import pickle
import time

import pytest
import torch
from torch.utils.data import TensorDataset, get_worker_info

from stoker import DataLoader
from stoker.scheduling.worker_autotuner import WorkerAutotuner
from stoker.system import cgroups, cores, memory
from tests.support.compare import assert_same, record_run, values
from tests.support.datasets import Augmented, Computed, Stream, image, with_draws, worker_id
from tests.support.events import eventually
from tests.support.leaks import children
from tests.support.messages import assert_mentions, warns_once
from tests.support.processes import die, linux_only
from tests.support.schedules import run_by_sample, split_into

pytestmark = pytest.mark.usefixtures("one_torch_thread")

ENDLESS = 10**6


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """Sixteen cores, and the folder of a control group that sets no limit yet."""
    monkeypatch.setattr(os, "cpu_count", lambda: 16)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)), raising=False)
    monkeypatch.setattr(cgroups, "folders", lambda _: [tmp_path])
    for name in ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "SLURM_NTASKS_PER_NODE"):
        monkeypatch.delenv(name, raising=False)
    return tmp_path


@pytest.fixture
def two_cores(monkeypatch):
    monkeypatch.setattr(cores, "available", lambda: 2)


@pytest.fixture
def erratic(monkeypatch, two_cores):
    """A tuner that changes its mind whenever it is asked."""
    counts = itertools.cycle([4, 1, 3, 2, 1])
    monkeypatch.setattr(WorkerAutotuner, "round_is_over", True)
    monkeypatch.setattr(WorkerAutotuner, "decide", lambda self, *_rest: next(counts))


def starting_count():
    return DataLoader(Computed(), num_workers="auto").num_workers


def test_it_starts_from_the_affinity(machine, monkeypatch):
    assert starting_count() == 16
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 5, 9})
    assert starting_count() == 3


@pytest.mark.parametrize(
    ("files", "count"),
    [
        ({"cpu.max": "400000 100000\n"}, 4),
        ({"cpu.max": "10000 100000\n"}, 1),
        ({"cpu.max": "max 100000\n"}, 16),
        ({"cpu.cfs_quota_us": "300000\n", "cpu.cfs_period_us": "100000\n"}, 3),
        ({"cpu.cfs_quota_us": "-1\n", "cpu.cfs_period_us": "100000\n"}, 16),
    ],
)
def test_it_starts_from_the_quota(files, count, machine):
    for name, text in files.items():
        (machine / name).write_text(text)
    assert starting_count() == count


@pytest.mark.parametrize(("ranks", "count"), [("4", 4), ("64", 1), ("0", 16), ("2(x3)", 16)])
def test_ranks_on_one_host_share_its_cores(ranks, count, machine, monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", ranks)
    assert starting_count() == count


@pytest.mark.parametrize(
    ("master", "gpus", "count"), [("127.0.0.1", 0, 2), ("node-1", 4, 4), ("node-1", 0, 2)]
)
def test_lightnings_ranks_share_the_cores_too(master, gpus, count, machine, monkeypatch):
    built_before_launch = DataLoader(Computed(), num_workers="auto")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    for name, value in {"LOCAL_RANK": "0", "WORLD_SIZE": "8", "MASTER_ADDR": master}.items():
        monkeypatch.setenv(name, value)
    built_before_launch.state_dict()
    assert starting_count() == built_before_launch.num_workers == count


def rebuilt(loader):
    """As Lightning does it: from the attributes that are named like the arguments."""
    names = set(inspect.signature(DataLoader).parameters) - {"shuffle", "batch_sampler"}
    return DataLoader(**{name: getattr(loader, name) for name in names})


@pytest.mark.usefixtures("two_cores")
@pytest.mark.parametrize(
    "rebuild", [rebuilt, copy.deepcopy, lambda loader: pickle.loads(pickle.dumps(loader))]
)
def test_it_passes_for_an_int_and_survives_a_rebuild(rebuild):
    dataset = Computed(with_draws)
    loader = rebuild(DataLoader(dataset, 4, num_workers="auto"))
    assert isinstance(loader.num_workers, int)
    assert loader.num_workers == 2 and f"{loader.num_workers}" == "2"
    assert_same(record_run(loader, [None]), run_by_sample(dataset, 0, batch_size=4))


def test_another_word_is_refused():
    with pytest.raises(TypeError) as caught:
        DataLoader(Computed(), num_workers="max")
    assert_mentions(caught.value, "num_workers", '"auto"', "'max'")


@pytest.mark.usefixtures("erratic")
@pytest.mark.parametrize(("kind", "schedule"), [(Stream, None), (Computed, "batch")])
def test_where_results_depend_on_the_count_it_is_fixed_and_shown(kind, schedule):
    dataset = kind(lambda index: (with_draws(index), get_worker_info().num_workers), 40)
    loader = DataLoader(dataset, 4, num_workers="auto", schedule=schedule)
    got = record_run(loader)
    assert loader.stats().workers == 2
    assert_same(got, record_run(torch.utils.data.DataLoader(dataset, 4, num_workers=2)))


def test_a_tensor_dataset_gives_the_same_batches():
    dataset, options = TensorDataset(torch.arange(40)), {"batch_size": 8, "shuffle": True}
    got = record_run(DataLoader(dataset, num_workers="auto", **options))
    assert_same(got, run_by_sample(dataset, 2, (None, None), **options))


@pytest.mark.usefixtures("erratic")
@pytest.mark.parametrize(("persistent", "portable"), [(True, ""), (False, "1")])
def test_workers_that_come_go_and_die_never_change_results(
    persistent, portable, flag, journal, monkeypatch
):
    def load(index):
        if index == 30 and flag.claim():
            die()
        return image(index)

    monkeypatch.setenv("STOKER_PORTABLE", portable)
    split_into(3, monkeypatch)
    dataset, epochs = Augmented(load, 48), (None, 3)
    options = {"persistent_workers": persistent, "worker_init_fn": journal.add}
    with warns_once("SIGKILL"), DataLoader(dataset, 8, num_workers="auto", **options) as loader:
        got = record_run(loader, epochs)
    assert max(journal.entries()) >= 2
    assert_same(got, run_by_sample(dataset, 0, epochs, batch_size=8))


def waiting(index):
    time.sleep(0.01)
    return index, worker_id()


def run_until(loader, condition):
    """The batches up to the first after which `condition(batches)` holds."""
    batches, deadline = [], time.monotonic() + 10
    for batch in loader:
        batches.append(batch)
        if condition(batches):
            return batches
        assert time.monotonic() < deadline, f"not with {loader.stats().workers} workers"
    raise AssertionError("the epoch ended")


@pytest.mark.quick_start
@pytest.mark.usefixtures("two_cores")
def test_it_grows_for_samples_that_wait_and_remembers_that():
    loader = DataLoader(Computed(waiting, ENDLESS), 8, num_workers="auto")
    batches = run_until(loader, lambda _: loader.stats().workers > 2)
    assert values(batch[0] for batch in batches) == list(range(8 * len(batches)))
    grown = loader.stats().workers
    assert len(iter(loader)._workers) == grown


@pytest.mark.quick_start
@pytest.mark.usefixtures("two_cores")
def test_added_workers_get_work_even_if_batches_cannot_be_split(monkeypatch):
    monkeypatch.setattr(WorkerAutotuner, "round_is_over", True)
    monkeypatch.setattr(WorkerAutotuner, "decide", lambda self, *_rest: 6)
    loader = DataLoader(Computed(waiting, ENDLESS), 1, num_workers="auto")
    batches = run_until(loader, lambda batches: len({*values(b[1] for b in batches)}) == 6)
    assert values(batch[0] for batch in batches) == list(range(len(batches)))


@linux_only
@pytest.mark.usefixtures("two_cores")
def test_workers_are_given_back_when_the_loop_is_not_waiting():
    def step(_):
        time.sleep(0.05)
        return loader.stats().workers == 1 and eventually(lambda: len(children() - before) == 1)

    before = children()
    loader = DataLoader(Computed(int, ENDLESS), 4, num_workers="auto")
    batches = run_until(loader, step)
    assert values(batches) == list(range(4 * len(batches)))


@pytest.mark.quick_start
@pytest.mark.usefixtures("two_cores")
def test_it_does_not_grow_without_free_memory(monkeypatch):
    counts, decide = [], WorkerAutotuner.decide

    def watched(tuner, room, *_idle):
        counts.append(decide(tuner, room))
        return counts[-1]

    monkeypatch.setattr(WorkerAutotuner, "decide", watched)
    monkeypatch.setattr(memory, "available", lambda: 2**20)
    run_until(DataLoader(Computed(waiting, ENDLESS), 8, num_workers="auto"), lambda _: counts[1:])
    assert max(counts) <= 2
