"""Text and CSV files as people and spreadsheets save them."""

from __future__ import annotations

import csv
import json
import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from stoker.readers.errors import reading

Number = int | float

_LINE_END = re.compile(r"\r\n|\r|\n")
_INVISIBLE = re.compile("[\ufeff\u200b\x1a\0]")
_SEPARATOR_HINT = re.compile(r'"?sep=."?\s*')  # Excel's
_QUOTED = re.compile(r'"[^"]*"')
_COMMENT = re.compile(r'[ \t"]*#(?!N/A|[A-Z/0]+[!?])')  # not a spreadsheet's #N/A or #DIV/0!
_INTEGER = re.compile(r"[+-]?[0-9]{1,30}")
_DECIMAL = re.compile(r"[+-]?(?:[0-9]+(?:[.,][0-9]*)?|[.,][0-9]+)(?:[eE][+-]?[0-9]+)?")
_NOT_FINITE = re.compile(r"[+-]?(?:nan|inf|infinity)", re.IGNORECASE)
_THOUSANDS = re.compile(r"[+-]?[1-9][0-9]{0,2}[.,][0-9]{3}")
_LABEL_HEADING = re.compile(
    r"(?:label|class|classe|target|categor[yi]e?|y)s?(?:[ _-]?(?:id|idx|index|name))?",
    re.IGNORECASE,
)
_COLUMN_HEADING = re.compile(
    rf"{_LABEL_HEADING.pattern}|(?:frame|path|file|image)\w*", re.IGNORECASE
)
_PATH_HEADING = re.compile(r"(?:image|file)?[ _-]?(?:image|file|path|name)s?", re.IGNORECASE)
_LINES_SNIFFED = 1000
_MOST_LINES_IN_A_ROW = 32


class Line(NamedTuple):
    number: int
    text: str


class Row(NamedTuple):
    line: int
    cells: list[str]
    delimiter: str | None = None


def read_lines(path: str) -> list[Line]:
    with reading(path), open(path, "rb") as file:
        return split_lines(file.read(), path)


def split_lines(data: bytes, path: str) -> list[Line]:
    """The lines that hold something, by their numbers in the file."""
    try:
        # The standard library's reader of byte order marks happens to live in json.
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(
            f"{path}, line {line}: this is not UTF-8 text. Save the file as UTF-8 text or CSV."
        ) from None
    lines = [
        Line(number, line)
        for number, line in enumerate(_LINE_END.split(_INVISIBLE.sub("", text)), 1)
        if line.strip(' \t\xa0,;|"`') and not _SEPARATOR_HINT.fullmatch(line)
    ]
    if not lines:
        raise ValueError(f"{path} is empty.")
    return lines


def is_comment(line: Line) -> bool:
    return _COMMENT.match(line.text) is not None


def sniff_delimiter(lines: Sequence[Line]) -> str | None:
    """The comma comes last, because it is also found inside numbers and names."""
    sample = [_QUOTED.sub("quoted", line.text.strip(" ")) for line in lines[-_LINES_SNIFFED:]]
    for delimiter in "\t;|,":
        inside = (line.strip() if delimiter == "\t" else line for line in sample)
        if 2 * sum(delimiter in line for line in inside) > len(sample):
            return delimiter
    return None


def split_rows(lines: Sequence[Line], delimiter: str | None, path: str) -> Iterator[Row]:
    at = 0
    while at < len(lines):
        number, text = lines[at]
        used = 1
        if delimiter is None:
            cells = [text.strip().strip('"')]
        elif '"' not in text:
            cells = text.split(delimiter)
        else:
            try:
                cells, used = _quoted_row(lines[at : at + _MOST_LINES_IN_A_ROW], delimiter)
            except csv.Error as error:
                raise ValueError(f"{path}, line {number}: {error}.") from None
        at += used
        cells = [cell.strip() for cell in cells]
        while cells and not cells[-1]:
            cells.pop()
        yield Row(number, cells, delimiter)


def _quoted_row(lines: Sequence[Line], delimiter: str) -> tuple[list[str], int]:
    """The first row's cells and its number of lines. A stray quote swallows no later row."""
    texts = (f"{line.text}\n" for line in lines)
    rows = csv.reader(texts, delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        return next(rows), rows.line_num
    except csv.Error:
        return next(csv.reader([lines[0].text], delimiter=delimiter, skipinitialspace=True)), 1


def columns_of(rows: Sequence[Row], path: str) -> dict[int, list[str]]:
    """The columns that hold anything, by their places. No row may be empty."""
    width = Counter(len(row.cells) for row in rows).most_common(1)[0][0]
    for row in rows:
        if len(row.cells) != width:
            raise ValueError(
                f"{path}, line {row.line}: most lines have {width} values, but {row.cells} has "
                f"{len(row.cells)}. Fill in what is missing, put quotes around a value with a "
                "separator in it, or remove the line."
            )
    columns = {place: [row.cells[place] for row in rows] for place in range(width)}
    return {place: cells for place, cells in columns.items() if any(cells)}


def empty_column(name: str, path: str) -> ValueError:
    return ValueError(f"{path}: the column {name!r} is empty. Fill it in, or remove it.")


def heading_among(above: Sequence[Row], body: Sequence[Row]) -> list[str]:
    """The row that names the columns, among titles and units."""
    width = Counter(len(row.cells) for row in body).most_common(1)[0][0]
    wide = [row.cells for row in above if len(row.cells) >= width]
    named = [cells for cells in wide if any(map(_COLUMN_HEADING.fullmatch, cells))]
    return named[0] if named else wide[-1] if wide else []


def is_label_heading(cell: str) -> bool:
    return _LABEL_HEADING.fullmatch(cell) is not None


def is_column_heading(cell: str) -> bool:
    """A whole word, since a file with no extension may well be called image1."""
    return is_label_heading(cell) or _PATH_HEADING.fullmatch(cell) is not None


def number(cell: str) -> Number | None:
    cell = cell.replace("\u2212", "-").removeprefix("'")
    if _INTEGER.fullmatch(cell):
        return int(cell)
    if _DECIMAL.fullmatch(cell) or _NOT_FINITE.fullmatch(cell):
        return float(cell.replace(",", "."))
    return None


def is_numeric(cells: Sequence[str]) -> bool:
    return 2 * sum(number(cell) is not None for cell in cells) > len(cells)


def is_row_counter(cells: Sequence[str]) -> bool:
    first = number(cells[0])
    return first in (0, 1) and all(number(cell) == first + at for at, cell in enumerate(cells))


def values_of(cells: list[str], rows: Sequence[Row], path: str) -> list[Number] | list[str]:
    """A column's numbers, or its names. In a column of numbers, anything else is a mistake."""
    for cell, row in zip(cells, rows, strict=True):
        if not cell:
            raise ValueError(f"{path}, line {row.line}: the label is missing.")
    if not is_numeric(cells):
        return cells
    values = []
    for cell, row in zip(cells, rows, strict=True):
        value = number(cell)
        if value is None:
            raise ValueError(
                f"{path}, line {row.line}: {cell!r} is not a plain number, as most labels in its "
                "column are. Correct it, or remove the line."
            )
        if isinstance(value, int) and not -(2**63) <= value < 2**63:
            raise ValueError(f"{path}, line {row.line}: {cell} does not fit in 64 bits.")
        values.append(value)
    _refuse_unclear_numbers(values, cells, rows, path)
    return values


def _refuse_unclear_numbers(
    values: list[Number], cells: list[str], rows: Sequence[Row], path: str
) -> None:
    decimals = [at for at, value in enumerate(values) if isinstance(value, float)]
    if 0 < len(decimals) < len(values) and not any(math.isfinite(values[at]) for at in decimals):
        raise ValueError(
            f"{path}, line {rows[decimals[0]].line}: {cells[decimals[0]]!r} is among whole "
            "numbers. Fill in the label; or, if it is meant, write the others with a decimal point."
        )
    # Where semicolons separate the columns, points commonly separate thousands.
    for mark in ",." if rows[0].delimiter == ";" else ",":
        marked = [(cell, row) for cell, row in zip(cells, rows, strict=True) if mark in cell]
        if marked and all(_THOUSANDS.fullmatch(cell) for cell, _ in marked):
            cell, row = marked[0]
            raise ValueError(
                f"{path}, line {row.line}: the {mark!r} in {cell!r} may mark decimals or "
                "thousands. Save the file with commas between columns, decimal points and no "
                "grouping."
            )
