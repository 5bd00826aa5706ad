"""With the cycle collector off, whatever is dropped is freed at once."""

import asyncio
import contextlib
import gc
import itertools
import weakref

import pytest
import torch

from stoker import DataLoader
from tests.support.datasets import Computed, Stream, faulty, image, raiser
from tests.support.leaks import Baseline, buffer_bytes
from tests.support.messages import stoker_warnings
from tests.support.processes import die, linux_only


@pytest.fixture(autouse=True)
def no_collector():
    gc.disable()
    yield
    gc.enable()


def failing():
    return faulty(raiser(KeyError), [5], 16, image)


LOADERS = {
    "plain": (lambda: Computed(image), {}),
    "shuffled": (lambda: Computed(image), {"shuffle": True}),
    "stream": (lambda: Stream(image), {}),
    "by sample": (lambda: Computed(image), {"schedule": "sample"}),
    "threads": (lambda: Computed(image), {"threads": 2}),
    "async": (lambda: Computed(lambda index: asyncio.sleep(0, image(index))), {}),
    "device": (lambda: Computed(image), {"device": "meta"}),
    "transform": (lambda: Computed(image), {"batch_transform": torch.neg}),
    "raises": (failing, {}),
    "raises in a thread": (failing, {"threads": 2}),
    "raises by sample": (failing, {"schedule": "sample"}),
    "stream raises": (lambda: Stream(failing().function), {}),
    "skips": (failing, {"on_error": "skip"}),
    "collate raises": (lambda: Computed(image), {"collate_fn": raiser(KeyError)}),
}


def run(name, batches, **options):
    make, more = LOADERS[name]
    loader = DataLoader(make(), 4, **options, **more)
    with stoker_warnings(), contextlib.suppress(KeyError):
        for _ in itertools.islice(loader, batches):
            loader.state_dict(), loader.stats()
    return weakref.ref(loader), weakref.ref(loader.dataset)


@pytest.mark.parametrize("batches", [2, None])
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("name", LOADERS)
def test_a_dropped_loader_frees_its_dataset_buffers_and_descriptors(name, workers, batches):
    baseline = Baseline()
    references = run(name, batches, num_workers=workers)
    assert [reference() for reference in references] == [None, None]
    assert not baseline.leaks()


@pytest.mark.parametrize(
    "options", [{"num_workers": "auto"}, {"num_workers": 2, "persistent_workers": True}]
)
def test_so_does_one_whose_workers_outlive_an_epoch_or_change(options):
    baseline = Baseline()
    assert [reference() for reference in run("plain", None, **options)] == [None, None]
    assert not baseline.leaks()


@linux_only
def test_so_does_one_that_has_lost_a_worker(flag):
    loader = DataLoader(faulty(lambda: flag.claim() and die(), [5], 16), 4, num_workers=2)
    with stoker_warnings():
        list(loader)
    dataset = weakref.ref(loader.dataset)
    del loader
    assert dataset() is None


@linux_only
def test_many_idle_loaders_hold_the_buffers_of_few():
    loaders = [DataLoader(Computed(image, 8), 4, num_workers=1) for _ in range(8)]
    held = []
    for loader in loaders:
        assert sum(len(batch) for batch in loader) == 8
        held.append(buffer_bytes())
    assert 0 < held[-1] <= 2 * max(held[:2])
