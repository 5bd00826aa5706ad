"""The `LmdbShards` dataset."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterable
from typing import Any

from stoker.readers.arguments import optional_function
from stoker.readers.errors import faults_among, reading, users_code
from stoker.readers.extras import require
from stoker.readers.handles import HandleCache, PerProcess
from stoker.readers.index_cache import index_all
from stoker.readers.lmdb import files
from stoker.readers.locations import Location, as_list
from stoker.readers.packed import PackedBytes
from stoker.readers.reader import FileRecords, Reader
from stoker.readers.sampler import Layout

Keys = Callable[[bytes], object] | bytes | str | re.Pattern[Any] | Iterable[bytes | str]

MAX_OPEN = 128
MAX_OPENED_AHEAD = 16
_BLOCK = 256


class LmdbShards(Reader):
    """A dataset of the values in LMDB databases, as bytes, shard by shard in key order.

    Args:
        root_or_paths: A database, a folder or pattern of them, or a list of any of these.
        decode: Called as `decode(key, value)`; its result is the sample.
        keys: Which keys are records: a function of the key, a prefix, a compiled pattern, or a
            collection of keys.
    """

    def __init__(
        self,
        root_or_paths: Location | Iterable[Location],
        decode: Callable[[bytes, bytes], Any] | None = None,
        keys: Keys | None = None,
    ) -> None:
        require("lmdb", "lmdb")
        self.decode = optional_function("decode", decode)
        paths = [path for each in as_list(root_or_paths) for path in files.find_databases(each)]
        found = index_all(paths, files.read_keys)
        faults = faults_among(found)
        every = [PackedBytes.of(()) if isinstance(each, OSError) else each for each in found]
        self._keys = every if keys is None else _select(every, keys, complete=not faults)
        self._records = FileRecords(paths, list(map(len, self._keys)), faults)
        if not self._records:
            some = next((each[0] for each in every if len(each)), None)
            why = "" if some is None else f" that `keys` accepts; its keys are like {some!r}"
            raise ValueError(f"{paths[0]} has no records{why}.")
        self._shards: PerProcess[HandleCache[files.OpenShard]]
        self._shards = PerProcess(functools.partial(HandleCache, MAX_OPEN))
        # Guesses only: threads that overwrite them cost a needless open at worst.
        self._upcoming: tuple[int, ...] = ()
        self._last: int | None = None

    def __len__(self) -> int:
        return len(self._records)

    def __getitem__(self, index: int) -> Any:
        record = self._record(index)
        shard, position = self._records.locate_readable(record)
        key = self._keys[shard][position]
        what = f"record {record} (key {key!r}) of {self._records.paths[shard]}"
        handles = self._shards.get()
        upcoming = getattr(index, "upcoming", None)
        in_order = self._last in (None, record - 1)
        self._last = record
        has_moved = in_order if upcoming is None else upcoming is not self._upcoming
        if has_moved or not handles:
            self._open_ahead(handles, shard, upcoming)
        with reading(what):
            value = handles.get(shard, self._open).read(key)
        if self.decode is None:
            return value
        with users_code("decode", what):
            return self.decode(key, value)

    def _open_ahead(
        self, handles: HandleCache[files.OpenShard], shard: int, upcoming: tuple[int, ...] | None
    ) -> None:
        """A few shards are all opened. Of many, those that the sampler names, or else the next."""
        count = len(self._records.paths)
        wanted: Iterable[int]
        if count <= MAX_OPENED_AHEAD:
            wanted = range(count) if len(handles) < count else ()
        elif upcoming is None:
            wanted = range(shard + 1, min(count, shard + 1 + MAX_OPENED_AHEAD // 4))
        else:
            wanted = self._records.files_of(upcoming[: MAX_OPEN // 2])
        for ahead in wanted:
            handles.open_ahead(ahead, self._open)
        self._upcoming = upcoming or ()

    def _open(self, shard: int) -> files.OpenShard:
        return files.open_shard(self._records.paths[shard])

    def _layout(self) -> Layout:
        return Layout(self._records.edges(lambda _, count: range(0, count, _BLOCK)), window=16)


def _select(every: list[PackedBytes], keys: Any, *, complete: bool) -> list[PackedBytes]:
    named: set[bytes] = set()
    accepts: Callable[[bytes], object]
    if callable(keys):
        accepts = keys
    elif isinstance(keys, bytes | str):
        accepts = re.compile(re.escape(_as_bytes(keys))).match
    elif isinstance(keys, re.Pattern):
        accepts = re.compile(_as_bytes(keys.pattern), keys.flags & ~re.UNICODE).match
    elif isinstance(keys, Iterable):
        named = set(map(_as_bytes, keys))
        accepts = named.__contains__
    else:
        raise TypeError(f"keys must be a function, a prefix, a pattern or keys, not {keys!r}.")
    with users_code("keys", "a key, which is given as bytes"):
        selected = [PackedBytes.of(filter(accepts, each)) for each in every]
    if named and complete and (absent := named.difference(*selected)):
        raise KeyError(f"{len(absent)} of `keys` are in no shard, such as {min(absent)!r}.")
    return selected


def _as_bytes(key: Any) -> bytes:
    if not isinstance(key, bytes | str):
        raise TypeError(f"An LMDB key is bytes or a string, but `keys` holds {key!r}.")
    return key.encode() if isinstance(key, str) else bytes(key)
