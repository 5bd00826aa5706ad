"""Many strings in two arrays, which forked workers read without copying a page."""

from __future__ import annotations

import os
import re
from array import array
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray


class PackedBytes:
    def __init__(self, blob: NDArray[np.uint8], offsets: NDArray[np.int64]) -> None:
        self.blob, self.offsets = blob, offsets

    @classmethod
    def of(cls, items: Iterable[bytes]) -> PackedBytes:
        blob, offsets = bytearray(), array("q", [0])
        for item in items:
            blob += item
            offsets.append(len(blob))
        return cls(np.frombuffer(blob, np.uint8), np.frombuffer(offsets, np.int64))

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, index: int) -> bytes:
        return self.blob[self.offsets[index] : self.offsets[index + 1]].tobytes()

    def __iter__(self) -> Iterator[bytes]:
        return map(self.__getitem__, range(len(self)))


class PackedPaths(Sequence[str]):
    def __init__(self, paths: Iterable[str]) -> None:
        self._packed = PackedBytes.of(map(os.fsencode, paths))

    def __len__(self) -> int:
        return len(self._packed)

    def holds(self, text: str) -> bool:
        """Whether it is anywhere in the paths laid end to end."""
        return re.search(re.escape(os.fsencode(text)), self._packed.blob.data) is not None

    def __getitem__(self, index: Any) -> Any:
        place = range(len(self))[index]
        if isinstance(place, range):
            return [self[each] for each in place]
        return os.fsdecode(self._packed[place])
