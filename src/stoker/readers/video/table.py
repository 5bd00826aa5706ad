"""The labels in a text or CSV file that has a line for each frame, or for each video."""

from __future__ import annotations

import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.readers import tables

_ACTION_HEADINGS = ("action", "activity")
_FRAME_HEADING = re.compile(
    r"|#|id|idx|index|n|no\.?|nr\.?|unnamed: 0|frames?(?:[ _-]?(?:id|idx|index|no\.?|num|number))?",
    re.IGNORECASE,
)


def read_labels(path: str, expected: tuple[int, ...]) -> tuple[NDArray[Any], str]:
    """The labels, and how to name the file if their number is none of those `expected`."""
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
    for place in _frame_columns(columns, headings)[: len(columns) - 1]:
        order = _frame_order(columns.pop(place), rows, path)
    chosen = _label_columns(columns, headings, path)
    if len(chosen) > 1 and not all(map(tables.is_numeric, chosen)):
        raise ValueError(
            f"{path} has {len(chosen)} columns that are not all numbers, as on line "
            f'{rows[0].line}: {rows[0].cells}. Head the one with the labels "label", or remove '
            "those that are no part of a label."
        )
    values = [np.array(tables.values_of(cells, rows, path)) for cells in chosen]
    labels: NDArray[Any] = (values[0] if len(values) == 1 else np.stack(values, axis=1))[order]
    above = [line for line in lines if line.number < rows[0].line]
    if above:
        return labels, f"{path}, below its header on line {above[-1].number} ({above[-1].text!r}),"
    return labels, path


def _frame_columns(columns: dict[int, list[str]], headings: dict[int, str]) -> list[int]:
    """Those that number the frames. With no header, only the first can."""
    if not headings:
        return [min(columns)] if tables.is_row_counter(columns[min(columns)]) else []
    return [
        place
        for place, cells in columns.items()
        if _FRAME_HEADING.fullmatch(headings.get(place, "?")) and tables.is_numeric(cells)
    ]


def _label_columns(
    columns: dict[int, list[str]], headings: dict[int, str], path: str
) -> list[list[str]]:
    """The one that is headed as the labels, or else all. A "y" is part of a vector."""
    headed = [place for place, name in headings.items() if tables.is_label_heading(name)]
    actions = [place for place, name in headings.items() if name.lower() in _ACTION_HEADINGS]
    filled = [at for at in headed if at in columns] or [at for at in actions if at in columns]
    if (headed or actions) and not filled:
        raise tables.empty_column(headings[(headed or actions)[0]], path)
    if len(filled) == 1 and headings[filled[0]].lower() != "y":
        return [columns[filled[0]]]
    return list(columns.values())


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
    return tables.is_label_heading(cell) or cell.lower() in (
        "frame",
        "name",
        "value",
        *_ACTION_HEADINGS,
    )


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
