"""One store for a job's workers, restarts, loaders and ranks, and the ways to ask for it."""

import json
import os
import signal
import sys

import numpy as np
import pytest
import torch

import stoker
from stoker.cache import host
from stoker.cache.store import Store
from stoker.cli import arguments
from tests.support.compare import assert_same, record_run
from tests.support.messages import warns_once
from tests.support.processes import die, isolated, linux_only, run_script, training_process

COUNT = 12


class Volumes(torch.utils.data.Dataset):
    def __init__(self, journal):
        self.journal = journal

    def __len__(self):
        return COUNT

    @stoker.cached
    def load(self, index):
        self.journal.add(index)
        return np.full((40, 40, 40), index, np.float32)

    def __getitem__(self, index):
        volume = self.load(index)
        volume += torch.rand(()).item()
        return volume[:2, :2, :2].copy()


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_workers_epochs_and_loaders_share_one_store(journal, method, route, quick_spawn):
    options = {"batch_size": 3, "shuffle": True, "num_workers": 2}
    loader = stoker.DataLoader(
        Volumes(journal), multiprocessing_context=method, cache="16M", **options
    )
    with loader:
        run = record_run(loader)
    with stoker.DataLoader(Volumes(journal), 3, threads=2, cache=1 << 20) as other:
        list(other)
    assert sorted(journal.entries()) == list(range(COUNT))
    assert (loader.stats().cache_hits, other.stats().cache_hits) == (COUNT, COUNT)
    assert_same(run, record_run(torch.utils.data.DataLoader(Volumes(journal), **options)))


@linux_only
def test_a_worker_that_is_killed_while_writing_is_replaced(journal, flag, monkeypatch):
    def write_and_die(self, offset, data):
        if len(data) > 200_000 and len(journal.entries()) > 4 and flag.claim():
            write(self, offset, data[:100_000])
            die()
        return write(self, offset, data)

    write = Store._write_some
    monkeypatch.setattr(Store, "_write_some", write_and_die)
    options = {"batch_size": 3, "shuffle": True, "num_workers": 1}
    with (
        stoker.DataLoader(Volumes(journal), cache="16M", **options) as loader,
        warns_once("SIGKILL"),
    ):
        run = record_run(loader)
    assert len(journal.entries()) == COUNT + 1
    assert_same(run, record_run(torch.utils.data.DataLoader(Volumes(journal), **options)))


@pytest.mark.parametrize("cache", ["16M", None])
def test_a_resume_is_exact_with_an_empty_cache_or_none(journal, cache):
    def make(cache):
        return stoker.DataLoader(Volumes(journal), 3, shuffle=True, num_workers=2, cache=cache)

    with make("16M") as loader:
        list(loader)
        batches = iter(loader)
        next(batches)
        state = loader.state_dict()
        expected = [*batches, *loader]
    host.forget()
    with make(cache) as loader:
        loader.load_state_dict(state)
        assert_same([*loader, *loader], expected)


JOB = """
    import json, os, numpy, torch, torch.distributed as dist, stoker

    class Volumes(torch.utils.data.Dataset):
        def __init__(self):
            self.names = {f"name {number}" for number in range(9)}

        def __len__(self):
            return 12

        @stoker.cached
        def __getitem__(self, index):
            with open("calls", "a") as file:
                file.write("x")
            return numpy.full(100_000, index + len(self.names))

    dist.init_process_group("gloo")
    dataset = Volumes()
    sampler = torch.utils.data.DistributedSampler(dataset)
    loader = torch.utils.data.DataLoader(dataset, 2, sampler=sampler, num_workers=1)
    for epoch in range(3):
        sampler.set_epoch(epoch)
        assert [n - 9 for batch in loader for n in batch[:, -1].tolist()] == list(sampler)
        dist.barrier()
    with open(f"{dist.get_rank()}.json", "w") as file:
        json.dump(loader.stats().to_dict(), file)
    dist.destroy_process_group()
"""


@linux_only
def test_the_ranks_of_torchrun_share_one_copy(tmp_path):
    torchrun = [sys.executable, "-m", "stoker", "run", "--cache", "64M"]
    torchrun += ["-m", "torch.distributed.run", "--nproc-per-node=2"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    prefix = [*torchrun, "--no-python"]
    _, stderr = run_script(tmp_path, JOB, prefix=prefix, env={"GLOO_SOCKET_IFNAME": "lo"})
    assert "StokerWarning" not in stderr
    assert (tmp_path / "calls").read_text() == "x" * 12
    for rank in range(2):
        stats = json.loads((tmp_path / f"{rank}.json").read_text())
        assert stats["cache_hits"] == 12
        assert 12 * 800_000 < stats["cache_bytes"] < 12.1 * 800_000


def _rank(port, journal, release=None):
    os.environ.update(WORLD_SIZE="2", MASTER_PORT=port, LOCAL_WORLD_SIZE="2")
    loader = stoker.DataLoader(Volumes(journal), 3, cache="16M")
    list(loader)
    if release is not None:
        journal.add("loaded")
        release.wait()
    return loader.stats().cache_hits


@linux_only
def test_other_jobs_do_not_share_it_and_it_ends_with_a_killed_job(journal, flag):
    port = f"{os.getpid()}"
    with training_process(_rank, port, journal, flag) as (pid, _):
        journal.wait_for(COUNT + 1)
        assert isolated(_rank, port, journal) == COUNT
        assert isolated(_rank, f"{port}0", journal) == 0
        os.kill(pid, signal.SIGKILL)
    assert isolated(_rank, port, journal) == 0


def test_ranks_that_cannot_share_divide_the_size(journal, monkeypatch):
    for name, value in {"STOKER_PORTABLE": "1", "WORLD_SIZE": "8", "LOCAL_WORLD_SIZE": "4"}.items():
        monkeypatch.setenv(name, value)
    loader = stoker.DataLoader(Volumes(journal), 3, cache="16M")
    with warns_once("1/4 of the size"):
        list(loader)
    assert loader.stats().cache_size == 4 << 20


@pytest.mark.parametrize(
    ("given", "size"),
    [("8G", 8 << 30), ("1.5 GiB", 3 << 29), ("512mb", 512 << 20), (1e9, 10**9), ("4096", 4096)],
)
def test_the_forms_of_a_size(given, size):
    assert stoker.DataLoader([1], cache=given).cache == size
    flags = arguments.parse(["run", "--cache", str(given), "train.py"])
    assert arguments.loader_defaults(flags) == {"cache": size}


@pytest.mark.parametrize(
    "value",
    [True, False, 0, -1, "", "lots", "8X", "-1G", "0G", float("nan"), float("inf"), [8], b"8G"],
)
def test_a_bad_size_shows_the_forms(value):
    with pytest.raises(ValueError, match=r'cache must be None, .* "8G"'):
        stoker.DataLoader([1], cache=value)


def test_a_size_that_lacks_its_unit_is_pointed_out(journal):
    loader = stoker.DataLoader(Volumes(journal), 3, cache=8)
    with warns_once("8 bytes", '"8G"'):
        list(loader)
    assert loader.stats().cache_bytes == 0 < COUNT * 256_000 < loader.stats().cache_needed
