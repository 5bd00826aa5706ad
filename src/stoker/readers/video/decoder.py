"""One open video that decodes forward, and seeks only to keyframes."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from stoker.readers.errors import CorruptData, cause
from stoker.readers.extras import require
from stoker.readers.video.files import corrupt_data
from stoker.readers.video.index import VideoIndex


class Decoder:
    """An open video that gives frames by number, seeking only when it must."""

    def __init__(self, path: str, index: VideoIndex, open_video: Callable[[str], Any]) -> None:
        self._path = path
        self._index = index
        self._open_video = open_video
        self._av = require("av", "video")
        self._container: Any = None
        self._stream: Any = None
        self._packets: Iterator[tuple[int, Any]] = iter(())
        self._ready: deque[Any] = deque()
        self._last: int | None = None  # the last frame given out; None if a seek must follow
        self._first = -1  # the keyframe at which decoding began; -1 is the start of the file
        self._codec: Any = None
        self._may_skip = self._is_skipping = False
        self._counted = 0
        self._errors: dict[int, str] = {}  # by packet

    def close(self) -> None:
        self._packets = iter(())
        self._last = None
        if self._container is not None:
            self._container.close()
            self._container = None

    def frame(self, target: int, stride: int) -> Any:
        """Frames before `target`, and those between strides, will not be asked for next."""
        last = self._last
        self._last = None
        try:
            if last != target - 1:
                keyframe = self._index.keyframe_before(target)
                if (
                    last is None
                    or last >= target
                    or keyframe > self._index.keyframe_before(last + 1)
                ):
                    self._seek(keyframe)
            frame = self._advance(target, stride)
            if frame is None:
                return self._retry(target)
        except self._av.FFmpegError as error:
            raise corrupt_data(error) from None
        self._last = target
        return frame

    def _retry(self, target: int) -> Any:
        """Some keyframes cannot be started from, and only trying shows it."""
        keyframe = self._index.keyframe_before(target)
        back = 0
        while True:
            # A bad packet after the target takes with it the frames that were held back.
            stops = bool(self._errors)
            self._seek(start := max(-1, keyframe - back))
            if stops:
                self._packets = self._up_to(target, self._packets)
            frame = self._advance(target, None)
            if frame is not None:
                self._last = None if stops else target
                return frame
            if start == -1 or self._has_errors(keyframe):
                why = next(reversed(self._errors.values()), "the decoder leaves it out")
                raise CorruptData(f"the video is corrupt at or before frame {target} ({why})")
            back = 2 * back + 1

    def _advance(self, target: int, stride: int | None) -> Any:
        """With a stride, unwanted frames on which nothing depends are not even decoded."""
        frames = self._index.frame_of_packet
        first = self._first
        while True:
            while self._ready:
                frame = self._ready.popleft()
                number = self._number(frame)
                if number < first:
                    continue  # it depends on frames before the keyframe
                if number == first >= 0 and not _is_whole(frame):
                    return None
                if frame.is_corrupt and number >= 0:
                    self._errors[frame.pts or 0] = f"the decoder had to guess frame {number}"
                if number == target:
                    if self._errors and self._has_errors(
                        self._index.keyframe_before(target), frame.pts
                    ):
                        return None
                    return frame
                if number > target:
                    return None
            packet_number, packet = next(self._packets, (-1, None))
            if packet_number < 0:
                return None
            number = frames.item(packet_number) if packet_number < len(frames) else -1
            if packet is not None:
                packet.pts = packet_number
                ahead = number - target
                unwanted = stride is not None and (ahead < 0 or ahead % stride > 0)
                if self._may_skip and unwanted != self._is_skipping:
                    self._codec.skip_frame = "NONREF" if unwanted else "DEFAULT"
                    self._is_skipping = unwanted
            try:
                self._ready.extend(self._codec.decode(packet))
            except self._av.FFmpegError as error:
                if number >= max(first, 0):
                    self._errors[packet_number] = cause(error)

    def _up_to(self, target: int, packets: Iterator[tuple[int, Any]]) -> Iterator[tuple[int, Any]]:
        frames = self._index.frame_of_packet
        for packet_number, packet in packets:
            yield packet_number, packet
            if packet_number < len(frames) and frames[packet_number] == target:
                yield packet_number + 1, None
                return

    def _number(self, frame: Any) -> int:
        frames = self._index.frame_of_packet
        if not len(frames):
            self._counted += 1
            return self._counted - 1
        packet_number = frame.pts
        return (
            frames.item(packet_number)
            if packet_number is not None and 0 <= packet_number < len(frames)
            else -1
        )

    def _has_errors(self, keyframe: int, packet: int | None = None) -> bool:
        """Whether there is damage from a keyframe on, and up to a packet if one is given."""
        first = self._index.keyframe(keyframe).packet if keyframe >= 0 else 0
        return any(first <= bad and (packet is None or bad <= packet) for bad in self._errors)

    def _seek(self, keyframe: int) -> None:
        self._ready.clear()
        self._first = -1
        self._counted = 0
        self._errors = {}
        if keyframe < 0:
            self._reopen()
            self._packets = self._numbered(self._demux(), 0)
            return
        if self._container is None:
            self._reopen()
        wanted = self._index.keyframe(keyframe)
        self._first = wanted.frame
        # A demuxer may land late, so earlier keyframes are tried. Skipping packets is cheap.
        for attempt in range(keyframe, max(-1, keyframe - 3), -1):
            packets = self._find(
                self._index.keyframe(attempt).timestamp, wanted.offset, wanted.size
            )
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
        self._container, self._stream = self._open_video(self._path)
        self._codec = self._stream.codec_context
        self._is_skipping = False
        # In other codecs, other layers may depend on a frame marked as no reference.
        self._may_skip = self._index.is_plain and self._codec.name == "h264"

    def _demux(self) -> Iterator[Any]:
        return (packet for packet in self._container.demux(self._stream) if packet.size)

    @staticmethod
    def _numbered(packets: Iterator[Any], first: int) -> Iterator[tuple[int, Any]]:
        """The None at the end drains the decoder."""
        return enumerate(itertools.chain(packets, [None]), first)


def _is_whole(frame: Any) -> bool:
    """A container without a table of keyframes claims that every frame is one."""
    return bool(frame.key_frame) and frame.pict_type in (0, 1)
