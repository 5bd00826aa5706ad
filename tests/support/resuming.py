"""Datasets and samplers for checkpoints, and a run that stops and goes on in a new loader."""

import io
import itertools
import random

import numpy as np
import torch
from torch.utils.data import Dataset, IterableDataset, Sampler, get_worker_info


def seed_everything(seed):
    torch.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)


def draws(own):
    return [torch.rand(()).item(), random.random(), np.random.normal(), own.random()]


def as_lists(samples):
    return samples


class Drawing(Dataset):
    """Draws from every kind of generator, one of which it makes at its first sample."""

    def __init__(self, length=22):
        self.length = length
        self.own = np.random.default_rng(get_seed())

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        if not hasattr(self, "late"):
            self.late = random.Random(torch.initial_seed() if get_worker_info() else 3)
        return [index, *draws(self.own), self.late.random()]


def get_seed():
    """Differs between the run that saves and the one that resumes, as an unseeded one would."""
    return torch.initial_seed()


class Stream(IterableDataset):
    """Has no state_dict. Workers' shares are uneven."""

    def __init__(self, length=23):
        self.length = length
        self.own = random.Random(1)

    def share(self):
        info = get_worker_info()
        if info is None:
            return range(self.length)
        self.own.seed(self.own.random() + info.id)
        return range(self.length)[info.id * 5 :][: 5 if info.id + 1 < info.num_workers else None]

    def __iter__(self):
        for record in self.share():
            yield [record, *draws(self.own)]


class Stateful(Stream):
    place = passes = 0
    read = None  # a Journal

    def share(self):
        info = get_worker_info()
        if info is None:
            return range(self.length)
        return range(self.length)[info.id * 5 :][: 5 if info.id + 1 < info.num_workers else None]

    def make(self, record):
        if self.read is not None:
            self.read.add(record)
        return [record, torch.rand(()).item(), random.random()]


class ResetsAtItsEnd(Stateful):
    def __iter__(self):
        share = self.share()
        while self.place < len(share):
            self.place += 1
            yield [*self.make(share[self.place - 1]), self.passes]
        self.place, self.passes = 0, self.passes + 1

    def state_dict(self):
        return {"place": np.int64(self.place), "passes": self.passes}

    def load_state_dict(self, state):
        self.place, self.passes = int(state["place"]), state["passes"]


class StartsWhereTold(Stateful):
    start = 0

    def __iter__(self):
        self.place, self.start = self.start, 0
        for record in self.share()[self.place :]:
            self.place += 1
            yield self.make(record)

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.start = state["place"]


class Cursor:
    def __init__(self, items, make=lambda item: item):
        self.items, self.make, self.place = items, make, 0

    def __iter__(self):
        return self

    def __next__(self):
        if self.place == len(self.items):
            raise StopIteration
        self.place += 1
        return self.make(self.items[self.place - 1])

    def state_dict(self):
        return {"place": self.place, "items": self.items}

    def load_state_dict(self, state):
        self.place, self.items = state["place"], state["items"]


class HasStatefulIterator(Stateful):
    def __iter__(self):
        return Cursor(self.share(), self.make)


class DrawsAsItGoes(Sampler):
    def __iter__(self):
        return (random.randrange(22) for _ in range(22))


class ShufflesAtOnce(Sampler):
    def __init__(self):
        self.epoch, self.own = 0, np.random.RandomState(get_seed())

    def __iter__(self):
        self.epoch += 1
        return iter(np.roll(self.own.permutation(22), self.epoch + np.random.randint(9)))


class WithCursor(Sampler):
    def __iter__(self):
        return Cursor(torch.randperm(22).tolist())


class KeepsItsPlace(Sampler):
    """Only its state_dict can bring its order back."""

    def __init__(self):
        self.order, self.place = list(range(22)), 0

    def __iter__(self):
        while self.place < 22:
            self.place += 1
            yield self.order[self.place - 1]
        self.order, self.place = self.order[7:] + self.order[:7], 0

    def state_dict(self):
        return {"order": self.order, "place": self.place}

    def load_state_dict(self, state):
        self.order, self.place = state["order"], state["place"]


def stored(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def train(loader, epochs, *, first=0, states=None):
    """Each batch with a draw of the loop's. `states` gets (batches so far, epoch, state)."""
    seen = []

    def save(epoch):
        if states is not None:
            states.append((len(seen), epoch, stored(loader.state_dict())))

    with loader:
        save(first)
        for epoch in range(first, epochs):
            if type(loader.sampler).__module__.endswith(".distributed"):
                loader.sampler.set_epoch(epoch)
            iterator = iter(loader)
            save(epoch)
            for batch in iterator:
                random.random()
                seen.append((batch, None if loader.generator else torch.rand(()).item()))
                save(epoch)
            save(epoch + 1)
    return seen


def check_every_checkpoint(make_loader, *, epochs=3, every=1):
    seed_everything(0)
    states = []
    whole = train(make_loader(), epochs, states=states)
    ends = {done for (done, one, _), (_, other, _) in itertools.pairwise(states) if one != other}
    for number, (done, epoch, state) in enumerate(states):
        is_at_an_end = done in ends or done == 0
        after_last = done in ends and number + 1 < len(states) and states[number + 1][1] > epoch
        if epoch + after_last >= epochs or epoch == 2 or (number % every and not is_at_an_end):
            continue
        seed_everything(99)
        loader = make_loader()
        loader.load_state_dict(state)
        rest = train(loader, epochs, first=state["epoch"])
        assert rest == whole[done:], f"checkpoint {number}, after {done} batches"


class SavesItsFirstDraws(Sampler):
    """Its state is the generator as the pass began, and its place."""

    def __init__(self):
        self.own, self.place = torch.Generator().manual_seed(get_seed()), 0
        self.first = self.own.get_state()

    def __iter__(self):
        self.first = self.own.get_state()
        for index in torch.randperm(22, generator=self.own).tolist()[self.place :]:
            self.place += 1
            yield index
        self.place, self.first = 0, self.own.get_state()

    def state_dict(self):
        return {"first": self.first, "place": self.place}

    def load_state_dict(self, state):
        self.own.set_state(state["first"])
        self.place, self.first = state["place"], state["first"]


class StreamOfItsFirstDraws(SavesItsFirstDraws, IterableDataset):
    pass


class ShufflesByAGlobal(StartsWhereTold):
    """Its state is only its place."""

    def share(self):
        return np.random.permutation(super().share()).tolist()


class ShufflesInPlace(Sampler):
    def __init__(self):
        self.indices, self.passes = list(range(22)), 0

    def __iter__(self):
        self.passes += 1
        random.Random(self.passes).shuffle(self.indices)
        return iter(self.indices)
