"""Finds the paths and labels of an image dataset: in a folder, a list or a table."""

from __future__ import annotations

import numbers
import os
import posixpath
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from typing import Any, NamedTuple
from urllib.parse import unquote

import numpy as np
from numpy.typing import NDArray

from stoker.errors import warn
from stoker.readers import tables
from stoker.readers.errors import reading
from stoker.readers.images import table as image_table
from stoker.readers.images.finder import ImageFinder, is_named_like_image, is_path
from stoker.readers.index_cache import digest
from stoker.readers.locations import absolute, find_files, is_one, is_stray, is_url, walk
from stoker.readers.packed import PackedPaths
from stoker.readers.remote.files import ByteRange, RemoteFiles

# ImageFolder's, so that a folder gives the same records.
_EXTENSIONS = (".jpg", ".jpeg", ".png", ".ppm", ".bmp", ".pgm", ".tif", ".tiff", ".webp")
_TABLES = (".csv", ".tsv", ".txt", ".lst", ".list")


class Listing(NamedTuple):
    """The images of a dataset and their labels."""

    paths: PackedPaths
    targets: NDArray[Any]
    classes: list[str]
    versions: NDArray[np.uint64] | None = None


def find_images(
    given: Any,
    root: Any = None,
    path_column: tables.Column | None = None,
    label_column: tables.Columns | None = None,
) -> Listing:
    if not isinstance(path_column, tables.Column | None):
        raise TypeError(f"path_column must be one name or position, but it is {path_column!r}.")
    wanted = tables.as_names(path_column) + tables.as_names(label_column)
    location = absolute(given) if is_one(given) else None
    finder = ImageFinder(
        absolute(_folder_of(location) if root is None else root), is_root=root is not None
    )
    if location is not None and _is_table_file(location):
        table = image_table.parse(_read(location), location, finder, wanted)
    elif tables.is_frame(given) or _is_dict_of_columns(given):
        table = tables.from_columns(given)
    elif path_column is not None or label_column is not None:
        raise ValueError(
            "path_column and label_column need a table: a text or CSV file that exists, a "
            f"DataFrame or a dict of columns. But the images were given as {given!r:.200}."
        )
    elif location is None:
        return _from_items(given, None if root is None else finder)
    elif root is not None:
        raise ValueError(f"root is the folder of a table's or list's paths. {location} is neither.")
    else:
        return _from_location(location)
    paths, labels = image_table.paths_and_labels(table, finder, path_column, label_column)
    return _labelled_by_folder(paths) if labels is None else _labelled(paths, labels)


def _folder_of(location: str | None) -> str:
    if location is not None and is_url(location):
        return posixpath.dirname(location.partition("?")[0])
    return os.path.dirname(location) if location else os.curdir


def _is_table_file(location: str) -> bool:
    if is_url(location):
        return location.partition("?")[0].lower().endswith(_TABLES)
    return os.path.isfile(location) and not is_named_like_image(location)


def _is_dict_of_columns(given: Any) -> bool:
    """Rather than a dict from paths to vectors."""
    return (
        isinstance(given, Mapping)
        and bool(given)
        and all(
            isinstance(column, Sized)
            and not is_one(column)
            and getattr(column, "ndim", 1) > 0
            and not (is_path(str(name)) or os.path.isfile(str(name)))
            for name, column in given.items()
        )
    )


def _read(location: str) -> bytes:
    with reading(location):
        if is_url(location):
            return RemoteFiles([location]).fetch(ByteRange(location))
        with open(location, "rb") as file:
            return file.read()


def _from_location(location: str) -> Listing:
    if is_url(location):
        return _from_items([location]) if is_named_like_image(location) else _from_server(location)
    if os.path.isdir(location):
        return _from_folder(location)
    found = _find_listed(location, "images")
    if found == [location] and not os.path.isfile(location):
        raise FileNotFoundError(f"There is no folder, image or list of images at {location}.")
    return _from_items([path for path in found if is_named_like_image(path)] or found)


class _FormatFilter:
    """A test for ImageFolder's extensions, which remembers the other images that it has met."""

    def __init__(self) -> None:
        self._left_out: list[str] = []

    def __call__(self, path: str) -> bool:
        is_listed = path.lower().endswith(_EXTENSIONS)
        if not is_listed and is_named_like_image(path):
            self._left_out.append(path)
        return is_listed

    def report(self) -> None:
        if self._left_out:
            warn(
                f"{len(self._left_out)} images, such as {self._left_out[0]}, are left out: a "
                "folder gives only ImageFolder's formats. To read them, give a list of paths."
            )


def _find_listed(location: str, what: str) -> list[str]:
    is_listed = _FormatFilter()
    found = find_files(location, is_listed, what)
    is_listed.report()
    return found


def _report_loose(root: str, loose: list[str], classes: list[str]) -> None:
    if loose:
        warn(
            f"{len(loose)} images, such as {loose[0]}, are left out: they lie directly in {root}, "
            f"whose folders ({', '.join(classes[:3])}) are taken for the classes, as in "
            "ImageFolder. To read them instead, give a list of paths or a pattern such as *.jpg."
        )


def _from_folder(root: str) -> Listing:
    with os.scandir(root) as entries:
        is_folder = {entry.name: entry.is_dir() for entry in entries if not is_stray(entry.name)}
    classes = sorted(filter(is_folder.get, is_folder))
    counts = [0] * len(classes)
    is_listed = _FormatFilter()

    def paths() -> Iterator[str]:
        above = frozenset({os.path.realpath(root)})
        for target, name in enumerate(classes):
            for folder, files in sorted(walk(os.path.join(root, name), above)):
                images = list(filter(is_listed, (os.path.join(folder, file) for file in files)))
                counts[target] += len(images)
                yield from images

    packed = PackedPaths(paths())
    if not packed:
        return _from_items(sorted(_find_listed(root, f"images ({', '.join(_EXTENSIONS)})")))
    is_listed.report()
    loose = [
        name for name in sorted(is_folder) if not is_folder[name] and is_named_like_image(name)
    ]
    _report_loose(root, loose, classes)
    return Listing(packed, np.repeat(np.arange(len(classes)), counts), classes)


def _from_server(root: str) -> Listing:
    root = root.rstrip("/") + "/"
    with reading(root):
        versions = RemoteFiles([root]).list_files(root)
    entries = []
    is_listed = _FormatFilter()
    for url in filter(is_listed, versions):
        folder, name = posixpath.split(_readable(url)[len(_readable(root)) :])
        entries.append((folder.partition("/")[0], folder, name, url))
    if not entries:
        raise FileNotFoundError(f"Found no images in {root}.")
    is_listed.report()
    classes = sorted({entry[0] for entry in entries} - {""})
    if classes:
        _report_loose(root, [entry[2] for entry in entries if not entry[0]], classes)
    entries = sorted(entry for entry in entries if entry[0] or not classes)
    urls = [url for *_, url in entries]
    listing = _labelled(urls, [name or _folder_name(url) for name, _, _, url in entries])
    digests = (int(digest(versions[url])[:16], 16) for url in urls)
    return listing._replace(versions=np.fromiter(digests, np.uint64))


def _readable(location: str) -> str:
    return unquote(location) if location.lower().startswith("http") else location


def _folder_name(location: str) -> str:
    return os.path.basename(os.path.dirname(_readable(location)))


def _from_items(given: Any, finder: ImageFinder | None = None) -> Listing:
    def resolve(names: list[Any]) -> list[str]:
        if finder is None:
            return list(map(absolute, names))
        return finder.find_all(names, "The list", "The list, item {}".format)

    if not isinstance(given, Iterable):
        raise TypeError(f"Expected a folder, a CSV file or a list of paths, but got {given!r}.")
    items = list(given.items() if isinstance(given, Mapping) else given)
    items = [item for item in items if not isinstance(item, str) or item.strip()]  # blank lines
    if isinstance(given, set | frozenset):
        items.sort(key=str)
    if not items:
        raise ValueError("The list of images is empty.")
    if all(map(is_one, items)):
        return _labelled_by_folder(resolve(items))
    for position, item in enumerate(items):
        if is_one(item) or not isinstance(item, Sequence | np.ndarray) or len(item) != 2:
            raise TypeError(
                f"Item {position} of the list is {item!r}. Give paths alone, or (path, label)."
            )
    return _labelled(resolve([path for path, _ in items]), [label for _, label in items])


def _labelled(paths: Iterable[str], labels: Sequence[Any]) -> Listing:
    if all(isinstance(label, str) for label in labels):
        classes = sorted(set(map(str, labels)))
        targets = {name: target for target, name in enumerate(classes)}
        return Listing(PackedPaths(paths), np.array([targets[name] for name in labels]), classes)
    for position, label in enumerate(labels):
        if not isinstance(label, numbers.Real) and (
            np.asarray(label).dtype.kind not in "biuf" or np.shape(label) != np.shape(labels[0])
        ):
            raise ValueError(
                f"The label of image {position} is {label!r}. Labels must be all names, "
                "all numbers, or all arrays of numbers of one shape."
            )
    return Listing(PackedPaths(paths), np.array(labels), [])


def _labelled_by_folder(paths: list[str]) -> Listing:
    return _labelled(paths, list(map(_folder_name, paths)))
