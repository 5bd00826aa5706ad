"""BucketSampler and MixtureSampler in both loaders, with checkpoints that move between ranks."""

import itertools
from collections import Counter

import numpy as np
import pytest
import torch

import stoker
from tests.support.resuming import stored

LENGTHS = np.random.default_rng(0).lognormal(3, 0.6, 120).astype(int) + 1
DATASET = range(len(LENGTHS))
KINDS = ["count", "tokens", "mixture"]


def options(kind, rank=0, ranks=1, lengths=LENGTHS, weights=(1, 2)):
    share = {"num_replicas": ranks, "rank": rank}
    if kind == "mixture":
        sampler = stoker.MixtureSampler([110, 10], weights, **share)
        return {"sampler": sampler, "batch_size": 4}
    limit = {"batch_size": 7} if kind == "count" else {"max_tokens": 150}
    return {"batch_sampler": stoker.BucketSampler(lengths, **limit, **share)}


def loaders(kind, ranks, state=None, **more):
    made = [stoker.DataLoader(DATASET, **options(kind, n, ranks), **more) for n in range(ranks)]
    for loader in made if state else ():
        loader.load_state_dict(stored(state))
    return made


def take(batches, count=None):
    return [batch.tolist() for batch in itertools.islice(batches, count)]


def flat(by_rank):
    return [index for batches in by_rank for batch in batches for index in batch]


@pytest.mark.parametrize("kind", KINDS)
def test_both_loaders_give_the_same_epochs(kind):
    theirs = torch.utils.data.DataLoader(DATASET, num_workers=1, **options(kind))
    (ours,) = loaders(kind, 1, num_workers=1)
    epochs = [take(theirs), take(theirs)]
    assert epochs[0] != epochs[1]
    assert len(epochs[0]) == len(theirs) == len(ours)
    assert [take(ours), take(ours)] == epochs


@pytest.mark.parametrize("kind", KINDS)
def test_a_samplers_own_state_resumes_it(kind):
    first, second = (next(iter(options(kind, 1, 2).values())) for _ in range(2))
    list(first)
    running = iter(first)
    next(running)
    second.load_state_dict(first.state_dict())
    assert [list(second), list(second)] == [list(running), list(first)]


@pytest.mark.parametrize("kind", KINDS)
def test_a_loader_resumes_exactly_from_any_step(kind):
    unbroken = loaders(kind, 2)[1]
    expected = take(unbroken) + take(unbroken) + take(unbroken)
    loader = loaders(kind, 2, num_workers=1)[0]
    states = [loader.state_dict() for _ in range(2) for _ in loader]
    for step, state in enumerate(states, 1):
        resumed = loaders(kind, 2, state)[1]
        rest = [batch for _ in range(state["epoch"], 3) for batch in take(resumed)]
        assert rest == expected[step:]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("stages", [(2, 3), (3, 1), (1, 4, 2), (4, 4, 5, 3)])
def test_an_epoch_is_finished_on_other_numbers_of_ranks(kind, stages):
    (whole,) = loaders(kind, 1)
    expected = Counter(flat([take(whole)]))
    seen = []
    state = None
    for ranks in stages[:-1]:
        job = loaders(kind, ranks, state)
        running = list(map(iter, job))
        seen += flat(take(batches, 1) for batches in running)
        state = job[0].state_dict()
    job = loaders(kind, stages[-1], state)
    rest = list(map(take, job))
    assert len(set(map(len, rest))) == 1
    assert Counter(seen + flat(rest)) == expected
    fresh = loaders(kind, stages[-1])
    assert list(map(take, job)) == [take(loader) and take(loader) for loader in fresh]


def test_after_resharding_the_ranks_batches_still_cost_alike():
    lengths = np.random.default_rng(0).lognormal(4, 0.8, 4000).astype(int) + 1

    def loader(rank, ranks):
        return stoker.DataLoader(range(4000), **options("count", rank, ranks, lengths))

    first = loader(0, 2)
    running = iter(first)
    take(running, 50)
    job = [loader(rank, 3) for rank in range(3)]
    for each in job:
        each.load_state_dict(first.state_dict())
    costs = np.array([[len(x) * lengths[x].max() for x in take(each)] for each in job])
    assert costs.max(axis=0).sum() < 1.07 * costs.mean(axis=0).sum()


@pytest.mark.parametrize("kind", KINDS)
def test_other_lengths_or_weights_are_refused_within_an_epoch(kind):
    (loader,) = loaders(kind, 1)
    running = iter(loader)
    take(running, 2)
    other = stoker.DataLoader(DATASET, **options(kind, lengths=LENGTHS[::-1], weights=(1, 3)))
    with pytest.raises(ValueError, match="checksum of"):
        other.load_state_dict(loader.state_dict())
