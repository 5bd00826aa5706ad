"""The doctor's part in one process: a profiling thread, a memory monitor, and pending records."""

from __future__ import annotations

import _thread
import contextlib
import faulthandler
import mmap
import os
import random
import signal
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from multiprocessing import util
from typing import Any

import psutil

from stoker.doctor.agent.profiler import LoaderProfiler, others_cpu
from stoker.doctor.folder import CALL_SLOTS, CALLS, DUMP_SIGNAL, STACK, Folder
from stoker.doctor.records import ContainerSize, Frame, ResourceSample, Stack
from stoker.inspect import graph
from stoker.system import lifeline, procfs
from stoker.system.throttle import Throttle, cost_clock

_TICK = 0.003, 0.011  # at random, so as not to fall in step with the work
_FLUSH_EVERY = 0.08
# A thread gets the GIL when the holder lets go, or after this. Python's 5 ms would put nearly
# every sample on the lines that let go of it.
_SWITCH_INTERVAL = 2e-4
_SHARE_OF_TIME = 0.02  # for the readings that cost milliseconds
_MIN_GROWTH_TO_WALK = 12 << 20
_WALKS_FOR_A_TREND = 3  # made whatever they cost, or a short profile would get only one
_BUSY_THREAD = 0.1  # of its time, on a core or waiting for one
_THREADS_EVERY = 0.5
_MAX_CONTAINERS = 32
_MAX_SLOTS_COUNTED = 50_000  # reading a longer list would copy many of a worker's pages

_agents: dict[int, ProcessAgent] = {}


def agent_here(folder: Folder) -> ProcessAgent:
    """A fork gets one of its own, and leaves its parent's alone."""
    if os.getpid() not in _agents:
        _agents.clear()
        _agents[os.getpid()] = ProcessAgent(folder)
    return _agents[os.getpid()]


class ProcessAgent:
    """The doctor's agent in one process: it runs the profiling thread, and writes the records."""

    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        self.pid = os.getpid()
        self.profilers: set[LoaderProfiler] = set()
        self.datasets: dict[str, Any] = {}  # those that this process is loading from
        self.must_stop = False
        self._pending: deque[Any] = deque()
        self.add = self._pending.append
        self._writing = threading.RLock()
        self._stacks: dict[tuple[Frame, ...], int] = {}
        self._sampling: bool | None = None  # None until it starts, which it does only once
        self._calls: memoryview[float] | None = None
        self._switch_interval = sys.getswitchinterval()
        # The handler comes before the file's name: the doctor signals whoever has such a file.
        unnamed = folder.file(self.pid, "new")
        descriptor = os.open(unnamed, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        if DUMP_SIGNAL is not None:
            faulthandler.register(DUMP_SIGNAL, descriptor)
            if not faulthandler.is_enabled():
                faulthandler.enable(descriptor)
        else:
            os.close(descriptor)
        unnamed.replace(folder.file(self.pid, STACK))

    @property
    def calls(self) -> memoryview[float]:
        """Shared with the doctor, which sees a call that never returns even if the GIL is held."""
        if self._calls is None:
            with self.folder.file(self.pid, CALLS).open("w+b") as file:
                file.truncate(16 * CALL_SLOTS)
                self._calls = memoryview(mmap.mmap(file.fileno(), 0)).cast("d")
        return self._calls

    def number_stack(self, frames: list[Frame]) -> int:
        key = tuple(frames)
        if key not in self._stacks:
            self._stacks[key] = len(self._stacks)
            self.add(Stack(self.pid, self._stacks[key], frames))
        return self._stacks[key]

    def flush(self) -> None:
        with self._writing:
            if batch := [self._pending.popleft() for _ in range(len(self._pending))]:
                self.folder.append(self.pid, batch)

    def start(self, monitor: MemoryMonitor) -> None:
        if self._sampling is None:
            self._sampling = True
            sys.setswitchinterval(min(_SWITCH_INTERVAL, self._switch_interval))
            util.Finalize(None, self.halt, exitpriority=0)
            # Not a threading.Thread, which the script and the audit would take for the dataset's.
            _thread.start_new_thread(self._run, (monitor,))

    def halt(self) -> None:
        self._sampling = False
        sys.setswitchinterval(self._switch_interval)
        self.flush()

    def _run(self, monitor: MemoryMonitor) -> None:
        procfs.become_bystander()
        if hasattr(signal, "pthread_sigmask"):
            signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        pause = random.Random().uniform  # the global RNG is the script's
        last_tick = time.monotonic()
        cpu_before = others_cpu()
        flush_due = 0.0
        while self._sampling:
            time.sleep(pause(*_TICK))
            # The script's objects are endlessly odd, and a lost tick is no harm.
            with contextlib.suppress(Exception):
                now = time.monotonic()
                cpu = others_cpu()
                seconds = now - last_tick
                used = cpu - cpu_before
                last_tick = now
                cpu_before = cpu
                self._tick(now, seconds, used)
            if last_tick >= flush_due:
                flush_due = last_tick + _FLUSH_EVERY
                with contextlib.suppress(Exception):
                    self._pending.extend(list(monitor.check(last_tick, self.datasets.copy)))
                self.flush()
                self._check_doctor()

    def _tick(self, now: float, seconds: float, cpu: float) -> None:
        for profiler in list(self.profilers):
            if profiler.active:
                threads = sys._current_frames()
                del threads[threading.get_ident()]  # it would hold itself, and the others' frames
                self._pending.extend(profiler.tick(threads, now, seconds, cpu))

    def _check_doctor(self) -> None:
        self.must_stop = os.path.exists(self.folder.stop)
        if self._calls is not None and not psutil.pid_exists(self.folder.doctor):
            lifeline.kill(lifeline.descendants(self.pid))
            os._exit(1)


class MemoryMonitor:
    """The reader of a process's memory and threads, and of its dataset's containers' sizes."""

    def __init__(self, loader: str, pid: int, worker: int | None) -> None:
        self._who = loader, pid, worker
        self._private = 0
        self._busy_threads = 0
        self._walks = 0
        self._private_throttle = Throttle(_SHARE_OF_TIME)
        self._walk_due = 0.0
        self._threads_at = 0.0
        self._size_at_walk: int | None = None
        self._started = time.monotonic()
        self._routine_walk_due = 0.0
        self._thread_cpu: dict[int, float] = {}

    def check(self, now: float, datasets: Callable[[], dict[str, Any]]) -> Iterator[Any]:
        allocated = procfs.allocated_bytes() or psutil.Process().memory_info().rss
        if self._who[2] is None:
            self._private = allocated
        elif self._private_throttle.is_due:
            began = cost_clock()
            self._private = procfs.unshared_bytes() or 0
            self._private_throttle.spent(cost_clock() - began)
        if now - self._threads_at >= _THREADS_EVERY:
            self._count_threads(now)
        yield ResourceSample(*self._who, now, allocated, self._private, self._busy_threads)
        size = self._private or allocated
        if self._size_at_walk is None:
            self._size_at_walk = size
        has_grown = size - self._size_at_walk >= _MIN_GROWTH_TO_WALK and now >= self._walk_due
        # A worker's cache may be small. It is looked for each time that the worker's age doubles.
        is_routine = self._who[2] is not None and now >= self._routine_walk_due
        if has_grown or is_routine:
            began = cost_clock()
            for loader, dataset in datasets().items():
                yield from self._container_sizes(loader, dataset, now)
            pause = (cost_clock() - began) / _SHARE_OF_TIME
            self._routine_walk_due = now + max(now - self._started, pause / 4)
            if has_grown:
                self._size_at_walk = size
                self._walks += 1
                self._walk_due = now + pause * (self._walks >= _WALKS_FOR_A_TREND)

    def _count_threads(self, now: float) -> None:
        threads = set(procfs.own_threads()) - {threading.get_native_id()}
        before = self._thread_cpu
        least = _BUSY_THREAD * (now - self._threads_at)
        self._thread_cpu = {thread: sum(procfs.ThreadTimes(thread)()) for thread in threads}
        used = (cpu - before.get(thread, 0.0) for thread, cpu in self._thread_cpu.items())
        self._busy_threads = sum(cpu >= least for cpu in used)
        self._threads_at = now

    def _container_sizes(self, loader: str, dataset: Any, now: float) -> Iterator[ContainerSize]:
        nodes = graph.walk({"dataset": dataset}, with_copies=True)
        sizes = [(graph.size(n.value), n) for n in nodes if graph.is_a(n.value, graph.CONTAINERS)]
        for length, node in sorted(sizes, key=lambda entry: -entry[0])[:_MAX_CONTAINERS]:
            kind = "dict" if graph.is_a(node.value, dict) else type(node.value).__name__
            slots = node.value if type(node.value) is list and length < _MAX_SLOTS_COUNTED else ()
            empty = sum(item is None for item in slots)
            yield ContainerSize(loader, self._who[1], now, node.path, kind, length, empty)
