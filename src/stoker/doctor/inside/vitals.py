"""Follows a process's memory and threads, and what its dataset holds as the memory grows."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import psutil

from stoker.doctor.records import Holding, Vitals
from stoker.inspect import graph
from stoker.system import procfs

_SHARE_OF_TIME = 0.02  # for the readings that cost milliseconds
_GROWTH_WORTH_A_LOOK = 12 << 20
_WALKS_FOR_A_TREND = 3  # made whatever they cost, or a short watch would get only one
_BUSY_THREAD = 0.1  # of its time, on a core or waiting for one
_THREADS_EVERY = 0.5
_FEWEST_ITEMS = 4
_MOST_CONTAINERS = 12


class Nurse:
    def __init__(self, loader: str, pid: int, worker: int | None) -> None:
        self._who = loader, pid, worker
        self._private = self._busy_threads = self._walks = 0
        self._private_due = self._walk_due = self._threads_at = 0.0
        self._walked_at: int | None = None
        self._thread_cpu: dict[int, float] = {}

    def check(self, now: float, datasets: Callable[[], dict[str, Any]]) -> Iterator[Any]:
        allocated = procfs.allocated_bytes() or psutil.Process().memory_info().rss
        if self._who[2] is None:
            self._private = allocated
        elif now >= self._private_due:
            began = time.thread_time()
            self._private = procfs.unshared_bytes() or 0
            self._private_due = now + (time.thread_time() - began) / _SHARE_OF_TIME
        if now - self._threads_at >= _THREADS_EVERY:
            self._count_threads(now)
        yield Vitals(*self._who, now, allocated, self._private, self._busy_threads)
        size = self._private or allocated
        if self._walked_at is None:
            self._walked_at = size
        elif size - self._walked_at >= _GROWTH_WORTH_A_LOOK and now >= self._walk_due:
            began, self._walked_at = time.thread_time(), size
            for loader, dataset in datasets().items():
                yield from self._holdings(loader, dataset, now)
            self._walks += 1
            if self._walks >= _WALKS_FOR_A_TREND:
                self._walk_due = now + (time.thread_time() - began) / _SHARE_OF_TIME

    def _count_threads(self, now: float) -> None:
        threads = set(procfs.own_threads()) - {threading.get_native_id()}
        before, least = self._thread_cpu, _BUSY_THREAD * (now - self._threads_at)
        self._thread_cpu = {thread: sum(procfs.ThreadTimes(thread)()) for thread in threads}
        used = (cpu - before.get(thread, 0.0) for thread, cpu in self._thread_cpu.items())
        self._busy_threads, self._threads_at = sum(cpu >= least for cpu in used), now

    def _holdings(self, loader: str, dataset: Any, now: float) -> Iterator[Holding]:
        nodes = graph.walk({"dataset": dataset}, with_copies=True)
        sizes = [(graph.size(n.value), n) for n in nodes if graph.is_a(n.value, graph.CONTAINERS)]
        for length, node in sorted(sizes, key=lambda entry: -entry[0])[:_MOST_CONTAINERS]:
            if length >= _FEWEST_ITEMS:
                kind = "dict" if graph.is_a(node.value, dict) else type(node.value).__name__
                yield Holding(loader, self._who[1], now, node.path, kind, length)
