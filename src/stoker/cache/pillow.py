"""Caches Pillow's decoding of a file.

Loading does more to an image than give it pixels: it closes the file, and reads what follows the
pixels into `info`. Those effects are observed the first time, stored, and repeated on a hit.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import io
import marshal
import os
import pickle
import sys
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

from PIL import Image, ImageFile

from stoker.cache import files, session
from stoker.cache.session import CacheSession
from stoker.images.counts import thread

_PLUGINS = ("Jpeg", "Png", "Bmp", "WebP", "Avif")
_FORMATS = frozenset({*(f"{name}ImageFile" for name in _PLUGINS), "MpoImageFile"})
_CORE = "_im" if isinstance(vars(Image.Image).get("im"), property) else "im"
# Bytes for each pixel, of the modes that `tobytes` and `frombytes` keep exactly.
_DEPTHS = {"1": 0.125, "L": 1, "P": 1, "LA": 2, "I;16": 2, "RGB": 3, "RGBA": 4, "CMYK": 4, "I": 4}
MAX_HEADER_BYTES = 4096
_ATOMS = (type(None), int, float, str, bytes)


class Effects(NamedTuple):
    """What loading did to an image's attributes and its file."""

    pixels_key: bytes
    fields: dict[str, Any]
    info: dict[Any, Any]
    position: int | None  # of the file. None: it was closed

    def repeat(self, image: Any, core: Any) -> None:
        if self.position is None:
            image.fp.close()
        else:
            image.fp.seek(self.position)
        image.info.update(self.info)
        vars(image).update(self.fields)
        image.im = core


class CachedLoad:
    """One image file on its way from opened to loaded."""

    def __init__(self, cache: CacheSession, image: Any) -> None:
        self.cache = cache
        self.image = image
        self._file = image.fp
        self._data: bytes | None = None
        self._keys: list[bytes] = []  # under which its effects are missing
        # All that the pixels depend on, besides the file.
        tiles = [tuple(tile) for tile in image.tile]
        truncated = ImageFile.LOAD_TRUNCATED_IMAGES
        self._settings = image.format, image.mode, image.size, tiles, image.decoderconfig, truncated
        self.size = int(image.width * image.height * _DEPTHS[image.mode])
        self.pixels_key = b""

    def data(self) -> bytes:
        if self._data is None:
            position = self._file.tell()
            try:
                if self._file.seek(0, os.SEEK_END) > files.MAX_FILE_BYTES:
                    raise OSError("the file is too large")
                self._file.seek(0)
                self._data = self._file.read()
            finally:
                self._file.seek(position)
        return self._data

    def find_effects(self) -> Effects | None:
        if self.cache.store is None:
            return None
        file = self._file
        usage = self.image._exclusive_fp, self.image.decodermaxblock
        stamp = _stamp_of(file)
        if stamp is not None:
            self._keys.append(files.digest("load", stamp, self._settings, usage))
            if found := self.cache.get(self._keys[0]):
                return self._found(found)
        content = files.content_key(file.getvalue() if type(file) is io.BytesIO else self.data())
        self.pixels_key = files.digest("pixels", content, self._settings)
        key = files.digest("load", self.pixels_key, usage)
        if stamp != _stamp_of(file):
            raise OSError("the file is being written")
        if found := self.cache.get(key):
            for alias in self._keys:
                self.cache.offer(alias, [found])
            return self._found(found)
        self._keys.append(key)
        return None

    def _found(self, data: bytes) -> Effects:
        effects = Effects._make(pickle.loads(data))
        self.pixels_key = effects.pixels_key
        self._keys = []
        return effects

    def begin(self) -> None:
        """Call it before the image is loaded in the ordinary way, and `end` after."""
        self._before = {name: _copy(value) for name, value in vars(self.image).items()}
        self._status = self._describe_file()

    def _describe_file(self) -> object:
        with contextlib.suppress(OSError, ValueError):
            return self.image.filename and files.describe(os.stat(self.image.filename))
        return None

    def end(self) -> bool:
        """Stores the effects. False: they cannot be repeated, so neither can the load."""
        before = self._before
        after = vars(self.image)
        fields = {n: v for n, v in _changes(before, after).items() if n not in (_CORE, "info")}
        old_info = before["info"]
        info = {n: v for n, v in after["info"].items() if n not in old_info or old_info[n] is not v}
        is_repeatable = (
            _is_plain([fields, info])
            and after["fp"] is None
            and before.keys() <= after.keys()
            and not fields.keys() & {"_size", "_mode"}
            and self._status == self._describe_file()
        )
        if is_repeatable and self._keys:
            position = None if self._file.closed else self._file.tell()
            data = pickle.dumps((self.pixels_key, fields, info, position))
            for key in self._keys:
                self.cache.offer(key, [data])
        return is_repeatable

    def decode(self) -> float:
        """Loads the image with no cache and no fast path. Returns the seconds that it took."""
        began = time.perf_counter()
        with uncached():
            self.image.load()
        return time.perf_counter() - began


def _stamp_of(file: Any) -> tuple[object, ...] | None:
    if type(file) is not io.BufferedReader or type(file.raw) is not io.FileIO:
        return None
    return files.stamp(file.name, os.fstat(file.fileno()))


@contextlib.contextmanager
def uncached() -> Iterator[None]:
    token = session.current.set(None)
    counts = thread.counts
    thread.counts = None
    try:
        yield
    finally:
        thread.counts = counts
        session.current.reset(token)


def _copy(value: Any) -> Any:
    return value.copy() if type(value) in (dict, list) else value


def _changes(before: dict[str, Any], after: dict[str, Any]) -> dict[str, Any]:
    return {n: v for n, v in after.items() if not (n in before and _same(v, before[n]))}


def _same(value: Any, before: Any) -> bool:
    return value is before or (type(value) in (dict, list) and value == before)


def _is_plain(value: Any) -> bool:
    if isinstance(value, _ATOMS):
        return True
    try:
        return bool(marshal.dumps(value))  # it takes only built-in types, and is quick to say so
    except ValueError:
        if type(value) is dict:
            return all(map(_is_plain, [*value, *value.values()]))
        return isinstance(value, list | tuple) and all(map(_is_plain, value))


def _is_cacheable(image: Any) -> bool:
    fields = vars(image)
    kind = type(image)
    file = fields.get("fp")
    return (
        fields.get(_CORE) is None
        and kind.__name__ in _FORMATS
        and kind.__module__.startswith("PIL.")
        and isinstance(file, io.BufferedIOBase)
        and not file.closed
        and image.mode in _DEPTHS
        # Each frame of a camera's MPO file stands alone. Those of an animation do not.
        and (image.format == "MPO" or not getattr(image, "is_animated", False))
        and "jpeg" not in Image.DECODERS
    )


@functools.cache
def _recipes() -> Any:
    """It needs the C extension."""
    return importlib.import_module("stoker.cache.recipes")


def _is_self_test() -> bool:
    checks = sys.modules.get("stoker.images.checks")
    return checks is not None and checks.is_testing()


def load_cached(image: Any) -> None:
    """Loads an opened file by way of the store. It leaves one that cannot be cached as it is."""
    cache = session.current.get()
    if cache is None or not _is_cacheable(image) or _is_self_test():
        return
    load = CachedLoad(cache, image)
    try:
        effects = load.find_effects()
    except (OSError, EOFError):
        return  # Pillow reads the file again, and raises if there is cause to
    if thread.counts is not None and _recipes().load_as_recipe(load, effects):
        return
    pixels = effects and cache.get(effects.pixels_key)
    if effects and pixels:
        cache.count(hit=True)
        effects.repeat(image, Image.frombytes(image.mode, image.size, pixels).im)
        Image.Image.load(image)  # which enters the palette
        return
    load.begin()
    seconds = load.decode()
    if load.end() and not session.is_inner():
        cache.count(hit=False)
        cache.spent(seconds)
        if cache.admits(load.pixels_key, load.size):
            with uncached():
                cache.put(load.pixels_key, image.tobytes())


def _make_hook(kind: type, own: Any) -> Any:
    def load(self: Any) -> Any:
        load_cached(self)
        if thread.counts is not None and _recipes().can_stay_deferred(self, sys._getframe(1)):
            return None
        return own(self) if own else super(kind, self).load()  # type: ignore[arg-type]

    return load


def _make_header_hook(read_header: Any) -> Any:
    """Pillow reads a JPEG's header in Python, which takes as long as all the rest of a hit."""

    def _open(self: Any) -> None:
        cache = session.current.get()
        stamp = None if cache is None or cache.store is None else _stamp_of(self.fp)
        if cache is None or stamp is None or type(self).__name__ != "JpegImageFile":
            return read_header(self)  # type: ignore[no-any-return]
        key = files.digest("header", stamp, ImageFile.LOAD_TRUNCATED_IMAGES)
        if found := cache.get(key):
            fields, position = pickle.loads(found)
            vars(self).update(fields)
            self.fp.seek(position)
            return None
        before = {name: _copy(value) for name, value in vars(self).items()}
        read_header(self)
        fields = _changes(before, vars(self))
        # A header with EXIF data is not plain, and so gives its warnings each time.
        if _is_plain(fields) and not session.is_inner() and stamp == _stamp_of(self.fp):
            data = pickle.dumps((fields, self.fp.tell()))
            if len(data) <= MAX_HEADER_BYTES:
                cache.offer(key, [data])
        return None

    return _open


@functools.cache
def hooks() -> list[tuple[Any, ...]]:
    """On each format's class, as the fast path patches their base class."""
    Image.preinit()  # so that formats are tried in the usual order
    found: list[tuple[Any, ...]] = []
    jpeg = sys.modules["PIL.JpegImagePlugin"].JpegImageFile
    if jpeg._open.__module__ == jpeg.__module__:
        found.append((jpeg, "_open", _make_header_hook(jpeg._open), jpeg._open))
    for name in _PLUGINS:
        with contextlib.suppress(ImportError):  # AVIF came with Pillow 11.2
            kind = getattr(importlib.import_module(f"PIL.{name}ImagePlugin"), f"{name}ImageFile")
            own = vars(kind).get("load")
            if own is None or own.__module__ == kind.__module__:
                found.append((kind, "load", _make_hook(kind, own), *[own] * (own is not None)))
    return found
