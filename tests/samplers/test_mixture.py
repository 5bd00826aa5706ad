import itertools
import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import ConcatDataset

from stoker import MixtureSampler, StokerWarning


def sources(indices, sizes):
    return np.cumsum(sizes).searchsorted(indices, "right")


def by_rank(ranks, *arguments, **options):
    return [MixtureSampler(*arguments, num_replicas=ranks, rank=n, **options) for n in range(ranks)]


@pytest.mark.filterwarnings("ignore:.*never drawn")
@settings(max_examples=60, deadline=None, database=None, derandomize=True)
@given(
    st.lists(st.tuples(st.integers(1, 40), st.integers(0, 9)), max_size=4),
    st.integers(1, 150),
    st.integers(1, 5),
)
def test_shares_are_exact_and_each_dataset_is_drawn_without_replacement(datasets, total, ranks):
    sizes, weights = zip((7, 1), *datasets, strict=True)
    alone = MixtureSampler(sizes, weights, num_samples=total)
    samplers = by_rank(ranks, sizes, weights, num_samples=total)
    drawn = []
    for _ in range(3):
        epoch = list(alone)
        counts = np.bincount(sources(epoch, sizes), minlength=len(sizes))
        assert abs(counts - np.array(weights) * total / sum(weights)).max() < 1
        shards = list(map(list, samplers))
        assert set(map(len, shards)) == set(map(len, samplers)) == {-(-total // ranks)}
        unpadded = (each[: len(range(rank, total, ranks))] for rank, each in enumerate(shards))
        assert list(itertools.chain(*unpadded)) == epoch
        drawn += epoch
    for dataset, size in enumerate(sizes):
        own = np.array(drawn)[sources(drawn, sizes) == dataset]
        for start in range(0, len(own), size):
            assert len(set(own[start : start + size])) == len(own[start : start + size])


@pytest.mark.parametrize("ranks", [1, 2, 3])
@pytest.mark.parametrize("weights", [[0.5, 0.5, 0], [0.7, 0.299, 0.001]])
def test_shares_are_close_in_any_thousand_samples_of_a_rank(weights, ranks):
    sizes = [10**6, 300, 5]
    drawn = []
    for sampler in by_rank(ranks, sizes, weights, num_samples=90_000):
        drawn += (own := list(sampler))
        for dataset, weight in enumerate(weights):
            running = np.cumsum(sources(own, sizes) == dataset)
            assert abs(running[1000:] - running[:-1000] - 1000 * weight).max() <= 12
    assert np.bincount(sources(drawn, sizes), minlength=3).tolist() == [
        round(90_000 * weight) for weight in weights
    ]
    repeats = np.bincount(drawn)
    assert repeats[: 10**6].max() == 1
    assert np.ptp(repeats[10**6 : 10**6 + 300]) <= 1


def test_each_pass_through_a_dataset_is_shuffled_anew():
    passes = np.reshape(list(MixtureSampler([10], [1], num_samples=20_000)), (-1, 10))
    assert len(np.unique(passes, axis=0)) > 1900
    assert np.bincount(passes[:, 0]).min() > 150
    sizes = [500, 500]
    first, second = (list(MixtureSampler(sizes, [1, 1], seed=seed)) for seed in (0, 1))
    assert first != second
    assert 0.3 < np.mean(sources(first, sizes)[::2]) < 0.7


def test_datasets_and_weights_in_any_form():
    datasets = [range(3), list("abcde")]
    expected = list(MixtureSampler([3, 5], [1, 3]))
    assert len(expected) == 8
    for given_as in (datasets, ConcatDataset(datasets), np.array([3, 5]), torch.tensor([3, 5])):
        for weights in ([0.25, 0.75], torch.tensor([1.0, 3.0]), iter([2, 6])):
            assert list(MixtureSampler(given_as, weights)) == expected


def test_a_billion_samples_take_constant_memory():
    tracemalloc.start()
    try:
        sampler = MixtureSampler([10**9, 10**8, 3], [5, 4, 1], num_replicas=8, rank=7)
        sampler.set_epoch(10**12)
        assert sum(1 for _ in itertools.islice(sampler, 100_000)) == 100_000
        assert tracemalloc.get_traced_memory()[1] < 8 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("sizes", "weights", "message"),
    [
        ([3, 4], [1, -1], r"weights\[1\] .* -1"),
        ([3, 4], [float("nan"), 1], r"weights\[0\] .* nan"),
        ([3, 4], [1, float("inf")], r"weights\[1\] .* inf"),
        ([3, 4], [1, "2"], r"weights\[1\] .* '2'"),
        ([3, 4], [1], "1 weights for 2 datasets"),
        ([3, 4], [0, 0], "above 0"),
        ([], [], "above 0"),
        ([3, 0], [1, 1], "dataset 1 is empty"),
        ([3, -4], [1, 1], r"datasets_or_sizes\[1\] .* -4"),
        ([float("nan"), 4], [1, 1], r"datasets_or_sizes\[0\] .* nan"),
        ([2**63], [1], "limited to"),
    ],
)
def test_bad_weights_and_sizes_are_named(sizes, weights, message):
    with pytest.raises(ValueError, match=message):
        MixtureSampler(sizes, weights)


def test_a_weight_too_small_for_one_sample_is_reported():
    with pytest.warns(StokerWarning, match=r"datasets \[1\] .*never drawn"):
        MixtureSampler([50, 50], [1, 0.001])
