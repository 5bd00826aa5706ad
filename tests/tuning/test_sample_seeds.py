"""Each sample's random streams: its own, and the same wherever it is loaded."""

import copy
import functools
import importlib
import random

import numpy as np
import pytest
import torch

import stoker
from stoker import DataLoader, PerWorker
from tests.support.compare import assert_same, generator_states, seed_everything, values
from tests.support.datasets import Augmented, Computed, Stream, draws
from tests.support.schedules import assert_any_count_agrees, run_by_sample, split_into

SHARED = np.random.default_rng(0)


class Everything(Augmented):
    def __getitem__(self, index):
        global_draws, own, _, _ = super().__getitem__(index)
        wide = functools.partial(torch.rand, (), dtype=torch.float64)
        from_torch = wide().item(), wide(generator=self.transform["torch"]).item()
        return *global_draws[1:], *own, *from_torch, stoker.rng().random(), SHARED.random()


def numbers(run):
    return [n for epoch in run for batch in epoch["batches"] for n in values(batch)]


def test_every_generator_is_seeded_alike_for_any_number_of_workers(monkeypatch):
    split_into(3, monkeypatch)
    options = {"epochs": (None, None), "batch_size": 8, "shuffle": True}
    assert_any_count_agrees(Everything(size=26), [1, 3], **options)


def test_no_two_samples_generators_epochs_or_ranks_share_a_stream(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "3")
    drawn = []
    for rank in "012":
        monkeypatch.setenv("RANK", rank)
        drawn += numbers(run_by_sample(Everything(size=40), 0, (None, None), batch_size=8))
    assert len(set(drawn)) == len(drawn) == 3 * 2 * 40 * 9


def test_a_rank_has_the_same_streams_in_its_workers(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "1")
    assert_any_count_agrees(Everything(size=16), batch_size=8)


def test_draws_follow_the_seed_and_the_place_but_not_the_batch_size():
    def drawn(seed, batch_size):
        return sorted(numbers(run_by_sample(Everything(size=20), 0, seed=seed, **batch_size)))

    assert drawn(0, {"batch_size": 3}) == drawn(0, {"batch_size": 8})
    assert set(drawn(0, {"batch_size": 3})).isdisjoint(drawn(1, {"batch_size": 3}))


def test_a_generator_argument_decides_the_draws():
    runs = [
        run_by_sample(Everything(size=8), n, seed=n, generator=torch.Generator().manual_seed(5))
        for n in (0, 2)
    ]
    assert numbers(runs[0]) == numbers(runs[1])


@pytest.mark.parametrize("threads", [1, 3])
def test_the_training_process_keeps_its_own_draws(threads):
    def loop_draws(dataset):
        seed_everything()
        loader = DataLoader(dataset, 4, schedule="sample", threads=threads)
        # A normal is drawn in pairs, and the second waits in the generator.
        drawn = [(draws(), np.random.randn(), random.gauss(0, 1)) for _ in loader]
        return drawn, generator_states(loader)

    assert_same(loop_draws(Everything(size=16)), loop_draws(Computed()))


def test_the_datasets_generators_are_left_as_they_were():
    dataset = Augmented(size=8)
    untouched = copy.deepcopy(dataset)
    run_by_sample(dataset, 0, batch_size=4)
    assert_same(dataset[0][1:], untouched[0][1:])


class Rare:
    """Nothing in its code tells that `effect` draws."""

    def __init__(self, effect, at=(70, 71, 150)):
        self.effect, self.at = effect, at

    def __len__(self):
        return 160

    def __getitem__(self, index):
        return float(self.effect()) if index in self.at else 0.0


EFFECTS = {
    "torch": lambda: functools.partial(torch.rand, ()),
    "numpy": lambda: np.random.random,
    "python": lambda: random.random,
    "own numpy": lambda: np.random.default_rng().random,
    "own python": lambda: random.Random().random,
    "own torch": lambda: functools.partial(torch.rand, (), generator=torch.Generator()),
    "stoker": lambda: lambda: stoker.rng().random(),
}


@pytest.mark.parametrize("kind", EFFECTS)
def test_rare_and_late_draws_are_seeded_too(kind):
    drawn = values(assert_any_count_agrees(Rare(EFFECTS[kind]()), batch_size=8))
    assert len(set(drawn)) == 4


def test_rng_starts_afresh_for_a_sample_that_also_draws_late():
    def both(number, generator):
        return number() + generator().integers(99)

    dataset = Rare(functools.partial(both, random.random, stoker.rng), at=(70, 71, 72))
    alone, together = (run_by_sample(dataset, 0, batch_size=size) for size in (1, 8))
    assert values(alone[0]["batches"]) == values(together[0]["batches"])


def test_a_late_normal_is_not_the_one_that_the_loop_left_waiting():
    def drawn(workers):
        seed_everything()
        dataset, loaded = Rare(np.random.standard_normal, [70]), []
        for batch in DataLoader(dataset, 8, num_workers=workers, schedule="sample"):
            loaded += batch.tolist()
            np.random.seed(1)
            np.random.standard_normal()
        return loaded

    assert drawn(0) == drawn(1)


class Lazy(Computed):
    generator = None

    def __getitem__(self, index):
        if self.generator is None:
            self.generator = np.random.default_rng(0)
        return self.generator.random()


def test_a_generator_that_the_first_sample_makes_is_seeded_too():
    got, want = (run_by_sample(Lazy(size=64), workers, batch_size=8) for workers in (2, 0))
    assert_same(got, want)


def test_the_generators_of_per_worker_copies_are_seeded():
    batches = assert_any_count_agrees(PerWorker(Everything, size=16), batch_size=8)
    assert len({n for batch in batches for n in values(batch)}) == 16 * 9


class Flipped(Computed):
    def __init__(self, seed):
        import albumentations as a

        super().__init__(size=24)
        choice = a.OneOf([a.GaussNoise(p=1), a.RandomBrightnessContrast(p=1)], p=1)
        self.pipeline = a.Compose([a.RandomCrop(8, 8), a.HorizontalFlip(), choice], seed=seed)

    def __getitem__(self, index):
        picture = (np.arange(32 * 32 * 3) % 251).astype(np.uint8).reshape(32, 32, 3)
        return self.pipeline(image=picture)["image"]


@pytest.fixture
def albumentations(monkeypatch):
    monkeypatch.setenv("NO_ALBUMENTATIONS_UPDATE", "1")  # or importing it goes online
    importlib.import_module("albumentations")


@pytest.mark.usefixtures("albumentations")
@pytest.mark.parametrize("seed", [None, 7])
def test_albumentations_is_seeded_for_each_sample(seed):
    batches = assert_any_count_agrees(Flipped(seed), batch_size=8)
    assert len({picture.numpy().tobytes() for batch in batches for picture in batch}) == 24


@pytest.mark.usefixtures("albumentations")
def test_albumentations_is_left_as_it_was_in_the_training_process():
    dataset = Flipped(7)
    run_by_sample(dataset, 0, batch_size=8)
    assert_same(dataset[0], Flipped(7)[0])


def twice(_):
    return stoker.rng().random(), stoker.rng().random()


def test_rng_goes_on_within_a_sample_and_is_the_same_under_either_schedule():
    runs = []
    for options in ({}, {"num_workers": 2}, {"num_workers": 2, "schedule": "sample"}):
        seed_everything()
        runs.append([values(batch) for batch in DataLoader(Computed(twice), 4, **options)])
    assert runs[0] == runs[1] == runs[2]
    assert len(set(np.ravel(runs[0]))) == 32


def test_rng_in_a_stream_differs_between_workers_and_follows_the_seed():
    runs = []
    for _ in range(2):
        seed_everything()
        runs.append([values(batch) for batch in DataLoader(Stream(twice), 4, num_workers=2)])
    assert runs[0] == runs[1]
    assert len(set(np.ravel(runs[0]))) == 32


def test_rng_under_another_loader_follows_torchs_seed():
    runs = []
    for seed in (0, 0, 1):
        torch.manual_seed(seed)
        runs.append([values(batch) for batch in torch.utils.data.DataLoader(Computed(twice), 4)])
    assert runs[0] == runs[1] != runs[2]
