"""Finds the paths and labels of an image dataset: in a folder, a list or a CSV."""

from __future__ import annotations

import numbers
import os
import posixpath
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple
from urllib.parse import quote, unquote, urljoin

import numpy as np
from numpy.typing import NDArray

from stoker.readers import tables
from stoker.readers.faults import reading
from stoker.readers.index_cache import digest
from stoker.readers.locations import absolute, find_files, is_one, is_stray, is_url, walk
from stoker.readers.packed import PackedPaths
from stoker.readers.remote import Piece, Remote

# ImageFolder's, so that a folder gives the same records.
_EXTENSIONS = (".jpg", ".jpeg", ".png", ".ppm", ".bmp", ".pgm", ".tif", ".tiff", ".webp")
_NAMED_LIKE_IMAGE = re.compile(
    r"\.(?:jpe?g|jpe|jfif|png|p[pgb]m|bmp|tiff?|webp|gif|avif|heic|jp2)(?:\?.*)?$", re.IGNORECASE
)
_NOTE = re.compile(r'[ \t"]*#(\s|$)')
_SEPARATORS = re.compile(r'[\s,;|"]')
_SPACED = re.compile(r"([^\t;|]+?\.[A-Za-z0-9]{3,4}) +([^,;|\s].*)")
_TABLES = (".csv", ".tsv", ".txt", ".lst", ".list")


class Listing(NamedTuple):
    paths: PackedPaths
    targets: NDArray[Any]
    classes: list[str]
    versions: NDArray[np.uint64] | None = None


def find_images(given: Any) -> Listing:
    if not is_one(given):
        return _from_items(given)
    location = absolute(given)
    if is_url(location):
        if location.partition("?")[0].lower().endswith(_TABLES):
            with reading(location):
                data = Remote([location]).fetch(Piece(location))
            return _from_table(tables.split_lines(data, location), location)
        return _from_items([location]) if _is_named(location) else _from_server(location)
    if os.path.isdir(location):
        return _from_folder(location)
    if os.path.isfile(location):
        if _is_named(location):
            return _from_items([location])
        return _from_table(tables.read_lines(location), location)
    found = find_files(location, _is_image, "images")
    if found == [location]:
        raise FileNotFoundError(f"There is no folder, image or list of images at {location}.")
    return _from_items([path for path in found if _is_named(path)] or found)


def _is_image(name: str) -> bool:
    return name.lower().endswith(_EXTENSIONS)


def _is_named(cell: str) -> bool:
    return _NAMED_LIKE_IMAGE.search(cell) is not None


def _from_folder(root: str) -> Listing:
    with os.scandir(root) as entries:
        names = sorted(entry.name for entry in entries if entry.is_dir())
    classes = [name for name in names if not is_stray(name)]
    counts = [0] * len(classes)

    def paths() -> Iterator[str]:
        above = frozenset({os.path.realpath(root)})
        for target, name in enumerate(classes):
            for folder, files in sorted(walk(os.path.join(root, name), above)):
                images = list(filter(_is_image, files))
                counts[target] += len(images)
                yield from (os.path.join(folder, image) for image in images)

    packed = PackedPaths(paths())
    if packed:
        return Listing(packed, np.repeat(np.arange(len(classes)), counts), classes)
    return _from_items(sorted(find_files(root, _is_image, f"images ({', '.join(_EXTENSIONS)})")))


def _from_server(root: str) -> Listing:
    root = root.rstrip("/") + "/"
    with reading(root):
        versions = Remote([root]).list_files(root)
    entries = []
    for url in filter(_is_image, versions):
        folder, name = posixpath.split(_readable(url)[len(_readable(root)) :])
        entries.append((folder.partition("/")[0], folder, name, url))
    if not entries:
        raise FileNotFoundError(f"Found no images in {root}.")
    entries = sorted([entry for entry in entries if entry[0]] or entries)
    urls = [url for *_, url in entries]
    listing = _labelled(urls, [name or _folder_name(url) for name, _, _, url in entries])
    marks = (int(digest(versions[url])[:16], 16) for url in urls)
    return listing._replace(versions=np.fromiter(marks, np.uint64))


def _readable(location: str) -> str:
    return unquote(location) if location.lower().startswith("http") else location


def _folder_name(location: str) -> str:
    return os.path.basename(os.path.dirname(_readable(location)))


def _from_items(given: Any) -> Listing:
    if not isinstance(given, Iterable):
        raise TypeError(f"Expected a folder, a CSV file or a list of paths, but got {given!r}.")
    items = list(given.items() if isinstance(given, Mapping) else given)
    if isinstance(given, set | frozenset):
        items.sort(key=str)
    if not items:
        raise ValueError("The list of images is empty.")
    if all(map(is_one, items)):
        paths = list(map(absolute, items))
        return _labelled(paths, list(map(_folder_name, paths)))
    for place, item in enumerate(items):
        if is_one(item) or not isinstance(item, Sequence | np.ndarray) or len(item) != 2:
            raise TypeError(
                f"Item {place} of the list is {item!r}. Give only paths, or only (path, label)."
            )
    return _labelled([absolute(path) for path, _ in items], [label for _, label in items])


def _labelled(paths: Iterable[str], labels: Sequence[Any]) -> Listing:
    if all(isinstance(label, str) for label in labels):
        classes = sorted(set(map(str, labels)))
        targets = {name: target for target, name in enumerate(classes)}
        return Listing(PackedPaths(paths), np.array([targets[name] for name in labels]), classes)
    for place, label in enumerate(labels):
        if not isinstance(label, numbers.Real) and (
            np.asarray(label).dtype.kind not in "biuf" or np.shape(label) != np.shape(labels[0])
        ):
            raise ValueError(
                f"The label of image {place} is {label!r}. Labels must be all names, all numbers, "
                "or all arrays of numbers of one shape."
            )
    return Listing(PackedPaths(paths), np.array(labels), [])


def _from_table(lines: list[tables.Line], table: str) -> Listing:
    rows = [row for row in _rows(lines, table) if row.cells]
    # Paths need no extension, but then nothing shows where titles end.
    first = next((at for at, row in enumerate(rows) if any(map(_is_path, row.cells))), None)
    if first is None:
        first = int(bool(rows) and any(map(tables.is_column_heading, rows[0].cells)))
    heading = tables.heading_among(rows[:first], rows[first:]) if rows[first:] else []
    rows = [row for row in rows[first:] if row.cells != heading]
    if not rows:
        raise ValueError(f"{table} has a header, but lists no images.")
    columns = tables.columns_of(rows, table)
    path_place = max(columns, key=lambda place: sum(map(_is_path, columns[place])))
    names = columns.pop(path_place)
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
    for place, name in enumerate(heading):
        is_label = tables.is_label_heading(name) or (name and not columns and place != path_place)
        if is_label and place not in columns:
            raise ValueError(f"{table}: the column {name!r} is empty. Fill it in, or remove it.")
    if 2 * sum(map(_is_path, names)) > len(names):
        for name, path, row in zip(names, paths, rows, strict=True):
            if not (_is_path(name) or is_url(path) or os.path.isfile(path)):
                raise ValueError(
                    f"{table}, line {row.line}: {name!r} is no image. Remove the line."
                )
    if not columns:
        return _labelled(paths, list(map(_folder_name, paths)))
    labels: list[Any] = tables.values_of(_label_column(columns, heading, table), rows, table)
    if all(isinstance(label, float) and label.is_integer() for label in labels):
        # A column of classes is saved like this once it has passed through floats.
        labels = [int(label) for label in labels]
    return _labelled(paths, labels)


def _is_path(cell: str) -> bool:
    return _is_named(cell) or is_url(cell)


def _rows(lines: list[tables.Line], table: str) -> list[tables.Row]:
    lines = [line for line in lines if not _NOTE.match(line.text)] or lines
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
