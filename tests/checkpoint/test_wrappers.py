"""Behind a wrapper, a resume is exact and quiet, or else both the save and the load warn."""

import collections
import io
import itertools
import queue
import threading

import pytest
import torch
from tqdm import tqdm

from stoker import DataLoader, StokerWarning
from stoker.engine import short_epochs
from tests.support.messages import warns_once
from tests.support.short_epochs import force_short_epochs

SIZE = 8


@pytest.fixture(autouse=True, params=["usual", "short", "promoted"])
def iterator_kind(request, monkeypatch):
    force_short_epochs(monkeypatch, range)
    if request.param == "usual":  # no iterator is prompt enough
        monkeypatch.setattr(short_epochs, "_MAX_GAP", 0)
    elif request.param == "promoted":  # every batch is too slow
        monkeypatch.setattr(short_epochs, "_MAX_BATCH", -1)


def make(kind=DataLoader):
    return kind(range(SIZE), batch_size=1)


def with_bar(loader):
    return tqdm(loader, file=io.StringIO())


def delegating(loader):
    yield from loader


def cycling(loader):
    while True:
        for batch in loader:
            yield batch + 0


def restarting(loader):
    iterator = iter(loader)
    while True:
        try:
            batch = next(iterator)
        except StopIteration:
            iterator = iter(loader)
            batch = next(iterator)
        yield batch


class Moving:
    def __init__(self, loader):
        self.iterator = iter(loader)

    def __iter__(self):
        return self

    def __next__(self):
        return next(self.iterator).to("cpu")


def one_behind(loader):
    """As timm's and PyTorch Geometric's PrefetchLoader."""
    is_first, held = True, None
    for batch in loader:
        if not is_first:
            yield held
        is_first, held = False, batch
    yield held


def primed(loader):
    """As Accelerate's."""
    iterator = iter(loader)
    held = next(iterator)
    for batch in iterator:
        yield held
        held = batch
    yield held


def buffered(loader):
    waiting = collections.deque()
    for batch in loader:
        waiting.append(batch)
        if len(waiting) > 2:
            yield waiting.popleft()
    yield from waiting


class Preloading(Moving):
    """As Apex's data_prefetcher."""

    def __init__(self, loader):
        super().__init__(loader)
        self.preload()

    def preload(self):
        self.held = next(self.iterator, None)

    def __next__(self):
        batch = self.held
        if batch is None:
            raise StopIteration
        self.preload()
        return batch


def on_a_thread(loader):
    """As MONAI's ThreadDataLoader."""
    batches, iterator = queue.Queue(), iter(loader)
    thread = threading.Thread(target=lambda: [*map(batches.put, iterator)], name="filler")
    thread.start()
    thread.join()
    while not batches.empty():
        yield batches.get()


def state_after(loader, batches, steps):
    for step, _ in enumerate(batches, 1):
        if step == steps:
            return loader.state_dict()
    return loader.state_dict()


@pytest.mark.parametrize("steps", [1, 3])
@pytest.mark.parametrize(
    "wrap", [iter, with_bar, delegating, cycling, restarting, Moving, itertools.chain]
)
def test_a_wrapper_that_keeps_in_step_resumes_exactly_and_quietly(wrap, steps):
    loader, resumed = make(), make()
    resumed.load_state_dict(state_after(loader, wrap(loader), steps))
    assert torch.cat(list(resumed)).tolist() == list(range(steps, SIZE))


@pytest.mark.parametrize("steps", [1, 3, SIZE - 1])
@pytest.mark.parametrize("around", [delegating, lambda loader: loader])
@pytest.mark.parametrize("wrap", [one_behind, primed, buffered, Preloading, on_a_thread])
def test_a_wrapper_that_reads_ahead_is_named_on_saving_and_on_loading(wrap, around, steps):
    loader = make()
    name = "filler" if wrap is on_a_thread else rf"test_wrappers\.({wrap.__name__}|__init__)"
    with pytest.warns(StokerWarning, match=f"{name}.* takes batches from this loader before"):
        state = state_after(loader, with_bar(wrap(around(loader))), steps)
    with pytest.warns(StokerWarning, match="This resume is not exact"):
        make().load_state_dict(state)


@pytest.mark.parametrize("wrap", [one_behind, primed, buffered, Preloading])
def test_between_epochs_such_a_wrapper_holds_nothing(wrap):
    loader = make()
    around_another_loader = wrap(make())
    next(around_another_loader)
    state = state_after(loader, wrap(loader), SIZE + 1)
    make().load_state_dict(state)
    assert (state["epoch"], state["batches"]) == (1, 0)


def test_the_outer_of_two_like_wrappers_holds_batches_after_the_inner_has_ended():
    loader = make()
    with pytest.warns(StokerWarning, match="buffered takes batches"):
        state_after(loader, buffered(buffered(loader)), SIZE - 1)


class Repeating:
    def __init__(self, sampler):
        self.sampler = sampler

    def __iter__(self):
        while True:
            yield from self.sampler


class Endless(DataLoader):
    """As timm's MultiEpochsDataLoader and YOLO's InfiniteDataLoader."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        object.__setattr__(self, "batch_sampler", Repeating(self.batch_sampler))
        self.iterator = None

    def __len__(self):
        return len(self.batch_sampler.sampler)

    def __iter__(self):
        if self.iterator is None:
            self.iterator = super().__iter__()
        for _ in range(len(self)):
            yield next(self.iterator)


def test_epochs_that_are_cut_from_an_endless_iterator_are_warned_of():
    loader = make(Endless)
    with pytest.warns(StokerWarning, match="Endless cuts epochs of 8 batches.* 3 batches into"):
        state = state_after(loader, loader, 3)
    del state["inexact"]
    with pytest.warns(StokerWarning, match="not exact. Endless cuts epochs"):
        make(Endless).load_state_dict(state)


def test_an_iterator_from_before_the_state_was_loaded_says_that_it_does_not_resume():
    loader, resumed = make(), make()
    batches = cycling(resumed)
    next(batches)
    resumed.load_state_dict(state_after(loader, loader, 3))
    with warns_once("made before load_state_dict"):
        assert [next(batches).item(), next(batches).item()] == [1, 2]
