"""Verdict: cpu. A thread pool in the dataset, with more threads than the cores can run."""

import os
from concurrent.futures import ThreadPoolExecutor

from PIL import Image, ImageFilter
from torch.utils.data import DataLoader, Dataset


class Blur:
    def __call__(self, image):
        return image.filter(ImageFilter.GaussianBlur(3))  # cause


class LargeImages(Dataset):
    def __init__(self):
        self.pool = ThreadPoolExecutor(4)  # oversubscription
        self.image, self.transform = Image.new("RGB", (1024, 1024)), Blur()

    def __len__(self):
        return 100_000

    def read(self, index):
        return self.transform(self.image).getpixel((0, 0))

    def __getitems__(self, indices):
        return list(self.pool.map(self.read, indices))


os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
for _ in DataLoader(LargeImages(), batch_size=8):
    pass
