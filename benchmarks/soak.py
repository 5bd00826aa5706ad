"""Several loaders at once, with random faults, early breaks and checkpoints, for a long time.

Every sample is checked against its index, and every finished epoch for each index once. After
each round, with only the persistent workers left, it counts memory, descriptors and children.
It fails if the last quarter of the rounds holds more than the second did.
"""

import argparse
import contextlib
import io
import random
import statistics
import sys
import time
import warnings
from collections import Counter
from collections.abc import Iterator
from typing import Any, ClassVar, NamedTuple

import numpy as np
import psutil
import torch
from PIL import Image
from torch.utils.data import Dataset, IterableDataset, get_worker_info
from torchvision import transforms

from stoker import DataLoader, StokerWarning

LENGTH = 240
UNREADABLE = 77
ROUND_STEPS = 400
STEPS_BETWEEN_FAULTS = 25  # more than a window, as a sample that is hit twice rightly raises
MEMORY_SLACK = 16 * 2**20


def pixels(index: int) -> torch.Tensor:
    return torch.full((3, 64, 64), float(index))


class Records(Dataset[Any]):
    def __init__(self, unreadable: int | None = None) -> None:
        self.unreadable = unreadable

    def __len__(self) -> int:
        return LENGTH

    def __getitem__(self, index: int) -> Any:
        if index == self.unreadable:
            raise OSError("unreadable")
        return index, pixels(index)


class Photos(Records):
    """JPEGs through Pillow and torchvision, which take the fast image path and the cache.

    A sample has the values of its index only if its pixels are those that the libraries gave.
    """

    files: ClassVar[list[bytes]] = []
    expected: ClassVar[list[torch.Tensor]] = []
    transform = transforms.Compose(
        [transforms.Resize(48), transforms.CenterCrop(40), transforms.ToTensor()]
    )

    def __init__(self) -> None:
        super().__init__()
        while len(self.files) < LENGTH:
            noise = np.random.default_rng(len(self.files)).integers(256, size=(12, 16, 3))
            file = io.BytesIO()
            Image.fromarray(noise.astype(np.uint8)).resize((160, 120)).save(file, "JPEG")
            self.files.append(file.getvalue())
            self.expected.append(self._load(len(self.expected)))

    def _load(self, index: int) -> torch.Tensor:
        return self.transform(Image.open(io.BytesIO(self.files[index])).convert("RGB"))

    def __getitem__(self, index: int) -> Any:
        return index, pixels(index if self._load(index).equal(self.expected[index]) else -1)


class Stream(IterableDataset[Any]):
    start = place = 0

    def __iter__(self) -> Iterator[Any]:
        worker = get_worker_info()
        self.place, self.start = self.start, 0
        for index in range(worker.id, LENGTH, worker.num_workers)[self.place :]:
            self.place += 1
            yield index, pixels(index)

    def state_dict(self) -> int:
        return self.place

    def load_state_dict(self, place: int) -> None:
        self.start = place


def make(kind: str) -> DataLoader[Any]:
    if kind == "stream":
        return DataLoader(Stream(), 8, num_workers=2)
    options: dict[str, Any] = {
        "plain": {"num_workers": 2},
        "persistent": {"num_workers": 2, "persistent_workers": True},
        "sample": {"num_workers": 3, "schedule": "sample", "on_error": "skip"},
        "threads": {"num_workers": 1, "threads": 4},
        "local": {"threads": 2},
        "photos": {"num_workers": 2},
        "cached photos": {"num_workers": 2, "cache": "16M"},
    }[kind]
    dataset = Photos() if "photos" in kind else Records(UNREADABLE if kind == "sample" else None)
    return DataLoader(dataset, 8, shuffle=True, max_restarts=99, **options)


class Job:
    """One loader's loop, a step at a time."""

    def __init__(self, kind: str, chance: random.Random, tally: Counter[str]) -> None:
        self.kind, self.loader = kind, make(kind)
        self._chance, self._tally = chance, tally
        self._steps_since_fault = 0
        self.stop()

    def stop(self) -> None:
        self._iterator: Any = None
        self._seen: list[int] = []
        self._kept: Any = None

    def step(self) -> None:
        if self._iterator is None:
            self._iterator = iter(self.loader)
        batch = next(self._iterator, None)
        self._steps_since_fault += 1
        if batch is None:
            return self._end_epoch()
        for indices, values in filter(None, (batch, self._kept)):
            if not torch.equal(values, indices.float().view(-1, 1, 1, 1).expand_as(values)):
                raise SystemExit(f"{self.kind}: a sample's values are wrong")
        self._seen += batch[0].tolist()
        self._tally["batches"] += 1
        draw = self._chance.random()
        if draw < 0.005:
            self._tally["breaks"] += 1
            self.stop()
        elif draw < 0.01 and len(self._seen) < LENGTH - 8:
            self._resume()
        elif draw < 0.04 and self._steps_since_fault > STEPS_BETWEEN_FAULTS:
            self._strike()
        elif draw < 0.1:
            self._kept = batch

    def _end_epoch(self) -> None:
        skipped = self.loader.stats().errors
        if sorted(self._seen + skipped) != list(range(LENGTH)):
            raise SystemExit(f"{self.kind}: samples were lost or repeated")
        self._tally["epochs"] += 1
        self.stop()

    def _resume(self) -> None:
        if self.kind == "sample" and self.loader.stats().errors:
            return  # a new loader would not list the sample that this one has skipped
        state = self.loader.state_dict()
        self.loader.close()
        self.loader = make(self.kind)
        self.loader.load_state_dict(state)
        self._iterator = iter(self.loader)
        self._tally["resumes"] += 1

    def _strike(self) -> None:
        if workers := self._iterator._workers:
            self._steps_since_fault = 0
            victim = psutil.Process(self._chance.choice(workers).pid)
            # The loss of a stream's worker rightly raises.
            if self.kind != "stream" and self._chance.random() < 0.7:
                victim.kill()
                self._tally["kills"] += 1
            else:
                victim.suspend()
                time.sleep(self._chance.uniform(0, 0.05))
                victim.resume()
                self._tally["stops"] += 1

    def settle(self) -> None:
        """Every round ends alike: after a whole epoch, whose buffers the loader keeps."""
        self.stop()
        for _ in self.loader:
            pass


class Holdings(NamedTuple):
    memory: int
    descriptors: int
    children: int


def holdings() -> Holdings:
    own = psutil.Process()
    children, memory = own.children(recursive=True), 0
    for process in (own, *children):
        with contextlib.suppress(psutil.NoSuchProcess):
            memory += process.memory_full_info().pss
    return Holdings(memory, own.num_fds(), len(children))


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.soak", description=__doc__)
    parser.add_argument("--minutes", type=float, default=30.0)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--step", type=float, default=0.02, help="seconds that a step sleeps")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", StokerWarning)
    warnings.filterwarnings("ignore", "This DataLoader will create")
    torch.set_num_threads(1)
    chance, tally = random.Random(arguments.seed), Counter[str]()
    kinds = (
        "plain",
        "persistent",
        "sample",
        "threads",
        "local",
        "stream",
        "photos",
        "cached photos",
    )
    jobs = [Job(kind, chance, tally) for kind in kinds]
    rounds: list[Holdings] = []
    deadline = time.monotonic() + 60 * arguments.minutes
    while time.monotonic() < deadline or len(rounds) < 4:
        for _ in range(ROUND_STEPS):
            chance.choice(jobs).step()
            time.sleep(arguments.step)
        for job in jobs:
            job.settle()
        rounds.append(holdings())
    print(", ".join(f"{count:,} {name}" for name, count in sorted(tally.items())))
    photos, cached = (job.loader.stats() for job in jobs[-2:])
    print(f"fast image share: {photos.fast_image_share}, cache hits: {cached.cache_hits:,}")
    quarter, grew = len(rounds) // 4, False
    for column, name in enumerate(Holdings._fields):
        early, late = (
            statistics.median(one[column] for one in part)
            for part in (rounds[quarter : 2 * quarter], rounds[-quarter:])
        )
        unit, slack = (2**20, MEMORY_SLACK) if name == "memory" else (1, 4 * (name != "children"))
        print(f"{name}: {early / unit:,.0f} in the second quarter, {late / unit:,.0f} in the last")
        grew |= late > early + slack
    return int(grew)


if __name__ == "__main__":
    sys.exit(main())
