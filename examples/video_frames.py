"""Video: an iterable dataset that opens cv2.VideoCapture in __init__, read by 3 workers.

torch's workers hang in the inherited capture. stoker reopens it, and the file of labels, in each
worker. The dataset's split has a bug, too: it drops the frames left over by the division. stoker
delivers what the dataset yields, and warns that this is less than its len.
"""

import itertools
import tempfile
from pathlib import Path

import cv2
import numpy as np
from torch.utils.data import IterableDataset, get_worker_info

from stoker import DataLoader  # was: from torch.utils.data import DataLoader


class LabelledFrames(IterableDataset):
    def __init__(self, video_path, labels_path):
        self.capture = cv2.VideoCapture(str(video_path))
        self.frame_count = int(self.capture.get(cv2.CAP_PROP_FRAME_COUNT))
        self.labels = open(labels_path)  # noqa: SIM115

    def __del__(self):
        self.capture.release()
        self.labels.close()

    def __len__(self):
        return self.frame_count

    def __iter__(self):
        info = get_worker_info()
        worker, workers = (info.id, info.num_workers) if info else (0, 1)
        share = self.frame_count // workers
        start = worker * share
        self.labels.seek(0)
        for position, line in itertools.islice(enumerate(self.labels), start, start + share):
            self.capture.set(cv2.CAP_PROP_POS_FRAMES, position)
            _, frame = self.capture.read()
            yield {"frame": frame, "label": int(line), "worker": worker}


def make_data(folder):
    """Label each frame with the column of the bar drawn in it."""
    writer = cv2.VideoWriter(
        str(folder / "clip.mp4"), cv2.VideoWriter_fourcc(*"mp4v"), 25, (416, 96)
    )
    for number in range(101):
        frame = np.zeros((96, 416, 3), np.uint8)
        frame[:, 4 * number : 4 * number + 4] = 255
        writer.write(frame)
    writer.release()
    (folder / "labels.txt").write_text("".join(f"{number}\n" for number in range(101)))


def main(folder):
    make_data(folder)
    dataset = LabelledFrames(folder / "clip.mp4", folder / "labels.txt")
    labels, workers, matching = set(), set(), 0
    for batch in DataLoader(dataset, batch_size=4, num_workers=3):
        columns = batch["frame"].sum(dim=(1, 3)).argmax(dim=1) // 4
        matching += int((columns == batch["label"]).sum())
        labels.update(batch["label"].tolist())
        workers.update(batch["worker"].tolist())
    print(
        f"{len(labels)} of {len(dataset)} frames from {len(workers)} workers, "
        f"{matching} with the right label"
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
