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

from stoker.readers.extras import require
from stoker.readers.faults import Damaged, cause
from stoker.readers.index_cache import Arrays, cached, file_version
from stoker.readers.video_files import as_damage, open_video, shortfall

# Where a packet is one frame and timestamps give the order, so that decoding them all is needless.
_PLAIN_FORMATS = ("mov,mp4", "matroska")
_PLAIN_CODECS = frozenset({"h264", "hevc", "vp9", "av1", "mjpeg", "prores", "ffv1", "mpeg4"})
_SMALLEST_MPEG4_FRAME = 9  # a shorter packet stands for "no frame here"
_FRAMES_CHECKED = 16


class Key(NamedTuple):
    """A keyframe's place among the frames and the packets, and how to find it in the file."""

    frame: int
    packet: int
    timestamp: int
    offset: int
    size: int


class VideoIndex(NamedTuple):
    frames: int
    # The frame that each packet gives, or -1. Empty if frames can only be counted from the start.
    frame_of_packet: NDArray[np.int32]
    keys: NDArray[np.int64]  # a column for each Key
    is_plain: bool
    fault: str

    def key_before(self, frame: int) -> int:
        """-1 is the start of the file."""
        return int(self.keys[0].searchsorted(frame, "right")) - 1

    def key(self, number: int) -> Key:
        return Key(*self.keys[:, number].tolist())


def read_index(path: str) -> VideoIndex:
    kind = f"video {require('av', 'video').__version__}"
    arrays = cached(kind, path, file_version(path), lambda: _build(path))
    frames, is_plain = arrays["facts"].tolist()
    return VideoIndex(
        frames, arrays["frame_of_packet"], arrays["keys"], bool(is_plain), str(arrays["fault"])
    )


class _Survey:
    """One pass over a stream's packets."""

    def __init__(self) -> None:
        self.count = 0
        self.keys: list[Key] = []
        self.shown, self.times = array("q"), array("q")
        self.is_timed = True
        self.smallest = _SMALLEST_MPEG4_FRAME
        self.fault = ""

    def packets(self, container: Any, stream: Any, is_cut: bool) -> Iterator[Any]:
        """Numbered. The last packet of a truncated file may be partial, so it is held back."""
        held = None
        try:
            for packet in container.demux(stream):
                if packet.size:
                    if held is not None:
                        yield self._note(held)
                    held = packet
        except require("av", "video").FFmpegError as error:
            self.fault = f"the file is truncated or corrupt ({cause(error)})"
        if held is not None and not is_cut:
            yield self._note(held)

    def _note(self, packet: Any) -> Any:
        time = packet.dts if packet.pts is None else packet.pts
        if packet.is_keyframe and time is not None and packet.pos is not None:
            self.keys.append(Key(-1, self.count, time, packet.pos, packet.size))
        self.is_timed = self.is_timed and packet.pts is not None and not packet.is_corrupt
        self.smallest = min(self.smallest, packet.size)
        if not packet.is_discard:
            self.shown.append(self.count)
            self.times.append(time or 0)
        packet.pts = self.count
        self.count += 1
        return packet


def _build(path: str) -> Arrays:
    fault = shortfall(path)
    quick = None if fault else _from_timestamps(path)
    survey, order = quick or _from_decoding(path, bool(fault))
    fault = fault or survey.fault
    if not len(order):
        raise Damaged(fault or "none of its frames can be decoded")
    frame_of_packet = np.full(survey.count, -1, np.int32)
    keys: list[Key] = []
    if order.min() >= 0 and order.max() < survey.count and len(np.unique(order)) == len(order):
        frame_of_packet[order] = np.arange(len(order))
        keys = list(_usable_keys(survey, frame_of_packet))
    else:
        frame_of_packet = frame_of_packet[:0]
    return {
        "facts": np.array([len(order), quick is not None], np.int64),
        "frame_of_packet": frame_of_packet,
        "keys": np.array(keys, np.int64).reshape(-1, len(Key._fields)).T.copy(),
        "fault": np.array(fault),
    }


def _usable_keys(survey: _Survey, frame_of_packet: NDArray[np.int32]) -> Iterator[Key]:
    """An edit list can play a packet twice, and a seek could not tell which turn it has found."""
    uses = Counter((key.offset, key.size) for key in survey.keys)
    last = -1
    for key in survey.keys:
        frame = int(frame_of_packet[key.packet])
        if frame > last and uses[key.offset, key.size] == 1:
            yield key._replace(frame=frame)
            last = frame


def _from_timestamps(path: str) -> tuple[_Survey, NDArray[np.int64]] | None:
    """None unless the file is plain in every way, and its first frames come out as foreseen."""
    container, stream = open_video(path)
    with container, as_damage():
        decoder = stream.codec_context
        codec = decoder.codec.canonical_name
        if not container.format.name.startswith(_PLAIN_FORMATS) or codec not in _PLAIN_CODECS:
            return None
        survey, first = _Survey(), list[Any]()
        for packet in survey.packets(container, stream, is_cut=False):
            if len(first) < _FRAMES_CHECKED:
                first += _decode(decoder, packet)
                if any(interlaced for _, interlaced in first):
                    return None  # a packet may hold half a frame
        if len(first) < _FRAMES_CHECKED:
            first += _decode(decoder, None)
    times = np.array(survey.times, np.int64)
    order = np.array(survey.shown, np.int64)[np.argsort(times)]
    is_plain = (
        survey.is_timed
        and not survey.fault
        and (codec != "mpeg4" or survey.smallest >= _SMALLEST_MPEG4_FRAME)
        and len(np.unique(times)) == len(times)
        and min(len(order), _FRAMES_CHECKED) <= len(first)
        and [number for number, _ in first] == order[: len(first)].tolist()
        and _shows_order(order, reorders=bool(decoder.has_b_frames))
    )
    return (survey, order) if is_plain else None


def _shows_order(order: NDArray[np.int64], *, reorders: bool) -> bool:
    """Timestamps in the order of the packets, made up by a muxer, would hide any reordering."""
    moves = np.diff(order)
    if not reorders:
        return bool((moves > 0).all())
    return bool((moves < 0).any() and moves.min() > -_FRAMES_CHECKED * 4)


def _from_decoding(path: str, is_cut: bool) -> tuple[_Survey, NDArray[np.int64]]:
    container, stream = open_video(path)
    survey, order = _Survey(), array("q")
    with container, as_damage():
        for packet in survey.packets(container, stream, is_cut):
            order.extend(number for number, _ in _decode(stream.codec_context, packet, survey))
        # Frames still held back at a cut may have lost others that came before them.
        if not is_cut:
            order.extend(number for number, _ in _decode(stream.codec_context, None, survey))
    return survey, np.array(order, np.int64)


def _decode(decoder: Any, packet: Any, survey: _Survey | None = None) -> list[tuple[int, bool]]:
    """Each frame's packet, and whether it is interlaced."""
    try:
        frames = decoder.decode(packet)
    except require("av", "video").FFmpegError:
        # A recording may begin between keyframes. Later, the packet keeps a frame's place, so
        # that labels stay aligned and reading it raises.
        if packet is None or survey is None or not survey.keys or packet.is_discard:
            return []
        return [(packet.pts, False)]
    return [(-1 if frame.pts is None else frame.pts, frame.interlaced_frame) for frame in frames]
