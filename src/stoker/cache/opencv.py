"""Caches `cv2.imread` and `cv2.imdecode`."""

from __future__ import annotations

import functools
import os
import stat
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from stoker.cache import files, session, values
from stoker.cache.session import CacheSession

# Given the session and the call's first argument: the key of the encoded bytes, and a function that
# tells afterwards whether they were the ones decoded.
Source = tuple[bytes, Callable[[], bool]]
Identify = Callable[[CacheSession, Any], Source | None]


def _identify_file(cache: CacheSession, name: Any) -> Source | None:
    try:
        name = os.fspath(name)
        before = os.stat(name)
        if not stat.S_ISREG(before.st_mode) or before.st_size > files.MAX_FILE_BYTES:
            return None
        stamp = files.stamp(name, before)
        alias = stamp and files.digest("file", stamp)
        content = alias and cache.get(alias)
        if not content:
            with open(name, "rb") as file:
                content = files.content_key(file.read())
            if alias and _is_unchanged(name, before):
                cache.offer(alias, [content])
    except (OSError, TypeError, ValueError):
        return None  # OpenCV answers in its own way
    return content, functools.partial(_is_unchanged, name, before)


def _is_unchanged(name: Any, before: os.stat_result) -> bool:
    try:
        return files.describe(os.stat(name)) == files.describe(before)
    except OSError:
        return False


def _identify_buffer(cache: CacheSession, buffer: Any) -> Source | None:
    is_bytes = isinstance(buffer, np.ndarray) and buffer.dtype == np.uint8
    if not (is_bytes and buffer.flags.c_contiguous and buffer.size and buffer.size in buffer.shape):
        return None
    return files.content_key(buffer.data), lambda: True


def _cached(original: Any, first: str, identify: Identify) -> Callable[..., Any]:
    @functools.wraps(original)
    def hook(*args: Any, **kwargs: Any) -> Any:
        cache = session.current.get()
        given = dict(zip((first, "flags", "more"), args, strict=False)) | kwargs
        flags = given.get("flags")
        is_usual = given.keys() - {"flags"} == {first} and len(given) == len(args) + len(kwargs)
        if cache is None or not is_usual or not (type(flags) is int or "flags" not in given):
            return original(*args, **kwargs)
        source = (b"", bool) if cache.store is None else identify(cache, given[first])
        if source is None:
            return original(*args, **kwargs)
        content, is_unchanged = source
        key = files.digest(original.__name__, content, flags)
        entry = cache.find(key)
        if entry is not None and cache.store is not None:
            cache.count(hit=True)
            return values.decode(cache.store, entry)
        began = time.perf_counter()
        image = original(*args, **kwargs)
        if type(image) is np.ndarray and not session.is_inner():
            cache.count(hit=False)
            cache.spent(time.perf_counter() - began)
            if cache.store is None or is_unchanged():
                cache.offer(key, values.encode(image))
        return image

    return hook


@functools.cache
def _hooks() -> dict[str, tuple[Any, Any]]:
    cv2 = sys.modules["cv2"]
    found = ("imread", "filename", _identify_file), ("imdecode", "buf", _identify_buffer)
    # What other code has put in their place may do more than decode.
    return {
        name: (_cached(original, first, identify), original)
        for name, first, identify in found
        if type(original := getattr(cv2, name, None)) is type(len)
    }


def hooks() -> Iterator[tuple[Any, ...]]:
    """For cv2 itself, and for each module that has imported the functions from it."""
    for module in list(sys.modules.values()):
        names = vars(module) if type(module) is type(sys) else {}
        for name, (hook, original) in _hooks().items():
            if names.get(name) is original:
                yield module, name, hook, original
