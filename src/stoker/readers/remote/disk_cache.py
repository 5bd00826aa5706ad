"""A bounded store of downloads, shared by every process that names its folder."""

from __future__ import annotations

import os
import re
import shutil
import tempfile
import zlib
from collections.abc import Callable
from contextlib import suppress
from typing import IO

from stoker.readers.extras import require
from stoker.readers.index_cache import cache_root

_SIZE = re.compile(r"(\d+(?:\.\d+)?)\s*(?:([kmgt])i?)?b?", re.IGNORECASE)
_KEPT_BY_EVICTION = 0.8
MAX_LOCK_SECONDS = 10


class DiskCache:
    """A folder of downloads. An entry that is missing or corrupt is fetched again."""

    def __init__(self, folder: str, limit: int) -> None:
        self._folder = folder
        self._limit = limit

    @classmethod
    def from_environment(cls) -> DiskCache | None:
        text = os.environ.get("STOKER_CACHE_SIZE", "").strip() or "0"
        found = _SIZE.fullmatch(text)
        if found is None:
            raise ValueError(f"STOKER_CACHE_SIZE must be like 500M or 20G, but it is {text!r}.")
        limit = int(float(found[1]) * 1024 ** " kmgt".index((found[2] or " ").lower()))
        return cls(os.path.join(cache_root(), "downloads"), limit) if limit else None

    def read(self, key: str) -> bytes | None:
        file = self.open(key)
        if file is None:
            return None
        with suppress(OSError), file:
            check = file.read(4)
            data = file.read()
            if check == _checksum(data):
                return data
        return None

    def open(self, key: str) -> IO[bytes] | None:
        path = os.path.join(self._folder, key)
        with suppress(OSError):
            os.utime(path)
        with suppress(OSError):
            return open(path, "rb")
        return None

    def write(self, key: str, data: bytes) -> None:
        self._add(key, len(data) + 4, lambda file: file.writelines((_checksum(data), data)))

    def copy_in(self, key: str, source: IO[bytes], size: int) -> None:
        source.seek(0)
        self._add(key, size, lambda file: shutil.copyfileobj(source, file))

    def _add(self, key: str, size: int, fill: Callable[[IO[bytes]], None]) -> None:
        if size > self._limit * _KEPT_BY_EVICTION:
            return
        # Older releases of filelock raise the second on a file system without flock.
        with suppress(OSError, NotImplementedError):
            os.makedirs(self._folder, exist_ok=True)
            descriptor, partial = tempfile.mkstemp(dir=self._folder)
            try:
                with open(descriptor, "wb") as file:
                    fill(file)
                lock = os.path.join(self._folder, ".lock")
                with require("filelock", "remote").FileLock(lock, timeout=MAX_LOCK_SECONDS):
                    self._make_room(size, partial)
                    os.replace(partial, os.path.join(self._folder, key))
            except BaseException:
                os.unlink(partial)
                raise

    def _make_room(self, size: int, incoming: str) -> None:
        """A stored total saves listing the folder for each entry. It can only count too much."""
        with open(os.path.join(self._folder, ".used"), "a+b") as usage:
            usage.seek(0)
            text = usage.read()
            used = int(text) if text.isdigit() else self._limit
            if used + size > self._limit:
                used = self._evict(int(self._limit * _KEPT_BY_EVICTION) - size, incoming)
            usage.truncate(0)
            usage.write(b"%d" % (used + size))

    def _evict(self, max_bytes: int, incoming: str) -> int:
        entries = []
        with os.scandir(self._folder) as listing:
            for entry in listing:
                if not entry.name.startswith(".") and entry.path != incoming:
                    with suppress(OSError):
                        entries.append((entry.stat().st_mtime_ns, entry.stat().st_size, entry.path))
        used = sum(size for _, size, _ in entries)
        for _, size, path in sorted(entries):
            if used <= max_bytes:
                break
            with suppress(OSError):
                os.unlink(path)
                used -= size
        return used


def _checksum(data: bytes) -> bytes:
    return zlib.crc32(data).to_bytes(4, "big")
