"""Verdict: cpu. OpenCV in a transform, after a preview has started its threads."""

import sys
from pathlib import Path

import cv2
import numpy as np
from torch.utils.data import DataLoader, Dataset


class Rescale:
    def __call__(self, sample):
        image = cv2.resize(sample["image"], (320, 320), interpolation=cv2.INTER_AREA)  # cause
        return {"image": image, "landmarks": sample["landmarks"] * 0.16}


class FaceLandmarks(Dataset):
    def __init__(self, path):
        self.image = cv2.imread(str(path))
        self.transform = Rescale()

    def __len__(self):
        return 100_000

    def __getitem__(self, index):
        return self.transform({"image": self.image, "landmarks": np.full((5, 2), 1.0 * index)})


def one_opencv_thread(worker_id):
    cv2.setNumThreads(1)  # repair


cv2.setNumThreads(2)
path = Path(sys.argv[1], "face.bmp")
cv2.imwrite(str(path), np.zeros((2000, 2000, 3), np.uint8))
dataset = FaceLandmarks(path)
preview = cv2.resize(dataset.image, (1500, 1500))
for _ in DataLoader(dataset, batch_size=4, num_workers=4, worker_init_fn=one_opencv_thread):
    pass
