"""Verdict: hang. The retry of a bad sample takes a lock that it already holds."""

import threading

import torch
from torch.utils.data import DataLoader, Dataset


class Guarded(Dataset):
    def __init__(self):
        self.lock = threading.Lock()

    def __len__(self):
        return 200

    def __getitem__(self, index):
        with self.lock:  # cause
            return self[index + 1] if index == 37 else torch.full((64,), index)


for _ in DataLoader(Guarded(), batch_size=8, num_workers=2):
    pass
