"""Lets any thread wake one that waits on descriptors."""

from __future__ import annotations

import contextlib
import socket
import threading

from stoker.system.forks import ForkAware


class WakeupPipe(ForkAware):
    """A socket pair whose reading end becomes readable when `wake` is called."""

    def __init__(self) -> None:
        super().__init__()
        self._reader, self._writer = socket.socketpair()
        self._reader.setblocking(False)
        self._writer.setblocking(False)
        self._lock = threading.RLock()  # a late wake must not reach a descriptor that was reused

    def fileno(self) -> int:
        return self._reader.fileno()

    def wake(self, *_: object) -> None:
        with self._lock, contextlib.suppress(OSError):
            self._writer.send(b"!")

    def clear(self) -> None:
        with contextlib.suppress(BlockingIOError):
            self._reader.recv(1 << 16)

    def close(self) -> None:
        with self._lock:
            self.after_fork()

    def after_fork(self) -> None:
        self._reader.close()
        self._writer.close()
