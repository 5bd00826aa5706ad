"""Finds, opens and indexes LMDB databases.

lmdb opens a file only once in a process, forks included, so all readers share one environment.
"""

from __future__ import annotations

import glob
import os
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import FunctionType
from typing import Any
from weakref import WeakValueDictionary

from stoker.readers.errors import CorruptData, cause
from stoker.readers.extras import require
from stoker.readers.index_cache import Arrays, cached, file_version
from stoker.readers.locations import find_files
from stoker.readers.packed import PackedBytes

_DATA = "data.mdb"
_MAGIC = (b"\xde\xc0\xef\xbe", b"\xbe\xef\xc0\xde")
MAX_CLOSING_SECONDS = 0.2
MAX_FORK_WAIT_SECONDS = 30
MAX_NAMED_DATABASES = 64


def _get(transaction: Any, key: bytes) -> Any:
    return transaction.get(key)


class OpenShard:
    """An open LMDB database."""

    def __init__(self, environment: Any, path: str) -> None:
        self.environment = environment
        # lmdb crashes on a value whose length is damaged, and gives no way to see that length
        # first. A crash leaves only its stack, so the innermost frame is named after the file.
        self._get = FunctionType(_get.__code__.replace(co_name=f"a read of {path}"), globals())

    def read(self, key: bytes) -> bytes:
        with _as_corrupt_data(), self.environment.begin() as transaction:
            value: bytes | None = self._get(transaction, key)
        if value is None:
            raise CorruptData("the key is gone, so the database is corrupt or has changed")
        return value


_shards: WeakValueDictionary[tuple[int, int], OpenShard] = WeakValueDictionary()
_opening: set[tuple[int, int]] = set()
_changed = threading.Condition()


def find_databases(location: str) -> list[str]:
    """The data file of each."""
    if os.path.isfile(os.path.join(location, _DATA)):
        return [os.path.join(location, _DATA)]
    found = find_files(location, _is_database, "LMDB databases")
    if glob.has_magic(location) and found != [location]:
        return list(filter(_is_database, found)) or found
    return found


def _is_database(path: str) -> bool:
    name = os.path.basename(path).lower()
    if name == "lock.mdb" or name.endswith(("-lock", ".lock")):
        return False
    if name.endswith((".mdb", ".lmdb")):
        return True
    with suppress(OSError), open(path, "rb") as file:
        head = file.read(32)
        return any(magic in head for magic in _MAGIC)
    return False


def open_shard(path: str) -> OpenShard:
    status = os.stat(path)
    identity = status.st_dev, status.st_ino
    with _changed:
        _changed.wait_for(lambda: identity not in _opening)
        shard = _shards.get(identity)
        if shard is not None:
            return shard
        _opening.add(identity)
    try:
        shard = _shards[identity] = OpenShard(_open(path, status.st_size), path)
        return shard
    finally:
        with _changed:
            _opening.remove(identity)
            _changed.notify_all()


def _open(path: str, size: int) -> Any:
    if not size:
        raise CorruptData("the file is empty")
    with _as_corrupt_data():
        environment = _open_once_closed(path)
        needed = (environment.info()["last_pgno"] + 1) * environment.stat()["psize"]
    # Reading past the end of a mapped file would kill the process.
    if size < needed:
        environment.close()
        raise CorruptData(f"the database is truncated: it has {size:,} of its {needed:,} bytes")
    return environment


def _open_once_closed(path: str) -> Any:
    """A shard that another thread has just dropped may still be closing."""
    lmdb = require("lmdb", "lmdb")
    is_folder = os.path.basename(path) == _DATA
    deadline = time.monotonic() + MAX_CLOSING_SECONDS
    while True:
        try:
            return lmdb.open(
                os.path.dirname(path) if is_folder else path,
                subdir=is_folder,
                readonly=True,
                create=False,
                lock=False,
                readahead=False,
                max_dbs=1,
            )
        except lmdb.Error as error:
            if "already open" not in str(error):
                raise
            if time.monotonic() > deadline:
                raise RuntimeError(
                    f"Cannot read {path}: other code in this process has it open, and lmdb allows "
                    "that only once. Close that environment first."
                ) from None
        time.sleep(0.01)


@contextmanager
def _as_corrupt_data() -> Iterator[None]:
    try:
        yield
    except require("lmdb", "lmdb").Error as error:
        raise CorruptData(f"it is corrupt or no LMDB database ({cause(error)})") from None


def read_keys(path: str) -> PackedBytes:
    arrays = cached("lmdb", path, file_version(path), lambda: _list_keys(path))
    return PackedBytes(arrays["blob"], arrays["offsets"])


def _list_keys(path: str) -> Arrays:
    shard = open_shard(path)
    check_keys_can_be_listed(path)
    with _as_corrupt_data(), shard.environment.begin() as transaction:
        keys = PackedBytes.of(transaction.cursor().iternext_nodup())
        entries = shard.environment.stat()["entries"]
        if len(keys) <= MAX_NAMED_DATABASES:
            _refuse_named_databases(shard.environment, transaction, keys, path)
    if len(keys) != entries:
        raise CorruptData(
            f"it has {entries} values but {len(keys)} keys; it is corrupt or repeats keys"
        )
    return {"blob": keys.blob, "offsets": keys.offsets}


def _refuse_named_databases(
    environment: Any, transaction: Any, keys: PackedBytes, path: str
) -> None:
    """Their names are keys of the main database, with values that would pass for records."""
    for key in keys:
        with suppress(require("lmdb", "lmdb").Error, ValueError):
            if b"\0" not in key.rstrip(b"\0"):
                environment.open_db(key.rstrip(b"\0"), txn=transaction, create=False)
                break
    else:
        return
    raise ValueError(
        f"{path} keeps its records in named databases, such as {key!r}. Only the main one is read."
    )


def _before_fork() -> None:
    """An environment that lmdb knows of and `_shards` does not could never be used in the child."""
    _changed.acquire()
    _changed.wait_for(lambda: not _opening, MAX_FORK_WAIT_SECONDS)


def _in_child() -> None:
    global _changed
    _changed = threading.Condition()
    _opening.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=lambda: _changed.release(), after_in_child=_in_child
    )


# Apart from stoker, whose import of torch would take a hundred times as long.
_WALK = """
import os, sys
if os.name == "posix":
    import resource
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
sys.path.append(sys.argv[1])
import lmdb
environment = lmdb.open(sys.argv[2], subdir=False, readonly=True, lock=False, readahead=False)
for key in environment.begin().cursor().iternext_nodup():
    pass
"""
# SIGABRT, SIGBUS on Linux and on macOS, SIGSEGV; an abort and an access violation on Windows.
_CRASHES = (-6, -7, -10, -11, 0xC0000409, 0xC0000005)


def check_keys_can_be_listed(path: str) -> None:
    """Tries it in another interpreter, since LMDB aborts its process on a corrupt page.

    Only a crash counts. Any other failure is left for the real attempt to report.
    """
    if getattr(sys, "frozen", False) or not sys.executable:
        return
    packages = os.path.dirname(os.path.dirname(require("lmdb", "lmdb").__file__))
    command = [sys.executable, "-I", "-S", "-c", _WALK, packages, path]
    code = 0
    with suppress(OSError):
        code = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True).returncode
    if code in _CRASHES:
        raise CorruptData("the database is corrupt: LMDB crashes on one of its pages")
