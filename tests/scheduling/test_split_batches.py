import itertools
import math

from stoker.scheduling.policies import SplitBatches


def timed(cost):
    splitter = SplitBatches()
    for _ in range(20 if cost is not None else 0):
        splitter.worked(10, 10 * cost)
    return splitter


def samples_held(splitter, waiting):
    parts = itertools.count()
    return next(n for n in parts if not splitter.wants_more(n, n, loop_is_waiting=waiting))


def test_a_part_is_never_empty_nor_larger_than_its_batch():
    costs = [None, 0, 1e-7, 1e-4, 1e-2, 100]
    for cost, batch, workers in itertools.product(costs, [1, 2, 7, 256, 10**5], [1, 2, 5, 64]):
        assert 1 <= timed(cost).part_size(batch, workers) <= batch


def test_the_first_batch_and_slow_ones_are_shared_by_all_workers():
    for cost in (None, 0.005, 1):
        assert math.ceil(256 / timed(cost).part_size(256, 4)) >= 4


def test_slower_samples_never_make_larger_parts():
    sizes = [timed(1e-7 * 2**n).part_size(256, 4) for n in range(25)]
    assert sizes == sorted(sizes, reverse=True)
    assert (sizes[0], sizes[-1]) == (256, 1)


def test_one_worker_gets_whole_batches():
    assert timed(1).part_size(256, 1) == 256


def test_a_straggler_changes_nothing_but_a_lasting_change_does():
    splitter = timed(0.002)
    splitter.worked(10, 5)
    assert splitter.part_size(256, 4) == timed(0.002).part_size(256, 4)
    for _ in range(100):
        splitter.worked(10, 5)
    assert splitter.part_size(256, 4) == timed(0.5).part_size(256, 4)


def test_batches_stay_whole_once_sending_the_parts_costs_more_than_loading_them():
    splitter = timed(0.005)
    splitter.worked(10, 0.05, sent_bytes=1000)
    assert splitter.part_size(256, 4) < 256
    for _ in range(20):
        splitter.worked(10, 0.05, sent_bytes=10**9)
    assert splitter.part_size(256, 4) == 256


def test_an_idle_worker_always_gets_a_part():
    for cost, waiting in itertools.product([None, 1e-6, 100], [False, True]):
        assert samples_held(timed(cost), waiting) >= 1


def test_a_worker_gets_enough_to_last_through_a_step_and_little_while_the_loop_waits():
    splitter = timed(0.01)
    splitter.stepped(1)
    assert samples_held(splitter, waiting=False) >= 100
    assert samples_held(splitter, waiting=True) < 10


def test_parts_grow_as_workers_crowd_the_cores():
    sizes = []
    for cores in (64, 2):
        splitter = SplitBatches(cores)
        splitter.worked(1, 0.005)
        sizes.append(splitter.part_size(256, 32))
    assert sizes[0] < sizes[1] < 256
