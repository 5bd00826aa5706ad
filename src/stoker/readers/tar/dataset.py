"""The `TarShards` dataset."""

from __future__ import annotations

import fnmatch
import functools
import os
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from stoker.errors import warn
from stoker.readers.arguments import optional_function
from stoker.readers.errors import faults_among, reading, users_code
from stoker.readers.extras import require
from stoker.readers.handles import HandleCache, PerProcess
from stoker.readers.index_cache import index_all
from stoker.readers.locations import Location, absolute, find_files, is_one, is_url, natural
from stoker.readers.reader import FileRecords
from stoker.readers.remote.files import ByteRange, RemoteFiles
from stoker.readers.remote.reader import RemoteReader
from stoker.readers.sampler import Layout
from stoker.readers.tar import archive, braces
from stoker.readers.tar.files import OpenTar, TarIndex, read_index

_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
MAX_OPEN = 32
_BLOCK = 256


class TarShards(RemoteReader):
    """A dataset of WebDataset's tar shards.

    A sample is a dict of "__key__", "__url__", and each file's bytes by its extension.

    Args:
        urls: A shard, a folder of them, a pattern such as "train-{000..146}.tar", or a list of
            any of these. They may be on s3:// or http(s)://.
        decode: Called on the dict; its result is the sample.
    """

    def __init__(
        self,
        urls: Location | Iterable[Location],
        decode: Callable[[dict[str, Any]], Any] | None = None,
    ) -> None:
        self.decode = optional_function("decode", decode)
        named = list(_expand(urls))
        if not named:
            raise ValueError("The list of shards is empty.")
        self._remote = RemoteFiles(filter(is_url, named)) if any(map(is_url, named)) else None
        paths = [path for location in named for path in self._find(location)]
        found = index_all(paths, functools.partial(read_index, self._remote))
        empty = TarIndex(np.zeros(1, np.int64))
        self._indexes = [empty if isinstance(each, OSError) else each for each in found]
        counts = [len(index.bounds) - 1 for index in self._indexes]
        self._records = FileRecords(paths, counts, faults_among(found))
        self._check()
        self._open_files: PerProcess[HandleCache[OpenTar]]
        self._open_files = PerProcess(functools.partial(HandleCache, MAX_OPEN))
        self._upcoming: tuple[int, ...] = ()
        self._last: tuple[int, int] | None = None

    def __len__(self) -> int:
        return len(self._records)

    def __getitem__(self, index: int) -> Any:
        record = self._record(index)
        shard, position = self._records.locate_readable(record)
        url = self._records.paths[shard]
        self._open_ahead(shard, position, getattr(index, "upcoming", None))
        with reading(f"record {record} (sample {position}) of {url}"):
            byte_range = self._byte_range(record)
            if byte_range is not None:
                data = self._read_range(byte_range)
            else:
                start, stop = self._indexes[shard].span(position)
                data = self._open_files.get().get(shard, self._open).read(start, stop)
            sample = archive.parse_sample(data, url)
        if self.decode is None:
            return sample
        with users_code("decode", f"record {record} (key {sample['__key__']!r}) of {url}"):
            return self.decode(sample)

    def _find(self, location: str) -> list[str]:
        if self._remote is None or not is_url(location):
            return find_files(location, _is_shard, "tar shards")
        head, star, _ = location.partition("*")
        is_prefix = location.startswith("s3") and not _is_shard(location)
        if "?" in location or not (star or is_prefix or location.endswith("/")):
            return [location]
        with reading(location):
            files = self._remote.list_files(head.rpartition("/")[0] if star else location)
        found = fnmatch.filter(files, location) if star else list(filter(_is_shard, files))
        if not found and (star or location.endswith("/")):
            raise FileNotFoundError(f"Found no tar shards in {location}.")
        return sorted(found, key=natural) or [location]

    def _check(self) -> None:
        if not self._records:
            raise ValueError(
                f"{self._records.paths[0]} holds no samples: files such as 0001.jpg and 0001.cls."
            )
        if any(index.compression == "gzip" for index in self._indexes):
            require("indexed_gzip", "tar")
        shards = list(zip(self._records.paths, self._indexes, strict=True))
        if unterminated := [path for path, index in shards if index.is_unterminated]:
            warn(
                f"{len(unterminated)} shards, such as {unterminated[0]}, lack a tar's end blocks. "
                "All their samples are read, as in WebDataset. Either the writer was not closed, "
                "or the file was cut short and later samples are lost: compare it with its source."
            )
        for path, index in shards:
            if index.scattered:
                warn(
                    f"The files of sample {index.scattered!r} are not next to one another in "
                    f"{path}, so they come as separate samples, as in WebDataset. Make the archive "
                    "with tar --sort=name."
                )
                return

    def _open_ahead(self, shard: int, position: int, upcoming: tuple[int, ...] | None) -> None:
        if upcoming is None:
            # Without a hint from the sampler, a shard is worth opening only when reading in order.
            in_order = self._last == (shard, position - 1)
            self._last = (shard, position)
            shards = [shard + 1] if in_order and shard + 1 < len(self._indexes) else []
        elif upcoming != self._upcoming:
            self._upcoming = upcoming
            shards = self._records.files_of(upcoming[: MAX_OPEN // 2])
        else:
            return
        for ahead in shards:
            if not self._indexes[ahead].by_range:
                self._open_files.get().open_ahead(ahead, self._open)

    def _open(self, shard: int) -> OpenTar:
        return OpenTar(self._remote, self._records.paths[shard], self._indexes[shard])

    def _byte_range(self, record: int) -> ByteRange | None:
        shard, position = self._records.locate(record)
        index = self._indexes[shard]
        if not (index.by_range and self._records.is_readable(shard, position)):
            return None
        return ByteRange(self._records.paths[shard], index.version, *index.span(position))

    def _layout(self) -> Layout:
        def block_starts(shard: int, count: int) -> Iterable[int]:
            return (0,) if self._is_read_whole(shard) else range(0, count, _BLOCK)

        shards = range(len(self._indexes))
        return Layout(
            self._records.edges(block_starts),
            window=8 if any(map(self._is_read_whole, shards)) else 16,
            forward_only=any(index.compression for index in self._indexes),
        )

    def _is_read_whole(self, shard: int) -> bool:
        index = self._indexes[shard]
        return bool(index.compression) or (
            is_url(self._records.paths[shard]) and not index.by_range
        )


def _is_shard(path: str) -> bool:
    return path.lower().endswith(_SUFFIXES)


def _expand(urls: Any) -> Iterator[str]:
    if not is_one(urls):
        if not isinstance(urls, Iterable):
            raise TypeError(f"Expected a path, a URL or a list of them, but got {urls!r}.")
        for each in sorted(urls) if isinstance(urls, set | frozenset) else urls:
            # A blank line of a file of shards would stand for all of the working folder.
            if not isinstance(each, str) or each.strip():
                yield from _expand(each)
        return
    text = os.fsdecode(urls)
    if text.startswith("pipe:"):
        raise ValueError(f"{text!r} is a command, and none is run. Give the shard's path or URL.")
    if os.path.exists(text) or not re.search(r"\{|::", text):
        yield _trimmed(text)
        return
    # Not the colons of an IPv6 address.
    for pattern in re.split(r"::(?![0-9a-fA-F:]*\])", os.path.expandvars(text)):
        yield from (_trimmed(name) for name in braces.expand(pattern) if name.strip())


def _trimmed(name: str) -> str:
    """Without the line end or the spaces around it, unless a file has them in its name."""
    return absolute(name if os.path.exists(absolute(name)) else name.strip() or name)
