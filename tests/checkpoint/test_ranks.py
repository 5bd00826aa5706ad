"""stoker's samplers over several ranks, and checkpoints that move between ranks."""

import itertools
import json
import sys
import tracemalloc

import numpy as np
import pytest
import torch
from torch.utils import data

import stoker
from stoker.readers.reader import Reader
from stoker.readers.sampler import Layout
from tests.support import resuming
from tests.support.processes import run_script
from tests.support.resuming import as_lists, stored


@pytest.mark.parametrize("length", [0, 2, 12, 23])
@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("drop_last", [False, True])
def test_the_order_is_torchs_without_set_epoch(length, shuffle, drop_last):
    for rank in range(3):
        arguments = range(length), 3, rank, shuffle, 7, drop_last
        ours, theirs = stoker.DistributedSampler(*arguments), data.DistributedSampler(*arguments)
        assert (len(ours), ours.total_size) == (len(theirs), theirs.total_size)
        for epoch in range(3):
            theirs.set_epoch(epoch)
            assert list(ours) == list(theirs)
        ours.set_epoch(2)
        assert list(ours) == list(theirs)


@pytest.mark.parametrize("workers", [0, 2])
def test_each_epoch_of_a_loader_is_the_next(workers):
    sampler = stoker.DistributedSampler(range(12))
    loader = stoker.DataLoader(range(12), 12, sampler=sampler, num_workers=workers)
    for epoch in range(3):
        expected = torch.randperm(12, generator=torch.Generator().manual_seed(epoch))
        assert torch.equal(*loader, expected)


def test_exact_gives_each_sample_once():
    samplers = [stoker.DistributedSampler(range(23), 3, rank, exact=True) for rank in range(3)]
    assert list(map(len, samplers)) == [8, 8, 7]
    assert sorted(itertools.chain(*samplers)) == list(range(23))


def test_a_billion_indices_take_no_memory():
    tracemalloc.start()
    try:
        sampler = stoker.DistributedSampler(range(10**9), 8, 3)
        head = list(itertools.islice(sampler, 5000))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 2**21
    assert len(set(head)) == 5000
    assert max(head) > 9e8 and min(head) < 1e8
    sampler.load_state_dict({**sampler.state_dict(), "position": len(sampler) - 2})
    assert len(list(sampler)) == 2


def test_ranks_come_from_the_launcher_when_they_are_needed(monkeypatch):
    sampler = stoker.DistributedSampler(range(6), shuffle=False)
    assert list(sampler) == list(range(6))
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert list(sampler) == [1, 3, 5]


def test_bad_arguments():
    for options, message in [
        ({"num_replicas": 2, "rank": 2}, "Invalid rank 2"),
        ({"num_replicas": 0}, "num_replicas must be at least 1"),
        ({"exact": True, "drop_last": True}, "Choose"),
        ({"num_replicas": 2}, "needs a rank"),
    ]:
        with pytest.raises(ValueError, match=message):
            list(stoker.DistributedSampler(range(4), **options))


class Blocks(Reader):
    def __len__(self):
        return 102

    def __getitem__(self, index):
        return int(index)

    def _layout(self):
        return Layout(np.arange(0, 103, 6), 3)


def loaders(kind, ranks, batch_size=4, length=102):
    def sampler(rank):
        if kind == "reader":
            return Blocks().sampler(num_replicas=ranks, rank=rank)
        if kind == "torch":
            return data.DistributedSampler(range(length), ranks, rank)
        return stoker.DistributedSampler(range(length), ranks, rank, exact=kind == "exact")

    return [
        stoker.DataLoader(Blocks(), batch_size, sampler=sampler(rank), collate_fn=as_lists)
        for rank in range(ranks)
    ]


@pytest.mark.parametrize("kind", ["distributed", "exact", "reader"])
@pytest.mark.parametrize("stages", [[(2, 4, 3), (3, 4, 2)], [(3, 4, 1), (2, 5, 0), (4, 2, 11)]])
@pytest.mark.parametrize("last", [(1, 4), (3, 4), (2, 3)])
def test_the_number_of_ranks_may_change(kind, stages, last):
    seen, state = [], None
    for ranks, batch_size, batches in [*stages, (*last, None)]:
        group = loaders(kind, ranks, batch_size)
        for loader in group if state else ():
            loader.load_state_dict(state)
        made = [list(itertools.islice(loader, batches)) for loader in group]
        assert kind == "exact" or len(set(map(len, made))) == 1
        seen += [index for batches in made for batch in batches for index in batch]
        state = stored(group[0].state_dict())
    if len(seen) != 102:  # only ranks that would have had no sample for a batch get a repeat
        assert len(seen) < 102 + last[0] and len(made[0]) == 1
    assert set(seen) == set(range(102))
    for resumed, fresh in zip(group, loaders(kind, *last), strict=True):
        fresh.sampler.set_epoch(1)
        assert list(resumed) == list(fresh)


@pytest.mark.parametrize("kind", ["distributed", "reader", "torch"])
def test_rank_zeros_state_serves_every_rank(kind):
    group = loaders(kind, 2)
    for loader in group:
        loader.sampler.set_epoch(5)
    iterators = list(map(iter, group))
    for iterator in iterators * 3:
        next(iterator)
    other = loaders(kind, 2)[1]
    other.load_state_dict(group[0].state_dict())
    assert list(other) == list(iterators[1])


def test_torchs_sampler_cannot_change_its_ranks_within_an_epoch():
    loader = loaders("torch", 2)[0]
    next(iter(loader))
    with pytest.raises(ValueError, match=r"ranks of 2.*With stoker.DistributedSampler"):
        loaders("torch", 3)[0].load_state_dict(loader.state_dict())


def as_rank(monkeypatch, rank):
    monkeypatch.setenv("RANK", str(rank))
    monkeypatch.setenv("WORLD_SIZE", "2")


def test_ranks_that_were_seeded_apart_stay_apart(monkeypatch):
    def make(rank):
        as_rank(monkeypatch, rank)
        torch.manual_seed(rank)
        return stoker.DataLoader(range(40), 4, shuffle=True, collate_fn=as_lists)

    iterator = iter(first := make(0))
    next(iterator)
    state, second = first.state_dict(), make(1)
    second.load_state_dict(state)
    assert torch.initial_seed() == 1
    assert list(second) != list(iterator)


def test_another_ranks_stream_state_is_not_used(monkeypatch):
    as_rank(monkeypatch, 0)
    first = stoker.DataLoader(resuming.StartsWhereTold(), 4, collate_fn=as_lists)
    next(iter(first))
    state, dataset = first.state_dict(), resuming.StartsWhereTold()
    dataset.load_state_dict = pytest.fail
    as_rank(monkeypatch, 1)
    second = stoker.DataLoader(dataset, 4, collate_fn=as_lists)
    with pytest.warns(stoker.StokerWarning, match=r"\[rank 1\] This state is rank 0's"):
        second.load_state_dict(state)
    assert [sample[0] for batch in second for sample in batch] == list(range(4, 23))


class Patchy(data.IterableDataset):
    def __init__(self, length, bad):
        self.length, self.bad = length, bad

    def __iter__(self):
        return map(self.read, range(self.length))

    def read(self, record):
        if record in self.bad:
            raise OSError("unreadable")
        return record


@pytest.mark.filterwarnings("ignore:.*Sample . was")
@pytest.mark.parametrize("on_error", ["skip", "replace"])
@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("bad", [{1}, {8}, {0, 1, 2, 3}, {2, 4, 5, 6, 7, 8}])
def test_a_streams_errors_cost_a_rank_no_batch(on_error, drop_last, bad, monkeypatch):
    as_rank(monkeypatch, 1)
    loader = stoker.DataLoader(Patchy(9, bad), 4, drop_last=drop_last, on_error=on_error)
    assert len(list(loader)) == (2 if drop_last else 3)


JOB = """
    import json, os, sys, warnings
    import torch, torch.distributed as dist
    import stoker

    class Patchy(torch.utils.data.Dataset):
        def __len__(self):
            return 61

        def __getitem__(self, index):
            if index >= 100:
                raise OSError("unreadable")
            return index

    dist.init_process_group("gloo")
    rank, report = dist.get_rank(), {}

    def steps(loader, most=None):
        seen = []
        for batch in loader:
            dist.all_reduce(torch.ones(1))  # hangs if a rank has fewer batches
            seen += batch.tolist()
            if most and len(seen) >= most:
                break
        return seen

    sampler = stoker.DistributedSampler(Patchy())
    loader = stoker.DataLoader(Patchy(), 4, sampler=sampler, num_workers=1, schedule="sample")
    if os.path.exists("state.pt"):
        loader.load_state_dict(torch.load("state.pt", weights_only=True))
        report["seen"], report["next"] = steps(loader), steps(loader)
    else:
        report["seen"] = steps(loader, 12)
        dist.barrier()
        if rank == 0:
            torch.save(loader.state_dict(), "state.pt")

    keys = [index + 100 * (rank == 1 and index > 3) for index in range(12)]
    with warnings.catch_warnings(record=True) as caught:
        steps(stoker.DataLoader(Patchy(), 4, sampler=keys, num_workers=1, on_error="skip"))
    report["warnings"] = [str(warning.message) for warning in caught]
    try:
        list(stoker.DataLoader(Patchy(), 4, sampler=keys, num_workers=1))
    except OSError as error:
        report["error"] = str(error)
    with open(f"{dist.get_world_size()}-{rank}.json", "w") as file:
        json.dump(report, file)
    dist.barrier()
    dist.destroy_process_group()
"""


def test_a_job_of_two_ranks_resumes_on_three(tmp_path):
    reports = {}
    for ranks in (2, 3):
        torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
        torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
        run_script(
            tmp_path, JOB, prefix=[*torchrun, "--no-python"], env={"GLOO_SOCKET_IFNAME": "lo"}
        )
        files = (tmp_path / f"{ranks}-{rank}.json" for rank in range(ranks))
        reports[ranks] = [json.loads(file.read_text()) for file in files]
    seen = [index for report in reports[2] + reports[3] for index in report["seen"]]
    assert sorted(seen) == list(range(61))
    assert {index for report in reports[3] for index in report["next"]} == set(range(61))
    for report in (reports[2][1], reports[3][1]):
        assert [text[:30] for text in report["warnings"]] == ["[rank 1] Sample 104 was skippe"]
        assert report["error"].startswith("[rank 1] Caught OSError")
