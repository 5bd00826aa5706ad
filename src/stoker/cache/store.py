"""A hash table of bytes in one shared file. Entries are added, and never changed or removed.

The file has a header, a sample of the refused entries, and then entries and the index in the order
of their making. The index is open-addressed, with linear probing.

Readers take no lock. A writer reserves room, fills it, and only then enters it in the index, so one
that is killed loses its room and nothing else. The lock is the kernel's, which frees it at a death.
A reader may see a slot or the header half written: it then finds another key there, and misses.
"""

from __future__ import annotations

import contextlib
import os
import struct
import sys
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stoker.system import memory, on_linux_route
from stoker.system.forks import ProcessLock
from stoker.system.shared_file import PAGE, Mapping, SharedFile, round_up_to_page
from stoker.transport.slab import Lease

if sys.platform == "win32":
    import msvcrt
else:
    import fcntl

MAX_CAPACITY = 960 << 30
MAX_ENTRY_BYTES = 2_000_000_000  # what one read can return
MAX_LOAD = 0.8
MAX_LOCK_WAIT = 1.0  # seconds. Only a process that has been stopped holds it so long
MAX_REFUSED_KEPT = 1000
MIN_PARALLEL_WRITE = 128 << 10
MIN_ALIGNED = 4096  # an entry of this size starts at a multiple of ALIGNMENT
ALIGNMENT = 64

_GROWTH = 1.4
_MEMORY_CHECK_BYTES = 64 << 20
# A key's first 26 bits go in its slot, above the entry's offset in units of 4 bytes. Its last 64
# go in front of the entry. Among 100 million entries, two agree in all 90 once in 10^11 jobs.
_OFFSET_BITS = 38
_TAG_BITS = 26
_UNIT = 4
_PREFIX = struct.Struct("<8sI")  # the end of the key, and the entry's size
_HEADER = struct.Struct("<8Q")
_REFUSED_AT = 128
_DATA_AT = round_up_to_page(_REFUSED_AT + 8 * MAX_REFUSED_KEPT)
_SPARE_SLOTS = 256  # after the last one that a key can start at, so that probing never wraps round
_PROBE = struct.Struct("<16Q")
_SLOT_COST = 12  # bytes of index for an entry, on average
_HEAD_BYTES = 1024
# Bytes of the file that are locked. They are past its end, since Windows enforces its locks.
_INDEX_LOCK = 1 << 42
_WRITE_LOCK = _INDEX_LOCK + 1

Buffer = bytes | memoryview


class _Header(NamedTuple):
    """The fields at the start of the store's file."""

    capacity: int = 0
    end: int = _DATA_AT
    freed: int = 0  # of outgrown indexes
    entries: int = 0
    index_at: int = 0
    slots: int = 0
    is_full: int = False  # though below its capacity: the index cannot grow
    is_short_of_memory: int = False

    @property
    def used(self) -> int:
        return round_up_to_page(self.end) - self.freed


class Entry(NamedTuple):
    """Where a value lies in the file, with its first bytes: all of them, if it is small."""

    offset: int
    size: int
    head: bytes


class Usage(NamedTuple):
    """A store's bytes: what it may hold, what it holds, and what would hold all it was offered."""

    capacity: int = 0
    used: int = 0
    needed: int = 0
    is_short_of_memory: bool = False


class StoreFile(SharedFile):
    """The store's shared file. Unlike a batch's buffer, it stays open in every fork."""

    def after_fork(self) -> None:
        pass


class Store:
    """A hash table in shared memory. Its keys are hashes of at least 12 bytes."""

    def __init__(self, file: StoreFile) -> None:
        self.file = file
        self._descriptor = file.descriptor
        self._is_linux = on_linux_route()
        self._threads = ProcessLock()  # the kernel's lock is held by a whole process
        self._header = _Header()  # as any thread last read it, so only a hint
        self._patience = MAX_LOCK_WAIT
        self._refused_below = 1 << 32
        self._reopened: SharedFile | None = None  # for this process's lock. A fork closes it

    def close(self) -> None:
        self.file.close()
        if self._reopened is not None:
            self._reopened.close()

    def find(self, key: bytes) -> Entry | None:
        header = self._header
        found = self._probe(header, key)
        if not isinstance(found, Entry) and self._read_header().index_at != header.index_at:
            found = self._probe(self._header, key)
        return found if isinstance(found, Entry) else None

    def get(self, key: bytes) -> bytes | None:
        entry = self.find(key)
        return None if entry is None else self.whole(entry)

    def whole(self, entry: Entry) -> bytes:
        return entry.head if len(entry.head) == entry.size else self.read(entry.offset, entry.size)

    def _probe(self, header: _Header, key: bytes) -> Entry | int | None:
        """The entry, or else the place in the file of the free slot that it would get."""
        tag = _tag(key)
        first = tag * header.slots >> _TAG_BITS
        stop = header.slots and header.slots + _SPARE_SLOTS - 16
        for start in range(header.index_at + 8 * first, header.index_at + 8 * stop, _PROBE.size):
            data = self.read(start, _PROBE.size)
            for number, slot in enumerate(_PROBE.unpack(data) if len(data) == _PROBE.size else ()):
                if not slot:
                    return start + 8 * number
                if slot >> _OFFSET_BITS == tag:
                    at = (slot & (1 << _OFFSET_BITS) - 1) * _UNIT
                    found = self.read(at, _HEAD_BYTES)
                    if found[:8] == key[-8:]:
                        size = _PREFIX.unpack_from(found)[1]
                        head = found[_PREFIX.size : _PREFIX.size + size]
                        return Entry(at + _PREFIX.size, size, head)
        return None

    def has_room(self, size: int) -> bool:
        header = self._read_header()
        fits = size <= MAX_ENTRY_BYTES and header.used + size + PAGE <= header.capacity
        return fits and not header.is_full

    def put(self, key: bytes, parts: Sequence[Buffer]) -> bool:
        """Adds the parts, joined, unless the key is there. False: there is no room."""
        size = sum(map(len, parts))
        with self._locked() as is_held:
            header = self._read_header()
            slot = self._probe(header, key)
            if not is_held or isinstance(slot, Entry):
                return True
            if header.entries >= MAX_LOAD * header.slots:
                if not self._grow_index(header):
                    return False
                header = self._read_header()
                slot = self._probe(header, key)
            at = self._reserve(header, size)
            if at is None:
                return False
            parts = [_PREFIX.pack(key[-8:], size), *parts]
            if size < MIN_PARALLEL_WRITE:
                self._write(at, b"".join(parts))
                self._enter(slot, key, at)
                return True
        self._fill(at, parts, _PREFIX.size + size)
        with self._locked() as is_held:
            if is_held:
                self._enter(self._probe(self._read_header(), key), key, at)
        return True

    def _enter(self, slot: Entry | int | None, key: bytes, at: int) -> None:
        if type(slot) is int:
            self._write(slot, (_tag(key) << _OFFSET_BITS | at // _UNIT).to_bytes(8, "little"))

    def _reserve(self, header: _Header, size: int) -> int | None:
        step = ALIGNMENT if size >= MIN_ALIGNED else _UNIT
        start = -(-(header.end + _PREFIX.size) // step) * step
        after = header._replace(end=start + size, entries=header.entries + 1)
        if after.used > header.capacity or size > MAX_ENTRY_BYTES:
            return None
        # The job may have grown since the size was checked, and the kernel would kill for it.
        is_due = after.end // _MEMORY_CHECK_BYTES != header.end // _MEMORY_CHECK_BYTES
        if is_due and memory.available() < size + min(header.capacity // 8, 1 << 30):
            self._write_header(header._replace(capacity=header.used, is_short_of_memory=True))
            return None
        self._write_header(after)
        return start - _PREFIX.size

    def _grow_index(self, header: _Header) -> bool:
        old_size = header.slots and 8 * (header.slots + _SPARE_SLOTS)
        new_size = round_up_to_page(int(old_size * _GROWTH) + 1)
        if header.used + new_size > header.capacity:
            self._write_header(header._replace(is_full=True))
            return False
        slots = new_size // 8 - _SPARE_SLOTS
        old = np.frombuffer(self.read(header.index_at, old_size), np.uint64)
        old = np.sort(old[old != 0])
        # In the order of their tags, each takes its own place or the one after its predecessor's.
        order = np.arange(len(old))
        homes = (old >> np.uint64(_OFFSET_BITS)).astype(np.int64) * slots >> _TAG_BITS
        places = np.maximum.accumulate(homes - order) + order
        new = np.zeros(new_size // 8, np.uint64)
        new[places[places < len(new)]] = old[places < len(new)]
        at = round_up_to_page(header.end)
        self._write(at, new.data.cast("B"))
        grown = header._replace(end=at + new_size, index_at=at, slots=slots)
        self._write_header(grown)
        if old_size and self._is_linux:
            Mapping(self.file, old_size, offset=header.index_at).discard(0, old_size)
            self._write_header(grown._replace(freed=header.freed + old_size))
        return True

    def _fill(self, at: int, parts: Sequence[Buffer], size: int) -> None:
        """The kernel runs one write to a file at a time. A mapping costs more, but never waits."""
        is_alone = not self._is_linux or self._try_lock(_WRITE_LOCK)
        try:
            mapping = (
                None if is_alone else Mapping(self.file, at % PAGE + size, offset=at - at % PAGE)
            )
            target = None
            if mapping is not None and mapping.populate():
                target = Lease(mapping, at % PAGE, size).array()
            done = 0
            for part in parts:
                if target is None:
                    self._write(at + done, part)
                else:
                    target[done : done + len(part)] = np.frombuffer(part, np.uint8)
                done += len(part)
        finally:
            if is_alone and self._is_linux:
                self._unlock(_WRITE_LOCK)

    def allow(self, capacity: int) -> None:
        """Raises the capacity to this, if it is lower."""
        with self._locked() as is_held:
            header = self._read_header()
            if is_held and capacity > header.capacity:
                self._write_header(header._replace(capacity=capacity, is_full=False))
                if self._is_linux and capacity > os.fstat(self._descriptor).st_size:
                    os.ftruncate(self._descriptor, 2 * capacity)  # it takes no memory
                # What was refused may now get in, and would be counted twice.
                self._write(_REFUSED_AT, bytes(8 * MAX_REFUSED_KEPT))

    def note_refused(self, key: bytes, size: int) -> None:
        """Keeps the refused entries with the lowest hashes, which are a fair sample of them all."""
        rank = int.from_bytes(key[-4:], "little")
        if rank >= self._refused_below or size > MAX_ENTRY_BYTES:
            return
        with self._locked() as is_held:
            kept = self._refused()
            record = np.uint64(rank << 32 | size + _PREFIX.size + _SLOT_COST)
            if is_held and not (kept == record).any():
                place = int(kept.argmax() if kept.all() else kept.argmin())
                if not kept[place] or record < kept[place]:
                    self._write(_REFUSED_AT + 8 * place, record.tobytes())
            if kept.all():
                self._refused_below = int(kept.max()) >> 32

    def _refused(self) -> NDArray[np.uint64]:
        size = 8 * MAX_REFUSED_KEPT
        return np.frombuffer(self.read(_REFUSED_AT, size).ljust(size, b"\0"), np.uint64)

    def usage(self) -> Usage:
        header = self._read_header()
        kept = self._refused()
        refused = int((kept & np.uint64(0xFFFFFFFF)).sum())
        if kept.all():
            refused = refused * 2**64 // int(kept.max())
        used = header.used if header.entries else 0
        needed = used + refused and header.used + refused
        return Usage(header.capacity, used, needed, bool(header.is_short_of_memory))

    def _read_header(self) -> _Header:
        data = self.read(0, _HEADER.size)
        header = _Header._make(_HEADER.unpack(data)) if len(data) == _HEADER.size else _Header()
        if header.capacity > self._header.capacity:
            self._refused_below = 1 << 32
        self._header = header
        return header

    def _write_header(self, header: _Header) -> None:
        self._write(0, _HEADER.pack(*header))

    @contextlib.contextmanager
    def _locked(self) -> Iterator[bool]:
        """Gives False if the lock cannot be had. After that, it is not waited for until it can."""
        with self._threads.get():
            deadline = time.monotonic() + self._patience
            try:
                while not (is_held := self._try_lock(_INDEX_LOCK)) and time.monotonic() < deadline:
                    time.sleep(5e-5)
                self._patience = MAX_LOCK_WAIT if is_held else 0.0
                yield is_held
            finally:
                self._unlock(_INDEX_LOCK)

    def _write(self, offset: int, data: Buffer) -> None:
        rest = memoryview(data)
        while rest:
            written = self._write_some(offset, rest)
            offset += written
            rest = rest[written:]

    if sys.platform == "win32":  # where a read or a lock goes by the descriptor's position

        @contextlib.contextmanager
        def _at(self, offset: int) -> Iterator[int]:
            with self._threads.get():
                os.lseek(self._descriptor, offset, os.SEEK_SET)
                yield self._descriptor

        def read(self, offset: int, size: int) -> bytes:
            with self._at(offset) as descriptor:
                return os.read(descriptor, size)

        def read_array(self, offset: int, size: int) -> NDArray[Any]:
            return np.frombuffer(self.read(offset, size), np.uint8).copy()

        def _write_some(self, offset: int, data: memoryview) -> int:
            with self._at(offset) as descriptor:
                return os.write(descriptor, data)

        def _try_lock(self, byte: int) -> bool:
            with self._at(byte) as descriptor, contextlib.suppress(PermissionError):
                msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
                return True
            return False

        def _unlock(self, byte: int) -> None:
            with self._at(byte) as descriptor, contextlib.suppress(PermissionError):  # not held
                msvcrt.locking(descriptor, msvcrt.LK_UNLCK, 1)

    else:

        def read(self, offset: int, size: int) -> bytes:
            return os.pread(self._descriptor, size, offset)

        def read_array(self, offset: int, size: int) -> NDArray[Any]:
            """A copy that can be written to."""
            array = np.empty(size, np.uint8)
            if os.preadv(self._descriptor, [array.data], offset) != size:
                raise OSError("stoker's cache ends in the middle of an entry")
            return array

        def _write_some(self, offset: int, data: memoryview) -> int:
            return os.pwrite(self._descriptor, data, offset)

        def _try_lock(self, byte: int) -> bool:
            try:
                self._set_lock(byte, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except (BlockingIOError, PermissionError):
                return False
            return True

        def _unlock(self, byte: int) -> None:
            self._set_lock(byte, fcntl.LOCK_UN)

        def _set_lock(self, byte: int, operation: int) -> None:
            """A process loses what `lockf` gave it when any thread closes a copy of the file."""
            if byte != _INDEX_LOCK or not self._is_linux:
                fcntl.lockf(self._descriptor, operation, 1, byte)
                return
            if self._reopened is None or not self._reopened.is_open:
                path = f"/proc/self/fd/{self._descriptor}"
                self._reopened = SharedFile(os.open(path, os.O_RDWR))
            fcntl.flock(self._reopened.descriptor, operation)


def _tag(key: bytes) -> int:
    return int.from_bytes(key[:4], "little") >> 32 - _TAG_BITS
