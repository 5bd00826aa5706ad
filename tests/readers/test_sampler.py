import itertools

import numpy as np
import pytest
import torch.distributed
from hypothesis import given, settings
from hypothesis import strategies as st

from stoker import DataLoader
from stoker.readers.reader import Reader
from stoker.readers.sampler import Layout
from tests.support.messages import warns_once


class Blocks(Reader):
    def __init__(self, sizes, forward_only=False):
        self.layout = Layout(np.cumsum([0, *sizes]), 4, forward_only)

    def _layout(self):
        return self.layout


READER = Blocks([10] * 20)


@settings(max_examples=150, deadline=None, database=None)
@given(
    st.lists(st.integers(1, 20), min_size=1, max_size=30),
    st.integers(1, 5),
    st.integers(0, 4),
    st.integers(1, 7),
    *[st.booleans()] * 3,
)
def test_ranks_share_out_every_record(sizes, ranks, workers, batch, shuffle, drop_last, forward):
    options = {"drop_last": drop_last, "num_workers": workers, "batch_size": batch}
    reader = Blocks(sizes, forward)
    total = sum(sizes)
    samplers = [
        reader.sampler(shuffle, num_replicas=ranks, rank=r, **options) for r in range(ranks)
    ]
    shares = list(map(list, samplers))
    length = total // ranks if drop_last else -(-total // ranks)
    assert {*map(len, shares), *map(len, samplers)} == {length}
    seen = set(itertools.chain(*shares))
    assert seen <= set(range(total))
    assert len(seen) == min(total, length * ranks)


def test_a_window_of_blocks_is_mixed():
    assert list(READER.sampler(False)) == list(range(200))
    for forward_only in (False, True):
        order = np.array(list(Blocks([10] * 20, forward_only).sampler()))
        assert [len(set(window // 10)) for window in order.reshape(5, 40)] == [4] * 5
        assert len(set(order[:10] // 10)) > 1
        assert (order[order // 10 == 3].tolist() == list(range(30, 40))) == forward_only


def test_epochs_follow_by_themselves_or_are_set():
    sampler = READER.sampler(seed=1)
    iter(sampler)
    epochs = [list(sampler) for _ in range(3)]
    assert len(set(map(tuple, [*epochs, READER.sampler(seed=2)]))) == 4
    for epoch in (2, 0, 0):
        sampler.set_epoch(epoch)
        assert list(sampler) == epochs[epoch]
    next(iter(sampler))
    assert list(sampler) == epochs[2]


@pytest.mark.parametrize("taken", [0, 37, 200])
def test_resuming(taken):
    whole = READER.sampler(seed=5)
    first = READER.sampler(seed=5)
    second = READER.sampler()
    expected = [*whole, *whole, *whole]
    head = [*first, *itertools.islice(first, taken)]
    second.load_state_dict(first.state_dict())
    second.set_epoch(second.epoch)
    found = [*head, *second, *second]
    assert found[:600] == expected


def test_a_state_of_other_settings_is_refused():
    sampler = READER.sampler()
    next(iter(sampler))
    with pytest.raises(ValueError, match="num_replicas=1, but this sampler has num_replicas=2"):
        READER.sampler(num_replicas=2, rank=0).load_state_dict(sampler.state_dict())


def test_ranks_come_from_torch_distributed(monkeypatch):
    with pytest.raises(ValueError, match="needs a rank"):
        READER.sampler(num_replicas=2)
    for name, value in {"is_initialized": True, "get_world_size": 4, "get_rank": 3}.items():
        monkeypatch.setattr(torch.distributed, name, lambda value=value: value)
    assert list(READER.sampler(False)) == list(range(150, 200))
    assert len(READER.sampler(num_replicas=1)) == 200


def test_a_sampler_built_before_the_process_group_is_warned_of(monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with warns_once("every rank gets all"):
        assert len(list(DataLoader(range(200), 50, sampler=READER.sampler()))) == 4
    assert len(list(DataLoader(range(200), 50, sampler=READER.sampler(num_replicas=1)))) == 4
