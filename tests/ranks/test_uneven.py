"""uneven_ranks= in real jobs. tests/long_runs has those under torchrun, with real libraries."""

import contextlib
import io
import itertools
import os
import random
import signal
import threading
import time

import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms.join import Join
from torch.utils.data import IterableDataset

from stoker import DataLoader
from tests.ranks.job import run_job, step
from tests.support.datasets import share
from tests.support.events import Flag, eventually
from tests.support.messages import assert_mentions, stoker_warnings

pytestmark = pytest.mark.linux_only

LOCAL, WORKERS = {}, {"num_workers": 2}
PERSISTENT = {"num_workers": 2, "persistent_workers": True}
PATIENCE = 0.3


class Shard(IterableDataset):
    """Sample i of rank r is (1000 r + i, a draw). It can go on after an error."""

    def __init__(self, rank, size, bad=(), draws_at=None):
        self.numbers = range(1000 * rank, 1000 * rank + size)
        self.bad = bad
        self.draws_at = range(size) if draws_at is None else draws_at

    def __iter__(self):
        return map(self.load, share(self.numbers))

    def load(self, number):
        if number % 1000 in self.bad:
            raise OSError(f"record {number} is corrupt")
        return number, random.random() if number % 1000 in self.draws_at else 0.0


class Resumable(Shard):
    start = position = 0

    def __iter__(self):
        self.position, self.start = self.start, 0
        for number in share(self.numbers)[self.position :]:
            self.position += 1
            yield self.load(number)

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.start = state["position"]


def train(loader):
    """The numbers of one epoch, batch by batch."""
    return [step() or numbers.tolist() for numbers, _ in loader]


def even_epochs(rank, sizes, settings):
    for policy, options in itertools.product(("stop", "repeat"), settings):
        numbers, turn = Shard(rank, sizes[rank]).numbers, options.get("num_workers", 1)
        firsts = [at for at in range(len(numbers)) if at % (2 * turn) < turn]
        own = [[numbers[at], numbers[at + turn]] for at in firsts]
        length = (min if policy == "stop" else max)(sizes) // 2
        with DataLoader(Shard(rank, sizes[rank]), 2, uneven_ranks=policy, **options) as loader:
            for _ in range(2):
                assert train(loader) == list(itertools.islice(itertools.cycle(own), length))
        stats = loader.stats()
        assert stats.samples == 4 * length and not stats.dropped_more
        assert stats.samples - stats.samples_repeated + stats.samples_dropped == 2 * sizes[rank]
        assert ("dropped" in str(stats)) == (2 * length != sizes[rank])


def test_every_rank_gets_as_many_batches(tmp_path):
    run_job(tmp_path, 2, even_epochs, [20, 8], [LOCAL, WORKERS])


def stored(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def resumes(rank, policy, make_shard, options, cuts):
    def run(state=None):
        random.seed(rank if state is None else 99)
        torch.manual_seed(0 if state is None else 99)
        seen, states = [], []
        with DataLoader(make_shard(), 2, uneven_ranks=policy, **options) as loader:
            if state is not None:
                loader.load_state_dict(state)
            for epoch in range(0 if state is None else state["epoch"], 2):
                for batch in loader:
                    step()
                    seen.append((epoch, [field.tolist() for field in batch]))
                    states.append((len(seen), loader.state_dict()))
                states.append((len(seen), loader.state_dict()))
        return seen, states

    whole, states = run()
    for cut in cuts:
        delivered, state = states[cut]
        assert run(stored(state))[0] == whole[delivered:], (policy, options, cut)


def resumed_epochs(rank):
    size = (28, 12)[rank]
    with stoker_warnings() as texts:
        for policy, cuts in (("stop", [2, 3, 5, 6]), ("repeat", [3, 5, 6, 13, 14])):
            resumes(rank, policy, lambda: Shard(rank, size), LOCAL, cuts[-3:])
            resumes(rank, policy, lambda: Resumable(rank, size, draws_at=[9, 20]), LOCAL, cuts)
    assert all("fast-forwarded" in text for text in texts), texts

    # Rank 0's state serves rank 1, which is in its second pass by then.
    loader = DataLoader(Shard(rank, size), 2, uneven_ranks="repeat")
    whole = train(loader)
    for _ in itertools.islice(loader, 8):
        states = [loader.state_dict()]
    dist.broadcast_object_list(states)
    with stoker_warnings():
        loader.load_state_dict(states[0])
    assert train(loader) == whole[8:]


def test_a_resumed_run_is_the_same(tmp_path):
    run_job(tmp_path, 2, resumed_epochs)


def bad_samples(rank):
    size, bad = ((20, [1, 4, 5]), (12, [10, 11]))[rank]
    for policy, length in (("stop", 6), ("repeat", 10)):
        for on_error, options in (("skip", LOCAL), ("replace", WORKERS)):
            loader = DataLoader(
                Shard(rank, size, bad), 2, uneven_ranks=policy, on_error=on_error, **options
            )
            with stoker_warnings():
                batches = train(loader)
            assert len(batches) == length
            assert not {number % 1000 for batch in batches for number in batch} & {*bad}

    # A loop that catches an error takes no step, so that batch does not count.
    iterator = iter(DataLoader(Shard(rank, 8, [2] * rank), uneven_ranks="stop"))
    taken = 0
    with contextlib.suppress(StopIteration):
        while True:
            with contextlib.suppress(OSError):
                next(iterator)
                taken += 1
                step()
    assert taken == 7


def odd_streams(rank):
    with stoker_warnings() as texts:
        assert train(DataLoader(Shard(rank, 8 * rank), 2, uneven_ranks="stop")) == []
    assert_mentions(*texts, "rank 0 gave no batch", "fewer shards")

    if rank == 0:
        with pytest.raises(RuntimeError, match=r"nothing to repeat.*no batch at all"):
            list(DataLoader(Shard(rank, 0), uneven_ranks="repeat"))
    else:
        assert len(list(DataLoader(Shard(rank, 4), uneven_ranks="repeat"))) == 4

    loader = DataLoader(Shard(rank, 99), uneven_ranks="stop")
    if rank == 0:
        next(iter(loader))
    else:
        with pytest.raises(RuntimeError, match="rank 0 left it early"):
            list(loader)

    endless = DataLoader(Shard(rank, 3 if rank else 10**9, draws_at=()), uneven_ranks="stop")
    assert len(train(endless)) == 3 and endless.stats().dropped_more == (rank == 0)

    def refill(samples):
        return buffer.fill_(samples[0][0])

    buffer = torch.zeros(1)
    loader = DataLoader(Shard(0, 9, draws_at=()), collate_fn=refill, uneven_ranks="stop")
    assert [int(batch) for batch in loader] == list(range(9))

    loader = DataLoader(Shard(rank, 40), uneven_ranks="stop")
    for _ in range(2):  # a break on every rank
        assert len(train(itertools.islice(loader, 5))) == 5

    with pytest.raises(RuntimeError, match=r"'stop'.*'repeat'|'repeat'.*'stop'"):
        list(DataLoader(Shard(rank, 4), uneven_ranks=("stop", "repeat")[rank]))


@pytest.mark.parametrize("program", [bad_samples, odd_streams])
def test_awkward_data(program, tmp_path):
    run_job(tmp_path, 2, program)


def missing_ranks(rank, folder):
    def error_of_rank_0(other_rank, name):
        flag = Flag(folder / name)
        if rank == 1:
            return other_rank(flag)
        with stoker_warnings(), pytest.raises(RuntimeError) as caught:
            list(loader)
        flag.set()
        return str(caught.value)

    def catch_up():
        if rank == 1:
            iter(loader)
        dist.barrier()

    def freeze(flag):
        (folder / "pid").write_text(str(os.getpid()))
        os.kill(os.getpid(), signal.SIGSTOP)

    loader = DataLoader(Shard(rank, 4), uneven_ranks="stop", stall_warning=PATIENCE)
    errors = [error_of_rank_0(Flag.wait, "absent")]
    catch_up()
    errors.append(error_of_rank_0(lambda flag: dist.barrier(), "in a barrier"))
    if rank == 0:
        dist.barrier()
    catch_up()
    errors.append(error_of_rank_0(freeze, "frozen"))
    if rank == 0:
        os.kill(int((folder / "pid").read_text()), signal.SIGCONT)
    catch_up()

    late = Flag(folder / "late")
    with stoker_warnings(then=lambda texts: len(texts) == 3 and late.set()) as texts:
        if rank == 1:
            late.wait()
        assert len(list(loader)) == 4
    return errors, texts


def test_a_missing_rank_is_an_error_and_a_late_one_is_waited_for(tmp_path):
    (errors, warnings), _ = run_job(tmp_path, 2, missing_ranks, tmp_path)
    causes = "has never begun", "is in a collective", "has stopped answering"
    for error, cause in zip(errors, causes, strict=True):
        assert_mentions(error, f"Rank 1 {cause}")
    assert_mentions(warnings[0], "batch 1 from rank 1", "keeps waiting")


def hang(rank, folder, sizes, epochs, is_async):
    """The short ranks stand by until the long one has warned, and then answer its steps."""
    warned = Flag(folder / f"warned-{sizes}-{epochs}")
    loader = DataLoader(Shard(rank, sizes[rank]), stall_warning=2 * PATIENCE)
    pending = []
    with stoker_warnings(then=lambda texts: warned.set()) as texts:
        for _ in range(epochs):
            for _ in loader:
                pending.append(dist.all_reduce(torch.ones(1), async_op=True))
                if not is_async:
                    pending[-1].wait()
        if sizes[rank] < max(sizes):
            warned.wait()
            for _ in range(epochs * (max(sizes) - sizes[rank])):
                dist.all_reduce(torch.ones(1))
        for work in pending:
            work.wait()
    dist.barrier()
    return texts


def hangs(rank, folder):
    cases = ((5, 3), 1, False), ((0, 2), 1, False), ((5, 4), 3, False), ((4, 6), 1, True)
    return [hang(rank, folder, *case) for case in cases]


def test_a_rank_that_waits_for_one_that_has_ended_says_so(tmp_path):
    first, second = run_job(tmp_path, 2, hangs, tmp_path)
    assert [len(texts) for texts in (*first, *second)] == [1, 0, 1, 0, 0, 1, 0, 1]
    assert_mentions(*first[0], "rank 1 ended after 3 batches", "rank 0 went on", '"stop"')
    assert_mentions(*second[1], "rank 0 ended after 0 batches")
    assert_mentions(*first[2], "longer epochs")
    assert_mentions(*second[3], "rank 0 ended after 4 batches", "batch 6")


def steps(size, slow_at=None):
    for number, _ in enumerate(DataLoader(Shard(0, size), stall_warning=PATIENCE)):
        yield
        time.sleep(PATIENCE * (number == slow_at))


def joined_loops(rank):
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
    with stoker_warnings() as texts:
        for slow_at in (4, None):
            with Join([model]):
                for _ in steps(3 + 2 * rank, slow_at):
                    model(torch.ones(1)).sum().backward()
            time.sleep(PATIENCE)
    assert texts == []


def healthy_loops(rank):
    """A warning on the status thread would not be raised, so they are collected."""
    with stoker_warnings() as texts:
        assert sum(1 for _ in steps(3 + 2 * rank, slow_at=4)) == 3 + 2 * rank  # evaluation
        dist.barrier()
        for number, _ in enumerate(steps(6)):
            if rank == 0 and number == 4:  # validation on one rank, which the other waits for
                list(steps(2))
                time.sleep(PATIENCE)
            step()
        for _ in range(2):
            for _ in steps(3):
                step()
            time.sleep(PATIENCE * (rank == 0))  # a checkpoint
    assert texts == []
    thread = next(one for one in threading.enumerate() if one.name == "stoker-ranks")
    assert thread.is_alive()
    assert eventually(lambda: not thread._target.__self__.watches, within=3)


def test_ranks_that_go_on_say_nothing(tmp_path):
    run_job(tmp_path, 2, healthy_loops)
