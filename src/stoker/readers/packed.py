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
    """A list of byte strings, as their concatenation and their offsets in it."""

    def __init__(self, blob: NDArray[np.uint8], offsets: NDArray[np.int64]) -> None:
        self.blob = blob
        self.offsets = offsets

    @classmethod
    def of(cls, items: Iterable[bytes]) -> PackedBytes:
        blob = bytearray()
        offsets = array("q", [0])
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
    """A sequence of paths, kept as `PackedBytes`."""

    def __init__(self, paths: Iterable[str]) -> None:
        self._packed = PackedBytes.of(map(os.fsencode, paths))

    def __len__(self) -> int:
        return len(self._packed)

    def holds(self, text: str) -> bool:
        """Whether it is anywhere in the paths laid end to end."""
        return re.search(re.escape(os.fsencode(text)), self._packed.blob.data) is not None

    def __getitem__(self, index: Any) -> Any:
        position = range(len(self))[index]
        if isinstance(position, range):
            return [self[each] for each in position]
        return os.fsdecode(self._packed[position])
