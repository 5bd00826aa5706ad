"""Which packet of a video holds each frame of a straight decode, and where decoding can begin.

Frames are known by the number of their packet, never by timestamps, which may be missing,
repeated or out of order. A packet's number is passed through the decoder in place of its pts.
"""

from __future__ import annotations

from array import array
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stoker.readers.errors import CorruptData, cause
from stoker.readers.extras import require
from stoker.readers.index_cache import Arrays, cached, file_version
from stoker.readers.video.files import as_corrupt_data, open_video, truncation

# Where a packet is one frame and timestamps give the order, so that decoding them all is needless.
_PLAIN_FORMATS = ("mov,mp4", "matroska")
_PLAIN_CODECS = frozenset({"h264", "hevc", "vp9", "av1", "mjpeg", "prores", "ffv1", "mpeg4"})
MIN_MPEG4_FRAME_BYTES = 9  # a shorter packet stands for "no frame here"
_FRAMES_CHECKED = 16


class Keyframe(NamedTuple):
    """A keyframe: its number among the frames and the packets, and where it is in the file."""

    frame: int
    packet: int
    timestamp: int
    offset: int
    size: int


class VideoIndex(NamedTuple):
    """The frames, packets and keyframes of one video."""

    frames: int
    # The frame that each packet gives, or -1. Empty if frames can only be counted from the start.
    frame_of_packet: NDArray[np.int32]
    keyframes: NDArray[np.int64]  # a column for each Key
    is_plain: bool
    fault: str

    def keyframe_before(self, frame: int) -> int:
        """-1 is the start of the file."""
        return int(self.keyframes[0].searchsorted(frame, "right")) - 1

    def keyframe(self, number: int) -> Keyframe:
        return Keyframe(*self.keyframes[:, number].tolist())


def read_index(path: str) -> VideoIndex:
    kind = f"video {require('av', 'video').__version__}"
    arrays = cached(kind, path, file_version(path), lambda: _build(path))
    frames, is_plain = arrays["frames_and_plain"].tolist()
    return VideoIndex(
        frames, arrays["frame_of_packet"], arrays["keyframes"], bool(is_plain), str(arrays["fault"])
    )


class _PacketScan:
    """What one pass over the packets of a video stream has found."""

    def __init__(self) -> None:
        self.count = 0
        self.keyframes: list[Keyframe] = []
        self.shown = array("q")
        self.times = array("q")
        self.is_timed = True
        self.smallest = MIN_MPEG4_FRAME_BYTES
        self.fault = ""

    def packets(self, container: Any, stream: Any, is_cut: bool) -> Iterator[Any]:
        """Numbered. The last packet of a truncated file may be partial, so it is held back."""
        held = None
        try:
            for packet in container.demux(stream):
                if packet.size:
                    if held is not None:
                        yield self._add(held)
                    held = packet
        except require("av", "video").FFmpegError as error:
            self.fault = f"the file is truncated or corrupt ({cause(error)})"
        if held is not None and not is_cut:
            yield self._add(held)

    def _add(self, packet: Any) -> Any:
        time = packet.dts if packet.pts is None else packet.pts
        if packet.is_keyframe and time is not None and packet.pos is not None:
            self.keyframes.append(Keyframe(-1, self.count, time, packet.pos, packet.size))
        self.is_timed = self.is_timed and packet.pts is not None and not packet.is_corrupt
        self.smallest = min(self.smallest, packet.size)
        if not packet.is_discard:
            self.shown.append(self.count)
            self.times.append(time or 0)
        packet.pts = self.count
        self.count += 1
        return packet


def _build(path: str) -> Arrays:
    fault = truncation(path)
    quick = None if fault else _from_timestamps(path)
    scan, order = quick or _from_decoding(path, bool(fault))
    fault = fault or scan.fault
    if not len(order):
        raise CorruptData(fault or "none of its frames can be decoded")
    frame_of_packet = np.full(scan.count, -1, np.int32)
    keyframes: list[Keyframe] = []
    if order.min() >= 0 and order.max() < scan.count and len(np.unique(order)) == len(order):
        frame_of_packet[order] = np.arange(len(order))
        keyframes = list(_usable_keyframes(scan, frame_of_packet))
    else:
        frame_of_packet = frame_of_packet[:0]
    return {
        "frames_and_plain": np.array([len(order), quick is not None], np.int64),
        "frame_of_packet": frame_of_packet,
        "keyframes": np.array(keyframes, np.int64).reshape(-1, len(Keyframe._fields)).T.copy(),
        "fault": np.array(fault),
    }


def _usable_keyframes(scan: _PacketScan, frame_of_packet: NDArray[np.int32]) -> Iterator[Keyframe]:
    """An edit list can play a packet twice, and a seek could not tell which copy it has found."""
    uses = Counter((keyframe.offset, keyframe.size) for keyframe in scan.keyframes)
    last = -1
    for keyframe in scan.keyframes:
        frame = int(frame_of_packet[keyframe.packet])
        if frame > last and uses[keyframe.offset, keyframe.size] == 1:
            yield keyframe._replace(frame=frame)
            last = frame


def _from_timestamps(path: str) -> tuple[_PacketScan, NDArray[np.int64]] | None:
    """None unless the file is plain in every way, and its first frames come out as foreseen."""
    container, stream = open_video(path)
    with container, as_corrupt_data():
        decoder = stream.codec_context
        codec = decoder.codec.canonical_name
        if not container.format.name.startswith(_PLAIN_FORMATS) or codec not in _PLAIN_CODECS:
            return None
        scan = _PacketScan()
        first = list[Any]()
        for packet in scan.packets(container, stream, is_cut=False):
            if len(first) < _FRAMES_CHECKED:
                first += _decode(decoder, packet)
                if any(interlaced for _, interlaced in first):
                    return None  # a packet may hold half a frame
        if len(first) < _FRAMES_CHECKED:
            first += _decode(decoder, None)
    times = np.array(scan.times, np.int64)
    order = np.array(scan.shown, np.int64)[np.argsort(times)]
    is_plain = (
        scan.is_timed
        and not scan.fault
        and (codec != "mpeg4" or scan.smallest >= MIN_MPEG4_FRAME_BYTES)
        and len(np.unique(times)) == len(times)
        and min(len(order), _FRAMES_CHECKED) <= len(first)
        and [number for number, _ in first] == order[: len(first)].tolist()
        and _shows_order(order, reorders=bool(decoder.has_b_frames))
    )
    return (scan, order) if is_plain else None


def _shows_order(order: NDArray[np.int64], *, reorders: bool) -> bool:
    """Timestamps in the order of the packets, made up by a muxer, would hide any reordering."""
    moves = np.diff(order)
    if not reorders:
        return bool((moves > 0).all())
    return bool((moves < 0).any() and moves.min() > -_FRAMES_CHECKED * 4)


def _from_decoding(path: str, is_cut: bool) -> tuple[_PacketScan, NDArray[np.int64]]:
    container, stream = open_video(path)
    scan = _PacketScan()
    order = array("q")
    with container, as_corrupt_data():
        for packet in scan.packets(container, stream, is_cut):
            order.extend(number for number, _ in _decode(stream.codec_context, packet, scan))
        # Frames still held back at a cut may have lost others that came before them.
        if not is_cut:
            order.extend(number for number, _ in _decode(stream.codec_context, None, scan))
    return scan, np.array(order, np.int64)


def _decode(decoder: Any, packet: Any, scan: _PacketScan | None = None) -> list[tuple[int, bool]]:
    """Each frame's packet, and whether it is interlaced."""
    try:
        frames = decoder.decode(packet)
    except require("av", "video").FFmpegError:
        # A recording may begin between keyframes. Later, the packet counts as a frame, so
        # that labels stay aligned and reading it raises.
        if packet is None or scan is None or not scan.keyframes or packet.is_discard:
            return []
        return [(packet.pts, False)]
    return [(-1 if frame.pts is None else frame.pts, frame.interlaced_frame) for frame in frames]
