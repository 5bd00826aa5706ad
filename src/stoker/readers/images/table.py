"""The paths and labels in a CSV or text file of images."""

from __future__ import annotations

import os
import posixpath
import re
import unicodedata
from typing import Any
from urllib.parse import quote, urljoin

from stoker.readers import tables
from stoker.readers.locations import absolute, is_url

_NAMED_LIKE_IMAGE = re.compile(
    r"\.(?:jpe?g|jpe|jfif|png|p[pgb]m|bmp|tiff?|webp|gif|avif|heic|jp2)(?:\?.*)?$", re.IGNORECASE
)
_COMMENT = re.compile(r'[ \t"]*#(\s|$)')  # with a space, since a file may be called #1.jpg
_SEPARATORS = re.compile(r'[\s,;|"]')
_SPACED = re.compile(r"([^\t;|]+?\.[A-Za-z0-9]{3,4}) +([^,;|\s].*)")


def is_named_like_image(cell: str) -> bool:
    return _NAMED_LIKE_IMAGE.search(cell) is not None


def read_table(lines: list[tables.Line], table: str) -> tuple[list[str], list[Any] | None]:
    """The paths, and their labels if there is a column of them."""
    heading, rows = _without_heading([row for row in _rows(lines, table) if row.cells])
    if not rows:
        raise ValueError(f"{table} has a header, but lists no images.")
    columns = tables.columns_of(rows, table)
    path_place = max(columns, key=lambda place: sum(map(_is_path, columns[place])))
    paths = _paths(columns.pop(path_place), rows, table)
    for place, name in enumerate(heading):
        is_label = tables.is_label_heading(name) or (name and not columns and place != path_place)
        if is_label and place not in columns:
            raise tables.empty_column(name, table)
    if not columns:
        return paths, None
    labels: list[Any] = tables.values_of(_label_column(columns, heading, table), rows, table)
    if all(isinstance(label, float) and label.is_integer() for label in labels):
        # A column of classes is saved like this once it has passed through floats.
        labels = [int(label) for label in labels]
    return paths, labels


def _without_heading(rows: list[tables.Row]) -> tuple[list[str], list[tables.Row]]:
    first = next((at for at, row in enumerate(rows) if any(map(_is_path, row.cells))), None)
    if first is None:  # paths need no extension, but then nothing shows where titles end
        first = int(bool(rows) and any(map(tables.is_column_heading, rows[0].cells)))
    heading = tables.heading_among(rows[:first], rows[first:]) if rows[first:] else []
    return heading, [row for row in rows[first:] if row.cells != heading]


def _paths(names: list[str], rows: list[tables.Row], table: str) -> list[str]:
    for name, row in zip(names, rows, strict=True):
        if not name:
            raise ValueError(f"{table}, line {row.line}: the path is missing.")
    paths = [_resolve(name, table) for name in names]
    if not any(is_url(path) or os.path.exists(path) for path in paths):
        paths = list(map(absolute, names))
        if not any(map(os.path.exists, paths)):
            raise FileNotFoundError(
                f"None of the images in {table} exists. Line {rows[0].line} names {names[0]!r}; "
                "paths are taken from the list's own folder, or else from the working one."
            )
    if 2 * sum(map(_is_path, names)) > len(names):  # so the rest may be totals or remarks
        for name, path, row in zip(names, paths, rows, strict=True):
            if not (_is_path(name) or is_url(path) or os.path.isfile(path)):
                raise ValueError(
                    f"{table}, line {row.line}: {name!r} is no image. Remove the line."
                )
    return paths


def _is_path(cell: str) -> bool:
    return is_named_like_image(cell) or is_url(cell)


def _rows(lines: list[tables.Line], table: str) -> list[tables.Row]:
    lines = [line for line in lines if not _COMMENT.match(line.text)] or lines
    with_paths = [line for line in lines if any(map(_is_path, _SEPARATORS.split(line.text)))]
    if with_paths and all(
        (pair := _spaced(line.text)) and _is_path(pair[0]) for line in with_paths
    ):
        return [tables.Row(number, _spaced(text) or [text.strip()]) for number, text in lines]
    return list(tables.split_rows(lines, tables.sniff_delimiter(with_paths or lines), table))


def _spaced(text: str) -> list[str] | None:
    """A path and its label with only spaces between them. Either may have spaces inside."""
    found = _SPACED.fullmatch(text.strip())
    return None if found is None else list(found.groups())


def _label_column(columns: dict[int, list[str]], heading: list[str], table: str) -> list[str]:
    headings = dict(enumerate(heading))
    choices = list(columns)
    if len(choices) > 1:
        choices = [place for place in columns if tables.is_label_heading(headings.get(place, ""))]
    if not choices:
        choices = [place for place in columns if place or not tables.is_row_counter(columns[0])]
    if len(choices) != 1:
        raise ValueError(
            f"{table} has {len(columns)} columns beside its paths, and which holds the labels is "
            'unclear. Head just one of them "label", or give a list of (path, label) instead.'
        )
    return columns[choices[0]]


def _resolve(name: str, table: str) -> str:
    if is_url(name):
        return absolute(name)
    if is_url(table):
        name = name.replace("\\", "/")
        if not table.startswith("s3"):
            return urljoin(table, quote(name))
        bucket, _, key = table.removeprefix("s3://").partition("/")
        return f"s3://{bucket}{posixpath.normpath(posixpath.join('/', key, '..', name))}"
    path = absolute(os.path.join(os.path.dirname(table), os.path.expanduser(name)))
    if (name.isascii() and "\\" not in name) or os.path.exists(path):
        return path
    if "\\" in name:  # written on Windows
        return _resolve(name.replace("\\", "/"), table)
    # Files that have been on a Mac may spell their accents apart from the letters.
    spellings = (unicodedata.normalize(form, name) for form in ("NFC", "NFD"))
    paths = (absolute(os.path.join(os.path.dirname(table), each)) for each in spellings)
    return next(filter(os.path.exists, paths), path)
