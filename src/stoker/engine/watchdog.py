"""Reports a stall in the training process, from a thread, since the stalled one cannot."""

from __future__ import annotations

import math
import os
import sys
import threading
import time
import traceback
import weakref
from collections import deque
from collections.abc import Callable, Hashable
from types import FrameType
from typing import TYPE_CHECKING, Protocol, TypeVar

from torch.utils.data import get_worker_info

from stoker.fetch import reports, worker_status
from stoker.fetch.fetcher import Fetcher
from stoker.fetch.worker_status import Phase
from stoker.scheduling.request import BatchRequest
from stoker.scheduling.stalls import StallClock, check_interval

if TYPE_CHECKING:
    from stoker.engine.loader_state import Warnings

_T = TypeVar("_T")
# Starting the thread costs 0.1 ms, so it waits this many seconds for the next of many tiny epochs.
_LINGER = 0.2
_MANY_EPOCHS = 16  # within that time


class Watchdog:
    """One iterator's watch on the user's code in the training process: samplers, and loading."""

    def __init__(self, stall_warning: float, warnings: Warnings, *, is_iterable: bool) -> None:
        self.stall_warning = stall_warning
        self._warnings = warnings
        self._is_iterable = is_iterable
        self._clock: StallClock | None = None
        self._sampler_call: object | None = None
        self._is_watching = False
        self._thread = 0
        self.loading: tuple[memoryview, Fetcher] | None = None  # its status, and its fetcher
        self.request: BatchRequest | None = None

    def watch(self, request: BatchRequest | None = None) -> None:
        """The calling thread is about to load."""
        self.request = request
        self._thread = threading.get_ident()
        if not self._is_watching:
            self._is_watching = True
            if math.isfinite(self.stall_warning):
                watch(self)

    def call_sampler(self, function: Callable[[], _T]) -> _T:
        self._sampler_call = object()
        try:
            self.watch(self.request)
            return function()
        finally:
            self._sampler_call = None

    def stop(self) -> None:
        if self._is_watching:
            self._is_watching = False
            _timer.remove(self)

    def look(self) -> None:
        """Called on the timer's thread."""
        doing: Hashable | None = self._sampler_call
        loading = self.loading
        if doing is None and loading is not None:
            activity = worker_status.activity(loading[0])
            doing = None if activity.phase in (Phase.IDLE, Phase.LAUNCHING) else activity
        clock = self._clock = self._clock or StallClock(self.stall_warning)
        if clock.report_due(stalled := clock.observe(doing, time.monotonic())):
            if loading is None or self._sampler_call is not None:
                self._warnings.warn("stall", self._sampler_report(stalled))
            else:
                self._warnings.warn("stall", self._loading_report(stalled, *loading))

    def _loading_report(self, stalled: float, status: memoryview, fetcher: Fetcher) -> str:
        activity = worker_status.activity(status)
        where = reports.whereabouts(activity, self.request, is_iterable=self._is_iterable)
        suspended = fetcher.suspended_frames(activity.position)
        return loading_report(
            stalled, where, suspended or frames_of(activity.thread or self._thread)
        )

    def _sampler_report(self, stalled: float) -> str:
        stack = reports.show_stack(_stack(frames_of(self._thread)))
        return (
            f"{_headline(stalled)} in its sampler.\n{stack}\n"
            "Likely cause and fix: The last line above is "
            "slow, or waits for something, such as a result of the loop's or another rank. The "
            "sampler runs in the training process, several batches ahead of the loop if there are "
            "workers, and timeout does not apply to it."
        )


def _headline(stalled: float) -> str:
    return f"The DataLoader has made no progress for {stalled:.1f} s"


def loading_report(stalled: float, where: str, frames: list[FrameType]) -> str:
    closing = "It is loading without workers."
    return reports.stuck(f"{_headline(stalled)} {where}.", _stack(frames), closing)


class Watched(Protocol):
    """What the timer's thread looks at."""

    stall_warning: float

    def look(self) -> None: ...


class _Timer:
    """The one thread that serves every watchdog. It pauses for a fork, which is safer without."""

    def __init__(self) -> None:
        self._reset()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(
                before=self.pause, after_in_parent=self._start, after_in_child=self._reset
            )

    def _reset(self) -> None:
        self.watchdogs: dict[int, weakref.ref[Watched]] = {}
        self._lock = threading.RLock()
        self._thread: threading.Thread | None = None
        self._wake = threading.Event()
        self._removals = deque([-math.inf], maxlen=_MANY_EPOCHS)  # their times

    def add(self, watchdog: Watched) -> None:
        with self._lock:
            self.watchdogs[id(watchdog)] = weakref.ref(watchdog)
            if self._thread is None:
                self._start()
            elif watchdog.stall_warning < 1:
                self._wake.set()

    def remove(self, watchdog: Watched) -> None:
        self.watchdogs.pop(id(watchdog), None)
        now = time.monotonic()
        self._removals.append(now)
        if now - self._removals[0] > _LINGER:
            self.stop_if_idle()

    def stop_if_idle(self) -> None:
        if not self.watchdogs:
            self.pause()
            self._start()  # another thread may have added one meanwhile

    def _start(self) -> None:
        with self._lock:
            if self.watchdogs and self._thread is None:
                self._wake = threading.Event()
                self._thread = threading.Thread(
                    target=self._run, args=(self._wake,), name="stoker-watchdog", daemon=True
                )
                self._thread.start()

    def pause(self) -> None:
        with self._lock:
            thread = self._thread
            self._thread = None
            self._wake.set()
        if thread is not None and thread is not threading.current_thread():
            thread.join(1)

    def _run(self, wake: threading.Event) -> None:
        interval = 0.0
        while True:
            wake.wait(interval)
            wake.clear()
            with self._lock:
                if self._thread is not threading.current_thread():
                    return
                if not self.watchdogs and interval == _LINGER:
                    self._thread = None
                    return
            interval = self._look_at_each()

    def _look_at_each(self) -> float:
        """Returns the seconds until the next look."""
        limits = []
        for key, reference in list(self.watchdogs.items()):
            if (watchdog := reference()) is None:
                if self.watchdogs.get(key) is reference:
                    self.watchdogs.pop(key, None)
                continue
            limits.append(watchdog.stall_warning)
            try:
                watchdog.look()
            except Exception as error:  # a warning that a filter raises must not end all watching
                details = type(error), error, error.__traceback__, threading.current_thread()
                threading.excepthook(threading.ExceptHookArgs(details))
        return check_interval(*limits) if limits else _LINGER


_timer = _Timer()


def watch(watched: Watched) -> None:
    # In a worker the pool reports, and a thread that ticks would hide a deadlock from it.
    if get_worker_info() is None:
        _timer.add(watched)


def forget(watched: Watched) -> None:
    _timer.watchdogs.pop(id(watched), None)


def stop_idle_thread() -> None:
    _timer.stop_if_idle()


def frames_of(thread: int) -> list[FrameType]:
    top = sys._current_frames().get(thread)
    return [frame for frame, _ in traceback.walk_stack(top)][::-1] if top else []


def _stack(frames: list[FrameType]) -> list[reports.Frame]:
    return [reports.Frame(f.f_code.co_filename, f.f_lineno, f.f_code.co_name) for f in frames]
