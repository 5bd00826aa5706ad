"""The paths and labels in a table of images."""

from __future__ import annotations

import re
from typing import Any

from stoker.readers import tables
from stoker.readers.images.finder import ImageFinder, is_path
from stoker.readers.tables import Column, Columns, Row, Table

_COMMENT = re.compile(r'[ \t"]*#(\s|$)')  # with a space, since a file may be called #1.jpg
_SPACED = re.compile(r"([^\t;|]+?\.[A-Za-z0-9]{3,4}) +([^,;|\s].*)")
_PATH_HEADING = r"(?:image|img|file)?[ _-]?(?:image|img|file|path|name|id)s?"
_ID_HEADING = r"#|n|no\.?|nr\.?|(?:\w+[ _-])?(?:id|idx|index)"


def parse(data: bytes, source: str, finder: ImageFinder, wanted: list[Column]) -> Table:
    lines = tables.read_lines(data, source, _COMMENT)
    texts = [text.strip() for text in lines.values()]
    with_paths = [text for text in texts if any(map(is_path, re.split(r'[\s,;|"]', text)))]
    delimiter = tables.delimiter_of(texts, with_paths or texts)
    if all(map(_path_and_rest, with_paths)) and (with_paths or (not delimiter and _spaced(texts))):
        delimiter = " "
        rows = [Row(line, _split_at_spaces(text.strip())) for line, text in lines.items()]
    else:
        rows = tables.split_rows(lines, delimiter, source)
    sample = [row.cells for row in rows[1:][-tables.MAX_ROWS_SAMPLED :] or rows]
    numeric = tables.numeric_columns(sample) if sample else []
    path_rows = [cells for cells in sample if any(map(is_path, cells))]

    def is_data(row: Row) -> bool:
        """It names an image or, though its image is missing, has a label like the others."""
        if any(is_path(cell) or finder.is_file(cell) for cell in row.cells):
            return True
        if any(tables.is_heading(cell, wanted) for cell in row.cells):
            return False
        return (
            any(tables.is_numeric(row.cells[n : n + 1]) for n in numeric if n or not with_paths)
            or any(cells[-1] == row.cells[-1] for cells in path_rows)
            or (not with_paths and any(map(finder.matches, row.cells)))
        )

    if not any(map(is_data, rows)) and len(rows) > 1:
        raise finder.none_found(source, f"Line {rows[-1].line} holds {rows[-1].cells!s:.200}")
    return tables.from_rows(rows, source, delimiter, wanted, is_data)


def _path_and_rest(text: str) -> list[str] | None:
    """A path and a label with only spaces between them. Either may have spaces inside."""
    found = _SPACED.fullmatch(text)
    return list(found.groups()) if found and is_path(found[1]) else None


def _spaced(texts: list[str]) -> bool:
    """Whether lines with no extension are like `000005 1`."""
    return tables.is_numeric([text.partition(" ")[2] for text in texts])


def _split_at_spaces(text: str) -> list[str]:
    path, rest = _path_and_rest(text) or ("", "")
    if not path:
        return [text] if is_path(text) else text.split()
    is_values = all(is_path(word) or tables.number(word) is not None for word in rest.split())
    return [path, *rest.split()] if is_values else [path, rest]


def paths_and_labels(
    table: Table, finder: ImageFinder, path_column: Column | None, label_column: Columns | None
) -> tuple[list[str], list[Any] | None]:
    """The labels are None if there is no column of them."""
    chosen = [] if label_column is None else table.find("label_column", label_column)
    if path_column is None:
        column = _path_column(table, finder, chosen or table.label_columns())
    else:
        (column,) = table.find("path_column", path_column)
    paths = finder.find_all(table.columns[column], table.source, table.at)
    if label_column is None:
        chosen = _label_column(table, column)
    if not chosen:
        return paths, None
    is_vector = not isinstance(label_column, Column | None)
    labels = table.labels(chosen, as_vector=is_vector)
    if table.delimiter is not None and all(isinstance(x, float) and x.is_integer() for x in labels):
        # A column of classes is saved like this once it has passed through floats.
        labels = [int(label) for label in labels]
    return paths, labels


def _path_column(table: Table, finder: ImageFinder, labels: list[int]) -> int:
    samples = {
        column: list(map(str, cells[: tables.MAX_ROWS_SAMPLED]))
        for column, cells in table.columns.items()
        if column not in labels
    }
    found = [column for column, names in samples.items() if any(map(is_path, names))]
    found = found or [n for n, names in samples.items() if any(map(finder.matches, names))]
    found = [column for column in found if column in table.headed(_PATH_HEADING)] or found
    if len(found) > 1 and len({(*finder.matches(samples[n][0]),) for n in found}) == 1:
        found = found[:1] if finder.matches(samples[found[0]][0]) else found  # the same files
    if len(found) != 1:
        raise table.error(f"{len(found)} columns name images. Pass path_column=, or root=.")
    return found[0]


def _label_column(table: Table, path_column: int) -> list[int]:
    others = [column for column in table.columns if column != path_column]
    found = [column for column in table.label_columns() if column in others]
    if not found:
        found = [n for n in others if n or table.heading(n) not in tables.PANDAS_INDEX]
        counts = found[:1] == [0] and tables.is_row_counter(table.columns[0])
        found = found[1:] if counts and found[1:] else found
        # Alone, numbers that never repeat may only count the rows, and paths are no classes.
        for column in found:
            cells = list(map(str, table.columns[column]))
            is_id = column in table.headed(_ID_HEADING) or (
                counts and not table.names and not column
            )
            if (is_id and len(set(cells)) == len(cells)) or is_path(cells[0]):
                found = [*found, path_column]
    if len(found) > 1:
        raise table.error(
            "which holds the labels is unclear. Pass label_column=: a column, a list of them for "
            "a vector, or [] for none."
        )
    return found
