"""stoker.install(), which is for good: each test has a process of its own."""

import copy
import functools
import inspect
import io
import pickle
import typing

import cloudpickle
import pytest
import torch
from torch.utils.data import DataLoader as BoundEarly

import stoker
from tests.support.datasets import Computed, Stream, with_worker
from tests.support.processes import in_own_process

T = typing.TypeVar("T")
make_early = functools.partial(BoundEarly, batch_size=2)


def by_stoker(loader):
    return type(iter(loader)).__module__.startswith("stoker.")


def values(loader):
    return torch.cat(list(loader)).tolist()


def broken_at_3(index):
    if index == 3:
        raise OSError("unreadable")
    return index


class CallsSuper(BoundEarly[T]):
    def __init__(self, dataset, device="mine", **kwargs):
        self.device = device
        super().__init__(dataset, **kwargs)


class CallsBaseByName(BoundEarly):
    def __init__(self, dataset, init=BoundEarly.__init__, **kwargs):
        init(self, dataset, **kwargs)


class Grandchild(CallsSuper):
    pass


SUBCLASSES = [CallsSuper, CallsBaseByName, Grandchild]


@in_own_process
def test_importing_stoker_installs_nothing():
    assert not by_stoker(torch.utils.data.DataLoader(Computed()))


@in_own_process
def test_every_name_means_stokers_class_however_often_it_is_called():
    for _ in range(3):
        stoker.install()
        assert torch.utils.data.DataLoader is stoker.DataLoader
        assert torch.utils.data.dataloader.DataLoader is stoker.DataLoader
        assert BoundEarly is stoker.DataLoader
        assert values(BoundEarly(Computed(), num_workers=2)) == list(range(16))


@in_own_process
def test_a_hidden_reference_to_torchs_class_makes_stokers_loaders():
    stoker.install()
    loader = make_early(Computed(), threads=2)
    assert type(loader) is stoker.DataLoader
    assert isinstance(loader, make_early.func)
    assert (loader.batch_size, loader.threads) == (2, 2)
    assert "batch_size" in inspect.signature(make_early.func).parameters
    for module in (pickle, cloudpickle):
        assert module.loads(module.dumps(make_early)).func is make_early.func


@pytest.mark.parametrize("kind", SUBCLASSES)
@in_own_process
def test_earlier_subclasses_and_their_loaders_are_served(kind):
    before = kind(Computed(), batch_size=4)
    stoker.install(batch_transform=torch.neg)
    for loader in (before, kind(Computed(), batch_size=4)):
        for same in (loader, copy.deepcopy(loader), pickle.loads(pickle.dumps(loader))):
            assert type(same) is kind
            assert isinstance(same, torch.utils.data.DataLoader)
            assert values(same) == [-index for index in range(16)]
            assert same.stats().batches == 4
            assert getattr(same, "device", None) == (None if kind is CallsBaseByName else "mine")


@in_own_process
def test_later_subclasses_of_torchs_class_are_served():
    stoker.install()

    class Registered:
        def __init_subclass__(cls, label, **kwargs):
            super().__init_subclass__(**kwargs)
            cls.label = label

    class Later(make_early.func[T], Registered, label="kept"):
        pass

    loader = Later[int](Computed(), on_error="skip")
    assert by_stoker(loader)
    assert (loader.label, loader.on_error) == ("kept", "skip")


class Closes:
    def close(self):
        return "the mixin's"


class MixedIn(BoundEarly, Closes):
    pass


@in_own_process
def test_a_mixin_keeps_the_methods_that_torch_left_to_it():
    stoker.install()

    class Later(BoundEarly, Closes):
        pass

    for kind in (MixedIn, Later):
        assert by_stoker(kind(Computed()))
        assert kind(Computed()).close() == "the mixin's"


class OnlyWraps(BoundEarly):
    def __init__(self, loader):
        self.loader = loader

    def __len__(self):
        return len(self.loader)

    def __iter__(self):
        return (batch + 1 for batch in self.loader)


@in_own_process
def test_a_subclass_that_only_wraps_a_loader_goes_on_working():
    stoker.install()
    with OnlyWraps(BoundEarly(Computed())) as wrapper:
        assert values(wrapper) == list(range(1, 17))
        assert wrapper.loader.stats().batches == 16


@in_own_process
def test_a_loader_made_before_gives_the_batches_it_would_have_given():
    def epochs(install):
        torch.manual_seed(0)
        loader = BoundEarly(Computed(), batch_size=4, shuffle=True, num_workers=2)
        first = iter(loader)
        seen = [next(first)]
        install()
        return values([*seen, *first, *loader]), loader

    expected, _ = epochs(lambda: None)
    found, loader = epochs(stoker.install)
    assert found == expected
    assert type(loader) is stoker.DataLoader
    assert loader.stats().batches == 4


@in_own_process
def test_a_loader_pickled_under_torch_loads():
    file = io.BytesIO()
    torch.save(BoundEarly(Computed(), batch_size=4), file)
    stoker.install()
    loader = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert by_stoker(loader)
    assert values(loader) == list(range(16))


@pytest.mark.parametrize("import_first", [True, False])
@in_own_process
def test_torchdatas_loader_keeps_its_iterator(import_first):
    if not import_first:
        stoker.install(num_workers=2, threads=2)
    from torchdata.stateful_dataloader import StatefulDataLoader

    stoker.install(num_workers=2, threads=2)
    loader, resumed = (StatefulDataLoader(Computed(), batch_size=4, num_workers=1) for _ in "ab")
    assert isinstance(loader, torch.utils.data.DataLoader)
    iterator = iter(loader)
    assert type(iterator).__module__.startswith("torchdata.")
    next(iterator)
    resumed.load_state_dict(loader.state_dict())
    assert values(resumed) == list(range(4, 16))


@in_own_process
def test_defaults_apply_where_a_loader_gives_none():
    stoker.install(on_error="skip")
    stoker.install(max_errors=7)
    loader = BoundEarly(Computed(broken_at_3, 6), batch_size=2)
    with pytest.warns(stoker.StokerWarning, match="Sample 3 was skipped"):
        assert values(loader) == [0, 1, 2, 4, 5]
    assert loader.max_errors == 7
    with pytest.raises(OSError, match="unreadable"):
        values(BoundEarly(Computed(broken_at_3), on_error="raise"))


@in_own_process
def test_defaults_that_a_stream_cannot_take_are_left_out():
    before = BoundEarly(Stream())
    stoker.install(schedule="sample", threads=4)
    for loader in (before, BoundEarly(Stream())):
        assert values(loader) == list(range(16))
    assert BoundEarly(Computed()).threads == 4


@pytest.mark.parametrize("workers", [0, 2])
@in_own_process
def test_num_workers_overrides_the_scripts(workers):
    scripts = [
        {},
        {"num_workers": 1, "prefetch_factor": 3, "persistent_workers": True, "timeout": 60},
    ]
    before = [BoundEarly(Computed(with_worker), **script) for script in scripts]
    stoker.install(num_workers=workers)
    for loader in (*before, *(BoundEarly(Computed(with_worker), **script) for script in scripts)):
        with loader:
            assert {int(worker) for _, worker in loader} == ({0, 1} if workers else {-1})


@pytest.mark.parametrize(
    ("defaults", "error", "message"),
    [
        ({"thread": 2}, TypeError, "no argument 'thread'. Did you mean 'threads'"),
        ({"batch_size": 2}, TypeError, "no argument 'batch_size'"),
        ({"on_error": "ignore"}, ValueError, "on_error must be"),
        ({"num_workers": -1}, ValueError, "num_workers=-1"),
        ({"num_workers": 1.5}, ValueError, "num_workers=1.5"),
        ({"num_workers": "many"}, TypeError, "num_workers must be"),
    ],
)
@in_own_process
def test_a_bad_default_is_refused_and_changes_nothing(defaults, error, message):
    with pytest.raises(error, match=message):
        stoker.install(max_errors=7, **defaults)
    assert torch.utils.data.DataLoader is not stoker.DataLoader
    assert stoker.DataLoader(Computed()).max_errors == 100
