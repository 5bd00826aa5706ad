"""A hang with no message: Pillow, pickled features, a custom transform and an early break.

Computing the statistics starts OpenMP's threads in the training process. The transform then asks
for threads in a worker, and under torch waits for ever for those that the fork left behind.
stoker stops them before it forks, so the worker starts its own.
"""

import pickle
import tempfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch.utils.data import Dataset

from stoker import DataLoader  # was: from torch.utils.data import DataLoader


class Standardize:
    def __init__(self, mean, std):
        self.mean, self.std = mean, std

    def __call__(self, image):
        torch.set_num_threads(2)
        return (image - self.mean) / self.std


class ImagesWithFeatures(Dataset):
    def __init__(self, folder, transform=None):
        self.paths = sorted(folder.glob("*.jpg"))
        self.transform = transform

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        path = self.paths[index]
        image = torch.from_numpy(np.array(Image.open(path).convert("RGB"), np.float32))
        with open(path.with_suffix(".pkl"), "rb") as file:
            features = pickle.load(file)
        return self.transform(image) if self.transform else image, features


class FirstBatches:
    def __init__(self, loader, count):
        self.loader, self.count = loader, count

    def __iter__(self):
        for step, batch in enumerate(self.loader):
            if step == self.count:
                break
            yield batch


def make_data(folder):
    for number in range(64):
        pixels = np.random.randint(0, 256, (256, 256, 3), np.uint8)
        Image.fromarray(pixels).save(folder / f"{number:02}.jpg")
        with open(folder / f"{number:02}.pkl", "wb") as file:
            pickle.dump(np.random.rand(128).astype(np.float32), file)


def main(folder):
    make_data(folder)
    raw = ImagesWithFeatures(folder)
    pixels = torch.stack([raw[index][0] for index in range(16)])
    dataset = ImagesWithFeatures(folder, Standardize(pixels.mean(), pixels.std()))

    batches = FirstBatches(DataLoader(dataset, batch_size=4, shuffle=True, num_workers=2), 5)
    for epoch in range(3):
        samples = sum(len(images) for images, _ in batches)
        print(f"epoch {epoch}: {samples} samples")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
