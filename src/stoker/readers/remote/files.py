"""Files on S3 and HTTP servers, through fsspec, with retries and the optional disk cache."""

from __future__ import annotations

import functools
import os
import re
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import suppress
from html.parser import HTMLParser
from typing import IO, Any, NamedTuple
from urllib.parse import unquote, urldefrag, urljoin

from stoker.readers.errors import CorruptData
from stoker.readers.extras import require
from stoker.readers.handles import PerProcess
from stoker.readers.index_cache import digest
from stoker.readers.locations import is_stray
from stoker.readers.remote.disk_cache import DiskCache
from stoker.readers.remote.retries import with_retries

MAX_IN_FLIGHT = 32
MAX_CONNECT_SECONDS = 15
MAX_SILENT_SECONDS = 30
MAX_LISTING_DEPTH = 32
_QUOTED = re.compile(r"(?:[\w.~:/?@!$&'()*+,;=\[\]-]|%[0-9a-fA-F]{2})*", re.ASCII)


class ByteRange(NamedTuple):
    """A range of the bytes of a remote file, or all of them."""

    url: str
    version: str | None = None
    start: int | None = None
    stop: int | None = None


def _connect(service: str) -> Any:
    # Older releases of fsspec leave a fork its parent's event loop, which no thread runs.
    loops = require("fsspec.asyn", "remote")
    if loops.iothread[0] is not None and not loops.iothread[0].is_alive():
        loops.reset_lock()
    # Not fsspec's shared instances, which are per thread and keep their sockets for ever.
    options = {"skip_instance_cache": True, "use_listings_cache": False}
    return _connect_to_s3(options) if service == "s3" else _connect_to_http(options)


def _users_settings(service: str, argument: str) -> dict[str, Any]:
    """From fsspec's configuration, which an argument of ours would otherwise replace whole."""
    return dict(require("fsspec.config", "remote").conf.get(service, {}).get(argument) or {})


def _connect_to_http(options: dict[str, Any]) -> Any:
    timeout = require("aiohttp", "remote").ClientTimeout(
        sock_connect=MAX_CONNECT_SECONDS, sock_read=MAX_SILENT_SECONDS
    )
    client = {"timeout": timeout, "trust_env": True, **_users_settings("http", "client_kwargs")}
    # A range of a compressed answer is one of the compressed bytes.
    client["headers"] = {"Accept-Encoding": "identity", **dict(client.get("headers", ()))}
    system = require("fsspec", "remote").filesystem("http", client_kwargs=client, **options)
    system.encode_url = _as_requested
    return system


def _as_requested(url: str) -> Any:
    """aiohttp would quote a signed URL in its own way, and so invalidate the signature."""
    is_exact = "?" in url and _QUOTED.fullmatch(url) is not None
    return require("yarl", "remote").URL(url, encoded=is_exact)


def _connect_to_s3(options: dict[str, Any]) -> Any:
    config = {
        "max_pool_connections": MAX_IN_FLIGHT,
        "connect_timeout": MAX_CONNECT_SECONDS,
        "read_timeout": MAX_SILENT_SECONDS,
        # Retries at three levels would multiply.
        "retries": {"total_max_attempts": 1},
        **_users_settings("s3", "config_kwargs"),
    }
    # With more concurrency, s3fs would ask for each size first, to split a large download.
    connect = require("s3fs", "remote").S3FileSystem
    system = connect(config_kwargs=config, max_concurrency=1, **options)
    system.retries = 1
    return system


def _service(url: str) -> str:
    scheme = url.partition("://")[0].lower()
    if scheme not in ("s3", "http", "https"):
        raise ValueError(f"Cannot read {url}: only s3://, http:// and https:// URLs are supported.")
    return "s3" if scheme == "s3" else "http"


def _version(info: dict[str, Any]) -> str | None:
    tag = info.get("ETag") or info.get("LastModified") or info.get("Last-Modified")
    return f"{info.get('size')} {tag}" if tag else None


class RemoteFiles:
    """A client for the servers of some URLs. Each process makes its own connections."""

    def __init__(self, urls: Iterable[str]) -> None:
        services = set(map(_service, urls))
        for service in services:
            require("s3fs" if service == "s3" else "aiohttp", "remote")
        self._systems = {name: PerProcess(functools.partial(_connect, name)) for name in services}
        self._cache = DiskCache.from_environment()

    def describe(self, url: str) -> tuple[int | None, str | None]:
        """The size and the version, where the server tells them."""
        info = with_retries(lambda: self._system(url).info(url))
        if info["type"] == "directory":
            raise IsADirectoryError("it is a folder")
        return info.get("size"), _version(info)

    def serves_ranges(self, url: str, size: int | None) -> bool:
        """Some servers answer a request for a range with the whole file."""

        def probe() -> bool:
            with self._system(url).open(url, size=size, cache_type="none") as file:
                file.seek(1)
                try:
                    return len(file.read(1)) == 1
                except ValueError:
                    return False

        return _service(url) == "s3" or (bool(size) and with_retries(probe))

    def list_files(self, folder: str) -> dict[str, str | None]:
        """Every file below a prefix or an index page, with its version."""
        folder = folder.rstrip("/") + "/"
        if _service(folder) == "http":
            return dict.fromkeys(self._follow_links(folder, MAX_LISTING_DEPTH))
        return {
            url: version
            for url, version in self._list_prefix(folder)
            if not url.endswith("/") and not any(map(is_stray, url[len(folder) :].split("/")))
        }

    def read(self, byte_range: ByteRange) -> bytes:
        data = self.cached(byte_range)
        if data is None:
            data = self.fetch(byte_range)
            self.keep(byte_range, data)
        return data

    def cached(self, byte_range: ByteRange) -> bytes | None:
        return self._cache.read(digest(*byte_range)) if self._cache else None

    def keep(self, byte_range: ByteRange, data: bytes) -> None:
        if self._cache:
            self._cache.write(digest(*byte_range), data)

    def fetch(self, byte_range: ByteRange) -> bytes:
        url, _, start, stop = byte_range
        data: bytes = with_retries(lambda: self._system(url).cat_file(url, start=start, end=stop))
        if start is not None and stop is not None and len(data) != stop - start:
            raise CorruptData(
                f"the server sent {len(data)} bytes for a range of {stop - start}; "
                "the file may have changed since the reader was made"
            )
        return data

    def download(self, url: str, version: str | None, size: int | None) -> IO[bytes]:
        """The whole file, from the disk cache or in a temporary file that has no name."""
        key = digest(url, version, "whole")
        cache = self._cache if version and size is not None else None
        file = cache.open(key) if cache else None
        if file is not None:
            if os.fstat(file.fileno()).st_size == size:
                return file
            file.close()
        with tempfile.TemporaryFile() as copy:
            with_retries(functools.partial(self._stream, url, copy))
            if size not in (None, copy.tell()):
                raise CorruptData(
                    f"the server sent {copy.tell()} bytes for a file of {size}; "
                    "the file may have changed since the reader was made"
                )
            if cache:
                cache.copy_in(key, copy, copy.tell())
            copy.seek(0)
            return open(os.dup(copy.fileno()), "rb")

    def _stream(self, url: str, target: IO[bytes]) -> None:
        target.seek(0)
        target.truncate()
        system = self._system(url)
        # For HTTP, a block size of 0 is one request for the whole file.
        options = {"block_size": 0} if _service(url) == "http" else {"cache_type": "none"}
        with system.open(url, **options) as source:
            while chunk := source.read(8 << 20):
                target.write(chunk)

    def _list_prefix(self, folder: str) -> Iterator[tuple[str, str | None]]:
        """Page by page, so that a failure costs one page and each has its own retries."""
        bucket, _, prefix = folder.removeprefix("s3://").partition("/")
        request = {"Bucket": bucket, "Prefix": prefix}

        def next_page() -> Any:
            system = self._system(folder)
            return system.call_s3("list_objects_v2", **request, **system.req_kw)

        while True:
            page = with_retries(next_page)
            for entry in page.get("Contents", ()):
                yield f"s3://{bucket}/{entry['Key']}", _version({**entry, "size": entry["Size"]})
            if not page.get("IsTruncated"):
                return
            request["ContinuationToken"] = page["NextContinuationToken"]

    def _follow_links(self, page: str, depth: int) -> Iterator[str]:
        """fsspec's own walk leaves out, in silence, a folder whose page fails."""
        for name in names_on(self.fetch(ByteRange(page)), page):
            if is_stray(name):
                continue
            if not name.endswith("/"):
                yield page + name
            elif depth:
                yield from self._follow_links(page + name, depth - 1)

    def _system(self, url: str) -> Any:
        return self._systems[_service(url)].get()


class _Links(HTMLParser):
    """A parser that collects the links of an HTML page."""

    def __init__(self) -> None:
        super().__init__()
        self.found: list[str] = []

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if tag == "a" and (link := dict(attrs).get("href")):
            self.found.append(link)


def names_on(page: bytes, url: str) -> list[str]:
    """The entries of an HTTP index page. `url` ends in a slash, as do the names of folders.

    fsspec's own reading of such a page cuts a name at an apostrophe, keeps `&amp;` in it, and
    leaves out names that begin with "http".
    """
    links = _Links()
    links.feed(page.decode(errors="replace"))
    links.close()
    folder = unquote(url)
    depth = url.count("/")
    names = set()
    for link in links.found:
        with suppress(ValueError):  # no URL
            link = urldefrag(urljoin(url, link)).url
            # The server may quote the folder's own name otherwise than the user did.
            if "?" not in link and unquote(link).startswith(folder):
                names.add("/".join(link.split("/")[depth:]))
    return sorted(names - {""})
