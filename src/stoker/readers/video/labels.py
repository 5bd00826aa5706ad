"""Matches labels to frames: from sequences or files, for all videos together or for each."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence, Sized
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from stoker.readers.errors import unreadable
from stoker.readers.locations import absolute, is_one
from stoker.readers.video.table import read_labels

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
    given: Any, paths: Sequence[str], counts: Sequence[int], faults: Mapping[int, OSError]
) -> list[Labels]:
    if not is_one(given):
        if isinstance(given, Mapping | set | frozenset) or not hasattr(given, "__iter__"):
            raise TypeError(f"labels must be a sequence or a file, not {type(given).__name__}.")
        given = given if isinstance(given, Sized) else list(given)
        if len(given) == len(paths) and _are_per_video(given, counts):
            return _of_one_type(
                [
                    _of_one_video(each, paths[video], counts[video], video in faults)
                    for video, each in enumerate(given)
                ]
            )
    total = sum(counts)
    labels, source = _load(given, (total, len(paths)) if len(paths) > 1 else (total,))
    if len(labels) == len(paths) > 1 and (faults or len(labels) != total):
        return [Labels(row, is_single=True) for row in np.split(labels, len(paths))]
    if len(paths) == 1:
        return [_matched(labels, source, paths[0], total, bool(faults))]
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
        return named or isinstance(each, os.PathLike)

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


def _of_one_video(given: Any, path: str, frames: int, is_faulty: bool) -> Labels:
    return _matched(*_load(given, (frames,)), path, frames, is_faulty)


def _matched(labels: NDArray[Any], source: str, path: str, frames: int, is_faulty: bool) -> Labels:
    # What is missing of a damaged video raises an error of its own when it is reached.
    if len(labels) < frames or (len(labels) > frames and not is_faulty):
        raise ValueError(
            f"{source} has {len(labels)} labels, but {path} has {frames} frames. They are counted "
            "as a straight decode gives them, which may differ from what its header says."
        )
    return Labels(labels)


def _load(given: Any, expected: tuple[int, ...]) -> tuple[NDArray[Any], str]:
    if is_one(given):
        return read_labels(absolute(given), expected)
    if isinstance(given, torch.Tensor):
        return given.detach().cpu().numpy(), "`labels`"
    try:
        labels = np.asarray(given)
        if labels.dtype.kind in "biuf" or all(isinstance(label, str) for label in given):
            return labels, "`labels`"
    except ValueError:
        pass  # their shapes differ
    return np.fromiter(given, object), "`labels`"
