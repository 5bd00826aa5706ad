"""Opens video files, in the background too, and tells when one is truncated."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from typing import IO, Any

from stoker.readers.errors import CorruptData, cause
from stoker.readers.extras import require

_EXTENSIONS = (
    *(".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mpg", ".mpeg", ".ts", ".mts", ".m2ts"),
    *(".flv", ".wmv", ".ogv", ".3gp", ".mxf", ".y4m", ".h264", ".h265", ".hevc", ".gif"),
)


def is_video(path: str) -> bool:
    return path.lower().endswith(_EXTENSIONS)


def corrupt_data(error: Exception) -> Exception:
    """What to raise in place of an error of FFmpeg's."""
    if isinstance(error, FileNotFoundError | PermissionError | MemoryError):
        return error
    return CorruptData(f"it is truncated, corrupt or no video ({cause(error)})")


@contextmanager
def as_corrupt_data() -> Iterator[None]:
    try:
        yield
    except require("av", "video").FFmpegError as error:
        raise corrupt_data(error) from None


def open_video(path: str) -> tuple[Any, Any]:
    """The container and its first video stream that is not cover art."""
    av = require("av", "video")
    if not os.path.getsize(path):
        raise CorruptData("the file is empty")
    with as_corrupt_data():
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
    raise CorruptData("it has no video stream that can be decoded")


def truncation(path: str) -> str:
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
    offset = 0
    while offset + 8 <= size:
        file.seek(offset)
        head = file.read(16)
        length = int.from_bytes(head[:4], "big")
        length = int.from_bytes(head[8:], "big") if length == 1 else length
        if length < 8:
            break
        offset += length
        if offset > size and head[4:8] in (b"mdat", b"moof", b"moov"):
            return offset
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


MAX_OPENED_AHEAD = 16
MAX_FORK_WAIT_SECONDS = 30

_Opening = Future[tuple[Any, Any] | None]
_being_opened: set[_Opening] = set()


class OpenedAhead:
    """The videos that are opened in the background, for the decoders that will need them."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._by_path: dict[str, _Opening] = {}  # the least recently wanted first

    def open_ahead(self, path: str) -> None:
        with self._lock:
            self._by_path[path] = self._by_path.pop(path) if path in self._by_path else _begin(path)
            if len(self._by_path) > MAX_OPENED_AHEAD:
                self._by_path.pop(next(iter(self._by_path))).add_done_callback(_close)

    def take(self, path: str) -> tuple[Any, Any]:
        """The container and its stream, which are now the caller's to close."""
        with self._lock:
            opening = self._by_path.pop(path, None)
        return (opening and opening.result()) or open_video(path)

    def close(self) -> None:
        while self._by_path:
            self._by_path.popitem()[1].add_done_callback(_close)


def _begin(path: str) -> _Opening:
    opening: _Opening = Future()

    def try_to_open() -> None:
        try:
            opening.set_result(open_video(path))
        except Exception:  # whoever needs the video tries again, and reports
            opening.set_result(None)

    threading.Thread(target=try_to_open, name="stoker-open-ahead", daemon=True).start()
    _being_opened.add(opening)
    opening.add_done_callback(_being_opened.discard)
    return opening


def _close(opening: _Opening) -> None:
    if opened := opening.result():
        opened[0].close()


if hasattr(os, "register_at_fork"):
    # FFmpeg has global locks, which a child would inherit locked from a thread that is opening.
    os.register_at_fork(
        before=lambda: wait(_being_opened.copy(), MAX_FORK_WAIT_SECONDS),
        after_in_child=_being_opened.clear,
    )
