"""A bounded set of open decoders, each given the clips that lie just ahead of it."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Iterable

from stoker.readers.video_decoder import Decoder
from stoker.readers.video_index import VideoIndex
from stoker.readers.video_pixels import Converter, Picture
from stoker.readers.video_spares import Spares

_MOST_OPEN = 12
_LONG_RUN = 8


class _Seat:
    """A decoder and its queue. Threads are served in the order in which they chose it."""

    _decoder: Decoder
    _converter: Converter

    def __init__(self, size: tuple[int, int] | None, gray: bool, spares: Spares) -> None:
        self.path = ""
        self.booked = range(0)  # the clip of the last thread in the queue
        self.tickets = self.served = 0
        self._size, self._gray, self._spares = size, gray, spares
        self._open_path = ""
        self._last_clip: dict[int, Picture] = {}

    def read(self, path: str, index: VideoIndex, frames: range) -> list[Picture]:
        if path != self._open_path:
            self.close()
            self._decoder = Decoder(path, index, self._spares.take)
            self._converter, self._open_path = Converter(self._size, self._gray), path
        # Neighbouring clips share all their frames but one. The others are let go of first, so
        # that the next takes their memory while it is in the cache.
        clip = self._last_clip = {n: kept for n, kept in self._last_clip.items() if n in frames}
        for number in frames:
            if number not in clip:
                clip[number] = self._converter.convert(self._decoder.frame(number, frames.step))
        return [clip[number] for number in frames]

    def close(self) -> None:
        self._last_clip = {}
        if self._open_path:
            self._decoder.close()
            self._open_path = ""


class DecoderPool:
    def __init__(self, size: tuple[int, int] | None, gray: bool) -> None:
        self._size, self._gray = size, gray
        self._lock = threading.Lock()
        self._served = threading.Condition(self._lock)
        self._seats: list[_Seat] = []  # the least recently chosen first
        self._run = 0  # clips in a row that have each followed the one before
        self._spares = Spares()
        # PyAV's containers are in cycles, so their files would stay open until a collection.
        weakref.finalize(self, _close_all, self._seats, self._spares).atexit = False

    def open_ahead(self, paths: Iterable[str]) -> None:
        with self._lock:
            in_use = {seat.path for seat in self._seats}
        for path in paths:
            if path not in in_use:
                self._spares.open_ahead(path)

    def read(self, path: str, index: VideoIndex, frames: range) -> list[Picture]:
        with self._lock:
            seat = self._book(path, index, frames)
            ticket, seat.tickets = seat.tickets, seat.tickets + 1
            try:
                while seat.served != ticket:
                    self._served.wait()
            except BaseException:
                # Its queue will stop at this ticket, so nobody else may join it.
                self._seats.remove(seat)
                self._run = 0
                raise
        try:
            return seat.read(path, index, frames)
        finally:
            with self._lock:
                seat.served += 1
                if seat.tickets > seat.served:
                    self._served.notify_all()

    def _book(self, path: str, index: VideoIndex, frames: range) -> _Seat:
        seat = self._seats[-1] if self._seats else None
        if seat is None or seat.path != path or seat.booked.start + frames.step != frames.start:
            seat = self._choose(path, index, frames)
            self._seats[:] = [*(other for other in self._seats if other is not seat), seat]
            self._run = 0
        self._run += 1
        seat.path, seat.booked = path, frames
        return seat

    def _choose(self, path: str, index: VideoIndex, frames: range) -> _Seat:
        key = index.key_before(frames[0])
        behind = [
            seat
            for seat in self._seats
            if seat.path == path
            and seat.booked[0] <= frames[0]
            and index.key_before(seat.booked[-1] + frames.step) >= key
        ]
        if behind:
            return max(behind, key=lambda seat: seat.booked[0])
        if self._run >= _LONG_RUN:
            # Reading in order, past what other workers have read: its decoder is done with.
            last = self._seats[-1]
            if last.path == path and last.booked[0] < frames[0] and last.tickets == last.served:
                return last
        if len(self._seats) < _MOST_OPEN:
            return _Seat(self._size, self._gray, self._spares)
        return min(self._seats, key=lambda seat: seat.tickets - seat.served)


def _close_all(seats: list[_Seat], spares: Spares) -> None:
    spares.close()
    for seat in seats:
        seat.close()
