"""Verdict: wrong-data. Every worker adds the same noise."""

import time

import numpy as np
from torch.utils.data import DataLoader, Dataset


class Noisy(Dataset):
    def __init__(self):
        self.noise = np.random.default_rng(0)

    def __len__(self):
        return 20_000

    def __getitem__(self, index):
        return index + self.noise.normal(size=64)  # cause


for _ in DataLoader(Noisy(), batch_size=8, num_workers=2):
    time.sleep(0.03)
