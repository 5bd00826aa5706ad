"""With the same seeds, any run gives torch's batches and leaves torch's RNG states.

A case is drawn from its number and a seed. The quick mode runs a few for each kind of dataset.
`make test-differential CASES=5000 SEED=1` runs many, and `FIRST=1234 CASES=1` repeats one.
"""

import dataclasses
import functools
import itertools
import os
import random
import time
import traceback
import warnings

import pytest
import torch
from torch.utils import data

from stoker import DataLoader, StokerWarning
from tests.support import samples
from tests.support.compare import assert_same, generator_states, seed_everything
from tests.support.datasets import Computed, SizedStream, Stream, draws, share, worker_id

CASES, FIRST, SEED = (
    int(os.environ.get(f"DIFFERENTIAL_{name}") or 0) for name in ("CASES", "FIRST", "SEED")
)
QUICK_CASES_PER_KIND = 3
CASES_PER_TEST = 25
# The seconds that a step lasts in each of torch's runs of a case that races.
RACING_STEP_SECONDS = [0.02, 0, 0.1] * 15


class BadSample(ValueError):
    pass


def load(recipe, drawing, bad_index, index):
    if index == bad_index:
        raise BadSample
    sample = samples.build(recipe, index)
    return (sample, draws()) if drawing else sample


class Batched(Computed):
    def __getitems__(self, indices):
        return [self[index] for index in reversed(indices)]


class UnevenStream(Stream):
    """Each worker's shard is longer than the one before, and the first may be empty."""

    def __iter__(self):
        start = 100 * (worker_id() + 1)
        for index in range(self.size // 3 + 3 * max(worker_id(), 0)):
            yield self.function(start + index)


class ShuffledStream(Stream):
    """Draws in `__iter__` itself, which is no generator, so it goes on after an exception."""

    def __iter__(self):
        indices = list(share(range(self.size)))
        random.shuffle(indices)
        return map(self.function, indices)


class LazySampler(data.Sampler):
    """Draws each index when it is asked for, so the loader's look-ahead shows in the result."""

    def __init__(self, size):
        self.size = size

    def __iter__(self):
        for _ in range(self.size):
            yield (random.randrange(self.size) + int(torch.randint(self.size, ()))) % self.size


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
ITERABLE = {
    "iterable": Stream,
    "sized iterable": SizedStream,
    "uneven iterable": UnevenStream,
    "shuffled iterable": ShuffledStream,
}
DATASETS = MAP_STYLE | ITERABLE
ORDERS = {
    "sequential": lambda size: {},
    "shuffled": lambda size: {"shuffle": True},
    "weighted": lambda size: {"sampler": data.WeightedRandomSampler(range(1, size + 1), size + 2)},
    "with replacement": lambda size: {"sampler": data.RandomSampler(range(size), replacement=True)},
    "lazy": lambda size: {"sampler": LazySampler(size)},
    "ragged": lambda size: {
        "batch_sampler": [list(range(n % 3, size))[: n + 1] or [0] for n in range(5)],
        "batch_size": 1,
        "drop_last": False,
    },
}


def drawing_collate(batch):
    return data.default_collate(batch), draws()


def unchanged(batch):
    return batch


def reseed(worker):
    random.seed(torch.initial_seed() + 7 * worker)


def random_recipe(rng, depth=0):
    """A sample's type, for `samples.build`."""
    kind = rng.choice(["tensor", "array", "scalar", *["container"] * (2 - depth)])
    if kind == "scalar":
        return (rng.choice(list(samples.SCALARS)),)
    if kind == "container":
        parts = [random_recipe(rng, depth + 1) for _ in range(rng.randint(1, 3))]
        return rng.choice(list(samples.CONTAINERS)), parts
    dtype = rng.choice(samples.TORCH_DTYPES if kind == "tensor" else samples.NUMPY_DTYPES)
    return kind, dtype, rng.choice([*samples.SHAPES, "large"]), rng.choice(samples.LAYOUTS)


def random_options(rng):
    options = {"num_workers": rng.randint(0, 3), "batch_size": rng.choice([1, 2, 3, 5, None])}
    collates = [None, None, unchanged]
    if options["batch_size"] is not None:
        options["drop_last"] = rng.random() < 0.5
        collates.append(drawing_collate)
    options["collate_fn"] = rng.choice(collates)
    if options["num_workers"]:
        options["prefetch_factor"] = rng.choice([None, 1, 3])
        options["persistent_workers"] = rng.random() < 0.5
        options["worker_init_fn"] = rng.choice([None, reseed])
    return options


@dataclasses.dataclass
class Case:
    """A dataset, the loader's arguments and a training loop."""

    kind: str
    size: int
    recipe: tuple
    samples_draw: bool
    bad_index: int | None  # this sample raises, and the loop goes on
    order: str
    options: dict
    own_generator: bool
    epochs: list  # the number of steps before each epoch's break, or None
    loop_draws: bool
    seed: int

    @classmethod
    def numbered(cls, number):
        rng = random.Random(f"{SEED} {number}")
        kind = list(DATASETS)[number % len(DATASETS)]
        size = rng.choice([2, 6, 11, 17, 40])
        return cls(
            kind=kind,
            size=size,
            recipe=random_recipe(rng),
            samples_draw=rng.random() < 0.7,
            bad_index=rng.randrange(size) if rng.random() < 0.15 else None,
            order=rng.choice(list(ORDERS)) if kind in MAP_STYLE else "sequential",
            options=random_options(rng),
            own_generator=rng.random() < 0.5,
            epochs=rng.choices([None, None, None, 0, 1, 2, 3, 7], k=rng.randint(2, 3)),
            loop_draws=rng.random() < 0.5,
            seed=rng.getrandbits(32),
        )

    @property
    def races(self):
        """Whether torch's own result depends on timing, however slow the loop is.

        How far persistent workers have read at a break depends on when one's end is noticed.
        """
        breaks = any(steps is not None for steps in self.epochs[:-1])
        return self.kind in ITERABLE and breaks and self.options.get("persistent_workers", False)

    def run(self, loader_class, step_seconds):
        function = functools.partial(load, self.recipe, self.samples_draw, self.bad_index)
        loader = loader_class(
            DATASETS[self.kind](function, self.size),
            generator=torch.Generator().manual_seed(self.seed) if self.own_generator else None,
            **self.options | ORDERS[self.order](self.size),
        )
        seed_everything(self.seed)
        return [
            {
                "steps": list(itertools.islice(self.steps(iter(loader), step_seconds), steps)),
                "RNG states": generator_states(loader),
            }
            for steps in self.epochs
        ]

    def steps(self, iterator, seconds):
        while True:
            try:
                batch = next(iterator)
            except StopIteration:
                return
            except BadSample as error:
                # torch's frames hold the error, and a collected iterator waits 5 s for each worker.
                traceback.clear_frames(error.__traceback__)
                batch = BadSample
            time.sleep(seconds)
            yield batch, draws() if self.loop_draws else None

    def difference(self):
        """Where stoker's one run differs from torch's, or None if one of torch's equals it."""
        with warnings.catch_warnings():
            if self.bad_index is not None:  # a generator that raises ends early
                warnings.simplefilter("ignore", StokerWarning)
            try:
                got = self.run(DataLoader, 0)
            except StokerWarning as error:
                return str(error).splitlines()[0][:200]
        for seconds in RACING_STEP_SECONDS if self.races else [0]:
            want = self.run(data.DataLoader, seconds)
            try:
                assert_same(got, want, "epochs")
            except AssertionError as error:
                where = str(error).splitlines()[0][:200]
            else:
                return None
        return where


def check(numbers):
    cases = {number: Case.numbered(number) for number in numbers}
    differences = [
        f"case {number} differs: {where}\n    {case}"
        for number, case in cases.items()
        if (where := case.difference())
    ]
    if differences:
        pytest.fail("\n".join(differences), pytrace=False)


@pytest.mark.quick_start
@pytest.mark.parametrize("kind", DATASETS)
def test_a_few_runs(kind):
    of_kind = itertools.count(list(DATASETS).index(kind), len(DATASETS))
    without_sleeps = (number for number in of_kind if not Case.numbered(number).races)
    check(itertools.islice(without_sleeps, QUICK_CASES_PER_KIND))


if CASES:

    @pytest.mark.timeout(600)
    @pytest.mark.parametrize("first", range(FIRST, FIRST + CASES, CASES_PER_TEST))
    def test_many_runs(first):
        check(range(first, min(first + CASES_PER_TEST, FIRST + CASES)))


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
