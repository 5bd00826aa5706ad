"""Verdict: memory. Each worker caches every sample that it has read."""

import time

import numpy as np
from torch.utils.data import DataLoader, Dataset


class Spectra(Dataset):
    def __init__(self):
        self.cache = {}

    def __len__(self):
        return 8000

    def __getitem__(self, index):
        if index not in self.cache:
            self.cache[index] = np.full(50_000, index, np.float32)  # cause
        return self.cache[index][:64].copy()


loader = DataLoader(Spectra(), batch_size=8, num_workers=2)
for _ in loader:
    time.sleep(0.015)
