"""Fetches the remote bytes of a whole batch at once, while its samples are made one by one."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from contextvars import ContextVar
from typing import Any

from stoker.readers.reader import Reader
from stoker.readers.remote.files import MAX_IN_FLIGHT, ByteRange, RemoteFiles

MAX_REQUEST_BYTES = 4 << 20

_requests: ContextVar[dict[ByteRange, Future[dict[ByteRange, bytes]]] | None] = ContextVar(
    "stoker.readers.requests", default=None
)


class RemoteReader(Reader):
    """A reader whose files may be on servers."""

    _remote: RemoteFiles | None = None

    @property
    def __getitems__(self) -> Callable[[Sequence[int]], list[Any]] | None:
        """None for local files, which leaves a loader free to split batches between workers."""
        return None if self._remote is None else self._read_batch

    def _byte_range(self, record: int) -> ByteRange | None:
        """The bytes to fetch for a record, if any."""
        raise NotImplementedError

    def _read_range(self, byte_range: ByteRange) -> bytes:
        assert self._remote is not None
        future = (_requests.get() or {}).get(byte_range)
        return self._remote.read(byte_range) if future is None else future.result()[byte_range]

    def _read_batch(self, indices: Sequence[int]) -> list[Any]:
        assert self._remote is not None
        ranges: dict[ByteRange | None, None] = {}
        for index in indices:
            with suppress(IndexError, TypeError):  # a subclass may have indices of its own
                ranges[self._byte_range(self._record(index))] = None
        pool = ThreadPoolExecutor(MAX_IN_FLIGHT, thread_name_prefix="stoker-fetch")
        requests = {}
        for run in _runs(filter(None, ranges)):
            requests.update(dict.fromkeys(run, pool.submit(_read_run, self._remote, run)))
        token = _requests.set(requests)
        try:
            return [self[index] for index in indices]
        finally:
            _requests.reset(token)
            pool.shutdown(wait=False, cancel_futures=True)


def _runs(ranges: Iterable[ByteRange]) -> Iterator[list[ByteRange]]:
    """Ranges that follow one another in a file, and so can share a request."""
    run: list[ByteRange] = []
    for byte_range in ranges:
        if run and not (
            byte_range.url == run[-1].url
            and byte_range.start == run[-1].stop
            and (byte_range.stop or 0) - (run[0].start or 0) <= MAX_REQUEST_BYTES
        ):
            yield run
            run = []
        run.append(byte_range)
    if run:
        yield run


def _read_run(remote: RemoteFiles, run: list[ByteRange]) -> dict[ByteRange, bytes]:
    found = {
        byte_range: data for byte_range in run if (data := remote.cached(byte_range)) is not None
    }
    for missing in _runs(list(itertools.filterfalse(found.__contains__, run))):
        whole = remote.fetch(missing[0]._replace(stop=missing[-1].stop))
        base = missing[0].start or 0
        for byte_range in missing:
            found[byte_range] = whole[
                (byte_range.start or 0) - base : byte_range.stop and byte_range.stop - base
            ]
            remote.keep(byte_range, found[byte_range])
    return found
