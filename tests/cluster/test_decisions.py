"""The parts of executor="ray" that need no cluster."""

import pytest
import torch

from stoker.fetch.spec import FetchSpec
from stoker.ray import payload
from stoker.ray.actors import cpu_share, least_crowded
from stoker.ray.host import merged
from stoker.transport.packing import Span
from tests.support.compare import assert_same
from tests.support.messages import warns_once


@pytest.mark.parametrize(
    ("actors", "free", "share"),
    [(4, 16, 1), (4, 4, 1), (5, 4, 0.5), (8, 2, 0.25), (8, 1, 0.125), (9, 1, None), (1, 0, None)],
)
def test_actors_share_cpus_only_as_far_as_they_must(actors, free, share):
    assert cpu_share(actors, free) == share


def test_a_replacement_goes_where_there_is_most_room():
    cpus = {"head": 0, "small": 2, "large": 8}
    assert least_crowded(cpus, ["large"] * 2, ()) == "large"
    assert least_crowded(cpus, ["large"] * 4, ()) == "small"
    assert least_crowded(cpus, ["small"] * 9, {"large"}) == "small"
    assert least_crowded(cpus, [], {"small", "large"}) == "large"
    assert least_crowded({"head": 0}, [], ()) == "head"


def test_shared_bytes_travel_once_and_gaps_not_at_all():
    spans = [Span(50, 10), Span(0, 10), Span(2, 3), Span(8, 4), Span(50, 10)]
    assert merged(spans) == [(0, 12), (50, 10)]


def ship(dataset):
    return payload.pack(FetchSpec(dataset, list, None, True, False, "raise", 0))


def test_a_shared_tensor_is_not_unshared_in_silence():
    with warns_once("shared memory", "copy"):
        ship([torch.zeros(1).share_memory_()])


def test_views_of_one_tensor_are_shipped_as_one_writable_storage():
    table = torch.rand(100, 1000)
    dataset = [*table, table.t(), torch.empty(0), torch.ones(3, dtype=torch.bfloat16)]
    data, _ = ship(dataset)
    assert data.size < 1.1 * table.nbytes
    copy = payload.unpack(data, "a node").dataset
    assert_same(copy, dataset)
    copy[0][1] = -1
    assert copy[100][1, 0] == -1 != table[0, 1]
