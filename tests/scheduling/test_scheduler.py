"""The scheduler with its two policies, driven by simulated workers that answer in any order."""

import random

import pytest

from stoker.scheduling.policies import MAX_LOOK_AHEAD, RoundRobin, SplitBatches
from stoker.scheduling.request import BatchRequest
from stoker.scheduling.scheduler import Scheduler

SIZE = 4


class Run:
    """An epoch's loop, as `MultiProcessIter` has it."""

    def __init__(self, batches, workers=2, prefetch=2, policy=None, in_order=True, limit=1 << 40):
        self.policy = policy or RoundRobin()
        self.scheduler = Scheduler(
            self.policy,
            prefetch=prefetch,
            in_order=in_order,
            memory_limit=limit,
            max_batches=prefetch * workers,
        )
        for worker in range(workers):
            self.scheduler.add_worker(worker)
        self.scheduler.start_epoch()
        self.batches = batches
        self.pulled = 0
        self.sent = []
        self.dispatch()

    def dispatch(self, waiting=False):
        scheduler = self.scheduler
        while True:
            while scheduler.credit:
                scheduler.credit -= 1
                first = self.pulled * SIZE
                request = BatchRequest(list(range(first, first + SIZE)), first, 0, self.pulled)
                scheduler.add(request if self.pulled < self.batches else None)
                self.pulled += self.pulled < self.batches
            self.sent += scheduler.next_tasks(waiting=waiting)
            if not scheduler.credit:
                return

    def answer(self, worker, size=0):
        batch = self.scheduler.answered(worker).batch
        if isinstance(self.policy, SplitBatches):
            self.policy.heard_from(worker)
            if batch.open_tasks or batch.positions_sent < SIZE:
                return
        self.scheduler.finish(batch, size)

    def deliver(self):
        batch = self.scheduler.pop_ready()
        self.dispatch(waiting=batch is None)
        return None if batch is None else batch.request.number

    def assignments(self):
        return [(task.request.number, task.worker) for task in self.sent]


def test_batches_go_to_the_workers_in_turn_and_each_delivery_earns_one_pull():
    run = Run(batches=9, workers=3)
    assert run.assignments() == [(number, number % 3) for number in range(6)]
    run.answer(0)
    assert run.pulled == 6
    assert run.deliver() == 0
    assert (run.pulled, run.assignments()[-1]) == (7, (6, 0))


@pytest.mark.parametrize(("in_order", "first"), [(True, None), (False, 1)])
def test_a_later_batch_overtakes_only_if_order_does_not_matter(in_order, first):
    run = Run(batches=4, in_order=in_order)
    run.answer(1)
    assert run.deliver() == first


def test_a_worker_whose_stream_has_ended_gets_no_more():
    run = Run(batches=100)
    run.scheduler.end_stream(run.scheduler.answered(0).batch)
    run.answer(1)
    assert run.deliver() == 1
    assert {worker for _, worker in run.assignments()[4:]} == {1}


def test_large_batches_wait_for_memory_but_the_oldest_never_does():
    run = Run(batches=8, limit=100)
    assert run.scheduler.may_grow(0, 1000)
    assert not run.scheduler.may_grow(1, 1000)
    run.answer(0, 1000)
    assert run.deliver() == 0
    assert run.scheduler.may_grow(1, 1000)
    assert len(run.sent) == 4  # the next has been pulled, but not sent


def test_a_task_that_is_withdrawn_leaves_no_trace():
    run = Run(batches=1)
    run.scheduler.withdraw(*run.sent)
    assert not run.scheduler.is_busy
    assert not run.sent[0].batch.open_tasks


@pytest.mark.parametrize("splits", [False, True])
def test_any_order_of_answers_delivers_each_sample_once_within_the_bounds(splits):
    for seed in range(300):
        rng = random.Random(seed)
        batches, workers, prefetch = rng.randrange(12), rng.randint(1, 4), rng.randint(1, 3)
        in_order, limit = rng.random() < 0.7, rng.choice([1, 50, 1 << 40])
        run = Run(batches, workers, prefetch, SplitBatches() if splits else None, in_order, limit)
        scheduler, delivered = run.scheduler, []
        while scheduler.batches:
            busy = [worker for worker, queue in scheduler.queues.items() if queue]
            size = rng.choice([0, 10, 100])
            able = [worker for worker in busy if scheduler.may_grow(worker, size)]
            assert able or scheduler.has_ready or not busy, f"seed {seed} waits for ever"
            if able and rng.random() < 0.6:
                run.answer(rng.choice(able), size)
            elif (number := run.deliver()) is not None:
                delivered.append(number)
            else:
                assert scheduler.is_busy, f"seed {seed} waits for nothing"
            assert len(scheduler.batches) <= workers * prefetch * (MAX_LOOK_AHEAD if splits else 1)
            assert scheduler.reserved == sum(b.reserved or 0 for b in scheduler.batches.values())
        assert (delivered if in_order else sorted(delivered)) == list(range(batches)), seed
        requests = (task.request for task in run.sent)
        loaded = [each.keys[position] for each in requests for position in each.part or range(SIZE)]
        assert sorted(loaded) == list(range(batches * SIZE)), seed
        if in_order and not splits:
            assert run.assignments() == [(n, n % workers) for n in range(batches)], seed
