"""One tar shard, local or remote: its index, and reading it at any offset."""

from __future__ import annotations

import os
import threading
import weakref
from contextlib import ExitStack
from types import SimpleNamespace
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stoker.readers.errors import CorruptData, cause
from stoker.readers.extras import require
from stoker.readers.index_cache import Arrays, cached, file_version
from stoker.readers.locations import is_url
from stoker.readers.remote.files import RemoteFiles
from stoker.readers.tar import archive

# gzip can be entered at points this far apart, each of which costs 32 KiB of memory.
_GZIP_SPACING = 1 << 20


class TarIndex(NamedTuple):
    """Where the samples of a shard lie, and how the shard can be read."""

    bounds: NDArray[np.int64]
    compression: str = ""
    fault: str = ""
    scattered: str = ""  # a key whose files are not neighbours
    size: int | None = None
    version: str | None = None
    by_range: bool = False  # whether a server gives single samples of it
    is_unterminated: bool = False  # it has no end blocks

    def span(self, sample: int) -> list[int]:
        """Where it starts and stops in the uncompressed archive."""
        return [int(bound) for bound in self.bounds[sample : sample + 2]]


def read_index(remote: RemoteFiles | None, url: str) -> TarIndex:
    server = remote if is_url(url) else None
    size, version = server.describe(url) if server else (None, file_version(url))

    def build() -> Arrays:
        with server.download(url, version, size) if server else open(url, "rb") as file:
            return archive.index(file)

    arrays = cached("tar", url, version, build)
    compression, fault, scattered = (str(arrays[k]) for k in ("compression", "fault", "scattered"))
    by_range = server is not None and not compression and server.serves_ranges(url, size)
    is_unterminated = bool(arrays["is_unterminated"])
    return TarIndex(
        arrays["bounds"], compression, fault, scattered, size, version, by_range, is_unterminated
    )


class OpenTar:
    """An open shard, which any thread may read at any offset of the uncompressed archive."""

    def __init__(self, remote: RemoteFiles | None, url: str, index: TarIndex) -> None:
        resources = ExitStack()
        weakref.finalize(self, resources.close).atexit = False
        file: IO[bytes]
        if remote is not None and is_url(url):
            file = remote.download(url, index.version, index.size)
        else:
            file = open(url, "rb", buffering=0)  # noqa: SIM115
        self._stream: Any = resources.enter_context(file)
        self._lock = threading.Lock()
        self._is_positional = not index.compression and hasattr(os, "pread")
        if index.compression == "gzip":
            # Given a descriptor, it refuses one that is also open for writing, as a download is.
            methods = SimpleNamespace(read=file.read, seek=file.seek, tell=file.tell)
            self._stream = require("indexed_gzip", "tar").IndexedGzipFile(
                fileobj=methods, spacing=_GZIP_SPACING, buffer_size=_GZIP_SPACING
            )
            resources.enter_context(self._stream)
        elif index.compression:
            self._stream = resources.enter_context(archive.decompressed(file, index.compression))

    def read(self, start: int, stop: int) -> bytes:
        try:
            if self._is_positional:
                data = os.pread(self._stream.fileno(), stop - start, start)
            else:
                with self._lock:
                    self._stream.seek(start)
                    data = self._stream.read(stop - start)
        except (*archive.STREAM_ERRORS, ValueError) as error:
            raise CorruptData(f"the archive is corrupt or has changed ({cause(error)})") from None
        if len(data) != stop - start:
            raise CorruptData("the archive has been cut short since the reader was made")
        return data
