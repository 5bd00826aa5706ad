"""OpenCV in a transform: cv2.resize on dict samples, with 4 workers.

The preview starts OpenCV's thread pool. torch's workers inherit the pool without its threads, and
hang when they try to shrink it. stoker stops the pool before it forks.
"""

import tempfile
from pathlib import Path

import cv2
import numpy as np
from torch.utils.data import Dataset

from stoker import DataLoader  # was: from torch.utils.data import DataLoader


class Rescale:
    def __init__(self, size):
        self.size = size

    def __call__(self, sample):
        height, width = sample["image"].shape[:2]
        return {
            "image": cv2.resize(sample["image"], (self.size, self.size)),
            "landmarks": sample["landmarks"] * [self.size / width, self.size / height],
        }


class FaceLandmarks(Dataset):
    def __init__(self, folder, transform):
        self.paths = sorted(folder.glob("*.jpg"))
        self.landmarks = np.load(folder / "landmarks.npy")
        self.transform = transform

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        image = cv2.imread(str(self.paths[index]))
        return self.transform({"image": image, "landmarks": self.landmarks[index]})


def one_opencv_thread(worker_id):
    cv2.setNumThreads(1)


def make_data(folder):
    landmarks = np.random.randint(100, 900, (32, 5, 2))
    np.save(folder / "landmarks.npy", landmarks)
    for number, points in enumerate(landmarks):
        image = np.zeros((1000, 1200, 3), np.uint8)
        for point in points.tolist():
            cv2.circle(image, point, 12, (255, 255, 255), -1)
        cv2.imwrite(str(folder / f"{number:02}.jpg"), image)


def main(folder):
    make_data(folder)
    dataset = FaceLandmarks(folder, Rescale(768))
    print("preview:", dataset[0]["image"].shape)

    loader = DataLoader(
        dataset, batch_size=4, shuffle=True, num_workers=4, worker_init_fn=one_opencv_thread
    )
    images = aligned = 0
    for batch in loader:
        for image, landmarks in zip(batch["image"], batch["landmarks"].long(), strict=True):
            images += 1
            aligned += bool((image[landmarks[:, 1], landmarks[:, 0]] > 127).all())
    print(f"{images} images, {aligned} with their landmarks in place")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
