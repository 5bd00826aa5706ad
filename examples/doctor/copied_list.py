"""Verdict: memory. Workers copy a long list of strings, page by page, by reading it."""

import time

from torch.utils.data import DataLoader, Dataset


class Captions(Dataset):
    def __init__(self):
        self.captions = [f"{number:0100}" for number in range(600_000)]

    def __len__(self):
        return len(self.captions)

    def __getitem__(self, index):
        return len(self.captions[index])  # cause


loader = DataLoader(Captions(), batch_size=512, shuffle=True, num_workers=2)
for _ in loader:
    time.sleep(0.01)
