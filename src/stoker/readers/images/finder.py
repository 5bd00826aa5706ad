"""Finds the file that a table means by a relative path, or by an id with no extension."""

from __future__ import annotations

import functools
import os
import posixpath
import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from urllib.parse import quote, unquote, urljoin

from stoker.errors import log
from stoker.readers.errors import reading
from stoker.readers.locations import absolute, is_one, is_url, walk
from stoker.readers.remote.files import RemoteFiles

_EXTENSION = re.compile(
    r"\.(?:jpe?g|jpe|jfif|png|p[pgb]m|bmp|dib|tiff?|webp|gif|avif|heic|jp2)(?:\?.*)?$", re.I
)
MAX_FOLDERS_SEARCHED = 10_000  # unless the user has named the root


def is_named_like_image(name: str) -> bool:
    return _EXTENSION.search(name) is not None


def is_path(cell: str) -> bool:
    return is_named_like_image(cell) or is_url(cell)


class ImageFinder:
    """The images below one folder, local or remote, by the names that a table may give them."""

    def __init__(self, folder: str, *, is_root: bool) -> None:
        """`is_root`: the user has named the folder, so the working one is not tried."""
        self._folder = folder.rstrip("/") + "/" if is_url(folder) else folder
        self._is_root = is_root
        self._is_unlisted = False  # a server that lists nothing: names are taken as they are

    def find_all(self, cells: Sequence[Any], source: str, at: Callable[[int], str]) -> list[str]:
        """A path whose file is missing is kept, for `on_error` to deal with."""
        names = [os.fsdecode(cell) if is_one(cell) else str(cell) for cell in cells]
        if "" in names:
            raise ValueError(f"{at(names.index(''))}: the path is missing.")
        paths = list(map(self._join, names))
        is_found = any(map(is_url, names)) or any(map(os.path.isfile, paths))
        is_found = is_found or (is_url(self._folder) and any(map(is_path, names)))
        if not (is_found or self._is_root) and any(map(os.path.isfile, names)):
            paths = list(map(absolute, names))
            is_found = True
        if not is_found and not any(map(self.matches, names)):
            raise self.none_found(source, f"{at(0).rpartition(', ')[2].title()} names {names[0]!r}")
        for row, name in enumerate(names):
            if not (is_found and (is_path(name) or os.path.isfile(paths[row]))):
                matches = self.matches(name)
                if len(matches) > 1:
                    raise ValueError(
                        f"{at(row)}: {name!r} may be {matches[0]} or {matches[1]}. Pass the folder "
                        "as root=, or write the whole path."
                    )
                if not matches and not is_path(name):
                    raise ValueError(f"{at(row)}: {name!r} is no image in or below {self._folder}.")
                paths[row] = matches[0] if matches else paths[row]
        return paths

    def none_found(self, source: str, example: str) -> FileNotFoundError:
        return FileNotFoundError(
            f"{source}: none of its images is in or below {self._folder}. {example}. Pass their "
            "folder as root=."
        )

    def is_file(self, name: str) -> bool:
        return os.path.isfile(self._join(name)) or (not self._is_root and os.path.isfile(name))

    def matches(self, name: str) -> list[str]:
        """The images of that name, with or without an extension: in the folder, or else below."""
        if self.is_file(name):
            return [next(filter(os.path.isfile, (self._join(name), absolute(name))))]
        path = _comparable(self._join(name))
        tail = "/" + _comparable(name)
        found = {
            file: (whole, os.path.splitext(whole)[0])
            for file in self._by_name.get(posixpath.basename(tail), ())
            for whole in [_comparable(file)]
        }
        found = {
            file: forms for file, forms in found.items() if any(x.endswith(tail) for x in forms)
        }
        if not found and self._is_unlisted and name:
            return [self._join(name)]
        return [file for file, forms in found.items() if path in forms] or list(found)

    @functools.cached_property
    def _by_name(self) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        with reading(self._folder):
            for file in self._files():
                name = posixpath.basename(_comparable(file))
                found.setdefault(name, []).append(file)
                if is_named_like_image(name):
                    found.setdefault(os.path.splitext(name)[0], []).append(file)
        return found

    def _files(self) -> Iterator[str]:
        if is_url(self._folder):
            try:
                yield from RemoteFiles([self._folder]).list_files(self._folder)
            except (FileNotFoundError, PermissionError) as error:
                log.info("Cannot list %s: %s", self._folder, error)
                self._is_unlisted = True
            return
        for count, (folder, names) in enumerate(walk(self._folder)):
            if count == MAX_FOLDERS_SEARCHED and not self._is_root:
                raise OSError(
                    f"it has over {MAX_FOLDERS_SEARCHED:,} folders to search for a table's images. "
                    "Pass their folder as root="
                )
            yield from (os.path.join(folder, name) for name in names if is_named_like_image(name))

    def _join(self, name: str) -> str:
        if is_url(name):
            return absolute(name)
        if self._folder.startswith(("http://", "https://")):
            return urljoin(self._folder, quote(name.replace("\\", "/")))
        if is_url(self._folder):
            bucket, _, key = self._folder.removeprefix("s3://").partition("/")
            key = posixpath.join("/", key, name.replace("\\", "/"))
            return f"s3://{bucket}{posixpath.normpath(key)}"
        spellings = [name]
        if "\\" in name or not name.isascii():
            # Written on Windows; or on a Mac, which may store accents apart from their letters.
            forward = name.replace("\\", "/")
            spellings += [unicodedata.normalize(form, forward) for form in ("NFC", "NFD")]
            spellings.append(forward)
        paths = [absolute(os.path.join(self._folder, os.path.expanduser(x))) for x in spellings]
        return next(filter(os.path.exists, paths[:-1]), paths[-1])


def _comparable(path: str) -> str:
    path = unquote(path) if path.startswith(("http://", "https://")) else path
    return unicodedata.normalize("NFC", path.replace("\\", "/"))
