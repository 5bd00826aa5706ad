"""Keys for image files.

A file is known by the hash of its bytes. To spare reading it, its stamp leads to that hash: its
name, place on disk, size and times, which change whenever it does.
"""

from __future__ import annotations

import hashlib
import marshal
import os
import stat
import time
from typing import Any

MAX_FILE_BYTES = 256 << 20
# Some file systems count time in steps of 2 s, and a file can change twice within a step.
MIN_AGE = 2.0


def digest(*parts: Any) -> bytes:
    """Of numbers, strings, bytes, and tuples and lists of them."""
    try:
        data = marshal.dumps(parts, 2)  # a version that knows nothing of identities
    except ValueError:  # such as a subclass of int
        data = repr(parts).encode(errors="backslashreplace")
    return hashlib.blake2b(data, digest_size=16).digest()


def content_key(data: bytes | memoryview) -> bytes:
    return hashlib.sha256(data).digest()[:16]


def describe(status: os.stat_result) -> tuple[int, ...]:
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def age(status: os.stat_result) -> float:
    return time.time() - max(status.st_mtime, status.st_ctime)


def stamp(name: Any, status: os.stat_result) -> tuple[object, ...] | None:
    """None if it could stay the same while the bytes change."""
    is_settled = stat.S_ISREG(status.st_mode) and status.st_size and age(status) >= MIN_AGE
    return (str(name), *describe(status)) if is_settled else None
