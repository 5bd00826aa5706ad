"""Verdict: io. An iterable dataset that waits for each record, with no workers."""

import itertools
import time

import torch
from torch.utils.data import DataLoader, IterableDataset


class Feed(IterableDataset):
    def __iter__(self):
        for number in itertools.count():
            time.sleep(0.004)  # cause
            yield torch.full((64,), number)


for _ in DataLoader(Feed(), batch_size=8):
    sum(range(1_000_000))
