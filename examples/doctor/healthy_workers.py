"""Verdict: not-bottleneck. Workers keep ahead of a slow step."""

import time

import torch
from torch.utils.data import DataLoader, Dataset


class Images(Dataset):
    def __len__(self):
        return 20_000

    def __getitem__(self, index):
        time.sleep(0.002)
        return torch.rand(3, 64, 64), index % 10


for _ in DataLoader(Images(), batch_size=16, shuffle=True, num_workers=2):
    time.sleep(0.05)
