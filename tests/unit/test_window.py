import itertools

import pytest

from stoker.scheduling.window import Window


def filled(workers, size, in_order=True):
    window = Window(workers, size, in_order=in_order)
    return window, [window.assign(batch) for batch in range(size)]


def test_workers_take_turns():
    window, workers = filled(3, 6)
    assert workers == [0, 1, 2, 0, 1, 2]
    assert len(window) == 6 and not window.has_next and window.take() is None


@pytest.mark.parametrize("in_order", [True, False])
def test_every_order_of_arrival(in_order):
    for arrivals in itertools.permutations(range(4)):
        (window, _), delivered = filled(2, 4, in_order), []
        for batch in arrivals:
            window.finish(batch)
            while window.has_next:
                delivered.append(window.take())
        assert delivered == (sorted(arrivals) if in_order else list(arrivals))
        assert not window


@pytest.mark.parametrize(("in_order", "worker"), [(True, 0), (False, 1)])
def test_a_worker_that_holds_its_share_is_passed_only_out_of_order(in_order, worker):
    window, _ = filled(2, 4, in_order)
    window.finish(1)
    window.take()
    assert window.assign(4) == worker


def test_a_retired_worker_loses_only_what_it_has_not_finished():
    window, _ = filled(2, 6)
    window.finish(0)
    assert window.retire(0) == [2, 4]
    assert [window.assign(6), window.assign(7)] == [1, 1]
    assert window.take() == 0
    assert window.has_workers
    assert window.retire(1) == [1, 3, 5, 6, 7]
    assert not window.has_workers and not window
