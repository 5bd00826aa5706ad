"""A set-up is one library with one choice of settings. These are torch's, stoker's and a loop's."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch.utils.data

from benchmarks.loaders import BASELINE, SUBJECT
from stoker import DataLoader


@dataclass
class Indices:
    """A sequential sampler that can be shortened between epochs without touching the dataset."""

    count: int

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[int]:
        return iter(range(self.count))


@dataclass(frozen=True)
class Setup:
    library: str
    settings: str
    build: Callable[[Any, Indices, int], Iterable[Any]]  # from dataset, sampler and batch size
    one_thread: bool = True  # for torch and OpenCV
    in_order: bool = True
    keeps_workers: bool = True  # if not, a warm-up would be lost

    def __str__(self) -> str:
        return f"{self.library} ({self.settings})"


def torch_loader(**settings: Any) -> Setup:
    return _data_loader(BASELINE, torch.utils.data.DataLoader, settings, one_thread=True)


def stoker_loader(*, one_thread: bool = True, **settings: Any) -> Setup:
    return _data_loader(SUBJECT, DataLoader, settings, one_thread)


def plain_loop(*, one_thread: bool) -> Setup:
    settings = "one torch thread" if one_thread else "torch's own threads"
    return Setup("plain loop", settings, _PlainLoop, one_thread)


def _data_loader(library: str, kind: Any, settings: dict[str, Any], one_thread: bool) -> Setup:
    def build(dataset: Any, indices: Indices, batch_size: int) -> Iterable[Any]:
        persistent = bool(settings.get("num_workers"))
        return kind(dataset, batch_size, sampler=indices, persistent_workers=persistent, **settings)

    described = ", ".join(f"{name}={value!r}" for name, value in settings.items())
    return Setup(library, described, build, one_thread)


class _PlainLoop:
    def __init__(self, dataset: Any, indices: Indices, batch_size: int) -> None:
        self._dataset = dataset
        self._batches = torch.utils.data.BatchSampler(indices, batch_size, drop_last=False)

    def __iter__(self) -> Iterator[Any]:
        for batch in self._batches:
            yield torch.utils.data.default_collate([self._dataset[index] for index in batch])
