"""The pure decisions about uneven ranks."""

import random
from collections import UserDict

import numpy as np
import pytest
import torch

from stoker import DataLoader
from stoker.engine import nesting
from stoker.scheduling import uneven_ranks
from stoker.scheduling.uneven_ranks import StreamCount, Supply, has_batch, unmatched_steps
from tests.support.datasets import Stream


@pytest.mark.parametrize(("policy", "length"), [("stop", min), ("repeat", max)])
def test_whatever_has_been_heard_so_far_an_answer_is_right(policy, length):
    rng = random.Random(0)
    for _ in range(2000):
        lengths = [rng.randrange(6) for _ in range(rng.randint(2, 4))]
        number = rng.randint(1, 7)
        heard = [rng.randint(0, own + 1) for own in lengths]
        pairs = zip(heard, lengths, strict=True)
        partial = [Supply(policy, min(count, own), count > own) for count, own in pairs]
        final = [Supply(policy, own, True) for own in lengths]
        assert has_batch(policy, number, final) is (number <= length(lengths))
        assert has_batch(policy, number, partial) in (None, number <= length(lengths))


def test_quick_small_batches_are_loaded_furthest_ahead():
    assert uneven_ranks.look_ahead(0.001, 1000) == uneven_ranks.MAX_LOOK_AHEAD
    assert uneven_ranks.look_ahead(2.0, 1000) == uneven_ranks.look_ahead(0.001, 10**9) == 1
    assert uneven_ranks.batches_to_count(0) > uneven_ranks.MAX_LOOK_AHEAD + 1


@pytest.mark.parametrize("in_process", [False, True])
@pytest.mark.parametrize("depth", [1, 5, 16])
def test_the_look_ahead_fills_up_and_never_runs_dry(depth, in_process):
    held, left = 0, []
    for number in range(1, 100):
        held += uneven_ranks.loads_due(number, held, depth, in_process=in_process) - 1
        left.append(held)
    assert min(left) >= 1 and max(left) == depth


@pytest.mark.parametrize(
    ("own", "ended", "steps"),
    [
        (StreamCount(11, 0, 0), StreamCount(10, 0, 0), 1),
        (StreamCount(10, 0, 0), StreamCount(10, 0, 0), 0),
        (StreamCount(11, 0, 0), StreamCount(10, 0, 0, is_joined=True), 0),
        (StreamCount(1, 1, 10), StreamCount(10, 0, 0), 0),  # that rank is late for the next epoch
        (StreamCount(7, 2, 24), StreamCount(10, 2, 20), 1),  # it has run ahead, epoch by epoch
    ],
)
def test_the_steps_that_an_ended_rank_has_missed(own, ended, steps):
    assert unmatched_steps(own, ended) == steps


KEPT = {"tensor": torch.zeros(4), "array": np.zeros(4), "list": [1]}


@pytest.mark.parametrize(
    ("make", "is_unshared"),
    [
        (lambda: {"a": [torch.ones(2)] * 2, "b": (np.ones(2), "text", [1, 2], ())}, True),
        (lambda: UserDict(ids=torch.ones(2)), True),
        (lambda: 7, True),
        (lambda: KEPT, False),
        (lambda: (KEPT["list"],), False),
        (lambda: [KEPT["tensor"]], False),
        (lambda: [KEPT["tensor"][:2]], False),
        (lambda: [KEPT["array"][:2]], False),
        (lambda: torch.from_numpy(KEPT["array"]), False),
        (lambda: memoryview(KEPT["array"]), False),
    ],
)
def test_only_a_batch_that_nothing_can_overwrite_waits_for_its_turn(make, is_unshared):
    assert nesting.is_unshared([make()]) is is_unshared


def test_a_bad_value_is_refused():
    with pytest.raises(ValueError, match=r"uneven_ranks must be .*'pad'"):
        DataLoader(Stream(), uneven_ranks="pad")


@pytest.mark.parametrize("policy", ["stop", "repeat"])
def test_one_process_needs_no_group_and_several_do(policy, monkeypatch):
    loader = DataLoader(Stream(size=4), uneven_ranks=policy)
    assert len(list(loader)) == 4
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(RuntimeError, match="init_process_group"):
        iter(loader)
