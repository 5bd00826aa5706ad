"""The sampling profiler: reads what the threads that work for a loader are doing."""

from __future__ import annotations

import itertools
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple

from stoker.doctor.agent import stacks
from stoker.doctor.records import Frame, Stage, Tick
from stoker.fetch import worker_status
from stoker.fetch.worker_status import Phase
from stoker.system import procfs

Frames = dict[int, FrameType]

_STAGES: dict[int, Stage] = {
    Phase.STARTING: "start",
    Phase.WORKER_INIT: "start",
    Phase.OPENING_STREAM: "start",
    Phase.SAMPLE: "sample",
    Phase.GETITEMS: "batch",
    Phase.COLLATE: "collate",
    Phase.PACKING: "pack",
}
_MAX_THREADS = 8  # looked at in one tick
_BUSY_SHARE = 0.85
_NAMED_AFTER = 0.2  # seconds that a sample lasts before its index is looked up
_units = itertools.count()


class _ThreadState(NamedTuple):
    """What one thread or task was doing at a tick."""

    stage: Stage
    position: int
    frames: list[Frame]
    boundary: FrameType | None

    @property
    def true_stage(self) -> Stage:
        copying = self.stage == "sample" and stacks.is_copying(self.boundary)
        return "collate" if copying else self.stage


class ThreadClock:
    """A thread's time on a core and in the queue for one, while it is inside the loader."""

    def __init__(self) -> None:
        self.thread = threading.get_ident()
        self.native = threading.get_native_id()
        self._read = procfs.ThreadTimes(self.native)
        # One value, since the profiler's thread reads it: the totals, and the reading at entry.
        self._state: tuple[float, float, tuple[float, float] | None] = 0.0, 0.0, None

    def enter(self) -> None:
        self._state = *self._state[:2], self._read()

    def leave(self) -> None:
        self._state = *self.totals(), None

    def totals(self) -> tuple[float, float]:
        cpu, queued, entry = self._state
        if entry is None:
            return cpu, queued
        now = self._read()
        return cpu + now[0] - entry[0], queued + now[1] - entry[1]


class LoaderProfiler:
    """The profiler of one loader's work in one process."""

    def __init__(
        self, loader: str, pid: int, worker: int | None, number_stack: Callable[[list[Frame]], int]
    ) -> None:
        self.loader = loader
        self.pid = pid
        self.worker = worker
        self.status: memoryview | None = None  # None in the training process, if workers load
        self.active = worker is not None
        self.starting = False  # the loop is in iter()
        self.clock = ThreadClock()
        self._number_stack = number_stack
        self._counted = 0.0, 0.0
        self._units: dict[Any, tuple[int, float]] = {}
        self._queues: dict[int, float] = {}

    def follow_this_thread(self) -> None:
        if self.clock.thread != threading.get_ident():
            self.clock = ThreadClock()
            self._counted = (0.0, 0.0)

    def tick(self, threads: Frames, now: float, seconds: float, process_cpu: float) -> list[Tick]:
        """Stacks are read first: each system call lets the other threads move on."""
        status = self.status
        clock = self.clock
        stage = None if status is None else _STAGES.get(status[worker_status.PHASE])
        task = 0 if status is None else status[worker_status.TASK]
        frames, boundary = stacks.below_loader(threads.get(clock.thread))
        position = 0 if status is None else status[worker_status.POSITION]
        is_loaders_own = False
        on_other_threads = False
        if stage is None:
            if self.worker is not None or boundary is None:  # idle, or back in its loop
                return []
            is_loaders_own = not any(frame.users for frame in frames)
            stage = "receive" if is_loaders_own or stacks.is_copying(boundary) else "loop"
        stage = "start" if self.starting else stage
        states = [_ThreadState(stage, position, frames, boundary)]
        if in_flight := [] if status is None else worker_status.in_flight(status):
            states = self._samples_in_flight(threads, in_flight, boundary)
            on_other_threads = True
        elif stacks.waits_for_pool(frames) and not is_loaders_own:
            helpers = self._helpers(threads) or [[]]
            states = [_ThreadState(stage, position, frames + each, boundary) for each in helpers]
            on_other_threads = True
        keys = [self._identify(task, state, now) for state in states]
        self._units = {name: self._units[name] for name, _ in keys}
        totals = clock.totals()
        cpu = totals[0] - self._counted[0]
        queued = totals[1] - self._counted[1]
        self._counted = totals
        if is_loaders_own:  # the rest of the loader's own time is its wait for workers
            seconds = min(seconds, cpu)
        elif cpu + queued < _BUSY_SHARE * seconds and (
            on_other_threads or procfs.waits_for_thread(clock.native)
        ):
            # Many threads that mostly wait also queue side by side, which is no sign of computing.
            most = 3 * process_cpu if in_flight else seconds
            cpu = max(cpu, process_cpu)
            queued = min(queued + self._helpers_queued(), most)
        share = 1 / len(states)
        return [
            Tick(
                self.loader,
                self.pid,
                self.worker,
                now,
                seconds,
                state.true_stage,
                self._units[name][0],
                state.position,
                self._number_stack(state.frames),
                cpu * share,
                queued * share,
                share,
                key,
            )
            for state, (name, key) in zip(states, keys, strict=True)
        ]

    def _identify(self, task: int, state: _ThreadState, now: float) -> tuple[Any, Any]:
        name = id(self.status), task, state.stage, state.position
        _, since = self._units.setdefault(name, (next(_units), now))
        if state.stage != "sample" or now - since < _NAMED_AFTER:
            return name, None
        return name, stacks.json_index(stacks.local_of_loader(state.boundary, "key"))

    def _samples_in_flight(
        self, threads: Frames, in_flight: list[tuple[int, int]], fetching: FrameType | None
    ) -> list[_ThreadState]:
        states = []
        for position, thread in in_flight[:_MAX_THREADS]:
            awaiting = stacks.suspended_frames(fetching, position)
            if awaiting:
                states.append(
                    _ThreadState("sample", position, stacks.of_suspended(awaiting), awaiting[0])
                )
            else:
                states.append(
                    _ThreadState("sample", position, *stacks.below_loader(threads.get(thread)))
                )
        return states

    def _helpers(self, threads: Frames) -> list[list[Frame]]:
        """The threads of the dataset's own that its loading thread may be waiting for."""
        others = (top for thread, top in threads.items() if thread != self.clock.thread)
        found = (stacks.below_loader(top) for top in others)
        working = (frames for frames, ours in found if ours is None and stacks.is_at_work(frames))
        return list(itertools.islice(working, _MAX_THREADS))

    def _helpers_queued(self) -> float:
        before = self._queues
        others = {threading.get_native_id(), self.clock.native}
        threads = sorted(set(procfs.own_threads()) - others)[-_MAX_THREADS:]
        self._queues = {thread: procfs.ThreadTimes(thread)()[1] for thread in threads}
        return sum(max(0.0, now - before.get(thread, now)) for thread, now in self._queues.items())


def others_cpu() -> float:
    """The process's CPU time, without the calling thread's."""
    return time.process_time() - time.thread_time()
