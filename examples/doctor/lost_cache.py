"""Verdict: io. The cache never helps, since each epoch's workers start without it."""

import time

import torch
from torch.utils.data import DataLoader, Dataset


class Features(Dataset):
    def __init__(self):
        self.cache = {}

    def __len__(self):
        return 96

    def __getitem__(self, index):
        if index not in self.cache:
            time.sleep(0.02)  # cause
            self.cache[index] = torch.full((64,), index)  # cache
        return self.cache[index]


loader = DataLoader(Features(), batch_size=8, num_workers=2)
for _ in range(3):
    for _ in loader:
        time.sleep(0.005)
