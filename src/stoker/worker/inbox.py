"""The worker's end of its channel: tasks in order, and a slab for each batch that needs one."""

from __future__ import annotations

import time
from collections import deque
from typing import Any

from stoker.fetch.worker_status import PHASE, Phase, Stopped
from stoker.transport.channel import Channel, wait_for
from stoker.transport.packing import Span
from stoker.transport.slab import Bytes, Lease, Slab, SlabId
from stoker.worker.protocol import Allow, Created, Forget, Grant, Load, Need, NewEpoch

# About the rate at which the kernel provides new pages. Waiting that long for a used slab costs no
# more than making one, which torch does for every batch, and keeps the number of slabs low.
_NEW_BYTES_PER_SECOND = 1.5e9


class Inbox:
    """The worker's end of its channel."""

    def __init__(self, channel: Channel, status: memoryview) -> None:
        self._channel = channel
        self._status = status
        self._work: deque[Load | NewEpoch] = deque()
        self._slabs: dict[SlabId, Slab] = {}
        self._granted: deque[Slab] = deque()
        self._allowance = 0
        self._current: Slab | None = None

    def next_work(self) -> Load | NewEpoch:
        while not self._work:
            self._receive(None)
        work = self._work.popleft()
        if isinstance(work, Load):
            self._allowance = work.allowance
            self._current = None
            if work.shared is not None:
                self._current = self._slabs[work.shared.slab]
                self._current.reserved = work.shared.reserved
        return work

    @property
    def has_work(self) -> bool:
        return bool(self._work)

    def look(self) -> None:
        """Take in what has arrived, without waiting."""
        self._receive(0)

    def slab_for(self, size: int) -> Slab:
        phase = self._status[PHASE]
        self._status[PHASE] = Phase.WAITING_FOR_MEMORY
        if size > self._allowance:
            self._channel.send(Need(size))
            while size > self._allowance:
                self._receive(None)
        if self._current is None:
            self._current = self._take_granted(size) or self._create()
        self._status[PHASE] = phase
        return self._current

    def open_batch(self, size: int, own_spans: list[Span]) -> Bytes:
        """The memory of a batch that several workers fill. Each reserves what it will write."""
        slab = self.slab_for(size)
        for offset, length in own_spans:
            if offset + length > slab.reserved:
                slab.file.reserve(max(offset, slab.reserved), offset + length)
        return Lease(slab.mapping(size), 0, size).array()

    def _take_granted(self, size: int) -> Slab | None:
        if not self._granted:
            self._receive(0)
        deadline = time.monotonic() + size / _NEW_BYTES_PER_SECOND
        while self._slabs and not self._granted and (left := deadline - time.monotonic()) > 0:
            self._receive(left)
        return self._granted.popleft() if self._granted else None

    def _create(self) -> Slab:
        slab = Slab.create()
        self._slabs[slab.name] = slab
        self._channel.send(Created(slab.name), slab.file)
        return slab

    def _receive(self, timeout: float | None) -> None:
        if timeout != 0:
            wait_for([self._channel.fileno()], [], timeout)
        for message, file in self._channel.receive():
            grant: Any = getattr(message, "shared", message)
            if file is not None:
                self._slabs[grant.slab] = Slab(grant.slab, file)
            if isinstance(message, Grant):
                self._slabs[message.slab].reserved = message.reserved
                self._granted.append(self._slabs[message.slab])
            elif isinstance(message, Forget):
                self._slabs.pop(message.slab).file.close()
            elif isinstance(message, Allow):
                self._allowance = message.size
            else:
                self._work.append(message)
        if self._channel.peer_gone:
            raise Stopped
