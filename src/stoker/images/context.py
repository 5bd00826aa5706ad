"""The context that loading code runs in."""

from __future__ import annotations

import functools
import importlib
import os
import re
import sys
import threading
from types import ModuleType
from typing import Any

from numpy.typing import NDArray

from stoker.images import outputs
from stoker.images.counts import ImageCounts, thread
from stoker.images.payoff import Payoff

MIN_PILLOW = (10, 1)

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
    """For each `with` that this thread is inside: what it patched with, and the counts before."""

    def __init__(self) -> None:
        self.stack: list[tuple[ModuleType, ImageCounts | None] | None] = []


class FastImages:
    """Inside `with`, this thread's calls to Pillow and torchvision take the fast path.

    It can be entered again, and by several threads. Other threads see no change.
    """

    def __init__(self, enabled: bool = True) -> None:
        self._enabled = enabled and not _is_switched_off()
        self._counts = ImageCounts()
        self._entries = _Entries()
        self._installer: ModuleType | None = None
        self._payoff = Payoff()
        self._off_reason: str | None = None
        self._reported_reason: str | None = None
        if not self._enabled:
            self._off_reason = "STOKER_FAST_IMAGES=0" if enabled else "fast_images=False"

    def __enter__(self) -> None:
        entry = None
        if self._enabled and not self._payoff.paused_for and (installer := self._acquire()):
            entry = installer, thread.counts
            thread.counts = self._counts
        self._entries.stack.append(entry)

    def __exit__(self, *error: object) -> None:
        entry = self._entries.stack.pop()
        if entry is not None:
            installer, thread.counts = entry
            installer.release()
            if thread.counts is None:
                outputs.offer(None)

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
        counts = self._counts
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
