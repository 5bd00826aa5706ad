"""With the same seeds, any run gives what torch's loader gives and leaves the generators alike."""

import functools
import random

import pytest
import torch
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from torch.utils import data

from stoker import DataLoader
from tests.support import samples
from tests.support.compare import LOADERS, assert_same, record_run
from tests.support.datasets import Computed, SizedStream, Stream, draws


def load(recipe, drawing, index):
    sample = samples.build(recipe, index)
    return (sample, draws()) if drawing else sample


class Batched(Computed):
    def __getitems__(self, indices):
        return [self[index] for index in reversed(indices)]


def table(_, size):
    return data.TensorDataset(torch.arange(size * 3.0).reshape(size, 3), torch.arange(size))


def backwards(dataset):
    return data.Subset(dataset, range(len(dataset))[::-1])


MAP_STYLE = {
    "plain": Computed,
    "getitems": Batched,
    "subset": lambda function, size: backwards(Computed(function, size)),
    "concat": lambda function, size: Computed(function, size - 1) + Computed(function, 1),
    "stack": lambda function, size: data.StackDataset(a=Computed(function, size), b=range(size)),
    "table": table,
    "subset of table": lambda function, size: backwards(table(function, size)),
}
STREAMS = {"stream": Stream, "sized stream": SizedStream}


def drawing_collate(batch):
    return data.default_collate(batch), draws()


def unchanged(batch):
    return batch


def reseed(worker):
    random.seed(torch.initial_seed() + 7 * worker)


ORDERS = {
    "sequential": lambda size: {},
    "shuffled": lambda size: {"shuffle": True},
    "weighted": lambda size: {"sampler": data.WeightedRandomSampler(range(1, size + 1), size + 2)},
    "with replacement": lambda size: {"sampler": data.RandomSampler(range(size), replacement=True)},
    "ragged": lambda size: {
        "batch_sampler": [list(range(n % 3, size))[: n + 1] or [0] for n in range(5)],
        "batch_size": 1,
        "drop_last": False,
    },
}


@st.composite
def arguments(draw):
    options = {
        "num_workers": draw(st.sampled_from([2, 0, 1, 3])),
        "batch_size": draw(st.sampled_from([3, 1, 2, 5, None])),
        "collate_fn": draw(st.sampled_from([None, None, unchanged, drawing_collate])),
    }
    if options["batch_size"] is not None:
        options["drop_last"] = draw(st.booleans())
    elif options["collate_fn"] is drawing_collate:
        options["collate_fn"] = None
    if options["num_workers"]:
        options["prefetch_factor"] = draw(st.sampled_from([None, 1, 3]))
        options["persistent_workers"] = draw(st.booleans())
        options["worker_init_fn"] = draw(st.sampled_from([None, reseed]))
    return options


runs = given(
    recipe=samples.recipes,
    drawing=st.booleans(),
    size=st.sampled_from([11, 2, 6, 17]),
    order=st.sampled_from(list(ORDERS)),
    options=arguments(),
    own_generator=st.booleans(),
    epochs=st.lists(st.sampled_from([None, None, 1, 3]), min_size=2, max_size=3),
    seed=st.integers(0, 2**32 - 1),
)
quick = settings(
    max_examples=9,
    derandomize=True,
    database=None,
    deadline=None,
    phases=[Phase.generate],
    suppress_health_check=list(HealthCheck),
)


@pytest.mark.quick_start
@pytest.mark.parametrize("kind", [*MAP_STYLE, *STREAMS])
@quick
@runs
def test_any_run(kind, recipe, drawing, size, order, options, own_generator, epochs, seed):
    if kind in STREAMS:
        order = "sequential"
        if options.get("persistent_workers"):
            # After a break, how far torch's workers read into a stream depends on timing.
            epochs = [None] * len(epochs)

    def run(cls):
        dataset = (MAP_STYLE | STREAMS)[kind](functools.partial(load, recipe, drawing), size)
        generator = torch.Generator().manual_seed(seed) if own_generator else None
        loader = cls(dataset, generator=generator, **options | ORDERS[order](size))
        return record_run(loader, epochs, seed)

    assert_same(*map(run, LOADERS), "epochs")


@pytest.mark.usefixtures("route")
@pytest.mark.parametrize("collate", [None, unchanged])
@pytest.mark.parametrize("shape", [(3, 4, 5), "large"], ids=["small", "large"])
@pytest.mark.parametrize("layout", samples.LAYOUTS)
def test_every_dtype(layout, shape, collate):
    leaves = [("tensor", dtype, shape, layout) for dtype in samples.TORCH_DTYPES]
    leaves += [("array", dtype, shape, layout) for dtype in samples.NUMPY_DTYPES]
    dataset = Computed(functools.partial(samples.build, ("dict", leaves)), 3)
    # Nothing is drawn, so torch needs no worker, from which it would pass each tensor by itself.
    want = list(data.DataLoader(dataset, 2, collate_fn=collate))
    assert_same(list(DataLoader(dataset, 2, num_workers=1, collate_fn=collate)), want)


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ([1], (1,)),
        (0.0, -0.0),
        ({"a": 1, "b": 2}, {"b": 2, "a": 1}),
        (torch.zeros(2), -torch.zeros(2)),
        (torch.zeros(2), torch.zeros(1, 2)),
        (torch.zeros(2), torch.zeros(2, dtype=torch.int32)),
    ],
)
def test_the_comparison_sees_small_differences(one, other):
    with pytest.raises(AssertionError):
        assert_same(one, other)
