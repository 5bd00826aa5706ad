"""Verdict: not-bottleneck. A model that takes far longer than its tensors, with no workers."""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.set_num_threads(1)
data = TensorDataset(torch.randn(4096, 256), torch.randint(10, (4096,)))
model = nn.Sequential(nn.Linear(256, 4096), nn.ReLU(), nn.Linear(4096, 10))
loader = DataLoader(data, batch_size=256, shuffle=True)
for _ in range(1000):
    for features, labels in loader:
        nn.functional.cross_entropy(model(features), labels).backward()
