"""Indexes kept between runs. Whatever goes wrong with one, it is built again."""

from __future__ import annotations

import hashlib
import os
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from stoker.errors import log
from stoker.readers.errors import cause
from stoker.readers.extras import require

_T = TypeVar("_T")
Arrays = dict[str, NDArray[Any]]

_FORMAT = 3
MAX_INDEXING_THREADS = 16
MAX_WAIT_SECONDS = 600  # for another process to index the same file


def cache_root() -> str:
    usual = os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "stoker")
    return os.path.abspath(os.path.expanduser(os.environ.get("STOKER_CACHE_DIR") or usual))


def digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:40]


def file_version(path: str) -> str:
    """The change time is in it, since copying tools put the modification time back."""
    status = os.stat(path)
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {status.st_ino}"


def cached(kind: str, location: str, version: str | None, build: Callable[[], Arrays]) -> Arrays:
    """The stored index, which one process builds while the others of its host wait.

    Without a version, staleness cannot be seen, so nothing is kept.
    """
    if version is None:
        return build()
    path = os.path.join(cache_root(), "indexes", f"{digest(kind, location)}.npz")
    stamp = digest(_FORMAT, kind, location, version)
    if (arrays := _load(path, stamp)) is not None:
        return arrays
    with ExitStack() as held:
        try:
            os.makedirs(os.path.dirname(path), exist_ok=True)
            # torch itself depends on filelock. A lock ends with the process that holds it.
            held.enter_context(
                require("filelock", "remote").FileLock(f"{path}.lock", MAX_WAIT_SECONDS)
            )
        except (OSError, NotImplementedError) as error:
            log.info("Indexing %s without a lock: %r", location, error)
        if (arrays := _load(path, stamp)) is not None:
            return arrays
        arrays = build()
        try:
            _store(path, {**arrays, "stamp": np.array(digest(stamp, sorted(arrays)))})
        except OSError as error:
            log.info("Cannot keep the index of %s: %r", location, error)
        return arrays


def _load(path: str, stamp: str) -> Arrays | None:
    try:
        with open(path, "rb") as file, np.load(file) as stored:
            # numpy stops where an array's header says, which may be short of the zip's checksum.
            arrays = {} if stored.zip.testzip() else dict(stored)
        return arrays if str(arrays.pop("stamp")) == digest(stamp, sorted(arrays)) else None
    except Exception as error:  # a corrupt file raises one type or another
        log.debug("No usable index in %s: %r", path, error)
        return None


def _store(path: str, arrays: dict[str, Any]) -> None:
    descriptor, partial = tempfile.mkstemp(dir=os.path.dirname(path), suffix=".partial")
    try:
        with open(descriptor, "wb") as file:
            np.savez(file, **arrays)
        os.replace(partial, path)
    except BaseException:
        os.unlink(partial)
        raise


def index_all(locations: Sequence[str], index: Callable[[str], _T]) -> list[_T | OSError]:
    """A file that cannot be read gives its error, for `on_error` to deal with when it is reached.

    A network that is down is no fault of one file, and would leave ranks with different lengths.
    """

    def attempt(location: str) -> _T | OSError:
        try:
            return index(location)
        except ConnectionError as error:
            raise ConnectionError(f"Cannot read {location}: {cause(error)}.") from error
        except OSError as error:
            # A copy, since the traceback would keep the file open.
            return type(error)(cause(error))

    pool = ThreadPoolExecutor(MAX_INDEXING_THREADS, thread_name_prefix="stoker-index")
    try:
        return list(pool.map(attempt, locations))
    finally:
        pool.shutdown(cancel_futures=True)
