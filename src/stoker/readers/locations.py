"""What users give as paths: one or many, folders and patterns, with stray files among them."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any
from urllib.parse import unquote

Location = str | os.PathLike[str]

# With fsspec's chains, such as simplecache::s3://, so that they are refused as URLs.
_URL = re.compile(r"(?:\w+::)*[a-zA-Z][a-zA-Z0-9+.-]+://")
_STRAY = frozenset({"thumbs.db", "desktop.ini", "__macosx", "@eadir", "lost+found"})


def is_url(location: str) -> bool:
    return _URL.match(location) is not None


def is_one(given: object) -> bool:
    return isinstance(given, str | bytes | os.PathLike)


def is_stray(name: str) -> bool:
    return name.startswith(".") or name.lower() in _STRAY


def absolute(given: Any) -> str:
    """Absolute, so that a later chdir, or a worker that starts elsewhere, finds the same file."""
    if not is_one(given):
        raise TypeError(f"Expected a path or a URL, but got {given!r}.")
    location = os.fsdecode(given)
    if is_url(location):
        scheme, _, rest = location.partition("://")
        if scheme.lower() != "file":
            return f"{scheme.lower()}://{rest}"  # s3fs would take "S3:" for the bucket
        # Path.as_uri quotes a name, and fsspec does not.
        location = unquote(rest) if "%" in rest and not os.path.lexists(rest) else rest
    return os.path.abspath(os.path.expanduser(location))


def as_list(given: Location | Iterable[Location]) -> list[str]:
    if is_one(given):
        return [absolute(given)]
    if not isinstance(given, Iterable):
        raise TypeError(f"Expected a path or a list of paths, but got {given!r}.")
    # A blank line of a list would stand for the working folder.
    found = [absolute(each) for each in given if not isinstance(each, str) or each.strip()]
    if not found:
        raise ValueError("The list of paths is empty.")
    # The order of a set differs between processes, and ranks must agree.
    return sorted(found) if isinstance(given, set | frozenset) else found


def natural(path: str) -> tuple[list[Any], str]:
    """A sort key that puts shard2 before shard10."""
    parts = re.split(r"([0-9]+)", path)
    return [int(part) if position % 2 else part for position, part in enumerate(parts)], path


def walk(root: str, above: frozenset[str] = frozenset()) -> Iterator[tuple[str, list[str]]]:
    """Each folder and its sorted files. Links are followed, but not in a circle."""
    real = os.path.realpath(root)
    if real in above:
        return
    folders: list[str] = []
    files: list[str] = []
    with os.scandir(root) as entries:
        for entry in entries:
            if not is_stray(entry.name):
                (folders if entry.is_dir() else files).append(entry.name)
    yield root, sorted(files)
    for name in sorted(folders):
        yield from walk(os.path.join(root, name), above | {real})


def find_files(location: str, accept: Callable[[str], bool], what: str) -> list[str]:
    """The files in a local folder or pattern. Anything else is taken for a file, there or not."""
    if is_url(location):
        raise ValueError(f"{location} is a URL, but {what} are read from local files only.")
    if os.path.isdir(location):
        paths = (os.path.join(folder, name) for folder, names in walk(location) for name in names)
        found = list(filter(accept, paths))
    elif not os.path.exists(location) and glob.has_magic(location):
        found = []
        for match in glob.glob(location, recursive=True):
            if os.path.isdir(match):
                found += find_files(match, accept, what)
            elif not is_stray(os.path.basename(match)):
                found.append(match)
    else:
        return [location]
    if not found:
        raise FileNotFoundError(f"Found no {what} in {location}.")
    return sorted(set(found), key=natural)
