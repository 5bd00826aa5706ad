"""A slab is one shared buffer. It holds one batch at a time, a region for each large field."""

from __future__ import annotations

import contextlib
import os

import numpy as np
import numpy.typing as npt

from stoker.system.shared_file import Mapping, SharedFile, round_up_to_page

Bytes = npt.NDArray[np.uint8]
SlabId = bytes

# Below this size a copy is cheaper than a loan, and it lets the slab go.
LEND_FROM = 128 << 10


class Lease:
    """The owner of a region's memory: every array, tensor and view of it keeps this alive."""

    def __init__(self, mapping: Mapping, offset: int, size: int) -> None:
        self.mapping = mapping
        self.__array_interface__ = {
            "version": 3,
            "shape": (size,),
            "typestr": "|u1",
            "data": (mapping.address + offset, False),
        }

    def array(self) -> Bytes:
        return np.asarray(self)


class Slab:
    """A reusable file in shared memory, which holds the large fields of one batch at a time."""

    def __init__(self, name: SlabId, file: SharedFile, reserved: int = 0) -> None:
        self.name = name
        self.file = file
        self.reserved = reserved  # bytes from the start that are backed by pages
        self._mapping: Mapping | None = None

    @classmethod
    def create(cls) -> Slab:
        return cls(os.urandom(12), SharedFile.create("slab"))

    def mapping(self, size: int = 0) -> Mapping:
        """Of all that is reserved, or of `size`. An outgrown one lives on with its leases."""
        if (
            self._mapping is not None
            and self._mapping.pinned
            and self._mapping.backed < self.reserved
        ):
            self._reserve_ahead()
        size = max(size, self.reserved)
        if self._mapping is None or self._mapping.size < size:
            self._mapping = Mapping(self.file, size if self._mapping is None else size * 3 // 2)
            self._mapping.prefault(self.reserved)
        self._mapping.backed = self.reserved
        return self._mapping

    def _reserve_ahead(self) -> None:
        """A slab that is registered with a device has to be registered anew each time it grows."""
        wanted = round_up_to_page(self.reserved * 3 // 2)
        with contextlib.suppress(MemoryError):  # it then grows only as needed
            self.file.reserve(self.reserved, wanted)
            self.reserved = wanted

    def unpin(self) -> None:
        if self._mapping is not None:
            self._mapping.unpin()
