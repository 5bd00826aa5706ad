"""The standard library's thread pools and HTTP connections, which can start afresh in a worker."""

from __future__ import annotations

import functools
import queue
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from stoker.safety.analysis import DatasetAnalysis, Finding, Repair

_WHAT = "Each worker starts threads of its own for the pool {}."


def check(analysis: DatasetAnalysis) -> Iterator[Finding]:
    for node in analysis.of_type(ThreadPoolExecutor):
        yield Repair(functools.partial(_forget_threads, node.value), _WHAT.format(node.path))
    if (pools := sys.modules.get("multiprocessing.pool")) is not None:
        for node in analysis.of_type(pools.ThreadPool):
            if node.value._state == pools.RUN:
                start = functools.partial(_start_again, pools.ThreadPool, node.value)
                yield Repair(start, _WHAT.format(node.path))
    # Unlike most clients, this one neither tests a kept connection nor recovers from a broken one.
    if (client := sys.modules.get("http.client")) is not None:
        for node in analysis.of_type(client.HTTPConnection):
            if vars(node.value).get("sock") is not None:
                what = f"Each worker opens a connection of its own in place of {node.path}."
                yield Repair(node.value.close, what)  # closing a copy sends the server nothing


def _forget_threads(executor: Any) -> None:
    """It then starts threads as work arrives. Work that was queued is the parent's to do."""
    executor._work_queue = queue.SimpleQueue()
    executor._idle_semaphore = threading.Semaphore(0)
    executor._shutdown_lock = threading.Lock()
    executor._threads = set()


def _start_again(kind: Any, pool: Any) -> None:
    kind.__init__(pool, pool._processes, pool._initializer, pool._initargs)
