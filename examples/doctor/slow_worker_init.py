"""Verdict: startup. Workers connect to a catalogue anew in each short epoch."""

import time

import torch
from torch.utils.data import DataLoader, Dataset


class Rows(Dataset):
    def __len__(self):
        return 160

    def __getitem__(self, index):
        return torch.full((64,), index)


def connect(worker_id):
    time.sleep(0.6)  # cause


loader = DataLoader(Rows(), batch_size=8, num_workers=2, worker_init_fn=connect)
for _ in range(1000):
    for _ in loader:
        time.sleep(0.01)
