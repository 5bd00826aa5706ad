"""A pickle's large buffers, in a file that each reader maps as a fork would inherit it.

Readers share the pages that they only read, and none sees what another writes.
"""

from __future__ import annotations

import pickle

from stoker.system.shared_file import Mapping, SharedFile, round_up_to_page
from stoker.transport.packing import Span
from stoker.transport.slab import LEND_FROM, Bytes, Lease


class Blocks:
    """The large buffers of a pickle, kept apart in a shared file."""

    def __init__(self) -> None:
        self._file: SharedFile | None = None
        self._spans: list[Span] = []
        self._size = 0

    def stays_in_pickle(self, buffer: pickle.PickleBuffer) -> bool:
        raw = buffer.raw()
        if raw.nbytes < LEND_FROM:
            return True
        self._file = self._file or SharedFile.create("blocks")
        self._spans.append(Span(self._size, raw.nbytes))
        self._size += round_up_to_page(raw.nbytes)
        self._file.append(raw)
        self._file.append(bytes(round_up_to_page(raw.nbytes) - raw.nbytes))
        return False

    def open(self) -> list[Bytes]:
        if self._file is None:
            return []
        mapping = Mapping(self._file, self._size, private=True)
        self.close()
        return [Lease(mapping, offset, size).array() for offset, size in self._spans]

    def close(self) -> None:
        if self._file is not None:
            self._file.close()
