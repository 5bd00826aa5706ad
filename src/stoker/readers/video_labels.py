"""The labels of frames: from sequences or files, for all videos together or for each."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence, Sized
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from stoker.readers import tables
from stoker.readers.faults import unreadable
from stoker.readers.locations import absolute, is_one

_LABEL_FILES = (".txt", ".csv", ".tsv")
_DOINGS = ("action", "activity")
_FRAME_HEADING = re.compile(
    r"|#|id|idx|index|n|no\.?|nr\.?|unnamed: 0|frames?(?:[ _-]?(?:id|idx|index|no\.?|num|number))?",
    re.IGNORECASE,
)


class Labels(NamedTuple):
    """One video's: a row for each frame, or a single row for the whole."""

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
                    _of_one_video(each, paths[part], counts[part], part in faults)
                    for part, each in enumerate(given)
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
        return _read_file(absolute(given), expected)
    if isinstance(given, torch.Tensor):
        return given.detach().cpu().numpy(), "`labels`"
    try:
        labels = np.asarray(given)
        if labels.dtype.kind in "biuf" or all(isinstance(label, str) for label in given):
            return labels, "`labels`"
    except ValueError:
        pass  # their shapes differ
    return np.fromiter(given, object), "`labels`"


def _read_file(path: str, expected: tuple[int, ...]) -> tuple[NDArray[Any], str]:
    """The labels, and how to name the file if their number is wrong."""
    lines = [line for line in tables.read_lines(path) if not tables.is_comment(line)]
    if not lines:
        raise ValueError(f"{path} holds only comments.")
    rows = [row for row in tables.split_rows(*_with_delimiter(lines, path), path) if row.cells]
    heading, rows = _without_heading(rows, expected) if rows else ([], [])
    if not rows:
        raise ValueError(f"{path} has a header, but no labels.")
    columns = tables.columns_of(rows, path)
    headings = dict(enumerate(heading))
    if all(headings.get(place, "").lower() == "frame" for place in columns):
        raise ValueError(f"{path} has frame numbers, but no labels beside them.")
    order: Any = slice(None)
    if len(columns) > 1:
        first = min(columns)
        for place, cells in list(columns.items()):
            headed = bool(heading) and _FRAME_HEADING.fullmatch(headings.get(place, "?"))
            counts = place == first and not heading and tables.is_row_counter(cells)
            if len(columns) > 1 and (counts or (headed and tables.is_numeric(cells))):
                order = _frame_order(columns.pop(place), rows, path)
    named = [place for place in columns if tables.is_label_heading(headings.get(place, ""))]
    named = named or [place for place in columns if headings.get(place, "").lower() in _DOINGS]
    chosen = named if len(named) == 1 and headings[named[0]].lower() != "y" else list(columns)
    if len(chosen) > 1 and not all(tables.is_numeric(columns[place]) for place in chosen):
        raise ValueError(
            f"{path} has {len(chosen)} columns that are not all numbers, as on line "
            f'{rows[0].line}: {rows[0].cells}. Head the one with the labels "label".'
        )
    values = [np.array(tables.values_of(columns[place], rows, path)) for place in chosen]
    labels: NDArray[Any] = (values[0] if len(values) == 1 else np.stack(values, axis=1))[order]
    above = [line for line in lines if line.number < rows[0].line]
    if above:
        return labels, f"{path}, below its header on line {above[-1].number} ({above[-1].text!r}),"
    return labels, path


def _with_delimiter(lines: list[tables.Line], path: str) -> tuple[list[tables.Line], str | None]:
    delimiter = tables.sniff_delimiter(lines)
    texts = [line.text.strip() for line in lines]
    if delimiter in (None, ","):
        spaced = [
            len(words) > 1 and all(tables.number(word) is not None for word in words)
            for words in map(str.split, texts)
            if not any(word.endswith(",") for word in words)
        ]
        if 2 * sum(spaced) > len(texts):
            return [tables.Line(number, "\t".join(text.split())) for number, text in lines], "\t"
    numeric = [at for at, text in enumerate(texts) if tables.number(text) is not None]
    if delimiter != "," or 2 * len(numeric) <= len(texts) or texts[-1].endswith(","):
        return lines, delimiter
    # Each line is like 3,25: one number with a decimal comma, or two numbers.
    pairs = [texts[at].split(",") for at in numeric]
    if numeric[0] and "," in texts[numeric[0] - 1].strip(","):
        return lines, ","
    if any(len(pair) != 2 or re.match("0[0-9]", pair[1]) or pair[0] == "-0" for pair in pairs):
        return lines, None
    if numeric[0] and len(texts[numeric[0] - 1].split()) == 1:  # a header of one column
        return lines, None
    if len(pairs) > 2 and tables.is_row_counter([pair[0] for pair in pairs]):
        return lines, ","
    first = lines[numeric[0]]
    raise ValueError(
        f"{path}, line {first.number}: {first.text!r} may be two numbers, or one with a decimal "
        'comma. Add a header, such as "label" for one column or "x,y" for two.'
    )


def _without_heading(
    rows: list[tables.Row], expected: tuple[int, ...]
) -> tuple[list[str], list[tables.Row]]:
    width = len(rows[-1].cells)
    numeric = [
        place
        for place in range(max(width, len(rows[len(rows) // 2].cells)))
        if tables.is_numeric([row.cells[place] for row in rows[-100:] if place < len(row.cells)])
    ]

    def holds_numbers(row: tables.Row) -> bool:
        cells = dict(enumerate(row.cells))
        return any(tables.number(cells.get(place, "")) is not None for place in numeric)

    if numeric:
        first = next(at for at, row in enumerate(rows) if holds_numbers(row))
    else:
        # Among names, only its wording and the count set a header apart from a label.
        headed = (at for at, row in enumerate(rows[:10]) if any(map(_is_heading, row.cells)))
        first = 0 if len(rows) in expected else next(headed, -1) + 1
    if first == len(rows):
        return [], []
    heading = tables.heading_among(rows[:first], rows[first:])
    return heading, [row for row in rows[first:] if row.cells != heading or not numeric]


def _is_heading(cell: str) -> bool:
    return tables.is_label_heading(cell) or cell.lower() in ("frame", "name", "value", *_DOINGS)


def _frame_order(cells: list[str], rows: list[tables.Row], path: str) -> NDArray[Any]:
    frames = np.array(tables.values_of(cells, rows, path))
    order = np.argsort(frames, kind="stable")
    wrong = np.flatnonzero(frames[order] != np.arange(len(frames)) + (frames.min() == 1))
    if len(wrong):
        row = int(order[wrong[0]])
        raise ValueError(
            f"{path}, line {rows[row].line}: frame {cells[row]} is repeated, or one before it is "
            "missing. Each frame needs one line, numbered from 0 or 1."
        )
    return order
