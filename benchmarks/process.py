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

DEADLINE = 300.0
EXIT_DEADLINE = 2.0
WATCH_INTERVAL = 0.02


class CallError(Exception):
    """The process raised, died or ran out of time."""


class Process:
    """A fork that runs `answer` at each `call`, and idles in between.

    It is no `multiprocessing.Process`, so that loaders take it for a main process.
    """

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
        self.pid = pid

    def __enter__(self) -> "Process":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def call(
        self,
        *arguments: Any,
        deadline: float = DEADLINE,
        meanwhile: Callable[[], object] | None = None,
    ) -> Any:
        """`meanwhile` is called every WATCH_INTERVAL, until the answer is there."""
        end = time.monotonic() + deadline
        try:
            self._connection.send(arguments)
            while not self._connection.poll(WATCH_INTERVAL if meanwhile else deadline):
                if meanwhile is None or time.monotonic() > end:
                    raise CallError(f"{self._label}: no result in {deadline:g} s")
                meanwhile()
            result, error = self._connection.recv()
        except (EOFError, OSError):
            raise CallError(f"{self._label} died") from None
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


def isolated(
    function: Callable[[], Any], label: str = "its process", deadline: float = DEADLINE
) -> Any:
    """Call it in a fork, so that its threads, connections and imports pass to no other."""
    with Process(label, function) as process:
        return process.call(deadline=deadline)


def _serve(connection: Connection, answer: Callable[..., Any], quiet: bool) -> None:
    while True:
        arguments = connection.recv()
        try:
            connection.send((answer(*arguments), None))
        except Exception as error:
            if not quiet and not isinstance(error, CallError | ImportError):
                traceback.print_exc()
            summary = str(error).partition("\n")[0]
            connection.send((None, f"{type(error).__name__}: {summary}"))
