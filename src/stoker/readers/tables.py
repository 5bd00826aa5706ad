"""Label tables: CSV and text files as people save them, DataFrames, and dicts of columns.

Where a table has more than one reading, the error shows its columns and the argument to pass.
"""

from __future__ import annotations

import csv
import functools
import json
import math
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from stoker.errors import warn

Column = str | int  # a name, or a position from 0
Columns = Column | Sequence[Column]

_INVISIBLE = re.compile("[\ufeff\u200b\x1a\0]")
_BLANK = re.compile(r'[\s,;|"`]*|"?sep=."?\s*')  # with Excel's hint
_INTEGER = re.compile(r"[+-]?\d{1,30}")
_NUMBER = re.compile(r"[+-]?(?:(?:\d+(?:[.,]\d*)?|[.,]\d+)(?:e[+-]?\d+)?|nan|inf(?:inity)?)", re.I)
_MISSING = re.compile(r"|\?|NA|<NA>|(?i:n/a|nan|null)|#N/A|#[A-Z/0]+[!?]")
_LABEL = re.compile(r"(?:label|classe?|target|categor(?:y|ie))s?(?:[ _-]?(?:id|idx|index|name))?")
_HEADING = re.compile(rf"{_LABEL.pattern}|id|action|activity|(?:frame|path|file|image)\w*")
PANDAS_INDEX = ("", "unnamed: 0")
MAX_ROWS_SAMPLED = 100
MAX_NUMBERS_SAMPLED = 10_000
MAX_HEADER_ROWS = 10
MAX_LINES_IN_A_ROW = 32


class Row(NamedTuple):
    """A line's number in its file, and its cells up to the last that holds something."""

    line: int
    cells: list[str]


@dataclass
class Table:
    """The columns that have a name or a value, by position. A file's cells are still text."""

    source: str
    names: list[Any]  # empty if there is no header
    columns: dict[int, list[Any]]
    lines: Sequence[int]
    delimiter: str | None = None  # None: it is not from a file

    def heading(self, column: int) -> str:
        return str(self.names[column]).lower() if self.names else "?"

    def headed(self, pattern: str | re.Pattern[str]) -> list[int]:
        return [column for column in self.columns if re.fullmatch(pattern, self.heading(column))]

    def at(self, row: int) -> str:
        return f"{self.source}, {'row' if self.delimiter is None else 'line'} {self.lines[row]}"

    def error(self, problem: str) -> ValueError:
        shown = {self.names[n] if self.names else n: cells[0] for n, cells in self.columns.items()}
        return ValueError(f"{self.source}: {problem} Its columns and first row: {shown!s:.500}")

    def find(self, argument: str, wanted: Columns) -> list[int]:
        found = []
        for name in as_names(wanted):
            named = [column for column in self.columns if self.names[column : column + 1] == [name]]
            named = named or [
                n for n in self.columns if name == n or self.heading(n) == str(name).lower()
            ]
            if len(named) != 1:
                raise self.error(
                    f"{argument} names {name!r}, which is {len(named)} of its columns."
                )
            found += named
        return found

    def label_columns(self) -> list[int]:
        """Those that the header calls the labels."""
        return self.headed("labels?") or self.headed(_LABEL)

    def labels(self, columns: list[int], *, as_vector: bool) -> list[Any]:
        values = [self.values(column) for column in columns]
        if as_vector and any(isinstance(each[0], str) for each in values):
            raise self.error("a vector needs numbers. Pass the column of labels as label_column=.")
        return list(zip(*values, strict=True)) if as_vector else values[0]

    def values(self, column: int) -> list[Any]:
        """A column's numbers, or its names. In a column of numbers, anything else is a mistake."""
        cells = self.columns[column]
        is_file = self.delimiter is not None
        if is_file and not any(cells):
            raise self.error(f"the column {self.names[column]!r} is empty, so there are no labels.")
        if is_file and is_numeric(cells):
            return self._numbers(column)
        for row, cell in enumerate(cells):
            if _MISSING.fullmatch(cell) if is_file else _is_absent(cell):
                raise ValueError(
                    f"{self.at(row)}: {cell!r} marks a missing label. Fill it in, or remove the "
                    "row. If it is a class, pass the table as a dict of columns."
                )
        if several := _holding_several({cell for cell in cells if isinstance(cell, str)}):
            raise self._several(cells, several, "seems to hold several labels")
        return cells

    def _numbers(self, column: int) -> list[Any]:
        cells = self.columns[column]
        values: list[Any] = list(map(number, cells))
        has_decimals = any(isinstance(value, float) and math.isfinite(value) for value in values)
        for row, value in enumerate(values):
            if not cells[row]:
                problem = "is a missing label"
            elif value is None:
                problem = "is not a plain number, as most labels in its column are"
            elif isinstance(value, int) and not -(2**63) <= value < 2**63:
                problem = "does not fit in 64 bits"
            elif isinstance(value, float) and not has_decimals:
                problem = "is among whole numbers (if it is meant, give those a decimal point)"
            else:
                continue
            raise ValueError(f"{self.at(row)}: {cells[row]!r} {problem}. Correct or remove it.")
        # Where semicolons separate the columns, points commonly separate thousands.
        for mark in ".," if self.delimiter == ";" else ",":
            marked = [cell for cell in cells if mark in cell]
            if marked and all(re.fullmatch(r"[+-]?[1-9]\d{0,2}[.,]\d{3}", x) for x in marked):
                raise ValueError(
                    f"{self.at(cells.index(marked[0]))}: the {mark!r} in {marked[0]!r} may mark "
                    "decimals or thousands. Save the file with decimal points and no grouping."
                )
        # No list of classes has a sign, an exponent, or a number such as 05.
        if marked and all(re.fullmatch(r"\d+(?:,(?:0|[1-9]\d*))?", cell) for cell in cells):
            unclear = self._several(cells, marked[0], "may be two classes or a decimal")
            is_plural = column in self.headed("labels|classes|categories|tags")
            has_whole = len(marked) < len(cells)
            # No format of numbers writes both 3 and 2,10.
            if self.delimiter == "," or is_plural or (has_whole and "0" in {x[-1] for x in marked}):
                raise unclear
            if has_whole and self.delimiter != ";":
                warn(f"{unclear} It is read as a decimal.")
        return values

    def _several(self, cells: list[Any], cell: str, problem: str) -> ValueError:
        return ValueError(
            f"{self.at(cells.index(cell))}: {cell!r} {problem}. Give each number or class a column "
            "and pass label_column=[...], or pass the labels in a list, as they are meant."
        )


def as_names(wanted: Columns | None) -> list[Column]:
    return [] if wanted is None else [wanted] if isinstance(wanted, Column) else list(wanted)


def is_frame(given: Any) -> bool:
    return hasattr(given, "columns") and hasattr(given, "items")


def from_columns(given: Any) -> Table:
    """Of a DataFrame or a dict, whose values are taken as they are."""
    names = [name for name, _ in given.items()]
    columns = [each.tolist() if hasattr(each, "tolist") else [*each] for _, each in given.items()]
    lengths = list(map(len, columns))
    if len(set(lengths)) != 1 or not lengths[0]:
        raise ValueError(f"The table's columns {names} need one length above 0, not {lengths}.")
    return Table("The table", names, dict(enumerate(columns)), range(lengths[0]))


def read_lines(data: bytes, source: str, comment: re.Pattern[str]) -> dict[int, str]:
    """The lines that hold something, by their numbers."""
    try:
        # The standard library's reader of byte order marks happens to live in json.
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{source}, line {line}: this is not UTF-8. Save it as UTF-8.") from None
    lines = enumerate(re.split(r"\r\n|\r|\n", _INVISIBLE.sub("", text)), 1)
    kept = {n: line for n, line in lines if not (_BLANK.fullmatch(line) or comment.match(line))}
    if not kept:
        raise ValueError(f"{source} is empty, or holds only comments.")
    return kept


def delimiter_of(lines: list[str], data: list[str]) -> str | None:
    """The one that most lines of `data` hold. Cells may hold others, but a header does not."""
    sample = [re.sub('"[^"]*"', "quoted", line) for line in data[-MAX_ROWS_SAMPLED:]]
    common = [x for x in "\t;|," if 2 * sum(x in line for line in sample) > len(sample)]
    headers = [x for x in lines[:MAX_HEADER_ROWS] if any(map(is_heading, re.split('[\t;|,"]', x)))]
    return max(common, key="".join(headers[-1:]).__contains__, default=None)


def split_rows(lines: dict[int, str], delimiter: str | None, source: str) -> list[Row]:
    texts = [f"{line}\n" for line in lines.values()]
    # \x1a, which read_lines has removed, stands for no delimiter.
    read = functools.partial(csv.reader, delimiter=delimiter or "\x1a", skipinitialspace=True)
    rows = []
    end = 0
    for start, line in enumerate(lines):
        if start < end:  # within a quoted cell
            continue
        if len(texts[start]) > csv.field_size_limit():
            raise ValueError(f"{source}, line {line}: it is too long for a row of labels.")
        try:
            reader = read(texts[start : start + MAX_LINES_IN_A_ROW], strict=True)
            cells = list(map(str.strip, next(reader)))
            end = start + reader.line_num
        except csv.Error:  # a stray quote, which must swallow no later row
            cells = list(map(str.strip, next(read([texts[start]]))))
        while cells and not cells[-1]:
            cells.pop()
        rows.append(Row(line, cells))
    return [row for row in rows if row.cells]


def from_rows(
    rows: list[Row],
    source: str,
    delimiter: str | None,
    wanted: list[Column],
    is_data: Callable[[Row], bool],
) -> Table:
    """Above the first row of data are titles, a header and units. `wanted` are in the header."""
    first = next((at for at, row in enumerate(rows) if is_data(row)), len(rows))
    if first == len(rows):
        raise ValueError(f"{source} has a header, but no labels: it lists no images or frames.")
    sample = [row.cells for row in rows[first:][-MAX_ROWS_SAMPLED:]]
    width = Counter(map(len, sample)).most_common(1)[0][0]
    wide = [row for row in rows[:first] if len(row.cells) >= width]
    named = [row for row in wide if any(is_heading(x, wanted) for x in row.cells)]
    header = named[0] if named else wide[-1] if wide else Row(0, [])
    numeric = numeric_columns(sample)
    if not (named or numeric) and width > 1 and wide[:-1]:
        warn(f"{source}, line {wide[0].line}: {wide[0].cells} is taken for a title, not for data.")
    # Words over columns of numbers are their units. Anything else below the header is data.
    below = [row for row in wide if row.line > header.line]
    body = [x for x in below if not numeric or any(_MISSING.fullmatch(x.cells[n]) for n in numeric)]
    body += [row for row in rows[first:] if row.cells != header.cells or len(row.cells) == 1]
    width = len(header.cells) or width
    for row in body:
        if len(row.cells) > width:
            raise ValueError(
                f"{source}, line {row.line}: {row.cells!s:.200} has more than {width} values. Put "
                "quotes around a value with a separator in it, or remove the line."
            )
    columns = {n: [x.cells[n] if n < len(x.cells) else "" for x in body] for n in range(width)}
    kept = {n: cells for n, cells in columns.items() if any(cells) or any(header.cells[n : n + 1])}
    return Table(source, header.cells, kept, [row.line for row in body], delimiter or "")


def is_heading(cell: str, wanted: Sequence[Column] = ()) -> bool:
    is_wanted = cell.lower() in (name.lower() for name in wanted if isinstance(name, str))
    return is_wanted or _HEADING.fullmatch(cell.lower()) is not None


def number(cell: str) -> int | float | None:
    cell = cell.replace("\u2212", "-").removeprefix("'")
    if _INTEGER.fullmatch(cell):
        return int(cell)
    return float(cell.replace(",", ".")) if _NUMBER.fullmatch(cell) else None


def is_numeric(cells: Sequence[Any]) -> bool:
    sample = cells[:: len(cells) // MAX_NUMBERS_SAMPLED + 1]
    return 2 * sum(number(str(cell)) is not None for cell in sample) > len(sample)


def numeric_columns(rows: list[list[str]]) -> list[int]:
    width = Counter(map(len, rows)).most_common(1)[0][0]
    return [n for n in range(width) if is_numeric([row[n] for row in rows if n < len(row)])]


def is_row_counter(cells: Sequence[Any]) -> bool:
    first = number(str(cells[0]))
    return first in (0, 1) and all(number(str(x)) == first + at for at, x in enumerate(cells))


def _is_absent(cell: Any) -> bool:
    return not cell if isinstance(cell, str) else str(cell) in ("None", "nan", "<NA>", "NaT")


def _holding_several(names: set[str]) -> str | None:
    """A name that is a list: by its marks, or by words that other names hold too."""
    seen: set[frozenset[str]] = set()
    for name in sorted(names):
        words = re.split(r"[,\s]+", name)
        is_list = len(words) > 1 and (names >= {*words} or None not in map(number, words))
        if is_list or frozenset(words) in seen or re.search(r"[|;]|^\[.*\]$", name):
            return name
        seen.add(frozenset(words))
    return None
