"""A bounded set of open decoders, each given the clips that lie just ahead of it."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager

from stoker.readers.video_decoder import Decoder
from stoker.readers.video_index import VideoIndex
from stoker.readers.video_pixels import Converter, Planes

MOST_OPEN = 12


class _Seat:
    """A decoder and its queue. Threads are served in the order in which they chose it."""

    def __init__(self, converter: Converter) -> None:
        self.path = ""
        self.booked = range(0)  # the clip of the last thread in the queue
        self.tickets = self.served = 0
        self._converter = converter
        self._decoder: Decoder | None = None
        self._open_path = ""
        self._last_clip: dict[int, Planes] = {}

    def read(self, path: str, index: VideoIndex, frames: range) -> list[Planes]:
        if self._decoder is None or path != self._open_path:
            self.close()
            self._decoder, self._open_path = Decoder(path, index), path
        # Neighbouring clips share all their frames but one.
        self._last_clip = {
            frame: self._last_clip.get(frame)
            or self._converter.planes(self._decoder.frame(frame, frames.step))
            for frame in frames
        }
        return list(self._last_clip.values())

    def close(self) -> None:
        self._last_clip = {}
        if self._decoder is not None:
            self._decoder.close()


class DecoderPool:
    def __init__(self, size: tuple[int, int] | None, gray: bool) -> None:
        self._size, self._gray = size, gray
        self._changed = threading.Condition()
        self._seats: list[_Seat] = []  # the least recently chosen first
        # PyAV's containers are in cycles, so their files would stay open until a collection.
        weakref.finalize(self, _close_all, self._seats).atexit = False

    def read(self, path: str, index: VideoIndex, frames: range) -> list[Planes]:
        with self._turn(path, index, frames) as seat:
            return seat.read(path, index, frames)

    @contextmanager
    def _turn(self, path: str, index: VideoIndex, frames: range) -> Iterator[_Seat]:
        with self._changed:
            seat = self._choose(path, index, frames)
            self._seats[:] = [*(other for other in self._seats if other is not seat), seat]
            seat.path, seat.booked = path, frames
            ticket, seat.tickets = seat.tickets, seat.tickets + 1
            try:
                self._changed.wait_for(lambda: seat.served == ticket)
            except BaseException:
                # Its queue will stop at this ticket, so nobody else may join it.
                self._seats.remove(seat)
                raise
        try:
            yield seat
        finally:
            with self._changed:
                seat.served += 1
                self._changed.notify_all()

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
        if len(self._seats) < MOST_OPEN:
            return _Seat(Converter(self._size, self._gray))
        return min(self._seats, key=lambda seat: seat.tickets - seat.served)


def _close_all(seats: list[_Seat]) -> None:
    for seat in seats:
        seat.close()
