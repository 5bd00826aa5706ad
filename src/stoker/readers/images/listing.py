"""Finds the paths and labels of an image dataset: in a folder, on a server or in a list."""

from __future__ import annotations

import numbers
import os
import posixpath
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple
from urllib.parse import unquote

import numpy as np
from numpy.typing import NDArray

from stoker.readers import tables
from stoker.readers.errors import reading
from stoker.readers.images.table import is_named_like_image, read_table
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


def find_images(given: Any) -> Listing:
    if not is_one(given):
        return _from_items(given)
    location = absolute(given)
    if is_url(location):
        if location.partition("?")[0].lower().endswith(_TABLES):
            with reading(location):
                data = RemoteFiles([location]).fetch(ByteRange(location))
            return _from_table(tables.split_lines(data, location), location)
        return _from_items([location]) if is_named_like_image(location) else _from_server(location)
    if os.path.isdir(location):
        return _from_folder(location)
    if os.path.isfile(location):
        if is_named_like_image(location):
            return _from_items([location])
        return _from_table(tables.read_lines(location), location)
    found = find_files(location, _has_listed_extension, "images")
    if found == [location]:
        raise FileNotFoundError(f"There is no folder, image or list of images at {location}.")
    return _from_items([path for path in found if is_named_like_image(path)] or found)


def _has_listed_extension(name: str) -> bool:
    return name.lower().endswith(_EXTENSIONS)


def _from_folder(root: str) -> Listing:
    with os.scandir(root) as entries:
        names = sorted(entry.name for entry in entries if entry.is_dir())
    classes = [name for name in names if not is_stray(name)]
    counts = [0] * len(classes)

    def paths() -> Iterator[str]:
        above = frozenset({os.path.realpath(root)})
        for target, name in enumerate(classes):
            for folder, files in sorted(walk(os.path.join(root, name), above)):
                images = list(filter(_has_listed_extension, files))
                counts[target] += len(images)
                yield from (os.path.join(folder, image) for image in images)

    packed = PackedPaths(paths())
    if packed:
        return Listing(packed, np.repeat(np.arange(len(classes)), counts), classes)
    return _from_items(
        sorted(find_files(root, _has_listed_extension, f"images ({', '.join(_EXTENSIONS)})"))
    )


def _from_server(root: str) -> Listing:
    root = root.rstrip("/") + "/"
    with reading(root):
        versions = RemoteFiles([root]).list_files(root)
    entries = []
    for url in filter(_has_listed_extension, versions):
        folder, name = posixpath.split(_readable(url)[len(_readable(root)) :])
        entries.append((folder.partition("/")[0], folder, name, url))
    if not entries:
        raise FileNotFoundError(f"Found no images in {root}.")
    entries = sorted([entry for entry in entries if entry[0]] or entries)
    urls = [url for *_, url in entries]
    listing = _labelled(urls, [name or _folder_name(url) for name, _, _, url in entries])
    digests = (int(digest(versions[url])[:16], 16) for url in urls)
    return listing._replace(versions=np.fromiter(digests, np.uint64))


def _readable(location: str) -> str:
    return unquote(location) if location.lower().startswith("http") else location


def _folder_name(location: str) -> str:
    return os.path.basename(os.path.dirname(_readable(location)))


def _from_items(given: Any) -> Listing:
    if not isinstance(given, Iterable):
        raise TypeError(f"Expected a folder, a CSV file or a list of paths, but got {given!r}.")
    items = list(given.items() if isinstance(given, Mapping) else given)
    items = [item for item in items if not isinstance(item, str) or item.strip()]  # blank lines
    if isinstance(given, set | frozenset):
        items.sort(key=str)
    if not items:
        raise ValueError("The list of images is empty.")
    if all(map(is_one, items)):
        return _labelled_by_folder(list(map(absolute, items)))
    for position, item in enumerate(items):
        if is_one(item) or not isinstance(item, Sequence | np.ndarray) or len(item) != 2:
            raise TypeError(
                f"Item {position} of the list is {item!r}. Give paths alone, or (path, label)."
            )
    return _labelled([absolute(path) for path, _ in items], [label for _, label in items])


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


def _from_table(lines: list[tables.Line], table: str) -> Listing:
    paths, labels = read_table(lines, table)
    return _labelled_by_folder(paths) if labels is None else _labelled(paths, labels)


def _labelled_by_folder(paths: list[str]) -> Listing:
    return _labelled(paths, list(map(_folder_name, paths)))
