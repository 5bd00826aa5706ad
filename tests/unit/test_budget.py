import itertools
import random

import pytest

from stoker.scheduling.budget import Budget


def admit_all(budget, first=0):
    numbers = range(first, first + 100)
    return list(itertools.takewhile(lambda n: budget.admit(n) is not None, numbers))


def test_a_whole_window_starts_before_any_size_is_known():
    budget = Budget(1000, 4)
    allowances = [budget.admit(batch) for batch in range(4)]
    assert None not in allowances and sum(allowances) <= 1000


def test_only_as_many_start_as_fit_and_a_delivery_makes_room():
    budget = Budget(1000, 8)
    budget.admit(0)
    budget.settle(0, 300)
    assert admit_all(budget, 1) == [1, 2]
    budget.release(0)
    assert admit_all(budget, 3) == [3]


def test_the_oldest_batch_is_never_refused():
    budget = Budget(1000, 2)
    budget.admit(0), budget.admit(1)
    assert not budget.extend(1, 5000)
    assert budget.extend(0, 5000)
    budget.settle(0, 5000)
    budget.release(0)
    assert budget.extend(1, 5000)
    budget.release(1)
    assert admit_all(budget, 2) == [2]


def test_one_large_batch_is_forgotten_in_time():
    budget = Budget(1000, 4)
    for batch in range(100):
        budget.admit(batch)
        budget.settle(batch, 10 if batch else 900)
        budget.release(batch)
    assert len(admit_all(budget, 100)) >= 4


@pytest.mark.parametrize("size", [1, 130, 400, 999, 3000])
def test_equal_batches_all_get_through_and_overshoot_by_one_at_most(size):
    draw, budget = random.Random(size), Budget(1000, 8)
    allowances, loaded, started, delivered = {}, set(), 0, 0
    for _ in range(3000):
        if started < delivered + 8 and (allowance := budget.admit(started)) is not None:
            allowances[started], started = allowance, started + 1
        if allowances:
            batch = draw.choice(list(allowances))
            if size <= allowances[batch] or budget.extend(batch, size):
                budget.settle(batch, size)
                loaded.add(batch)
                del allowances[batch]
        assert len(loaded) * size <= 1000 + size
        if delivered in loaded and draw.random() < 0.3:
            budget.release(delivered)
            loaded.remove(delivered)
            delivered += 1
    assert delivered > 300
