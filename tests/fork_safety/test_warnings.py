"""What is legal but almost always a mistake gets torch's result and one warning.

Any other StokerWarning is an error, so the look-alikes here also show that the loader stays quiet.
"""

import argparse
import itertools
import os
import random
import signal
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch.utils import data

from stoker import DataLoader, StokerWarning, errors
from tests.support.compare import assert_like_torch, values
from tests.support.datasets import (
    Augmented,
    Computed,
    SizedStream,
    Stream,
    image,
    seed_own_generators,
    share,
    worker_id,
)
from tests.support.messages import assert_mentions, stoker_warnings, warns_once
from tests.support.processes import isolated, linux_only, training_process, worker_pids


class Unsplit(Stream):
    def __iter__(self):
        return map(self.function, range(self.size))


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize(
    ("load", "batch_size"),
    [(int, 4), (str, None), (image, 2), (lambda n: {"id": n, "text": f"line {n}"}, 3)],
    ids=["numbers", "strings", "images", "dicts"],
)
def test_a_stream_that_every_worker_repeats(load, batch_size, persistent):
    with warns_once("get_worker_info"):
        assert_like_torch(
            Unsplit(load), batch_size=batch_size, num_workers=2, persistent_workers=persistent
        )


HEALTHY_STREAMS = {
    "split": lambda: Stream(size=64),
    "random": lambda: Unsplit(lambda _: torch.rand(3), 32),
    "same labels": lambda: Stream(lambda n: (image(n), 0)),
    "same first record": lambda: Stream(lambda n: max(n, 1), 64),
    "same borders": lambda: Stream(lambda n: torch.arange(100_000).eq(54_321 + n), 16),
    "constant": lambda: Stream(lambda _: torch.zeros(2), 64),
}


@pytest.mark.parametrize("name", HEALTHY_STREAMS)
def test_a_stream_that_only_looks_repeated(name):
    assert_like_torch(HEALTHY_STREAMS[name](), batch_size=None, num_workers=2)


@pytest.mark.parametrize("workers", [0, 1])
def test_an_unsplit_stream_with_a_single_reader(workers):
    assert values(DataLoader(Unsplit(), 4, num_workers=workers)) == list(range(16))


def test_a_stream_split_by_worker_init():
    def split(worker):
        data.get_worker_info().dataset.function = lambda n: 2 * n + worker

    assert values(DataLoader(Unsplit(), num_workers=2, worker_init_fn=split)) == list(range(32))


class Short(SizedStream):
    def __iter__(self):
        return iter(share(range(self.size - 10)))


@pytest.mark.parametrize("workers", [0, 2])
def test_a_stream_that_ends_short_of_its_length(workers):
    with warns_once(53, 43):
        assert_like_torch(Short(size=53), batch_size=4, num_workers=workers)


@pytest.mark.parametrize("workers", [0, 3])
def test_drop_last_and_breaks_do_not_count_as_ending_short(workers):
    options = {"batch_size": 8, "num_workers": workers, "drop_last": True}
    assert_like_torch(SizedStream(size=45), [None, 1, None], **options)


class OneRanksPart(SizedStream):
    def __iter__(self):
        return iter(share(range(self.size)[torch.distributed.get_rank() :: 2]))


def load_as_a_rank(rank, meeting_place):
    torch.distributed.init_process_group("gloo", meeting_place, world_size=2, rank=rank)
    try:
        return values(DataLoader(OneRanksPart(size=21), num_workers=2))
    finally:
        torch.distributed.destroy_process_group()


@linux_only
def test_a_ranks_part_does_not_count_as_ending_short(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    place = (tmp_path / "store").as_uri()
    with training_process(load_as_a_rank, 1, place) as (_, result):
        assert isolated(load_as_a_rank, 0, place) == list(range(0, 21, 2))
        assert result() == list(range(1, 21, 2))


GENERATORS = {
    "numpy": (lambda: np.random.default_rng(1), lambda source: source.random()),
    "legacy numpy": (lambda: np.random.RandomState(1), lambda source: source.rand()),
    "python": (lambda: random.Random(1), lambda source: source.random()),
    "torch": (torch.Generator, lambda source: torch.rand((), generator=source)),
}


class Noise:
    def __init__(self, kind="numpy"):
        make, self.draw = GENERATORS[kind]
        self.wobble = make()

    def __call__(self, index):
        return index, self.draw(self.wobble)


@pytest.mark.parametrize("kind", GENERATORS)
def test_a_generator_that_makes_the_same_draws_in_every_worker(kind):
    with warns_once("wobble"):
        assert_like_torch(Computed(Noise(kind), 32), batch_size=4, num_workers=2)


def test_generators_seeded_in_worker_init():
    assert_like_torch(Augmented(), batch_size=8, num_workers=2, worker_init_fn=seed_own_generators)


class Unused(Noise):
    def __call__(self, index):
        return index


class SeededBySample(Noise):
    def __call__(self, index):
        self.wobble.seed(index)
        return super().__call__(index)


class SeededAtFirstUse(Noise):
    ready = False

    def __call__(self, index):
        if not self.ready:
            self.wobble, self.ready = random.Random(worker_id()), True
        return super().__call__(index)


@pytest.mark.parametrize("kind", [Unused, SeededBySample, SeededAtFirstUse])
def test_a_generator_that_repeats_nothing(kind):
    assert_like_torch(Computed(kind("python"), 32), batch_size=4, num_workers=2)


def test_a_generator_in_a_single_worker():
    assert_like_torch(Computed(Noise()), [None], batch_size=4, num_workers=1)


class Crops(Computed):
    def __init__(self):
        super().__init__()
        self.crop_size = 64
        self.options = {"strength": 0.5}
        self.schedule = torch.zeros(1)

    def __getitem__(self, index):
        return self.crop_size, self.options["strength"], self.schedule.item()


CHANGES = {
    "crop_size": lambda crops: setattr(crops, "crop_size", crops.crop_size + 1),
    "options": lambda crops: crops.options.update(strength=crops.options["strength"] / 2),
}


@pytest.mark.parametrize(
    "wrap", [lambda d: d, lambda d: data.Subset(d, [0, 1])], ids=["", "subset"]
)
@pytest.mark.parametrize("attribute", CHANGES)
def test_an_attribute_changed_under_persistent_workers(attribute, wrap):
    crops = Crops()
    loader = DataLoader(wrap(crops), None, num_workers=2, persistent_workers=True)
    first = list(loader)
    with warns_once(attribute, "persistent"):
        for _ in range(2):
            CHANGES[attribute](crops)
            assert list(loader) == first


def test_changes_that_persistent_workers_do_not_miss():
    crops = Crops()
    crops.schedule.share_memory_()
    crops.crop_size = 1000
    loader = DataLoader(crops, None, num_workers=2, persistent_workers=True)
    list(loader)
    crops.crop_size = int("1000")
    crops.schedule += 1
    assert list(loader) == [[1000, 0.5, 1.0]] * 16


class Configured(Computed):
    def __init__(self):
        super().__init__()
        self.args = argparse.Namespace(size=3, lr=0.1)
        self.config = {"crop": {"size": 3, "best": 0}, "best": 0}
        self.transform = torch.nn.Sequential(torch.nn.Threshold(0, 0))
        self.model = torch.nn.Linear(1, 1)

    def __getitem__(self, index):
        sizes = self.args.size, self.config["crop"].get("size"), SETTINGS["scale"]
        return self.transform(torch.tensor(sizes))


class Collate:
    mixing = True

    def __call__(self, samples):
        return samples[0] * self.mixing


SETTINGS = {"scale": 1}
EDITS = {
    "args.size": lambda loader: setattr(loader.dataset.args, "size", 4),
    "config.*crop.*size": lambda loader: loader.dataset.config["crop"].update(size=4),
    "transform.*threshold": lambda loader: setattr(loader.dataset.transform[0], "threshold", 9),
    "collate_fn.mixing": lambda loader: setattr(loader.collate_fn, "mixing", False),
    "SETTINGS.*scale": lambda loader: SETTINGS.update(scale=SETTINGS["scale"] + 1),
}


@pytest.mark.linux_only
@pytest.mark.parametrize("path", EDITS)
def test_only_a_change_that_loading_reads_is_reported_and_closing_applies_it(path):
    dataset = Configured()
    with DataLoader(
        dataset, 16, num_workers=1, collate_fn=Collate(), persistent_workers=True
    ) as loader:
        before = values(loader)
        dataset.args.lr = dataset.config["best"] = dataset.config["crop"]["best"] = 0.5
        dataset.config["new"] = dataset.model.in_features = 2
        dataset.transform = torch.nn.Sequential(torch.nn.Threshold(0, 0))  # an equal one
        assert values(loader) == before
        EDITS[path](loader)
        with warns_once(path, "loader.close"):
            assert values(loader) == before
        loader.close()
        assert values(loader) != before


def test_workers_that_are_not_forked_are_told_to_get_a_changed_global_from_the_dataset():
    options = {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": "spawn"}
    with DataLoader(Configured(), 16, collate_fn=Collate(), **options) as loader:
        list(loader)
        SETTINGS["scale"] += 1
        with warns_once("SETTINGS.*scale", "move it to the dataset"):
            list(loader)


def test_a_replacement_that_gets_a_changed_dataset_is_reported():
    crops = Crops()
    iterator = iter(DataLoader(crops, None, num_workers=1))
    next(iterator)
    crops.crop_size = 96
    with stoker_warnings() as texts:
        os.kill(*worker_pids(iterator), signal.SIGKILL)
        assert list(iterator)[-1][0] == 96
    assert_mentions("".join(texts), "crop_size has changed", "SIGKILL")


def test_auto_adds_no_worker_that_would_see_a_changed_dataset():
    class Scaled(Computed):
        scale = 1

        def __getitem__(self, index):
            time.sleep(0.01)
            return self.scale

    loader = DataLoader(Scaled(size=160), 8, num_workers="auto")
    for batch in loader:
        assert batch.tolist() == [1] * 8
        loader.dataset.scale = 2


@pytest.mark.parametrize(
    ("kind", "filters", "outcome"),
    [
        ("stall", [("ignore", Warning)], "shown"),
        ("repeats", [("ignore", UserWarning)], "shown"),
        ("cores", [("ignore", Warning)], "hidden"),
        ("stall", [("ignore", StokerWarning)], "hidden"),
        ("stall", [("ignore", StokerWarning), ("ignore", Warning)], "hidden"),
        ("stall", [("error", StokerWarning), ("ignore", Warning)], "raised"),
    ],
)
def test_only_a_filter_that_names_stoker_hides_a_fault(kind, filters, outcome, capsys):
    with warnings.catch_warnings():
        warnings.resetwarnings()
        for action, category in filters:
            warnings.simplefilter(action, category)
        try:
            errors.warn("It is stuck.", kind)
            found = "shown" if "It is stuck." in capsys.readouterr().err else "hidden"
        except StokerWarning:
            found = "raised"
    assert found == outcome


def test_an_attribute_changed_under_workers_that_start_anew():
    loader = DataLoader(Crops(), None, num_workers=2)
    list(loader)
    loader.dataset.crop_size = 96
    assert list(loader) == [[96, 0.5, 0.0]] * 16


def distributed(**options):
    return data.DistributedSampler(range(16), num_replicas=2, rank=0, **options)


@pytest.mark.parametrize(
    "options",
    [
        {"sampler": distributed()},
        {"sampler": distributed(), "num_workers": 2, "persistent_workers": True},
        {"batch_sampler": data.BatchSampler(distributed(), 2, False)},
    ],
    ids=["sampler", "persistent", "batch sampler"],
)
def test_a_distributed_sampler_whose_epoch_never_changes(options):
    with warns_once("set_epoch"):
        assert_like_torch(Computed(), [None] * 4, **options)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_distributed_sampler_used_rightly(workers):
    assert_like_torch(
        Computed(), [None] * 3, sampler=distributed(shuffle=False), num_workers=workers
    )
    loader = DataLoader(Computed(), sampler=distributed(), num_workers=workers)
    next(iter(loader))  # a look at the data before training
    for epoch in range(3):
        loader.sampler.set_epoch(epoch)
        assert values(loader) == list(loader.sampler)


class MovesOnByItself(data.DistributedSampler):
    def __iter__(self):
        self.set_epoch(self.epoch + 1)
        yield from super().__iter__()


class OnlyInName(data.DistributedSampler):
    shuffle = True

    def __init__(self):
        pass

    def __iter__(self):
        return iter(range(16))


@pytest.mark.parametrize("sampler", [MovesOnByItself(range(16), 1, 0), OnlyInName()], ids=type)
def test_a_distributed_sampler_that_needs_no_set_epoch(sampler):
    loader = DataLoader(Computed(), 4, sampler=sampler)
    assert [sorted(values(loader)) for _ in range(3)] == [list(range(16))] * 3


def load_on_one_core(workers, where):
    def confine(_=None):
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])

    if where == "parent":
        confine()
    loader = DataLoader(Computed(), 4, num_workers=workers, worker_init_fn=confine)
    with stoker_warnings() as texts:
        assert values(itertools.chain(loader, loader)) == [*range(16)] * 2
    return texts


several_cores = pytest.mark.skipif((os.cpu_count() or 1) < 2, reason="has only one core")


@linux_only
@several_cores
@pytest.mark.parametrize("where", ["parent", "workers"])
def test_several_workers_confined_to_one_core(where):
    (text,) = isolated(load_on_one_core, 2, where)
    assert_mentions(text, "core|CPU")


@linux_only
def test_one_worker_on_one_core():
    assert isolated(load_on_one_core, 1, "parent") == []


@linux_only
@several_cores
def test_each_worker_on_a_core_of_its_own():
    def confine(worker):
        os.sched_setaffinity(0, [sorted(os.sched_getaffinity(0))[worker]])

    assert values(DataLoader(Computed(), num_workers=2, worker_init_fn=confine)) == [*range(16)]


def test_seeding_in_the_training_process_beside_another_thread():
    loader = DataLoader(Computed(), 4, schedule="sample")
    with warns_once("another thread", "num_workers"), ThreadPoolExecutor(1) as pool:
        assert pool.submit(values, loader).result() == list(range(16))
