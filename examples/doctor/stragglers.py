"""Verdict: stragglers. One clip in 60 comes from cold storage."""

import time

import torch
from torch.utils.data import DataLoader, Dataset


class Clips(Dataset):
    def __len__(self):
        return 200_000

    def __getitem__(self, index):
        time.sleep(0.001)
        if index % 60 == 17:
            time.sleep(0.3)  # cause
        return torch.full((3, 32, 32), index)


loader = DataLoader(Clips(), batch_size=8, num_workers=2)
for _ in loader:
    time.sleep(0.01)
