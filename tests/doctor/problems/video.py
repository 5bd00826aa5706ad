"""Verdict: wrong-data. A capture opened in __init__, and a split that drops frames."""

import sys
import time
from pathlib import Path

import cv2
import numpy as np
from torch.utils.data import DataLoader, IterableDataset, get_worker_info


class Frames(IterableDataset):
    def __init__(self, path):
        self.capture = cv2.VideoCapture(path)
        self.count = int(self.capture.get(cv2.CAP_PROP_FRAME_COUNT))

    def __len__(self):
        return self.count

    def __iter__(self):
        info = get_worker_info()
        share = self.count // info.num_workers  # hazard
        for position in range(info.id * share, (info.id + 1) * share):
            self.capture.set(cv2.CAP_PROP_POS_FRAMES, position)  # repair
            yield self.capture.read()[1]


path = str(Path(sys.argv[1], "clip.mp4"))
writer = cv2.VideoWriter(path, cv2.VideoWriter_fourcc(*"mp4v"), 25, (64, 64))
for number in range(20):
    writer.write(np.full((64, 64, 3), number, np.uint8))
writer.release()
for _ in DataLoader(Frames(path), batch_size=2, num_workers=3):
    time.sleep(0.15)
