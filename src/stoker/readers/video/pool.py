"""A bounded set of open decoders, each given the clips that lie just ahead of it."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Iterable

from stoker.readers.video.decoder import Decoder
from stoker.readers.video.files import OpenedAhead
from stoker.readers.video.index import VideoIndex
from stoker.readers.video.pixels import ConvertedFrame, Converter

MAX_OPEN = 12
MIN_SEQUENTIAL_CLIPS = 8


class _DecoderSlot:
    """A decoder and the threads that wait for it, which are served in order."""

    _decoder: Decoder
    _converter: Converter

    def __init__(self, size: tuple[int, int] | None, gray: bool, opened_ahead: OpenedAhead) -> None:
        self.path = ""
        self.last_request = range(0)  # the clip of the last thread in the queue
        self.tickets = self.served = 0
        self._size = size
        self._gray = gray
        self._opened_ahead = opened_ahead
        self._open_path = ""
        self._last_clip: dict[int, ConvertedFrame] = {}

    def read(self, path: str, index: VideoIndex, frames: range) -> list[ConvertedFrame]:
        if path != self._open_path:
            self.close()
            self._decoder = Decoder(path, index, self._opened_ahead.take)
            self._converter = Converter(self._size, self._gray)
            self._open_path = path
        # Neighbouring clips share all their frames but one. The others are freed first, so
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
    """The open decoders of one reader in one process."""

    def __init__(self, size: tuple[int, int] | None, gray: bool) -> None:
        self._size = size
        self._gray = gray
        self._lock = threading.Lock()
        self._served = threading.Condition(self._lock)
        self._slots: list[_DecoderSlot] = []  # the least recently chosen first
        self._sequential_clips = 0  # clips in a row that have each followed the one before
        self._opened_ahead = OpenedAhead()
        # PyAV's containers are in cycles, so their files would stay open until a collection.
        weakref.finalize(self, _close_all, self._slots, self._opened_ahead).atexit = False

    def open_ahead(self, paths: Iterable[str]) -> None:
        with self._lock:
            in_use = {slot.path for slot in self._slots}
        for path in paths:
            if path not in in_use:
                self._opened_ahead.open_ahead(path)

    def read(self, path: str, index: VideoIndex, frames: range) -> list[ConvertedFrame]:
        with self._lock:
            slot = self._assign(path, index, frames)
            ticket = slot.tickets
            slot.tickets = slot.tickets + 1
            try:
                while slot.served != ticket:
                    self._served.wait()
            except BaseException:
                # Its queue will stop at this ticket, so nobody else may join it.
                self._slots.remove(slot)
                self._sequential_clips = 0
                raise
        try:
            return slot.read(path, index, frames)
        finally:
            with self._lock:
                slot.served += 1
                if slot.tickets > slot.served:
                    self._served.notify_all()

    def _assign(self, path: str, index: VideoIndex, frames: range) -> _DecoderSlot:
        slot = self._slots[-1] if self._slots else None
        if (
            slot is None
            or slot.path != path
            or slot.last_request.start + frames.step != frames.start
        ):
            slot = self._choose(path, index, frames)
            self._slots[:] = [*(other for other in self._slots if other is not slot), slot]
            self._sequential_clips = 0
        self._sequential_clips += 1
        slot.path = path
        slot.last_request = frames
        return slot

    def _choose(self, path: str, index: VideoIndex, frames: range) -> _DecoderSlot:
        keyframe = index.keyframe_before(frames[0])
        behind = [
            slot
            for slot in self._slots
            if slot.path == path
            and slot.last_request[0] <= frames[0]
            and index.keyframe_before(slot.last_request[-1] + frames.step) >= keyframe
        ]
        if behind:
            return max(behind, key=lambda slot: slot.last_request[0])
        if self._sequential_clips >= MIN_SEQUENTIAL_CLIPS:
            # Reading in order, past what other workers have read: its decoder is done with.
            last = self._slots[-1]
            if (
                last.path == path
                and last.last_request[0] < frames[0]
                and last.tickets == last.served
            ):
                return last
        if len(self._slots) < MAX_OPEN:
            return _DecoderSlot(self._size, self._gray, self._opened_ahead)
        return min(self._slots, key=lambda slot: slot.tickets - slot.served)


def _close_all(slots: list[_DecoderSlot], opened_ahead: OpenedAhead) -> None:
    opened_ahead.close()
    for slot in slots:
        slot.close()
