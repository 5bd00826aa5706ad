"""The labels in a table that has a row for each frame, or for each video."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import PureWindowsPath
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.readers import tables
from stoker.readers.errors import reading
from stoker.readers.tables import Column, Columns, Row, Table

_COMMENT = re.compile(r'[ \t"]*#(?!N/A|[A-Z/0]+[!?])')  # not a spreadsheet's #N/A or #DIV/0!
_FRAME = r"|unnamed: 0|frames?(?:[ _-]?(?:id|idx|index|no\.?|num|number))?"
_ID = r"#|id|idx|index|n|no\.?|nr\.?"


def parse(path: str, expected: tuple[int, ...], wanted: list[Column]) -> Table:
    """`expected` are the numbers of rows that would fit the videos."""
    with reading(path), open(path, "rb") as file:
        lines = tables.read_lines(file.read(), path, _COMMENT)
    delimiter = _delimiter(lines, path)
    if delimiter == " ":
        rows = [Row(line, text.split()) for line, text in lines.items()]
    else:
        rows = tables.split_rows(lines, delimiter, path) or [Row(1, ["label"])]
    sample = [row.cells for row in rows[-tables.MAX_ROWS_SAMPLED :]]
    numeric = tables.numeric_columns(sample[1:] or sample)
    # Among names, only its wording and the count set a header apart from a label.
    headers = [
        row.line
        for row in rows[: tables.MAX_HEADER_ROWS]
        for cell in row.cells
        if tables.is_heading(cell, wanted) or cell.lower() in ("name", "value")
        if cell in wanted or len(rows) not in expected or len(row.cells) > 1
    ]

    def is_data(row: Row) -> bool:
        if not numeric:
            return not headers or row.line > headers[0]
        return any(tables.is_numeric(row.cells[n : n + 1]) for n in numeric)

    return tables.from_rows(rows, path, delimiter, wanted, is_data)


def _delimiter(lines: dict[int, str], path: str) -> str | None:
    texts = [text.strip() for text in lines.values()]
    delimiter = tables.delimiter_of(texts, texts)
    spaced = [
        " " in x and None not in map(tables.number, x.split()) and ", " not in x for x in texts
    ]
    if delimiter in (None, ",") and 2 * sum(spaced) > len(texts):
        return " "
    if delimiter != "," or not tables.is_numeric(texts) or texts[-1].endswith(","):
        return delimiter
    # Each line is like 3,25: one number with a decimal comma, or two numbers.
    first = next(at for at, text in enumerate(texts) if tables.number(text) is not None)
    header = texts[first - 1].rstrip(",") if first else ""
    if "," in header:
        return ","
    if len(header.split()) == 1 or any(re.search(r"^[^,]*$|,0\d|^-0,", x) for x in texts[first:]):
        return None
    if len(texts) - first > 2 and tables.is_row_counter([x.split(",")[0] for x in texts[first:]]):
        return ","
    raise ValueError(
        f"{path}, line {list(lines)[first]}: {texts[first]!r} may be two numbers, or one with a "
        'decimal comma. Add a header, such as "label" for one column or "x,y" for two.'
    )


def labels_in(
    table: Table, label_column: Columns | None, paths: Sequence[str]
) -> list[NDArray[Any]]:
    """In the order of the frames: an array for each video if a column names them, or else one."""
    chosen = [] if label_column is None else table.find("label_column", label_column)
    if label_column is not None and not chosen:
        raise table.error("label_column names no column.")
    named = chosen or table.label_columns() or table.headed("action|activity")
    others = [column for column in table.columns if column not in named]
    frames = [
        n for n in table.headed(_FRAME) if n in others and tables.is_numeric(table.columns[n])
    ]
    video_column, groups = _rows_by_video(table, [n for n in others if n not in frames], paths)
    others = [column for column in others if column not in (*frames, video_column)]
    # With no header, only the first column can number the frames. An id may be a label.
    for column in table.headed(_ID) if table.names else others[:1]:
        cells = table.columns[column]
        counts = tables.is_row_counter(cells) or (table.names and len(set(cells)) == len(cells))
        if column in others and counts and tables.is_numeric(cells) and (named or others[1:]):
            others.remove(column)
            frames = frames or [column]
        elif column in others and table.names and (counts or others[1:]) and not named:
            others = []
    if not chosen:
        chosen = named or others
        if not chosen or len(named) > 1:
            raise table.error("it has no labels, or which they are is unclear. Pass label_column=.")
    is_vector = len(chosen) > 1 or not isinstance(label_column, Column | None)
    labels = np.array(table.labels(chosen, as_vector=is_vector))
    if frames and (video_column is None or len(groups) < len(labels)):
        numbers = np.array(table.values(frames[-1]))
        groups = [_in_frame_order(table, numbers, rows) for rows in groups]
    return [labels[rows] for rows in groups]


def _rows_by_video(
    table: Table, columns: list[int], paths: Sequence[str]
) -> tuple[int | None, list[list[int]]]:
    """The column that names the videos, if there is one, and the rows of each."""
    videos: dict[tuple[str, ...], list[int]] = {}
    for video, path in enumerate(map(PureWindowsPath, paths if len(paths) > 1 else ())):
        for parts in {path.parts, path.with_suffix("").parts}:
            for start in range(len(parts)):
                videos.setdefault(parts[start:], []).append(video)
    for column in columns if videos else ():
        cells = list(map(str, table.columns[column]))
        parts_of = {cell: PureWindowsPath(cell).parts for cell in set(cells)}
        # A longer path than any video's is from another machine, and its name must do.
        found = {x: videos.get(p) or videos.get(p[-1:], []) for x, p in parts_of.items()}
        is_named = column in table.headed(r"(?:video|clip|file|path|name|id).*")
        if not any(found.values()) or (tables.is_numeric(cells) and not is_named):
            continue
        if tables.is_row_counter(cells) and not all(found.values()):
            continue
        groups: list[list[int]] = [[] for _ in paths]
        for row, cell in enumerate(cells):
            if len(found[cell]) != 1:
                raise ValueError(
                    f"{table.at(row)}: {cell!r} names {len(found[cell])} of the videos, not one. "
                    "Give a row for each video that is read, with enough of its path."
                )
            groups[found[cell][0]].append(row)
        if [] in groups:
            raise table.error(f"it has no row for {paths[groups.index([])]}.")
        return column, groups
    return None, [list(range(len(table.lines)))]


def _in_frame_order(table: Table, frames: NDArray[Any], rows: list[int]) -> list[int]:
    rows = sorted(rows, key=frames.__getitem__)
    for expected, row in enumerate(rows, int(frames[rows[0]] == 1)):
        if frames[row] != expected:
            raise ValueError(
                f"{table.at(row)}: frame {frames[row]} is repeated, or one before it is missing. "
                "Each frame needs one row, numbered from 0 or 1."
            )
    return rows
