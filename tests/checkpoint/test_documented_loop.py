"""The loop of docs/resume.md trains exactly the steps of an unbroken run, or is told that not."""

import itertools
import random

import pytest
from torch.utils.data import IterableDataset

from stoker import DataLoader
from tests.support.compare import seed_everything
from tests.support.datasets import Computed, SizedStream, Stream
from tests.support.messages import stoker_warnings, warns_once

EPOCHS = 3
LOADERS = {
    "map-style": lambda **more: DataLoader(Computed(size=6), 2, shuffle=True, **more),
    "stream with a length": lambda **more: DataLoader(SizedStream(size=6), 2, **more),
    "stream": lambda **more: DataLoader(Stream(size=6), 2, **more),
}


def train(loader, first_epoch=0, peek=None):
    """The batches, and the checkpoint after each."""
    steps = []
    if peek == "before":
        next(iter(loader))
    for _ in range(first_epoch, EPOCHS):
        for batch in loader:
            if peek == "inside":
                next(iter(loader))
            steps.append((batch.tolist(), loader.state_dict()))
    return steps


@pytest.mark.parametrize(
    ("peek", "workers"), [(None, 0), ("before", 0), ("inside", 0), (None, 1), ("before", 1)]
)
@pytest.mark.parametrize("name", LOADERS)
def test_from_a_save_at_any_step(name, peek, workers):
    seed_everything()
    whole = train(LOADERS[name](num_workers=workers), peek=peek)
    assert len(whole) == 3 * EPOCHS
    for step, (_, state) in list(enumerate(whole, 1))[:: 1 + workers]:
        loader = LOADERS[name](num_workers=workers)
        with stoker_warnings():  # that a stream is fast-forwarded
            loader.load_state_dict(state)
        rest = train(loader, state["epoch"], peek if peek == "inside" else None)
        assert [batch for batch, _ in rest] == [batch for batch, _ in whole[step:]], step


def test_a_sampler_that_reads_on_between_epochs_is_warned_of():
    class Steps:
        def __init__(self):
            self.stream = iter(random.Random(0).sample(range(16), 16))

        def __iter__(self):
            return itertools.islice(self.stream, 4)

    loader = DataLoader(Computed(), 4, sampler=Steps())
    list(loader)
    with warns_once("Steps.stream"):
        DataLoader(Computed(), 4, sampler=Steps()).load_state_dict(loader.state_dict())


def test_a_streams_state_that_lacks_its_position_is_warned_of():
    class Forgetful(IterableDataset):
        def __iter__(self):
            return iter(range(12))

        def state_dict(self):
            return {"epoch": 0}

        def load_state_dict(self, state):
            pass

    loader, resumed = DataLoader(Forgetful(), 2), DataLoader(Forgetful(), 2)
    list(itertools.islice(loader, 4))
    with warns_once("state_dict", "position"):
        resumed.load_state_dict(loader.state_dict())
        list(resumed)


def test_a_loop_that_takes_a_first_batch_at_each_step_is_not_kept_at_the_checkpoint():
    loader = DataLoader(Computed(size=400), 4, shuffle=True)
    loader.load_state_dict(loader.state_dict())
    with warns_once("same batch", "keep one iterator"):
        batches = [tuple(next(iter(loader)).tolist()) for _ in range(6)]
    assert len(set(batches)) == 5
