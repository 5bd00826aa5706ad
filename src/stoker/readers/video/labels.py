"""Matches labels to frames: from sequences or files, for all videos together or for each."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence, Sized
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from stoker.readers import tables
from stoker.readers.errors import unreadable
from stoker.readers.locations import absolute, is_one
from stoker.readers.video import table as video_table

_LABEL_FILES = (".txt", ".csv", ".tsv")


class Labels(NamedTuple):
    """The labels of one video: a row for each frame, or a single row for the whole."""

    rows: NDArray[Any]
    is_single: bool = False

    def of(self, frames: range) -> Any:
        chosen = (
            self.rows if self.is_single else self.rows[frames.start : frames.stop : frames.step]
        )
        if len(chosen) == 1:
            if chosen.ndim == 1:
                return chosen.tolist()[0]
            chosen = chosen[0]
        return torch.tensor(chosen) if chosen.dtype.kind in "biuf" else chosen.tolist()


def labels_by_video(
    given: Any,
    paths: Sequence[str],
    counts: Sequence[int],
    faults: Mapping[int, OSError],
    column: tables.Columns | None = None,
) -> list[Labels]:
    def of_video(video: int, labels: NDArray[Any], source: str) -> Labels:
        return _matched(labels, source, paths[video], counts[video], video in faults)

    if not (is_one(given) or _is_table(given)):
        if isinstance(given, Mapping | set | frozenset) or not hasattr(given, "__iter__"):
            raise TypeError(
                "labels must be a sequence, a file, a DataFrame or a dict of columns, but it is "
                f"{given!r:.80}."
            )
        given = given if isinstance(given, Sized) else list(given)
        if len(given) == len(paths) and _are_per_video(given, counts):
            loaded = (
                _load(each, column, paths[n : n + 1], counts[n]) for n, each in enumerate(given)
            )
            return _of_one_type(
                [
                    of_video(video, labels, source)
                    for video, ((labels,), source) in enumerate(loaded)
                ]
            )
    total = sum(counts)
    groups, source = _load(given, column, paths, total)
    if len(groups) > 1:
        if all(len(labels) == 1 for labels in groups) and (faults or len(groups) != total):
            return [Labels(labels, is_single=True) for labels in groups]
        return [of_video(video, labels, source) for video, labels in enumerate(groups)]
    (labels,) = groups
    if len(labels) == len(paths) > 1 and (faults or len(labels) != total):
        return [Labels(row, is_single=True) for row in np.split(labels, len(paths))]
    if len(paths) == 1:
        return [of_video(0, labels, source)]
    if faults:
        # Its length is unknown, and with it the first label of every later video.
        raise unreadable(f"{paths[min(faults)]} to match it with its labels", faults[min(faults)])
    if len(labels) != total:
        raise ValueError(
            f"{source} has {len(labels)} labels, but the {len(paths)} videos have {total} frames. "
            "Give one label for each frame, or one for each video."
        )
    return list(map(Labels, np.split(labels, np.cumsum(counts)[:-1])))


def _are_per_video(given: Any, counts: Sequence[int]) -> bool:
    def is_file(each: Any) -> bool:
        named = isinstance(each, str) and each.lower().endswith(_LABEL_FILES)
        return named or isinstance(each, os.PathLike) or _is_table(each)

    if all(map(is_file, given)):
        return True
    if any(is_one(each) or not np.ndim(each) for each in given):
        return False
    # Vectors of one length that fits no video are a label each.
    lengths = list(map(len, given))
    return len(set(lengths)) > 1 or any(map(int.__eq__, lengths, counts))


def _of_one_type(videos: list[Labels]) -> list[Labels]:
    """One video's numbers may all happen to be whole, and batches mix videos."""
    types = {labels.rows.dtype for labels in videos}
    if any(each.kind not in "biuf" for each in types):
        return videos
    common = np.result_type(*types)
    return [Labels(labels.rows.astype(common, copy=False)) for labels in videos]


def _matched(labels: NDArray[Any], source: str, path: str, frames: int, is_faulty: bool) -> Labels:
    # What is missing of a damaged video raises an error of its own when it is reached.
    if len(labels) < frames or (len(labels) > frames and not is_faulty):
        raise ValueError(
            f"{source} has {len(labels)} labels, but {path} has {frames} frames. They are counted "
            "as a straight decode gives them, which may differ from what its header says."
        )
    return Labels(labels)


def _is_table(given: Any) -> bool:
    if isinstance(given, Mapping):
        return all(isinstance(each, Sized) and not is_one(each) for each in given.values())
    return tables.is_frame(given)


def _load(
    given: Any, column: tables.Columns | None, paths: Sequence[str], frames: int
) -> tuple[list[NDArray[Any]], str]:
    """One array, or one for each video; and how to name their source in an error."""
    if is_one(given):
        expected = (frames, len(paths)) if len(paths) > 1 else (frames,)
        table = video_table.parse(absolute(given), expected, tables.as_names(column))
        header = f", below its header {table.names!s:.200}," if table.names else ""
        return video_table.labels_in(table, column, paths), table.source + header
    if _is_table(given):
        groups = video_table.labels_in(tables.from_columns(given), column, paths)
        if column is None and getattr(given, "shape", ())[1:] == (1,):
            # A DataFrame of one column of numbers gives vectors, as an array of its shape does.
            groups = [x.reshape(len(x), -1) if x.dtype.kind in "biuf" else x for x in groups]
        return groups, "`labels`"
    if column is not None:
        raise ValueError("label_column needs `labels` to be a file, a DataFrame or a dict.")
    return [_as_array(given)], "`labels`"


def _as_array(given: Any) -> NDArray[Any]:
    if isinstance(given, torch.Tensor):
        return given.detach().cpu().numpy()
    try:
        labels = np.asarray(given)
        if labels.dtype.kind in "biuf" or all(isinstance(label, str) for label in given):
            return labels
    except ValueError:
        pass  # their shapes differ
    return np.fromiter(given, object)
