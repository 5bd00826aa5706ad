"""An inherited cv2.VideoCapture hangs in read, release, open and its finaliser.

It is reopened in place, since __init__ does not touch the old decoder. A capture does not tell
its path but keeps its file open, so the file is certain if exactly one open video fits it.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

from stoker.safety.advice import BUILD_PER_WORKER
from stoker.safety.analysis import DatasetAnalysis, Finding, Hazard, Repair
from stoker.system import procfs

_IDENTITY = ("FRAME_COUNT", "FPS", "FOURCC", "BITRATE")
_SETTINGS = ("CONVERT_RGB", "ORIENTATION_AUTO", "FORMAT")
_MAGIC = (
    *(b"\x1aE\xdf\xa3", b"OggS", b"FLV", b"\0\0\1", b"\0\0\0\1", b"0&\xb2u", b"GIF8"),
    *(b"YUV4MPEG", b"DKIF", b"\x06\x0e\x2b\x34"),  # the last two are IVF and MXF
)
_BOXES = (b"ftyp", b"moov", b"mdat", b"free", b"wide")
_PACKETS = ((0, 188), (4, 192))  # of MPEG-TS and M2TS: the first "G", and the distance to the next
_MAX_FRAMES_DECODED = 300


class _File(NamedTuple):
    """A file's identity, whichever descriptor leads to it."""

    device: int
    inode: int
    size: int
    changed: int


_identities: dict[tuple[_File, int], tuple[float, ...]] = {}


def check(analysis: DatasetAnalysis) -> Iterator[Finding]:
    cv2: Any = sys.modules.get("cv2")
    if not hasattr(cv2, "VideoCapture"):
        return
    captures = [node for node in analysis.of_type(cv2.VideoCapture) if node.value.isOpened()]
    videos = _open_videos() if captures else {}
    for node in captures:
        capture = node.value
        backend = int(capture.get(cv2.CAP_PROP_BACKEND))
        wanted = _identity(cv2, capture)
        paths = [p for file, p in videos.items() if _identify(cv2, file, p, backend) == wanted]
        if len(paths) == 1:
            settings = {key: capture.get(key) for key in _properties(cv2, _SETTINGS)}
            frame = int(capture.get(cv2.CAP_PROP_POS_FRAMES))
            yield Repair(
                functools.partial(_reopen, cv2, capture, paths[0], backend, settings, frame),
                f"{node.path}, a cv2.VideoCapture, hangs after a fork, so workers reopen it.",
            )
            continue
        yield Repair(functools.partial(_never_finalise, capture))
        replaced_in_worker = analysis.code_names("VideoCapture")
        if analysis.code_names("read", "grab", "retrieve") and not replaced_in_worker:
            problem = (
                f"{node.path} is a cv2.VideoCapture, which hangs in a forked worker, "
                "and it cannot be reopened there because its file is not certain"
            )
            yield Hazard(0, problem, BUILD_PER_WORKER)


def _properties(cv2: Any, names: tuple[str, ...]) -> list[int]:
    return [getattr(cv2, f"CAP_PROP_{name}") for name in names]


def _identity(cv2: Any, capture: Any) -> tuple[float, ...]:
    # Sorted, because a rotation setting swaps them.
    sides = sorted(map(capture.get, _properties(cv2, ("FRAME_WIDTH", "FRAME_HEIGHT"))))
    return (*sides, *map(capture.get, _properties(cv2, _IDENTITY)))


def _open_videos() -> dict[_File, str]:
    """Sniffed first, since OpenCV complains on stderr about anything else."""
    videos = {}
    for descriptor in procfs.open_regular_files():
        with contextlib.suppress(OSError):
            head = os.pread(descriptor, 512, 0)
            status = os.fstat(descriptor)
            if looks_like_video(head):
                file = _File(status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns)
                videos[file] = procfs.path_of(descriptor)
    return videos


def looks_like_video(head: bytes) -> bool:
    return (
        head.startswith(_MAGIC)
        or head[4:8] in _BOXES
        or (head.startswith(b"RIFF") and head[8:12] != b"WAVE")
        or any(head[first::packet] == b"GGG" for first, packet in _PACKETS)
    )


def _identify(cv2: Any, file: _File, path: str, backend: int) -> tuple[float, ...]:
    if (file, backend) not in _identities:
        capture = cv2.VideoCapture(path, backend)
        _identities[file, backend] = _identity(cv2, capture)
        capture.release()
    return _identities[file, backend]


def _reopen(
    cv2: Any, capture: Any, path: str, backend: int, settings: dict[int, float], frame: int
) -> None:
    cv2.VideoCapture.__init__(capture, path, backend)
    if not capture.isOpened():
        raise OSError(f"A cv2.VideoCapture could not be reopened in a worker. {BUILD_PER_WORKER}")
    for key, value in settings.items():
        if capture.get(key) != value:
            capture.set(key, value)
    # Decoding is exact where seeking may not be.
    if frame > _MAX_FRAMES_DECODED:
        capture.set(cv2.CAP_PROP_POS_FRAMES, frame)
    else:
        for _ in range(frame):
            capture.grab()


def _never_finalise(capture: Any) -> None:
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(capture))
