"""Threads that overlap the reads of one batch: ToTensor on 1024x1024 JPEGs in a thread pool.

In the training process each of the pool's threads starts an OpenMP team of its own, which can be
slower than a plain loop. Workers avoid that, but under torch they hang: they inherit the pool
without its threads. stoker gives each worker a pool that works.
"""

import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from PIL import Image
from torch.utils.data import Dataset
from torchvision.transforms import ToTensor

from stoker import DataLoader  # was: from torch.utils.data import DataLoader


def is_full_size(path):
    with Image.open(path) as image:
        return image.size == (1024, 1024)


class LargeImages(Dataset):
    def __init__(self, folder):
        self.pool = ThreadPoolExecutor(4)
        paths = sorted(folder.glob("*.jpg"))
        checks = self.pool.map(is_full_size, paths)
        self.paths = [path for path, keep in zip(paths, checks, strict=True) if keep]
        self.transform = ToTensor()

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        with Image.open(self.paths[index]) as image:
            return self.transform(image), index

    def __getitems__(self, indices):
        return list(self.pool.map(self.__getitem__, indices))


def make_data(folder):
    for number in range(48):
        Image.new("RGB", (1024, 1024), (5 * number,) * 3).save(folder / f"{number:02}.jpg")


def main(folder):
    make_data(folder)
    loader = DataLoader(LargeImages(folder), batch_size=8, num_workers=2)
    started = time.perf_counter()
    count = matching = 0
    for images, indices in loader:
        count += len(images)
        matching += int(((images.mean(dim=(1, 2, 3)) * 255 / 5).round() == indices).sum())
    rate = count / (time.perf_counter() - started)
    print(f"{count} images, {matching} with the right pixels, {rate:.0f} images/s")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
