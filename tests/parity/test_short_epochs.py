"""The cheap iterator of programs that make many is, to its user, the usual one."""

import asyncio
import copy
import gc
import itertools
import pickle
import threading
import weakref

import pytest
import torch
from torch.utils.data import Subset, TensorDataset

import stoker
from stoker import DataLoader
from stoker.engine import short_epochs
from stoker.engine.short_epochs import ShortEpochIterator
from tests.support.compare import assert_same, assert_scenario_like_torch, seed_everything, values
from tests.support.datasets import Computed, faulty, raiser, with_draws
from tests.support.messages import assert_mentions, stoker_warnings
from tests.support.short_epochs import force_short_epochs

DATASETS = {
    "draws": lambda: Computed(with_draws, 10),
    "tensors": lambda: TensorDataset(torch.arange(10), torch.eye(10)),
    "subset": lambda: Subset(list(range(20)), range(0, 20, 2)),
}


@pytest.fixture(autouse=True)
def always_short(monkeypatch):
    force_short_epochs(monkeypatch, Computed, TensorDataset, Subset)


def short(loader):
    iterator = iter(loader)
    assert type(iterator) is ShortEpochIterator
    return iterator


def usual(dataset, *args, **options):
    """Any argument of stoker's own rules the short kind out."""
    return DataLoader(dataset, *args, **options, max_restarts=4)


def test_it_takes_many_prompt_iterators_to_get_a_short_one(monkeypatch):
    monkeypatch.setattr(short_epochs, "_MIN_CREDIT", 5)
    loader = DataLoader(range(4))
    kinds = [type(iter(loader)) is ShortEpochIterator for _ in range(8)]
    assert kinds == [False] * 5 + [True] * 3
    monkeypatch.setattr(short_epochs, "_MAX_GAP", 0)
    assert type(iter(loader)) is not ShortEpochIterator


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("name", DATASETS)
def test_batches_and_draws_are_torchs_wherever_it_is_promoted(name, shuffle):
    def scenario(kind, promoted_at):
        loader, run = kind(DATASETS[name](), 3, shuffle), []
        for limit in (1, None, 2, None):
            for step, batch in enumerate(itertools.islice(loader, limit)):
                run.append((batch, torch.rand(())))
                if step == promoted_at and kind is DataLoader:
                    loader.stats()
        return run

    for promoted_at in range(5):
        assert_scenario_like_torch(lambda kind: scenario(kind, promoted_at))  # noqa: B023


@pytest.mark.parametrize("dropped", [False, True])
@pytest.mark.parametrize("steps", range(6))
def test_a_checkpoint_and_stats_are_those_of_the_usual_iterator(steps, dropped):
    def run(make):
        seed_everything()
        loader = make(Computed(with_draws, 10), 3, True)
        next(iter(loader)), list(loader)
        iterator = iter(loader)
        assert (type(iterator) is ShortEpochIterator) == (make is DataLoader)
        list(itertools.islice(iterator, steps))
        if dropped:
            del iterator
        state, stats = loader.state_dict(), loader.stats()
        resumed = usual(Computed(with_draws, 10), 3, True)
        resumed.load_state_dict(state)
        return state["epoch"], stats.batches, stats.samples, list(resumed), list(resumed)

    assert_same(run(DataLoader), run(usual))


def test_a_checkpoint_from_inside_a_sample_repeats_that_batch():
    saved = []
    loader = DataLoader(faulty(lambda: saved.append(loader.state_dict()), [5], 12), 4)
    assert values(short(loader)) == list(range(12))
    resumed = DataLoader(Computed(size=12), 4)
    resumed.load_state_dict(*saved)
    assert values(resumed) == list(range(4, 12))
    assert loader.stats().samples == 12


def test_stoker_rng_gives_the_same_draws():
    def run(make):
        seed_everything()
        dataset = Computed(lambda _: [stoker.rng().random(), stoker.rng().random()], 6)
        loader = make(dataset, 2, collate_fn=lambda samples: (samples, stoker.rng().random()))
        return list(loader), list(loader)

    assert run(DataLoader) == run(usual)


@pytest.mark.parametrize(
    ("fault", "error", "pattern"),
    [(raiser(KeyError), KeyError, "sample 5"), (raiser(StopIteration), RuntimeError, "sample 5")],
)
def test_an_error_names_its_sample_and_the_epoch_goes_on(fault, error, pattern):
    iterator = short(DataLoader(faulty(fault, [5], 12), 4))
    next(iterator)
    with pytest.raises(error) as caught:
        next(iterator)
    assert_mentions(caught.value, pattern)
    assert values(iterator) == list(range(8, 12))


def test_an_error_of_collate_fn_names_the_odd_sample():
    with pytest.raises(RuntimeError) as caught:
        next(short(DataLoader(Computed(lambda index: torch.zeros(1 + (index == 2))), 4)))
    assert_mentions(caught.value, "In sample 2")


def test_a_stall_is_reported(monkeypatch):
    monkeypatch.setattr(short_epochs._Record, "stall_warning", 0.05)
    reported = threading.Event()
    with stoker_warnings(lambda _: reported.set()) as texts:
        list(short(DataLoader(faulty(lambda: reported.wait(20), [5], 8), 4)))
    assert_mentions(texts[0], "sample 5", "reported.wait")


def test_an_async_dataset_is_awaited():
    with DataLoader(Computed(lambda index: asyncio.sleep(0, index), 8), 4) as loader:
        assert values(short(loader)) == list(range(8))


def test_it_has_the_attributes_of_torchs_iterator_and_its_loader_can_be_copied():
    loader = DataLoader(Computed(), 4)
    iterator = short(loader)
    next(iterator)
    for twin in (copy.deepcopy(loader), pickle.loads(pickle.dumps(loader))):
        assert values(twin) == list(range(16))
        assert twin.stats().batches == 4
    assert (iterator._num_yielded, len(iterator)) == (1, 4)
    assert values(iterator) == list(range(4, 16))


def test_nothing_waits_for_the_cycle_collector():
    gc.disable()
    try:
        loader = DataLoader(Computed(), 4)
        dataset = weakref.ref(loader.dataset)
        next(short(loader))
        del loader
        assert dataset() is None
    finally:
        gc.enable()
