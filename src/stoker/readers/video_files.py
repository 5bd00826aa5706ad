"""Opens video files, and tells when one has been cut short."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

from stoker.readers.extras import require
from stoker.readers.faults import Damaged, cause

_EXTENSIONS = (
    *(".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mpg", ".mpeg", ".ts", ".mts", ".m2ts"),
    *(".flv", ".wmv", ".ogv", ".3gp", ".mxf", ".y4m", ".h264", ".h265", ".hevc", ".gif"),
)


def is_video(path: str) -> bool:
    return path.lower().endswith(_EXTENSIONS)


def damage(error: Exception) -> Exception:
    """What to raise in place of an error of FFmpeg's."""
    if isinstance(error, FileNotFoundError | PermissionError | MemoryError):
        return error
    return Damaged(f"it is truncated, corrupt or no video ({cause(error)})")


@contextmanager
def as_damage() -> Iterator[None]:
    try:
        yield
    except require("av", "video").FFmpegError as error:
        raise damage(error) from None


def open_video(path: str) -> tuple[Any, Any]:
    """The container and its first video stream that is not cover art."""
    av = require("av", "video")
    if not os.path.getsize(path):
        raise Damaged("the file is empty")
    with as_damage():
        container = av.open(path, metadata_errors="replace")
    for stream in container.streams.video:
        if stream.codec_context and not stream.disposition & av.stream.Disposition.attached_pic:
            # Workers supply the parallelism, and a decoder with threads hangs in a forked child.
            stream.codec_context.thread_count = 1
            for other in container.streams:
                if other.index != stream.index:
                    other.discard = av.stream.Discard.all
            return container, stream
    container.close()
    raise Damaged("it has no video stream that can be decoded")


def shortfall(path: str) -> str:
    """FFmpeg reads a truncated file up to the cut and reports an ordinary end."""
    size = os.path.getsize(path)
    with open(path, "rb") as file:
        head = file.read(12)
        if head[4:8] in (b"ftyp", b"moov", b"styp"):
            declared = _end_of_boxes(file, size)
        elif head.startswith(b"\x1aE\xdf\xa3"):
            declared = _end_of_segment(file)
        elif head.startswith(b"RIFF") and head[4:8] != b"\xff" * 4:
            declared = 8 + int.from_bytes(head[4:8], "little")
        else:
            declared = 0
    return (
        f"the file is truncated: it has {size:,} of {declared:,} bytes" if size < declared else ""
    )


def _end_of_boxes(file: IO[bytes], size: int) -> int:
    """Only of the boxes that hold video, since cameras append trailers of their own."""
    place = 0
    while place + 8 <= size:
        file.seek(place)
        head = file.read(16)
        length = int.from_bytes(head[:4], "big")
        length = int.from_bytes(head[8:], "big") if length == 1 else length
        if length < 8:
            break
        place += length
        if place > size and head[4:8] in (b"mdat", b"moof", b"moov"):
            return place
    return 0


def _end_of_segment(file: IO[bytes]) -> int:
    """Matroska is a header element and then one segment, whose length a live recording omits."""
    end = 0
    for _ in range(2):
        file.seek(end + 4)
        head = file.read(8)
        if not head or not head[0]:
            return 0
        width = 9 - head[0].bit_length()
        unknown = (1 << 7 * width) - 1
        length = int.from_bytes(head[:width], "big") & unknown
        if length == unknown:
            return 0
        end += 4 + width + length
    return end
