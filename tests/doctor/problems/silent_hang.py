"""Verdict: not-bottleneck. A transform that hangs torch's workers, behind an early break."""

import itertools
import pickle
import time

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset


class Standardize:
    def __call__(self, image):
        torch.set_num_threads(2)  # repair
        return image - 0.5


class ImagesWithFeatures(Dataset):
    def __init__(self):
        self.features, self.transform = pickle.dumps(np.ones(128)), Standardize()

    def __len__(self):
        return 1000

    def __getitem__(self, index):
        image = torch.from_numpy(np.array(Image.new("L", (32, 32)), np.float32))
        return self.transform(image), pickle.loads(self.features)


torch.set_num_threads(2)
torch.rand(1000, 1000).std()
loader = DataLoader(ImagesWithFeatures(), batch_size=4, num_workers=2)
for _ in itertools.islice(loader, 8):
    time.sleep(0.15)
