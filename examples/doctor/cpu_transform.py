"""Verdict: cpu. A transform written as a Python loop, with no workers."""

import time

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset


class Smooth:
    def __call__(self, signal):
        return [sum(signal[n : n + 32]) / 32 for n in range(len(signal) - 32)]  # cause


class ToTensor:
    def __call__(self, signal):
        return torch.from_numpy(np.array(signal, np.float32))


class Signals(Dataset):
    def __init__(self):
        self.transforms = [Smooth(), ToTensor()]

    def __len__(self):
        return 20_000

    def __getitem__(self, index):
        signal = np.sin(np.arange(4096) * index).tolist()
        for transform in self.transforms:
            signal = transform(signal)
        return signal


loader = DataLoader(Signals(), batch_size=16, shuffle=True)
for _ in loader:
    time.sleep(0.01)  # stands for a step on a GPU
