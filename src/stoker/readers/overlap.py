"""Fetches the remote bytes of a whole batch at once, while its samples are made one by one."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from contextvars import ContextVar
from typing import Any

from stoker.readers.reader import Reader
from stoker.readers.remote import IN_FLIGHT, Piece, Remote

_LARGEST_REQUEST = 4 << 20

_coming: ContextVar[dict[Piece, Future[dict[Piece, bytes]]] | None] = ContextVar(
    "stoker.readers.coming", default=None
)


class RemoteReader(Reader):
    """A reader whose files may be on servers."""

    _remote: Remote | None = None

    @property
    def __getitems__(self) -> Callable[[Sequence[int]], list[Any]] | None:
        """None for local files, which leaves a loader free to split batches between workers."""
        return None if self._remote is None else self._read_batch

    def _piece(self, record: int) -> Piece | None:
        """The bytes to fetch for a record, if any."""
        raise NotImplementedError

    def _read_piece(self, piece: Piece) -> bytes:
        assert self._remote is not None
        future = (_coming.get() or {}).get(piece)
        return self._remote.read(piece) if future is None else future.result()[piece]

    def _read_batch(self, indices: Sequence[int]) -> list[Any]:
        assert self._remote is not None
        pieces: dict[Piece | None, None] = {}
        for index in indices:
            with suppress(IndexError, TypeError):  # a subclass may have indices of its own
                pieces[self._piece(self._record(index))] = None
        pool = ThreadPoolExecutor(IN_FLIGHT, thread_name_prefix="stoker-fetch")
        coming = {}
        for run in _runs(filter(None, pieces)):
            coming.update(dict.fromkeys(run, pool.submit(_read_run, self._remote, run)))
        token = _coming.set(coming)
        try:
            return [self[index] for index in indices]
        finally:
            _coming.reset(token)
            pool.shutdown(wait=False, cancel_futures=True)


def _runs(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    """Pieces that follow one another in a file, and so can share a request."""
    run: list[Piece] = []
    for piece in pieces:
        if run and not (
            piece.url == run[-1].url
            and piece.start == run[-1].stop
            and (piece.stop or 0) - (run[0].start or 0) <= _LARGEST_REQUEST
        ):
            yield run
            run = []
        run.append(piece)
    if run:
        yield run


def _read_run(remote: Remote, run: list[Piece]) -> dict[Piece, bytes]:
    found = {piece: data for piece in run if (data := remote.cached(piece)) is not None}
    for missing in _runs(list(itertools.filterfalse(found.__contains__, run))):
        whole = remote.fetch(missing[0]._replace(stop=missing[-1].stop))
        base = missing[0].start or 0
        for piece in missing:
            found[piece] = whole[(piece.start or 0) - base : piece.stop and piece.stop - base]
            remote.keep(piece, found[piece])
    return found
