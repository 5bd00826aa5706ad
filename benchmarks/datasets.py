"""The datasets, written as for torch's loader and with no knowledge of stoker.

Where distinct samples would cost too much disk or memory, an epoch goes round a smaller set.
torchvision and OpenCV are imported only by the datasets that use them, since a loaded library
adds to the cost of every fork.
"""

import http.client
import random
import threading
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset, TensorDataset

from benchmarks import server

CLASSES = 10
# Not on the dataset, which some peers pickle.
_this_thread = threading.local()


class AugmentedPhotos(Dataset[tuple[Tensor, int]]):
    """The usual ImageNet training recipe."""

    def __init__(self, folder: Path, length: int) -> None:
        from torchvision import transforms

        self.paths = sorted(map(str, folder.glob("*.jpg")))
        self.length = length
        self.transform = transforms.Compose(
            [
                transforms.RandomResizedCrop(224),
                transforms.RandomHorizontalFlip(),
                transforms.ToTensor(),
                transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
            ]
        )

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        with Image.open(self.paths[index % len(self.paths)]) as image:
            return self.transform(image.convert("RGB")), index % CLASSES


class LargePhotos(Dataset[tuple[Tensor, int]]):
    """Whole photos, decoded by OpenCV."""

    def __init__(self, folder: Path, length: int) -> None:
        import cv2
        from torchvision import transforms

        # The standard advice for torch's loader: OpenCV's threads would compete with the workers.
        cv2.setNumThreads(0)
        self.paths = sorted(map(str, folder.glob("*.jpg")))
        self.length = length
        self.transform = transforms.ToTensor()

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        import cv2

        image = cv2.imread(self.paths[index % len(self.paths)])
        return self.transform(cv2.cvtColor(image, cv2.COLOR_BGR2RGB)), index % CLASSES


class Arrays(Dataset[tuple[Tensor, int]]):
    """Images that are in memory already."""

    def __init__(self, length: int) -> None:
        # 308 MB, so that samples come from memory and not from the processor's cache.
        self.images = torch.rand(512, 3, 224, 224)
        self.length = length

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return self.images[index % len(self.images)], index % CLASSES


class Rows(Dataset[tuple[Tensor, Tensor]]):
    """Rows of 64 floats, each with a label."""

    def __init__(self, length: int) -> None:
        self.features = torch.rand(length, 64)
        self.labels = torch.randint(CLASSES, (length,))

    def __len__(self) -> int:
        return len(self.features)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        return self.features[index], self.labels[index]


class DetectionTargets(Dataset[dict[str, Tensor]]):
    """Targets as torchvision's detection models take them, with 1 to 14 objects an image."""

    def __init__(self, length: int) -> None:
        rng = np.random.default_rng(0)
        self.annotations = [
            {
                "boxes": rng.random((objects, 4), np.float32),
                "labels": rng.integers(CLASSES, size=objects),
                "area": rng.random(objects, np.float32),
                "iscrowd": np.zeros(objects, np.int64),
            }
            for objects in rng.integers(1, 15, length)
        ]

    def __len__(self) -> int:
        return len(self.annotations)

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        return {name: torch.from_numpy(values) for name, values in self.annotations[index].items()}


def table(length: int) -> TensorDataset:
    return TensorDataset(torch.rand(length, 20), torch.randint(CLASSES, (length,)))


class Sleeps(Dataset[tuple[Tensor, int]]):
    """Samples that sleep for `seconds`, and a share of them for `slow`."""

    def __init__(self, length: int, seconds: float, slow_share: float = 0, slow: float = 0) -> None:
        # Drawn at random: a regular spacing would fall in step with the workers' turns.
        stragglers = set(random.Random(0).sample(range(length), round(length * slow_share)))
        self.delays = [slow if index in stragglers else seconds for index in range(length)]
        self.records = [_decode(server.record(number)) for number in range(server.RECORDS)]

    def __len__(self) -> int:
        return len(self.delays)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        time.sleep(self.delays[index])
        return self.records[index % server.RECORDS], index


class HttpRecords(Dataset[tuple[Tensor, int]]):
    """Records from `server`, with one keep-alive connection for each thread."""

    def __init__(self, port: int, length: int) -> None:
        self.port = port
        self.length = length

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        if not hasattr(_this_thread, "connection"):
            _this_thread.connection = http.client.HTTPConnection(server.HOST, self.port)
        _this_thread.connection.request("GET", f"/{index}")
        return _decode(_this_thread.connection.getresponse().read()), index


class PillowPhotos(AugmentedPhotos):
    """Whole photos, decoded by Pillow."""

    def __init__(self, folder: Path, length: int) -> None:
        from torchvision import transforms

        super().__init__(folder, length)
        self.transform = transforms.ToTensor()

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        with Image.open(self.paths[index % len(self.paths)]) as image:
            return self.transform(image), index


def _decode(record: bytes) -> Tensor:
    return torch.frombuffer(bytearray(record), dtype=torch.float32)
