"""Shared memory in which a worker shows its progress, and the pool asks it to stop."""

from __future__ import annotations

from typing import Any

from stoker.fetch.worker_status import STATUS_FIELDS
from stoker.system.shared_file import Mapping, SharedFile
from stoker.transport.slab import Lease

_SIZE = 8 * STATUS_FIELDS


class StatusBuffer:
    def __init__(self, file: SharedFile) -> None:
        self.file = file  # needed only until the worker has started
        self.status = Lease(Mapping(file, _SIZE), 0, _SIZE).array().data.cast("B").cast("q")

    @classmethod
    def create(cls) -> StatusBuffer:
        file = SharedFile.create("board")
        file.reserve(0, _SIZE)
        return cls(file)

    def __reduce__(self) -> tuple[Any, ...]:
        return StatusBuffer, (self.file,)
