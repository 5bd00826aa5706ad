import itertools
import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from stoker import BucketSampler
from tests.support.messages import warns_once

LENGTHS = np.random.default_rng(0).lognormal(4.5, 0.8, 20_000).astype(int) + 1
BUDGETS = [{"batch_size": 32}, {"max_tokens": 8192}, {"batch_size": 64, "max_tokens": 8192}]


def cost(batch, lengths=LENGTHS):
    return len(batch) * max(lengths[index] for index in batch)


def by_rank(lengths, ranks, **options):
    return [BucketSampler(lengths, num_replicas=ranks, rank=n, **options) for n in range(ranks)]


@pytest.mark.filterwarnings("ignore:.*longer than max_tokens")
@settings(max_examples=200, deadline=None, database=None, derandomize=True)
@given(
    lengths=st.lists(st.integers(0, 30) | st.integers(95, 105), max_size=60),
    batch_size=st.none() | st.integers(1, 9),
    max_tokens=st.none() | st.integers(1, 400),
    ranks=st.integers(1, 5),
    shuffle=st.booleans(),
)
def test_each_sample_comes_once_within_the_limits(lengths, ranks, **options):
    options["batch_size"] = options["batch_size"] or (None if options["max_tokens"] else 4)
    samplers = by_rank(lengths, ranks, **options)
    (steps,) = set(map(len, samplers))
    for _ in range(2):
        epochs = list(map(list, samplers))
        assert set(map(len, epochs)) == {steps}
        indices = [index for batch in itertools.chain(*epochs) for index in batch]
        assert set(indices) == set(range(len(lengths)))
        assert len(indices) == max(len(lengths), steps * ranks)
        for batch in itertools.chain(*epochs):
            assert 1 <= len(batch) <= (options["batch_size"] or len(lengths))
            assert len(batch) == 1 or cost(batch, lengths) <= (options["max_tokens"] or np.inf)


@pytest.mark.parametrize("options", BUDGETS)
def test_padding_is_small_and_batches_change_between_epochs(options):
    sampler = BucketSampler(LENGTHS, **options)
    first, second = list(sampler), list(sampler)
    assert LENGTHS.sum() / sum(map(cost, first)) > 0.93
    assert len(set(map(frozenset, first)) & set(map(frozenset, second))) < len(first) / 20
    means = [LENGTHS[batch].mean() for batch in first]
    assert abs(np.corrcoef(means, range(len(means)))[0, 1]) < 0.15
    sampler.set_epoch(0)
    assert list(sampler) == first != list(BucketSampler(LENGTHS, **options, seed=1))


def test_batches_are_full():
    assert sorted(map(len, BucketSampler(LENGTHS[:100], 32))) == [4, 32, 32, 32]
    assert len(BucketSampler(LENGTHS, max_tokens=8192)) < 1.1 * LENGTHS.sum() / 8192


@pytest.mark.parametrize("options", BUDGETS)
def test_the_ranks_batches_at_a_step_cost_alike(options):
    costs = np.array([list(map(cost, each)) for each in by_rank(LENGTHS, 7, **options)])
    assert costs.max(axis=0).sum() < 1.07 * costs.mean(axis=0).sum()
    assert costs.sum(axis=1).max() < 1.07 * costs.sum(axis=1).min()


def test_without_shuffle_the_longest_come_first():
    sampler = BucketSampler([5, 90, 6, 40, 91, 41], 2, shuffle=False)
    assert list(sampler) == list(sampler) == [[1, 4], [3, 5], [0, 2]]


def test_a_sample_over_the_budget_is_alone_with_one_warning():
    with warns_once("2 samples .*sample 1, of length 101"):
        sampler = BucketSampler([3, 101, 4, 100, 500], max_tokens=100)
    assert sorted(map(sorted, sampler)) == [[0, 2], [1], [3], [4]]


@pytest.mark.parametrize("form", [tuple, iter, torch.tensor, np.float32, np.uint8])
def test_lengths_in_any_form(form):
    assert list(BucketSampler(form([9, 2, 8, 1]), 2)) == list(BucketSampler([9, 2, 8, 1], 2))


@pytest.mark.parametrize("bad", [-1, float("nan"), float("inf"), 2.5, 2**31, 2**70, None, "7", [1]])
def test_a_bad_length_is_named(bad):
    with pytest.raises(ValueError, match=r"lengths\[2\] is"):
        BucketSampler([4, 5, bad], 2)


@pytest.mark.parametrize(
    ("lengths", "options", "message"),
    [
        ([1], {}, "batch_size, max_tokens, or both"),
        ([1], {"batch_size": 0}, "batch_size must be at least 1"),
        ([1], {"max_tokens": -5}, "max_tokens must be at least 1"),
        ([1], {"batch_size": 1, "num_replicas": 2, "rank": 2}, "Invalid rank 2"),
        ([[1, 2], [3, 4]], {"batch_size": 1}, r"lengths\[0\] is \[1, 2\]"),
        (range(2**31), {"batch_size": 1}, "the limit is"),
    ],
)
def test_bad_arguments(lengths, options, message):
    with pytest.raises(ValueError, match=message):
        BucketSampler(lengths, **options)


def test_memory_is_under_30_bytes_a_sample():
    lengths = np.resize(LENGTHS, 1_000_000)
    tracemalloc.start()
    try:
        next(iter(BucketSampler(lengths, max_tokens=8192)))
        assert tracemalloc.get_traced_memory()[1] < 30 * len(lengths)
    finally:
        tracemalloc.stop()
