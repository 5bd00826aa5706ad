"""One open video that decodes forward, and seeks only to keyframes."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Iterator
from typing import Any

from stoker.readers.extras import require
from stoker.readers.faults import Damaged, cause
from stoker.readers.video_files import as_damage, open_video
from stoker.readers.video_index import VideoIndex


class Decoder:
    def __init__(self, path: str, index: VideoIndex) -> None:
        self._path, self._index = path, index
        self._av = require("av", "video")
        self._container: Any = None
        self._stream: Any = None
        self._packets: Iterator[tuple[int, Any]] = iter(())
        self._ready: deque[Any] = deque()
        self._last: int | None = None  # the last frame given out; None if there is no going on
        self._start = -1  # the key at which decoding began
        self._counted = 0
        self._damage: dict[int, str] = {}  # by packet

    def close(self) -> None:
        self._packets, self._last = iter(()), None
        if self._container is not None:
            self._container.close()
            self._container = None

    def frame(self, target: int, stride: int) -> Any:
        """Frames before `target`, and those between strides, will not be asked for next."""
        key = self._index.key_before(target)
        last, self._last = self._last, None
        with as_damage():
            goes_on = last is not None and last < target
            if not goes_on or key > self._index.key_before((last or 0) + 1):
                self._seek(key)
            frame = self._advance(target, stride)
            # Some keyframes cannot be started from, and only trying shows it.
            back, stops = 0, False
            while frame is None:
                # A bad packet after the target takes with it the frames that were held back.
                stops = bool(self._damage)
                self._seek(start := max(-1, key - back))
                if stops:
                    self._packets = self._up_to(target, self._packets)
                frame = self._advance(target, None)
                if frame is None and (start == -1 or self._spoils(key)):
                    why = next(reversed(self._damage.values()), "the decoder leaves it out")
                    raise Damaged(f"the video is corrupt at or before frame {target} ({why})")
                back = 2 * back + 1
        self._last = None if stops else target
        return frame

    def _advance(self, target: int, stride: int | None) -> Any:
        """With a stride, unwanted frames on which nothing depends are not even decoded."""
        decoder, frames = self._stream.codec_context, self._index.frame_of_packet
        # In other codecs, other layers may depend on a frame marked as no reference.
        skips = self._index.is_plain and decoder.name == "h264"
        start = self._index.key(self._start) if self._start >= 0 else None
        while True:
            while self._ready:
                frame = self._ready.popleft()
                number = self._number(frame)
                if start is not None and number < start.frame:
                    continue  # it leans on frames before the keyframe
                if start is not None and number == start.frame and not _is_whole(frame):
                    return None
                if frame.is_corrupt and number >= 0:
                    self._damage[frame.pts or 0] = f"the decoder had to guess frame {number}"
                if number == target:
                    spoilt = self._spoils(self._index.key_before(target), frame.pts)
                    return None if spoilt else frame
                if number > target:
                    return None
            place, packet = next(self._packets, (-1, None))
            if place < 0:
                return None
            if packet is not None:
                packet.pts = place
                if skips:
                    ahead = int(frames[place]) - target if place < len(frames) else 0
                    unwanted = stride is not None and (ahead < 0 or ahead % stride)
                    decoder.skip_frame = "NONREF" if unwanted else "DEFAULT"
            try:
                self._ready.extend(decoder.decode(packet))
            except self._av.FFmpegError as error:
                number = int(frames[place]) if place < len(frames) else -1
                if number >= (start.frame if start else 0):
                    self._damage[place] = cause(error)

    def _up_to(self, target: int, packets: Iterator[tuple[int, Any]]) -> Iterator[tuple[int, Any]]:
        frames = self._index.frame_of_packet
        for place, packet in packets:
            yield place, packet
            if place < len(frames) and frames[place] == target:
                yield place + 1, None
                return

    def _number(self, frame: Any) -> int:
        frames = self._index.frame_of_packet
        if not len(frames):
            self._counted += 1
            return self._counted - 1
        return int(frames[frame.pts]) if frame.pts is not None and frame.pts < len(frames) else -1

    def _spoils(self, key: int, packet: int | None = None) -> bool:
        """Whether there is damage from a keyframe on, and up to a packet if one is given."""
        if not self._damage:
            return False
        first = self._index.key(key).packet if key >= 0 else 0
        return any(first <= bad and (packet is None or bad <= packet) for bad in self._damage)

    def _seek(self, key: int) -> None:
        self._ready.clear()
        self._start, self._counted, self._damage = key, 0, {}
        if key < 0:
            self._reopen()
            self._packets = self._numbered(self._demux(), 0)
            return
        if self._container is None:
            self._reopen()
        wanted = self._index.key(key)
        # A demuxer may land late, so earlier keys are tried. Passing over packets costs little.
        for attempt in range(key, max(-1, key - 3), -1):
            packets = self._find(self._index.key(attempt).timestamp, wanted.offset, wanted.size)
            if packets is not None:
                break
        else:
            self._reopen()
            packets = itertools.islice(self._demux(), wanted.packet, None)
        self._packets = self._numbered(packets, wanted.packet)

    def _find(self, timestamp: int, offset: int, size: int) -> Iterator[Any] | None:
        try:
            self._container.seek(timestamp, stream=self._stream)
        except self._av.FFmpegError:
            return None
        packets = self._demux()
        for packet in packets:
            if (packet.pos, packet.size) == (offset, size):
                return itertools.chain([packet], packets)
            if packet.pos is not None and packet.pos > offset:
                break
        return None

    def _reopen(self) -> None:
        self.close()
        self._container, self._stream = open_video(self._path)

    def _demux(self) -> Iterator[Any]:
        return (packet for packet in self._container.demux(self._stream) if packet.size)

    @staticmethod
    def _numbered(packets: Iterator[Any], first: int) -> Iterator[tuple[int, Any]]:
        """The None at the end drains the decoder."""
        return enumerate(itertools.chain(packets, [None]), first)


def _is_whole(frame: Any) -> bool:
    """A container without a table of keyframes claims that every frame is one."""
    return bool(frame.key_frame) and frame.pict_type in (0, 1)
