"""Loads the samples of one batch at once: on threads, or as tasks of an event loop."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import os
import queue
import threading
import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

from stoker import sample_rng
from stoker.fetch.seeding import SampleRng
from stoker.fetch.spec import FetchSpec
from stoker.fetch.worker_status import FIRST_SLOT, MILLICORES, SLOTS
from stoker.scheduling.thread_autotuner import ThreadAutotuner
from stoker.system.threads import stop_preempting

Identify = Callable[[int], tuple[int, ...]]  # from a position to the seed of stoker.rng()


class ThreadSlot:
    """The fields of the worker's status that show which position one thread or task is loading."""

    def __init__(self, status: memoryview, number: int) -> None:
        self._status = status
        self._cell = FIRST_SLOT + 2 * number
        status[self._cell + 1] = threading.get_ident()

    @property
    def position(self) -> int:
        return self._status[self._cell] - 1

    @position.setter
    def position(self, position: int) -> None:
        self._status[self._cell] = position + 1


class _Run:
    """A range of positions, taken in order so that the first to fail is a plain loop's first."""

    def __init__(self, positions: range, identify: Identify) -> None:
        self._positions = deque(positions)
        self._identify = identify
        self.errors: dict[int, BaseException] = {}

    def share_of(self, slot: ThreadSlot) -> Iterator[int]:
        sample_rng.source.set(SampleRng(lambda: self._identify(max(0, slot.position))))
        while not self.errors:
            try:
                position = self._positions.popleft()
            except IndexError:
                break
            yield position
        slot.position = -1


class SampleExecutor:
    """What loads several samples of a batch at once. It tunes how many under threads="auto"."""

    def __init__(self, status: memoryview, spec: FetchSpec, first: int) -> None:
        self._status = status
        self._autotuner = ThreadAutotuner(first, spec.cores) if spec.threads == "auto" else None
        self._fixed = 1 if spec.threads == "auto" else spec.threads

    @property
    def count(self) -> int:
        return self._fixed if self._autotuner is None else self._autotuner.threads

    def run(
        self, positions: range, load: Callable[[int, ThreadSlot], Any], identify: Identify
    ) -> None:
        """While the count is being tuned, a long batch goes in several runs."""
        room = len(positions)
        autotuner = self._autotuner
        if autotuner is not None and self._status[MILLICORES]:
            autotuner.allow(self._status[MILLICORES] / 1000)
        while positions:
            left = len(positions)
            size, count = (
                (left, min(self._fixed, left)) if autotuner is None else autotuner.plan(left)
            )
            run = _Run(positions[:size], identify)
            positions = positions[size:]
            self._open(count)
            began = time.perf_counter()
            cpu_began = time.process_time()
            self._status[SLOTS] = count
            try:
                self._drive(run, count, load)
            except BaseException as error:  # Ctrl-C: the threads take nothing further
                run.errors[-1] = error
            self._status[SLOTS] = 0
            if run.errors:
                try:
                    raise run.errors[min(run.errors)]
                finally:
                    run.errors = {
                        -1: RuntimeError()
                    }  # still stops the threads, but holds no frames
            if autotuner is not None:
                autotuner.ran(
                    size, time.perf_counter() - began, time.process_time() - cpu_began, room
                )

    def _open(self, count: int) -> None:
        raise NotImplementedError

    def _drive(self, run: _Run, count: int, load: Callable[[int, ThreadSlot], Any]) -> None:
        raise NotImplementedError

    def close(self) -> None:
        raise NotImplementedError


class ThreadExecutor(SampleExecutor):
    """The executor with threads. They persist, so what each has opened stays in use."""

    def __init__(
        self, status: memoryview, spec: FetchSpec, first: int, prepare: Callable[[], object]
    ) -> None:
        super().__init__(status, spec, first)
        self._prepare = prepare
        self._inboxes: list[queue.SimpleQueue[Callable[[ThreadSlot], None] | None]] = []
        self._threads: list[threading.Thread] = []
        self._busy = False

    def _open(self, count: int) -> None:
        first = len(self._threads)
        for number in range(first, count):
            inbox: queue.SimpleQueue[Callable[[ThreadSlot], None] | None] = queue.SimpleQueue()
            thread = threading.Thread(
                target=self._serve,
                args=(number, inbox),
                name=f"stoker-loading-{number}",
                daemon=True,
            )
            thread.start()
            self._inboxes.append(inbox)
            self._threads.append(thread)
        self._on_each(range(first, count), lambda _: self._try_to_prepare())

    def _try_to_prepare(self) -> None:
        with contextlib.suppress(Exception):  # the first sample meets it again, and reports it
            self._prepare()

    def _serve(
        self, number: int, inbox: queue.SimpleQueue[Callable[[ThreadSlot], None] | None]
    ) -> None:
        stop_preempting()
        slot = ThreadSlot(self._status, number)
        while (work := inbox.get()) is not None:
            work(slot)
            del work

    def _on_each(self, slots: range, work: Callable[[ThreadSlot], object]) -> None:
        finished: queue.SimpleQueue[None] = queue.SimpleQueue()

        def work_and_report(slot: ThreadSlot) -> None:
            try:
                work(slot)
            finally:
                finished.put(None)

        self._busy = True
        for number in slots:
            self._inboxes[number].put(work_and_report)
        for _ in slots:
            finished.get()
        self._busy = False

    def _drive(self, run: _Run, count: int, load: Callable[[int, ThreadSlot], Any]) -> None:
        def work(slot: ThreadSlot) -> None:
            for position in run.share_of(slot):
                try:
                    load(position, slot)
                except BaseException as error:
                    run.errors[position] = error

        self._on_each(range(count), work)

    def close(self) -> None:
        threads = self._threads
        self._threads = []
        while self._inboxes:
            self._inboxes.pop().put(None)
        for thread in () if self._busy else threads:  # a busy one may be stuck
            if thread is not threading.current_thread():
                thread.join()


class EventLoops:
    """The event loops that are kept between epochs, as a dataset's sessions are bound to one."""

    def __init__(self) -> None:
        self._idle: list[asyncio.AbstractEventLoop] = []
        self._owner = os.getpid()

    def borrow(self) -> asyncio.AbstractEventLoop:
        # A loop holds on to the context that it was made in, and this one holds the fetcher.
        return self._idle.pop() if self._idle else contextvars.Context().run(asyncio.new_event_loop)

    def give_back(self, loop: asyncio.AbstractEventLoop) -> None:
        self._idle.append(loop)

    def close(self) -> None:
        while self._idle and os.getpid() == self._owner:  # a fork shares their epoll instances
            self._idle.pop().close()

    __del__ = close


class AsyncExecutor(SampleExecutor):
    """The executor with an event loop, on a thread of its own as a notebook's already runs one."""

    def __init__(self, status: memoryview, spec: FetchSpec, first: int, loops: EventLoops) -> None:
        super().__init__(status, spec, first)
        self._loops = loops
        self._thread: threading.Thread | None = None
        self._tasks: list[tuple[ThreadSlot, asyncio.Task[None]]] = []

    def _open(self, count: int) -> None:
        if self._thread is None:
            self._loop = self._loops.borrow()
            self._thread = threading.Thread(
                target=self._serve, args=(self._loop,), name="stoker-event-loop", daemon=True
            )
            self._thread.start()

    def _serve(self, loop: asyncio.AbstractEventLoop) -> None:
        asyncio.set_event_loop(loop)
        loop.run_forever()
        unfinished = [task for _, task in self._tasks]
        for task in unfinished:
            task.cancel()
        loop.run_until_complete(asyncio.gather(*unfinished, return_exceptions=True))
        self._loops.give_back(loop)

    def _drive(
        self, run: _Run, count: int, load: Callable[[int, ThreadSlot], Awaitable[None]]
    ) -> None:
        async def work(slot: ThreadSlot) -> None:
            for position in run.share_of(slot):
                try:
                    await load(position, slot)
                except BaseException as error:
                    run.errors[position] = error

        async def work_all() -> None:
            slots = [ThreadSlot(self._status, number) for number in range(count)]
            self._tasks = [(slot, asyncio.create_task(work(slot))) for slot in slots]
            await asyncio.gather(*(task for _, task in self._tasks))
            self._tasks = []

        asyncio.run_coroutine_threadsafe(work_all(), self._loop).result()

    def suspended_frames(self, position: int) -> list[Any]:
        """Where a sample awaits, outermost first. No thread's stack shows that."""
        task = next((task for slot, task in self._tasks if slot.position == position), None)
        frames = []
        step = None if task is None else task.get_coro()
        while (frame := getattr(step, "cr_frame", None)) is not None:
            if getattr(step, "cr_running", False):
                return []
            frames.append(frame)
            step = getattr(step, "cr_await", None)
        return frames

    def close(self) -> None:
        thread = self._thread
        self._thread = None
        if thread is not None:
            self._loop.call_soon_threadsafe(self._loop.stop)
            if thread is not threading.current_thread():
                thread.join(0.5)  # a sample may be blocking the loop
