"""A dataset of the values in LMDB databases."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterable
from typing import Any

from stoker.readers import lmdb_files
from stoker.readers.extras import require
from stoker.readers.faults import faults_among, reading, users_code
from stoker.readers.handles import Handles
from stoker.readers.index_cache import index_all
from stoker.readers.locations import Location, as_list
from stoker.readers.packed import PackedBytes
from stoker.readers.per_process import PerProcess
from stoker.readers.reader import Parts, Reader, optional_function
from stoker.readers.sampler import Layout

Keys = Callable[[bytes], object] | bytes | str | re.Pattern[Any] | Iterable[bytes | str]

_MOST_OPEN = 128
_OPENED_AHEAD = 16
_BLOCK = 256


class LmdbShards(Reader):
    """Gives each value as bytes, shard by shard in the order of the keys.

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
        paths = [
            path for each in as_list(root_or_paths) for path in lmdb_files.find_databases(each)
        ]
        found = index_all(paths, lmdb_files.read_keys)
        faults = faults_among(found)
        every = [PackedBytes.of(()) if isinstance(each, OSError) else each for each in found]
        self._keys = every if keys is None else _select(every, keys, complete=not faults)
        self._parts = Parts(paths, list(map(len, self._keys)), faults)
        if not self._parts:
            some = next((each[0] for each in every if len(each)), None)
            why = "" if some is None else f" that `keys` accepts; its keys are like {some!r}"
            raise ValueError(f"{paths[0]} has no records{why}.")
        self._shards: PerProcess[Handles[lmdb_files.Shard]]
        self._shards = PerProcess(functools.partial(Handles, _MOST_OPEN))
        # Guesses only: threads that overwrite them cost a needless open at worst.
        self._announced: tuple[int, ...] = ()
        self._last: int | None = None

    def __len__(self) -> int:
        return len(self._parts)

    def __getitem__(self, index: int) -> Any:
        record = self._record(index)
        part, place = self._parts.locate_readable(record)
        key = self._keys[part][place]
        what = f"record {record} (key {key!r}) of {self._parts.paths[part]}"
        shards = self._shards.get()
        coming = getattr(index, "coming", None)
        in_order, self._last = self._last in (None, record - 1), record
        is_news = in_order if coming is None else coming is not self._announced
        if is_news or not shards:
            self._open_ahead(shards, part, coming)
        with reading(what):
            value = shards.get(part, self._open).read(key)
        if self.decode is None:
            return value
        with users_code("decode", what):
            return self.decode(key, value)

    def _open_ahead(
        self, shards: Handles[lmdb_files.Shard], part: int, coming: tuple[int, ...] | None
    ) -> None:
        """A few shards are all opened. Of many, those that the sampler names, or else the next."""
        count = len(self._parts.paths)
        parts: Iterable[int]
        if count <= _OPENED_AHEAD:
            parts = range(count) if len(shards) < count else ()
        elif coming is None:
            parts = range(part + 1, min(count, part + 1 + _OPENED_AHEAD // 4))
        else:
            parts = self._parts.holding(coming[: _MOST_OPEN // 2])
        for ahead in parts:
            shards.open_ahead(ahead, self._open)
        self._announced = coming or ()

    def _open(self, part: int) -> lmdb_files.Shard:
        return lmdb_files.open_shard(self._parts.paths[part])

    def _layout(self) -> Layout:
        return Layout(self._parts.edges(lambda _, count: range(0, count, _BLOCK)), window=16)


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
