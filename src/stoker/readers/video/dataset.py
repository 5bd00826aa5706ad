"""A dataset of the frames or clips of video files."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from stoker.errors import warn
from stoker.readers.arguments import Size, height_and_width, optional_function
from stoker.readers.errors import faults_among, unreadable, users_code
from stoker.readers.extras import require
from stoker.readers.handles import PerProcess
from stoker.readers.index_cache import index_all
from stoker.readers.locations import Location, as_list, find_files
from stoker.readers.reader import FileRecords, Reader
from stoker.readers.sampler import Layout
from stoker.readers.tables import Columns
from stoker.readers.video.files import MAX_OPENED_AHEAD, is_video
from stoker.readers.video.index import read_index
from stoker.readers.video.labels import labels_by_video
from stoker.readers.video.pixels import Allocate, join, private_memory
from stoker.readers.video.pool import DecoderPool
from stoker.samplers.base import whole_number

MIN_BLOCK = 16


class Video(Reader):
    """A dataset of upright uint8 CHW frames or TCHW clips; with `labels`, of (frames, labels).

    Args:
        path_or_paths: A video, a folder or pattern of them, or a list of any of these.
        labels: A sequence or a table (a text or CSV file, a DataFrame or a dict of columns) with
            a label for each frame, or for each of several videos; or a list of these, by video.
        clip: Frames in a sample. A clip starts at every kept frame that has enough after it.
        stride: Keep every stride-th frame. Sample i holds frames i * stride, (i + 1) * stride, ...
        size: One number for a square, or (height, width). None keeps the video's own.
        gray: Give one channel instead of RGB.
        transform: Called last, on the frame or the whole clip.
        label_column: The name or position of the table's labels. A list of them gives a vector.
    """

    def __init__(
        self,
        path_or_paths: Location | Iterable[Location],
        labels: Location | Iterable[Any] | None = None,
        clip: int = 1,
        stride: int = 1,
        size: Size | None = None,
        gray: bool = False,
        transform: Callable[[torch.Tensor], Any] | None = None,
        *,
        label_column: Columns | None = None,
    ) -> None:
        require("av", "video")
        if labels is None and label_column is not None:
            raise ValueError("label_column needs a table to be given as `labels`.")
        self._clip = whole_number("clip", clip, 1)
        self._stride = whole_number("stride", stride, 1)
        self.transform = optional_function("transform", transform)
        self._decoders = PerProcess(functools.partial(DecoderPool, height_and_width(size), gray))
        self.paths = [
            path for each in as_list(path_or_paths) for path in find_files(each, is_video, "videos")
        ]
        found = index_all(self.paths, read_index)
        faults = faults_among(found)
        self._indexes = {n: each for n, each in enumerate(found) if not isinstance(each, OSError)}
        frames = [0 if isinstance(each, OSError) else each.frames for each in found]
        clips = [max(0, -(-count // stride) - clip + 1) for count in frames]
        self._records = FileRecords(self.paths, clips, faults)
        self._report_short([p for p, count in enumerate(clips) if not count and p not in faults])
        self._labels = (
            None
            if labels is None
            else labels_by_video(labels, self.paths, frames, faults, label_column)
        )
        # Guesses only: threads that overwrite them cost a needless open at worst.
        self._upcoming: tuple[int, ...] = ()
        self._last = -2

    def __len__(self) -> int:
        return len(self._records)

    def __getitem__(self, index: int) -> Any:
        return self._read_into(index, private_memory)

    _own_getitem = __getitem__

    def _stoker_read_into(self) -> Callable[[int, Allocate], Any] | None:
        """For stoker's loader, which saves a copy by providing the memory for the pixels."""
        is_unchanged = self.transform is None and type(self).__getitem__ is Video._own_getitem
        return self._read_into if is_unchanged else None

    def _read_into(self, index: int, allocate: Allocate) -> Any:
        record = self._record(index)
        video, position = self._records.locate_readable(record)
        frames = range(
            position * self._stride, (position + self._clip) * self._stride, self._stride
        )
        decoders = self._decoders.get()
        if len(self.paths) > 1:
            self._open_ahead(decoders, record, video, getattr(index, "upcoming", None))
        try:
            pixels = join(decoders.read(self.paths[video], self._indexes[video], frames), allocate)
        except OSError as error:
            raise unreadable(self._name(record, video, frames), error) from error
        if self.transform is not None:
            with users_code("transform", self._name(record, video, frames)):
                pixels = self.transform(pixels)
        return pixels if self._labels is None else (pixels, self._labels[video].of(frames))

    def _name(self, record: int, video: int, frames: range) -> str:
        span = f"frames {frames[0]} to {frames[-1]}" if self._clip > 1 else f"frame {frames[0]}"
        return f"record {record} ({span}) of {self.paths[video]}"

    def _open_ahead(
        self, decoders: DecoderPool, record: int, video: int, upcoming: tuple[int, ...] | None
    ) -> None:
        """The files of the blocks that the sampler names or, when reading in order, the next."""
        in_order = self._last == record - 1
        self._last = record
        if upcoming is None:
            upcoming = (self._records.starts[video + 1],) if in_order else self._upcoming
        if upcoming != self._upcoming:
            self._upcoming = upcoming
            videos = (self._records.locate(each)[0] for each in upcoming[:MAX_OPENED_AHEAD])
            decoders.open_ahead(self.paths[each] for each in videos if each in self._indexes)

    def _report_short(self, short: list[int]) -> None:
        if not short:
            return
        problem = (
            f"{self.paths[short[0]]} has {self._indexes[short[0]].frames} frames, but a clip of "
            f"{self._clip} at stride {self._stride} needs {(self._clip - 1) * self._stride + 1}."
        )
        if not self._records:
            raise ValueError(problem)
        warn(
            f"{len(short)} of {len(self.paths)} videos are too short to give a sample: {problem} "
            "Use a shorter clip or stride, or leave them out."
        )

    def _layout(self) -> Layout:
        def block_starts(video: int, _: int) -> Iterator[int]:
            last = 0
            for keyframe in self._indexes[video].keyframes[0].tolist():
                start = -(-keyframe // self._stride)
                if start - last >= max(MIN_BLOCK, self._clip):
                    yield (last := start)

        edges = self._records.edges(block_starts)
        return Layout(edges, window=8, forward_only=True, opens_ahead=len(self.paths) > 1)
