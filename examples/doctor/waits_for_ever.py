"""Verdict: hang. One sample polls for a file that never comes."""

import os
import time

import torch
from torch.utils.data import DataLoader, Dataset


class Downloads(Dataset):
    def __len__(self):
        return 200

    def __getitem__(self, index):
        while index == 37 and not os.path.exists(f"{__file__}.{index}"):
            time.sleep(0.5)  # cause
        return torch.full((64,), index)


for _ in DataLoader(Downloads(), batch_size=8, num_workers=2):
    pass
