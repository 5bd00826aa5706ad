"""Datasets whose samples wait, and the wrapper that lets a run be checked and timed."""

import http.client
import random
import threading
import time
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset

from benchmarks.tuned import server

# Not on the dataset, which some peers pickle.
_this_thread = threading.local()


class Stamped(Dataset[tuple[Tensor, int, int]]):
    """Gives each sample with its index and the moment at which it began to load."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> tuple[Tensor, int, int]:
        began = time.monotonic_ns()
        return self.dataset[index][0], index, began


class Sleeps(Dataset[tuple[Tensor, int]]):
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
    """One keep-alive connection for each thread."""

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


class PillowImages(Dataset[tuple[Tensor, int]]):
    def __init__(self, folder: Path, length: int) -> None:
        from torchvision import transforms

        self.paths = sorted(map(str, folder.glob("*.jpg")))
        self.length = length
        self.transform = transforms.ToTensor()

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        with Image.open(self.paths[index % len(self.paths)]) as image:
            return self.transform(image), index


def _decode(record: bytes) -> Tensor:
    return torch.frombuffer(bytearray(record), dtype=torch.float32)
