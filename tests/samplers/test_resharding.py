import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stoker.samplers import resharding
from stoker.samplers.permutation import Permutation


def places(shard):
    return [(rank, place) for rank, start, stop in shard for place in range(start, stop)]


@settings(max_examples=300, deadline=None, database=None, derandomize=True)
@given(
    st.integers(0, 60),
    st.lists(st.tuples(st.integers(1, 5), st.integers(1, 6), st.integers(0, 5)), min_size=1),
)
def test_every_place_is_dealt_and_ranks_get_as_many_batches(total, stages):
    rest, seen, repeats = [(0, 0, total)], [], 0
    for ranks, batch_size, batches in [*stages, (2, 3, 99)]:
        batching = resharding.Batching(batch_size, drop_last=False, even=True)
        shards = resharding.reshard(rest, ranks, batching)
        sizes = list(map(resharding.size, shards))
        padding = sum(sizes) - resharding.size(rest)
        assert not padding or batch_size == 1 or resharding.size(rest) < ranks
        repeats += padding
        (count,) = set(batching.counts(sizes))
        for shard, held in zip(shards, sizes, strict=True):
            made = list(batching.sizes(held, count, 0))
            assert sum(made) == held
            assert all(1 <= size <= batch_size for size in made)
            seen += places(shard)[: sum(made[:batches])]
        rest = resharding.remaining(shards, batching, batches)
    assert set(seen) == set(places([(0, 0, total)]))
    assert len(seen) == total + repeats


@pytest.mark.parametrize("length", [1, 2, 3, 4, 5, 16, 17, 1000, 65_537])
def test_a_permutation_gives_each_place_once(length):
    assert sorted(Permutation(length, 0, 0).at(np.arange(length))) == list(range(length))


def test_a_permutation_looks_random():
    length, places = 10**9, np.arange(20_000)
    first, second = (Permutation(length, 0, epoch).at(places) / length for epoch in (0, 1))
    assert np.histogram(first, 10, (0, 1))[0].min() > 1850
    for other in (second, places, np.roll(first, 1)):
        assert abs(np.corrcoef(first, other)[0, 1]) < 0.03
