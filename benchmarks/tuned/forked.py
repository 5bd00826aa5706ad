"""A forked process that answers calls. Forking saves the seconds that importing torch takes."""

import multiprocessing
import os
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import psutil

EXIT_DEADLINE = 2.0


class CallError(Exception):
    """The process raised, died or ran out of time."""


class Forked:
    """Not a `multiprocessing.Process`, so that loaders take it for a main process."""

    def __init__(self, label: str, answer: Callable[..., Any], *, quiet: bool = False) -> None:
        self._label = label
        self._connection, theirs = multiprocessing.Pipe()
        sys.stdout.flush()
        pid = os.fork()
        if pid == 0:
            try:
                self._connection.close()
                if quiet:
                    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())
                _serve(theirs, answer, quiet)
            finally:
                os._exit(0)
        theirs.close()
        self._process = psutil.Process(pid)

    def call(self, *arguments: Any, deadline: float = 60.0) -> Any:
        try:
            self._connection.send(arguments)
            if not self._connection.poll(deadline):
                raise CallError(f"{self._label}: no result in {deadline:g} s")
            result, error = self._connection.recv()
        except (EOFError, OSError):
            raise CallError(f"{self._label}: its process died") from None
        if error:
            raise CallError(f"{self._label}: {error}")
        return result

    def close(self) -> None:
        # Suspended, so that it starts no worker after they have been listed.
        self._process.suspend()
        descendants = self._process.children(recursive=True)
        self._process.kill()
        self._process.wait()
        self._connection.close()
        # multiprocessing's resource tracker ignores SIGTERM, and so lives to free shared memory.
        for process in descendants:
            with suppress(psutil.NoSuchProcess):
                process.terminate()
        deadline = time.monotonic() + EXIT_DEADLINE
        for process in descendants:
            with suppress(psutil.NoSuchProcess):
                while process.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
                    time.sleep(0.005)
                process.kill()
        # torch unlinks a segment only once it is allocated, so a kill can fall in between.
        for process in (self._process, *descendants):
            for segment in Path("/dev/shm").glob(f"torch_{process.pid}_*"):
                segment.unlink(missing_ok=True)


def _serve(connection: Connection, answer: Callable[..., Any], quiet: bool) -> None:
    while True:
        arguments = connection.recv()
        try:
            connection.send((answer(*arguments), None))
        except Exception as error:
            if not quiet:
                traceback.print_exc()
            summary = str(error).partition("\n")[0]
            connection.send((None, f"{type(error).__name__}: {summary}"))
