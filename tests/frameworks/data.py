"""Samples that tell who loaded them, and what was done to their batch."""

from typing import NamedTuple

import torch
from torch.utils.data import get_worker_info

from tests.support.datasets import Stream, share

SIZE = 24
BATCH = 4


class Seen(NamedTuple):
    index: int
    draw: int
    by_stoker: int
    transforms: int


def in_stokers_worker():
    return type(get_worker_info()).__module__.startswith("stoker.")


def sample(index):
    return torch.tensor([index, torch.randint(1 << 30, ()), in_stokers_worker(), 0])


def broken_at_5(index):
    if index == 5:
        raise OSError("unreadable")
    return sample(index)


def mark(batch):
    """A batch_transform."""
    return batch + torch.tensor([0, 0, 0, 1])


def seen(batch):
    return [Seen(*row) for row in batch.tolist()]


def indices(rows):
    return [row.index for row in rows]


def served_and_marked(rows):
    return {(row.by_stoker, row.transforms) for row in rows} == {(1, 1)}


class ResumableStream(Stream):
    """Has no length, and speaks torchdata's protocol."""

    def __init__(self, split_by_rank=False):
        super().__init__(sample, SIZE)
        self.split_by_rank = split_by_rank
        self.given = self.start = 0

    def __iter__(self):
        self.given, self.start = self.start, 0
        return self._samples()

    def _samples(self):
        mine = range(self.size)
        if self.split_by_rank:
            mine = mine[torch.distributed.get_rank() :: torch.distributed.get_world_size()]
        for index in share(mine)[self.given :]:
            self.given += 1
            yield sample(index)

    def state_dict(self):
        return {"given": self.given}

    def load_state_dict(self, state):
        self.given = self.start = state["given"]
