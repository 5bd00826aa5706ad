"""The constructor, attributes and length."""

import inspect
import os
import pickle
from copy import deepcopy

import pytest
import torch
from torch.utils import data

from stoker import DataLoader, StokerWarning
from tests.support.compare import (
    LOADERS,
    assert_same,
    assert_scenario_like_torch,
    generator_states,
    values,
)
from tests.support.datasets import Computed, SizedStream, Stream, worker_id
from tests.support.leaks import Baseline
from tests.support.processes import run_script


def test_takes_the_arguments_of_torch_and_adds_only_keywords():
    ours, theirs = (inspect.signature(cls.__init__).parameters for cls in LOADERS)
    for name, parameter in theirs.items():
        assert (ours[name].kind, ours[name].default) == (parameter.kind, parameter.default), name
    positional = [name for name in ours if ours[name].kind is not inspect.Parameter.KEYWORD_ONLY]
    assert positional == list(theirs)[: len(positional)]


@pytest.mark.parametrize(
    ("name", "default"),
    [
        ("on_error", "raise"),
        ("max_errors", 100),
        ("max_restarts", 3),
        ("stall_warning", 30.0),
        ("memory_limit", None),
    ],
)
def test_new_argument_default(name, default):
    assert inspect.signature(DataLoader).parameters[name].default == default


def test_is_a_generic_torch_loader():
    loader = DataLoader[int]([1, 2])
    assert isinstance(loader, data.DataLoader)
    assert values(loader) == [1, 2]


def test_stoker_warning_is_a_warning():
    assert issubclass(StokerWarning, Warning)


def test_import_starts_nothing_patches_nothing_and_needs_no_optional_package(tmp_path):
    output = run_script(
        tmp_path,
        """
        import signal, sys, threading
        import psutil, torch

        def state():
            optional = {"av", "cv2", "h5py", "lmdb", "PIL", "ray", "requests", "torchvision"}
            return (
                optional & set(sys.modules),
                dict(vars(torch.utils.data)),
                dict(torch.utils.data._utils.collate.default_collate_fn_map),
                [signal.getsignal(number) for number in signal.valid_signals()],
                threading.enumerate(),
                psutil.Process().children(),
            )

        before = state()
        from stoker import *
        print(state() == before)
        DataLoader(range(3))
        print(state() == before)
        """,
    )
    assert output == ("True\nTrue\n", "")


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("dataset", [[5, 6, 7], range(3), {0: 1.5, 1: 2.5}, "abc", torch.eye(3)])
def test_anything_indexable_is_a_dataset(dataset, workers):
    assert_scenario_like_torch(lambda cls: list(cls(deepcopy(dataset), 2, num_workers=workers)))


@pytest.mark.parametrize(
    "options",
    [{}, {"num_workers": 2}, {"batch_size": None}, {"batch_sampler": [[0]]}, {"shuffle": True}],
    ids=str,
)
def test_derived_attributes(options):
    def attributes(cls):
        loader = cls(Computed(), **options)
        plain = ["batch_size", "drop_last", "prefetch_factor", "collate_fn", "num_workers"]
        kinds = type(loader.sampler), type(loader.batch_sampler)
        return [getattr(loader, name) for name in plain], kinds

    assert_scenario_like_torch(attributes)


def test_construction_does_nothing(journal):
    baseline, before = Baseline(), generator_states(data.DataLoader([]))
    loader = DataLoader(Computed(journal.add), shuffle=True, num_workers=2, persistent_workers=True)
    assert baseline.leaks() == []
    assert journal.entries() == []
    assert_same(generator_states(loader), before)


@pytest.mark.parametrize(
    ("error", "options"),
    [
        (ValueError, {"num_workers": -1}),
        (ValueError, {"timeout": -1}),
        (ValueError, {"num_workers": 1, "prefetch_factor": -1}),
        (ValueError, {"prefetch_factor": 2}),
        (ValueError, {"persistent_workers": True}),
        (ValueError, {"multiprocessing_context": "spawn"}),
        (ValueError, {"num_workers": 1, "multiprocessing_context": "teleport"}),
        (ValueError, {"sampler": [0], "shuffle": True}),
        (ValueError, {"batch_sampler": [[0]], "batch_size": 2}),
        (ValueError, {"batch_sampler": [[0]], "shuffle": True}),
        (ValueError, {"batch_sampler": [[0]], "sampler": [0]}),
        (ValueError, {"batch_sampler": [[0]], "drop_last": True}),
        (ValueError, {"batch_size": None, "drop_last": True}),
        (ValueError, {"dataset": Stream(), "sampler": [0]}),
        (ValueError, {"dataset": Stream(), "batch_sampler": [[0]]}),
        (ValueError, {"dataset": Stream(), "shuffle": True}),
        (ValueError, {"batch_size": 0}),
        (ValueError, {"batch_size": 2.0}),
        (ValueError, {"batch_size": True}),
        (ValueError, {"drop_last": 1}),
        (ValueError, {"dataset": [], "shuffle": True}),
        (TypeError, {"num_workers": 1, "multiprocessing_context": 3}),
        (TypeError, {"no_such_argument": 1}),
    ],
)
def test_bad_argument_raises_what_torch_raises(error, options):
    for cls in LOADERS:
        with pytest.raises(error):
            cls(**{"dataset": Computed()} | options)


@pytest.mark.parametrize("options", [{"num_workers": 1, "prefetch_factor": 0}, {"timeout": 1}])
def test_argument_that_fails_only_at_iter(options):
    loader = DataLoader(Computed(), **options)
    with pytest.raises(AssertionError):
        iter(loader)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("on_error", "ignore"),
        ("on_error", None),
        *[(name, bad) for name in ("max_errors", "max_restarts") for bad in (-1, 1.5, "3")],
        *[("stall_warning", bad) for bad in (-1, "soon", float("nan"))],
        *[("memory_limit", bad) for bad in (-1, 0, "plenty")],
    ],
)
def test_bad_value_for_a_new_argument_names_it(name, value):
    with pytest.raises((ValueError, TypeError), match=name):
        DataLoader(Computed(), **{name: value})


def test_bad_on_error_lists_what_is_accepted():
    with pytest.raises(ValueError, match=r"raise.*skip.*replace"):
        DataLoader(Computed(), on_error="ignore")


@pytest.mark.skipif((os.cpu_count() or 99) > 8, reason="would start too many processes")
def test_more_workers_than_cpus_warns_at_construction_and_at_each_start():
    with pytest.warns(UserWarning, match="will create"):
        loader = DataLoader(Computed(), num_workers=os.cpu_count() + 1)
    with pytest.warns(UserWarning, match="will create"):
        list(loader)


@pytest.mark.parametrize(
    "name", ["dataset", "batch_size", "sampler", "batch_sampler", "drop_last", "persistent_workers"]
)
def test_fixed_attribute(name):
    with pytest.raises(ValueError, match=name):
        setattr(DataLoader(Computed()), name, None)


@pytest.mark.parametrize("persistent", [False, True])
def test_other_attributes_are_read_when_an_iterator_is_built(persistent):
    def scenario(cls):
        dataset = Computed(lambda _: worker_id())
        loader = cls(dataset, 4, num_workers=1, persistent_workers=persistent)
        loader.collate_fn = tuple
        first = list(loader)
        loader.collate_fn, loader.num_workers = list, 2
        return first, list(loader)

    assert_scenario_like_torch(scenario)


@pytest.mark.parametrize("kind", [Computed, SizedStream])
@pytest.mark.parametrize(
    ("options", "lengths"),
    [
        ({"batch_size": 4}, (3, 4)),
        ({"batch_size": 4, "drop_last": True}, (2, 3)),
        ({"batch_size": None}, (10, 13)),
    ],
)
def test_length_follows_the_dataset(kind, options, lengths):
    loader = DataLoader(kind(size=10), **options)
    before = len(loader)
    loader.dataset.size = 13
    assert (before, len(loader)) == lengths


def test_stream_without_a_length():
    with pytest.raises(TypeError):
        len(DataLoader(Stream()))


@pytest.mark.parametrize("workers", [0, 2])
def test_each_yield_beyond_a_reported_length_warns(workers):
    class Modest(Stream):
        def __len__(self):
            return self.size - 3

    loader = DataLoader(Modest(), batch_size=None, num_workers=workers)
    assert len(loader) == 13
    with pytest.warns(UserWarning, match="Length of IterableDataset") as caught:
        assert sorted(iter(loader)) == list(range(16))
    assert sum("Length of" in str(warning.message) for warning in caught) == 3


@pytest.mark.parametrize("workers", [0, 2])
def test_iterator_protocol(workers):
    iterator = iter(DataLoader(Computed(), 5, num_workers=workers))
    assert iter(iterator) is iterator
    assert len(iterator) == 4
    with pytest.raises(NotImplementedError):
        pickle.dumps(iterator)
    assert values(iterator) == list(range(16))
    assert next(iterator, "still over") == "still over"


@pytest.mark.parametrize("workers", [0, 2])
def test_two_iterators_are_independent(workers):
    def scenario(cls):
        loader = cls(Computed(size=24), 4, shuffle=True, num_workers=workers)
        leader, follower = iter(loader), iter(loader)
        return next(leader), list(zip(leader, follower, strict=False)), list(follower)

    assert_scenario_like_torch(scenario)


@pytest.mark.parametrize("workers", [0, 2])
def test_each_step_is_a_profiler_range(workers):
    iterator = iter(DataLoader(Computed(), 4, num_workers=workers))
    with torch.autograd.profiler.profile() as profile:
        for _ in range(3):
            next(iterator)
    names = [event.name for event in profile.function_events]
    assert sum(name.startswith("enumerate(DataLoader)#") for name in names) == 3


@pytest.mark.parametrize(("workers", "method"), [(0, "none"), (2, "fork")])
def test_stats_of_a_healthy_run(workers, method):
    context = "fork" if workers else None
    loader = DataLoader(Computed(), 4, num_workers=workers, multiprocessing_context=context)
    list(loader)
    stats = loader.stats()
    assert (stats.errors, stats.restarts) == ([], 0)
    assert (stats.workers, stats.start_method) == (workers, method)
