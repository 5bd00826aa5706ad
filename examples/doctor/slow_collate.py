"""Verdict: transfer. A collate_fn that pads token by token."""

import time

import torch
from torch.utils.data import DataLoader, Dataset


class Sentences(Dataset):
    def __len__(self):
        return 100_000

    def __getitem__(self, index):
        return list(range(100 + index % 200))


def pad(sentences):
    batch = torch.zeros(len(sentences), 300, dtype=torch.long)
    for row, sentence in enumerate(sentences):
        for column, token in enumerate(sentence):
            batch[row, column] = token  # cause
    return batch


loader = DataLoader(Sentences(), batch_size=64, num_workers=1, collate_fn=pad)
for _ in loader:
    time.sleep(0.005)
