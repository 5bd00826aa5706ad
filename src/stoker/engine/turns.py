"""One call at a time on an iterator, be the others from threads or from a signal handler."""

from __future__ import annotations

from stoker.engine.epochs import Epochs
from stoker.system.forks import ProcessLock

_PATIENCE = 2.0  # seconds; a wait for workers notices an interruption within a quarter of one


class Turns:
    """A call holds `lock.get()`, and within that this context."""

    def __init__(self, epochs: Epochs) -> None:
        self.lock = ProcessLock()
        self._epochs = epochs
        self._taken = self._closing = False

    def __enter__(self) -> None:
        self._taken = True

    def __exit__(self, *exception: object) -> None:
        self._taken = False
        if self._closing:
            self._closing = False
            self._epochs.close()

    def close(self) -> None:
        """Now, or else as soon as the call that is under way ends."""
        self._closing = True
        self._epochs.interrupt()
        lock = self.lock.get()
        if lock.acquire(timeout=_PATIENCE):
            try:
                if not self._taken:
                    self.__exit__()
            finally:
                lock.release()
