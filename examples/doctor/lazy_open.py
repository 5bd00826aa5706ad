"""Verdict: startup. Each new worker reads an index when it is asked for its first sample."""

import time

import torch
from torch.utils.data import DataLoader, Dataset


class Archive(Dataset):
    def __init__(self):
        self.index = None

    def __len__(self):
        return 160

    def __getitem__(self, number):
        if self.index is None:
            time.sleep(0.6)  # cause
            self.index = list(range(160))
        return torch.full((64,), self.index[number])


loader = DataLoader(Archive(), batch_size=8, shuffle=True, num_workers=2)
for _ in range(1000):
    for _ in loader:
        time.sleep(0.01)
