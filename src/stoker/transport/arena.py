"""The worker's side of a slab: room for the large fields of the batch being made."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import NamedTuple

from stoker.system.shared_file import round_up_to_page
from stoker.transport.slab import Bytes, Lease, Slab


class _Region(NamedTuple):
    """A range of the slab that has been handed out."""

    offset: int
    size: int
    address: int
    lease: weakref.ref[Lease]


class Arena:
    """The allocator of one batch's fields in its slab.

    `obtain(size)` gives the batch's slab, once the batch may hold that many bytes.
    """

    def __init__(self, obtain: Callable[[int], Slab]) -> None:
        self._obtain = obtain
        self._regions: list[_Region] = []
        self.slab: Slab | None = None
        self.used = 0

    def allocate(self, size: int) -> Bytes:
        offset = self.used
        end = self.used + round_up_to_page(size)
        slab = self.slab = self._obtain(end)
        if slab.reserved < end:
            slab.file.reserve(slab.reserved, end)
            slab.reserved = end
        mapping = slab.mapping()
        lease = Lease(mapping, offset, size)
        self._regions.append(_Region(offset, size, mapping.address + offset, weakref.ref(lease)))
        self.used = end
        return lease.array()

    def place(self, data: Bytes) -> int:
        """The offset of `data` in the slab, where it is copied unless it was made there."""
        address = data.__array_interface__["data"][0]
        for region in self._regions:
            inside = region.address <= address <= region.address + region.size - data.size
            if inside and region.lease() is not None:
                return int(region.offset + address - region.address)
        offset = self.used
        self.allocate(data.size)[:] = data
        self._regions.pop()  # no code in this process refers to the copy
        return offset

    @property
    def still_referenced(self) -> bool:
        """Whether code in this process kept part of the batch, as a collate_fn that mixes does."""
        return any(region.lease() is not None for region in self._regions)
