"""The context that loading code runs in."""

from __future__ import annotations

import functools
import importlib
import os
import re
import sys
import threading
import time
from types import ModuleType
from typing import Any

from numpy.typing import NDArray

from stoker.images import outputs
from stoker.images.counts import ImageCounts, thread
from stoker.images.payoff import Payoff

MIN_PILLOW = (10, 1)
MAX_QUICK_BATCH = 0.004  # seconds. Patching takes about a hundredth of that
SKIPPED_BATCHES = 500
MAX_KINDS = 64

_OFF = ("0", "false", "no", "off")


def _is_imported(name: str) -> bool:
    module = sys.modules.get(name)
    return module is not None and not getattr(module.__spec__, "_initializing", False)


@functools.cache
def _load_installer() -> ModuleType | str:
    """The module that patches the libraries, or why it cannot be used."""
    version = importlib.import_module("PIL").__version__
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < MIN_PILLOW:
        return f"Pillow {version} is older than {MIN_PILLOW[0]}.{MIN_PILLOW[1]}"
    try:
        importlib.import_module("stoker.images._kernels")
    except ImportError as error:
        return (
            f"stoker's C extension is missing ({error}). Reinstall stoker where GCC or Clang and "
            "Python's headers are present"
        )
    return importlib.import_module("stoker.images.installer")


def _is_switched_off() -> bool:
    return os.environ.get("STOKER_FAST_IMAGES", "").strip().lower() in _OFF


def preload() -> None:
    """Imports what the fast path needs, so that forked workers do not each have to."""
    if _is_imported("PIL.Image") and not _is_switched_off():
        _load_installer()


def decode_rgb(data: bytes, box: tuple[int, int, int, int], reduction: int) -> NDArray[Any] | None:
    """For the readers: a region of a sound, sequential color JPEG as HWC bytes, or else None.

    `box` is in pixels of the image at 1/`reduction` of its size.
    """
    installer = None if _is_switched_off() else _load_installer()
    if not isinstance(installer, ModuleType):
        return None
    region: NDArray[Any] | None = installer.decode_rgb(data, box, reduction)
    return region


class _Entries(threading.local):
    """A thread's record of each `with` that it is inside: its patches, and the counts before."""

    def __init__(self) -> None:
        self.stack: list[tuple[ModuleType, ImageCounts | None] | None] = []


_entries = _Entries()
# By the dataset's class, since a program may make a new loader for each step: how many more quick
# batches are loaded with no patches, because the last that had them used no image.
_imageless: dict[object, int] = {}


class FastImages:
    """The context in which this thread's calls to Pillow and torchvision take the fast path.

    It can be entered again, and by several threads. Other threads see no change.
    """

    _counts: ImageCounts | None = None
    _payoff: Payoff
    _began: float | None = None  # the batch
    _installer: ModuleType | None = None
    _off_reason: str | None = None
    _reported_reason: str | None = None

    def __init__(self, enabled: bool = True, kind: object = None) -> None:
        """`kind` is shared by the loaders that are likely to do the same work."""
        self._enabled = enabled
        self._kind = kind
        self._skips = enabled and kind in _imageless

    def __enter__(self) -> None:
        if self._began is None:
            self._began = time.monotonic()
        if self._skips:
            return
        entry = None
        counts = self._counts or self._start()
        if self._enabled and not self._payoff.paused_for and (installer := self._acquire()):
            entry = installer, thread.counts
            thread.counts = counts
        _entries.stack.append(entry)

    def __exit__(self, *error: object) -> None:
        entry = _entries.stack.pop() if not self._skips and _entries.stack else None
        if entry is not None:
            installer, thread.counts = entry
            installer.release()
            if thread.counts is None:
                outputs.offer(None)

    def _start(self) -> ImageCounts:
        if not self._enabled or _is_switched_off():
            self._off_reason = "STOKER_FAST_IMAGES=0" if self._enabled else "fast_images=False"
            self._enabled = False
        self._payoff = Payoff()
        self._counts = ImageCounts()
        return self._counts

    def _acquire(self) -> ModuleType | None:
        if not _is_imported("PIL.Image"):
            return None
        installer = _load_installer()
        if isinstance(installer, str):
            self._off_reason = installer
            return None
        self._installer = installer
        self._off_reason = installer.acquire()
        return installer if self._off_reason is None else None

    def take(self) -> ImageCounts | None:
        """What happened since the last call, or None if nothing did. Called after each batch."""
        began = self._began
        if began is None:
            return None
        self._began = None
        is_quick = time.monotonic() - began <= MAX_QUICK_BATCH
        if self._skips:
            left = _imageless[self._kind] = _imageless.get(self._kind, 1) - 1
            if left <= 0 or not is_quick:
                _imageless.pop(self._kind, None)
                self._skips = False
            return None
        counts = self._counts or self._start()
        is_idle = not (counts.saved or counts.fast or counts.slow_lines)
        if is_idle and self._enabled and not (self._payoff.paused_for or self._off_reason):
            if is_quick and self._kind is not None:
                self._start_skipping()
        else:
            self._payoff.end_batch(counts.saved)
        counts.saved = 0.0
        if counts.fast and self._payoff.paused_for:
            self._off_reason = "paused after batches that it did not speed up"
        failure = None if self._installer is None else self._installer.failure()
        reason = failure or self._off_reason
        if not counts.fast and not counts.slow_lines and reason == self._reported_reason:
            return None
        taken = ImageCounts(counts.fast, counts.slow_lines, reason)
        if failure is not None and failure != self._reported_reason:
            taken.mismatch = _describe(failure)
        self._reported_reason = reason
        # In place, since other threads may be inside.
        counts.fast -= taken.fast
        counts.slow_lines = type(taken.slow_lines)()
        return taken

    def _start_skipping(self) -> None:
        if len(_imageless) >= MAX_KINDS:
            _imageless.clear()
        _imageless[self._kind] = SKIPPED_BATCHES
        self._skips = True


def _describe(failure: str) -> str:
    versions = " and ".join(
        f"{label} {module.__version__}"
        for name, label in (("PIL", "Pillow"), ("torchvision", "torchvision"))
        if (module := sys.modules.get(name)) is not None
    )
    doubt = " Images loaded before this one may differ too." if "spot check" in failure else ""
    return (
        f"stoker's image kernels do not match {versions} here: {failure}. This process now leaves "
        f"all images to those libraries, which is slower.{doubt} Pass fast_images=False to do so "
        "from the start, and please report these versions."
    )
