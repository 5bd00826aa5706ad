"""A loader is served exactly, or it is left to its own iterator and the user can tell."""

import functools
import multiprocessing

import pytest
import torch
from torch.utils.data import ConcatDataset, Subset, dataloader

import stoker
from tests.support.datasets import Computed, with_worker
from tests.support.messages import warns_once
from tests.support.processes import in_own_process

TorchLoader = torch.utils.data.DataLoader
ALL = list(range(16))


def values(loader):
    return torch.cat(list(loader)).tolist()


def is_torchs(loader):
    return isinstance(iter(loader), dataloader._BaseDataLoaderIter)


class NamedContext(multiprocessing.context.ForkContext):
    _name = "own"


class MarkedProcess(multiprocessing.context.ForkProcess):
    pass


class ContextWithOwnProcess(multiprocessing.context.ForkContext):
    Process = MarkedProcess


@pytest.mark.parametrize("context", [NamedContext, ContextWithOwnProcess])
@in_own_process
def test_a_context_of_ones_own_is_left_to_torch(context):
    loader = stoker.DataLoader(Computed(), 4, num_workers=2, multiprocessing_context=context())
    with warns_once(f"context is a {context.__name__}"):
        assert values(loader) == ALL
        assert all(type(worker) is context.Process for worker in iter(loader)._workers)
    assert not loader.stats().served


def patch_torchs_iterator():
    """As SpeechBrain does, to skip into an epoch."""
    original = dataloader._BaseDataLoaderIter.__init__

    @functools.wraps(original)
    def skipping(self, loader):
        original(self, loader)
        for _ in range(getattr(loader, "skip", 0)):
            next(self._sampler_iter)

    dataloader._BaseDataLoaderIter.__init__ = skipping


@in_own_process
def test_a_patch_of_torchs_iterator_takes_effect_after_install():
    stoker.install()
    loader = TorchLoader(Computed(), 4)
    loader.skip = 2
    assert not is_torchs(loader)
    patch_torchs_iterator()
    with pytest.warns(stoker.StokerWarning, match=f"{__name__} has patched torch's iterator"):
        assert values(loader) == ALL[8:]
    with pytest.warns(stoker.StokerWarning, match="cannot save its position"):
        assert loader.state_dict() == {}


@pytest.mark.parametrize("installs", [False, True])
@in_own_process
def test_a_loader_written_for_stoker_stays_served_beside_a_patch(installs):
    if installs:
        stoker.install()
    patch_torchs_iterator()
    with pytest.warns(stoker.StokerWarning, match="no effect on a stoker.DataLoader"):
        assert values(stoker.DataLoader(Computed(), 4, batch_transform=abs)) == ALL


@pytest.mark.parametrize("workers", [0, 2])
def test_private_attributes_of_the_iterator_read_as_torchs(workers):
    names = "_num_yielded _num_workers _auto_collation _drop_last _dataset_kind _timeout _dataset"
    dataset, seen = Computed(), []
    for kind in (TorchLoader, stoker.DataLoader):
        iterator = iter(kind(dataset, 2, num_workers=workers))
        next(iterator)
        skipped = next(iterator._sampler_iter), iterator._next_index()
        next(iterator)
        read = [getattr(iterator, name) for name in names.split()]
        iterator._num_yielded = 10
        seen.append((skipped, read, values(iterator), iterator._num_yielded))
    assert seen[0] == seen[1]


def test_a_state_after_skipping_by_the_samplers_iterator_is_warned_of():
    loader = stoker.DataLoader(Computed(), 2)
    next(iter(loader)._sampler_iter)
    with pytest.warns(stoker.StokerWarning, match="_sampler_iter"):
        loader.state_dict()


def test_an_attribute_with_no_counterpart_names_the_way_out():
    iterator = iter(stoker.DataLoader(Computed()))
    with pytest.raises(AttributeError, match=r"(?s)has no _dataset_fetcher.*exclude="):
        iterator._dataset_fetcher  # noqa: B018
    with pytest.raises(AttributeError, match=r"(?s)another _collate_fn.*exclude="):
        iterator._collate_fn = list


@in_own_process
def test_a_subclass_that_uses_torchs_queues_is_left_to_torch():
    class Replacing(TorchLoader):
        def __iter__(self):
            iterator = super().__iter__()
            iterator._dataset_fetcher.collate_fn = lambda rows: -torch.tensor(rows)
            return iterator

    stoker.install()
    with pytest.warns(stoker.StokerWarning, match="uses _dataset_fetcher"):
        assert values(Replacing(Computed(), 4)) == [-index for index in ALL]


class MakesTorchs(TorchLoader):
    def _get_iterator(self):
        return dataloader._SingleProcessDataLoaderIter(self)


class LoadsItself(TorchLoader):
    def __iter__(self):
        for keys in self.batch_sampler:
            yield self.collate_fn([self.dataset[key] for key in keys])


class Looping:
    __iter__ = LoadsItself.__iter__  # as it is before install()


class LoadsByMixin(Looping, TorchLoader):
    pass


class WrapsIterator(TorchLoader):
    def _get_iterator(self):
        return map(abs, super()._get_iterator())


class WrapsInGenerator(TorchLoader):
    def __iter__(self):
        yield from super().__iter__()


@pytest.mark.parametrize("kind", [MakesTorchs, LoadsItself, LoadsByMixin])
@in_own_process
def test_a_class_with_its_own_iterator_says_what_it_ignores(kind):
    stoker.install(threads=2)
    plain = kind(Computed(), 4)
    assert values(plain) == ALL
    assert not plain.stats().served
    assert "an iterator of its own" in plain.stats().start_reason
    with pytest.warns(stoker.StokerWarning, match="cannot save its position"):
        state = plain.state_dict()
    with pytest.warns(stoker.StokerWarning, match="cannot load its position"):
        kind(Computed(), 4).load_state_dict(state)
    with pytest.warns(stoker.StokerWarning, match="ignores threads=3"):
        values(kind(Computed(), 4, threads=3))
    stoker.install(on_error="skip")
    with pytest.warns(stoker.StokerWarning, match="ignores on_error='skip'"):
        values(kind(Computed(), 4))
    assert "_stoker_hooks" not in vars(Looping.__iter__)


@pytest.mark.parametrize("kind", [WrapsIterator, WrapsInGenerator])
@in_own_process
def test_a_class_that_only_wraps_the_iterator_is_served_and_resumes(kind):
    stoker.install(on_error="skip")
    loader, resumed = (kind(Computed(), 4, num_workers=2) for _ in "ab")
    for step, _ in enumerate(loader):
        if step == 1:
            break
    assert not loader._stoker_state.iterators()
    assert loader.stats().served and loader.stats().batches == 2
    resumed.load_state_dict(loader.state_dict())
    assert values(resumed) == ALL[8:]


class Special(Computed):
    pass


class SpecialLoader(TorchLoader):
    pass


@in_own_process
def test_exclude_takes_classes_and_predicates():
    stoker.install(exclude=Special, num_workers=2, batch_transform=torch.neg)
    stoker.install(exclude=[SpecialLoader, lambda loader: loader.batch_size == 16])
    for loader in (
        TorchLoader(Special(), 4),
        TorchLoader(ConcatDataset([Subset(Special(), ALL)]), 4),
        SpecialLoader(Computed(), 4),
        TorchLoader(Computed(), 16),
    ):
        assert "exclude" in loader.stats().start_reason and not loader.stats().served
        assert is_torchs(loader) and loader.num_workers == 0
        assert values(loader) == ALL and loader.state_dict() == {}
    assert values(TorchLoader(Computed(), 4)) == [-index for index in ALL]
    with pytest.warns(stoker.StokerWarning, match="ignores on_error='skip'"):
        values(stoker.DataLoader(Special(), 4, on_error="skip"))


@pytest.mark.parametrize("exclude", ["Special", [3], Computed()], ids=["name", "number", "dataset"])
def test_a_bad_exclude_is_refused(exclude):
    with pytest.raises(TypeError, match="exclude takes a class"):
        stoker.install(exclude=exclude)
    assert torch.utils.data.DataLoader is TorchLoader


class Patches(torch.utils.data.Dataset):
    def __init__(self):
        self.parts = {"source": iter(TorchLoader(Computed(with_worker), None, num_workers=1))}

    def __len__(self):
        return 16

    def __getitem__(self, index):
        return next(self.parts["source"])[0]


@in_own_process
def test_a_dataset_that_holds_a_loader_gets_no_workers_from_install():
    stoker.install(num_workers=2)
    with pytest.warns(stoker.StokerWarning, match=r"keeps num_workers=0.*parts\['source'\]"):
        loader = TorchLoader(Patches(), 4)
    assert values(loader) == ALL


@in_own_process
def test_an_argument_of_a_newer_torch_goes_to_torchs_loader():
    older = TorchLoader.__init__

    def newer(self, *args, worker_method="multiprocessing", **kwargs):
        older(self, *args, **kwargs)
        self.worker_method = worker_method

    with pytest.raises(TypeError, match="worker_method"):
        stoker.DataLoader(Computed(), worker_method="thread")
    TorchLoader.__init__ = newer
    assert not is_torchs(stoker.DataLoader(Computed(), worker_method="multiprocessing"))
    with pytest.raises(TypeError, match="worker_methd"):
        stoker.DataLoader(Computed(), worker_methd="thread")
    loader = stoker.DataLoader(Computed(), 4, worker_method="thread")
    with pytest.warns(stoker.StokerWarning, match="worker_method='thread' is an argument"):
        assert is_torchs(loader)
    assert loader.worker_method == "thread"
    assert values(loader) == ALL


@in_own_process
def test_a_subclass_keeps_private_attributes_of_its_own():
    class Configured(TorchLoader):
        def __init__(self, *args):
            self._config = "mine"
            super().__init__(*args)
            self._state = self._options = "mine"

    stoker.install(batch_transform=torch.neg)
    loader = Configured(Computed(), 4)
    assert values(loader) == [-index for index in ALL]
    assert loader.state_dict()["epoch"] == 1 and loader.stats().batches == 4
    assert loader._config == loader._state == loader._options == "mine"
