"""Verdict: transfer. Batches of 96 MiB, from samples that cost nothing to read."""

import time

import torch
from torch.utils.data import DataLoader, Dataset


class Scans(Dataset):
    def __init__(self):
        self.scans = torch.ones(8, 3, 1024, 1024)

    def __len__(self):
        return 100_000

    def __getitem__(self, index):
        return self.scans[index % 8]  # cause


loader = DataLoader(Scans(), batch_size=8, num_workers=1)
for _ in loader:
    time.sleep(0.001)
