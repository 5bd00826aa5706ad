"""Lets any thread wake one that waits on descriptors."""

from __future__ import annotations

import contextlib
import socket
import threading

from stoker.system.forks import ForkAware


class Bell(ForkAware):
    def __init__(self) -> None:
        super().__init__()
        self._heard, self._rung = socket.socketpair()
        self._heard.setblocking(False)
        self._rung.setblocking(False)
        self._lock = threading.RLock()  # a late ring must not reach a descriptor that was reused

    def fileno(self) -> int:
        return self._heard.fileno()

    def ring(self, *_: object) -> None:
        with self._lock, contextlib.suppress(OSError):
            self._rung.send(b"!")

    def silence(self) -> None:
        with contextlib.suppress(BlockingIOError):
            self._heard.recv(1 << 16)

    def close(self) -> None:
        with self._lock:
            self.after_fork()

    def after_fork(self) -> None:
        self._heard.close()
        self._rung.close()
