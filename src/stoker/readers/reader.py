"""What all readers share: indexing, the sampler, and records that lie in several files."""

from __future__ import annotations

import bisect
import itertools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import Dataset

from stoker.readers.errors import unreadable
from stoker.readers.sampler import BlockSampler, Layout


class Reader(Dataset[Any]):
    """The base of the readers: a map-style dataset that can make a sampler to suit it."""

    def __len__(self) -> int:
        raise NotImplementedError

    def sampler(
        self,
        shuffle: bool = True,
        *,
        seed: int = 0,
        window: int | None = None,
        num_replicas: int | None = None,
        rank: int | None = None,
        drop_last: bool = False,
        batch_size: int | None = None,
        num_workers: int | None = None,
    ) -> BlockSampler:
        """An order that is cheap to read. Each pass over it is the next epoch.

        Args:
            shuffle: Shuffle blocks of neighbouring records, then mix `window` blocks at a time.
            seed: Must be the same on every rank.
            window: None leaves it to the reader.
            num_replicas: The number of ranks. None: from torch.distributed if initialised, or 1.
            rank: This process's. Each rank gets as many records.
            drop_last: Even out the ranks by leaving out a few records, not by repeating a few.
            batch_size: The loader's; give it with `num_workers`.
            num_workers: The loader's. Batches then come in turn from that many ranges of
                blocks, so that each worker reads its own.
        """
        return BlockSampler(
            self._layout(),
            shuffle=shuffle,
            seed=seed,
            window=window,
            num_replicas=num_replicas,
            rank=rank,
            drop_last=drop_last,
            batch_size=batch_size,
            num_workers=num_workers,
        )

    def _layout(self) -> Layout:
        raise NotImplementedError

    def _record(self, index: int) -> int:
        record = operator.index(index)
        length = len(self)
        if not -length <= record < length:
            raise IndexError(f"{type(self).__name__} has {length} records, so none is {record}.")
        return record % length


class FileRecords:
    """The records of several files, end to end.

    What cannot be read of a file counts as one last record of it, which raises the file's fault.
    The loss thus obeys `on_error` and is never silent.
    """

    def __init__(
        self, paths: Sequence[str], counts: Sequence[int], faults: dict[int, OSError]
    ) -> None:
        if faults and not any(counts):
            first = min(faults)
            raise unreadable(paths[first], faults[first])
        self.paths = paths
        self._counts = counts
        self._faults = faults
        lengths = (count + (file in faults) for file, count in enumerate(counts))
        self.starts = list(itertools.accumulate(lengths, initial=0))

    def __len__(self) -> int:
        return self.starts[-1]

    def locate(self, record: int) -> tuple[int, int]:
        file = bisect.bisect_right(self.starts, record) - 1
        return file, record - self.starts[file]

    def files_of(self, records: Iterable[int]) -> list[int]:
        """The file of each record."""
        return [self.locate(record % len(self))[0] for record in records]

    def is_readable(self, file: int, position: int) -> bool:
        return position < self._counts[file]

    def locate_readable(self, record: int) -> tuple[int, int]:
        file, position = self.locate(record)
        if not self.is_readable(file, position):
            extent = "the rest" if position else "all"
            what = f"record {record}, which stands for {extent} of {self.paths[file]}"
            raise unreadable(what, self._faults[file])
        return file, position

    def edges(self, block_starts: Callable[[int, int], Iterable[int]]) -> NDArray[np.int64]:
        """`block_starts(part, count)` tells where the blocks of a file begin."""
        inner = (
            self.starts[file] + start
            for file, count in enumerate(self._counts)
            for start in (block_starts(file, count) if count else ())
            if start < count
        )
        return np.unique(np.fromiter(itertools.chain(self.starts, inner), np.int64))
