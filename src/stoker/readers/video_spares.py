"""Videos opened in the background, ahead of the decoder that will take them."""

from __future__ import annotations

import os
import threading
from concurrent.futures import Future, wait
from typing import Any

from stoker.readers.video_files import open_video

MOST_SPARES = 16
_LONGEST_WAIT_TO_FORK = 30

_Opening = Future[tuple[Any, Any] | None]
_under_way: set[_Opening] = set()


class Spares:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._by_path: dict[str, _Opening] = {}  # the least recently wanted first

    def open_ahead(self, path: str) -> None:
        with self._lock:
            self._by_path[path] = self._by_path.pop(path) if path in self._by_path else _begin(path)
            if len(self._by_path) > MOST_SPARES:
                self._by_path.pop(next(iter(self._by_path))).add_done_callback(_close)

    def take(self, path: str) -> tuple[Any, Any]:
        """The container and its stream, which are now the caller's to close."""
        with self._lock:
            opening = self._by_path.pop(path, None)
        return (opening and opening.result()) or open_video(path)

    def close(self) -> None:
        while self._by_path:
            self._by_path.popitem()[1].add_done_callback(_close)


def _begin(path: str) -> _Opening:
    opening: _Opening = Future()

    def try_to_open() -> None:
        try:
            opening.set_result(open_video(path))
        except Exception:  # whoever needs the video tries again, and reports
            opening.set_result(None)

    threading.Thread(target=try_to_open, name="stoker-open-ahead", daemon=True).start()
    _under_way.add(opening)
    opening.add_done_callback(_under_way.discard)
    return opening


def _close(opening: _Opening) -> None:
    if opened := opening.result():
        opened[0].close()


if hasattr(os, "register_at_fork"):
    # FFmpeg has global locks, which a child would inherit locked from a thread that is opening.
    os.register_at_fork(
        before=lambda: wait(_under_way.copy(), _LONGEST_WAIT_TO_FORK),
        after_in_child=_under_way.clear,
    )
