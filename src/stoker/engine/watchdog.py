"""Reports a stall in the training process, from a thread, since the stalled one cannot."""

from __future__ import annotations

import math
import sys
import threading
import time
import traceback
from collections.abc import Callable, Hashable
from types import FrameType
from typing import Any, TypeVar

from torch.utils.data import get_worker_info

from stoker.engine.config import Settings
from stoker.engine.loader_state import Record
from stoker.fetch import reports, worker_status
from stoker.fetch.fetcher import Fetcher
from stoker.fetch.spec import BatchRequest
from stoker.fetch.worker_status import Phase
from stoker.scheduling.stalls import StallClock, check_interval

_T = TypeVar("_T")


class _Watchdog:
    def __init__(self, settings: Settings, record: Record) -> None:
        self._record, self._patience = record, settings.limits.stall_warning
        self._watched_thread = 0
        self._thread: threading.Thread | None = None
        self._stopping = threading.Event()
        # Inside a worker the pool reports, and a thread that ticks would hide a deadlock from it.
        self._wanted = math.isfinite(self._patience) and get_worker_info() is None

    def _doing(self) -> Hashable | None:
        """Changes with any progress. None while there is nothing to wait for."""
        raise NotImplementedError

    def _report(self, headline: str) -> str:
        raise NotImplementedError

    def _watch_this_thread(self) -> None:
        self._watched_thread = threading.get_ident()
        if self._thread is None and self._wanted:
            self._stopping = threading.Event()
            self._thread = threading.Thread(
                target=self._run, args=(self._stopping,), name="stoker-watchdog", daemon=True
            )
            self._thread.start()

    def stop(self) -> None:
        thread, self._thread = self._thread, None
        self._stopping.set()
        if thread is not None and thread is not threading.current_thread():
            thread.join()

    def _run(self, stopping: threading.Event) -> None:
        clock = StallClock(self._patience)
        while not stopping.wait(check_interval(self._patience)):
            stalled = clock.observe(self._doing(), time.monotonic())
            if clock.report_due(stalled):
                headline = f"The DataLoader has made no progress for {stalled:.1f} s"
                self._record.warn("stall", self._report(headline))


class LoadingWatchdog(_Watchdog):
    def __init__(
        self, status: memoryview, settings: Settings, fetcher: Fetcher, record: Record
    ) -> None:
        super().__init__(settings, record)
        self._status, self._fetcher, self._is_iterable = status, fetcher, settings.spec.is_iterable
        self._order: BatchRequest | None = None

    def watch(self, order: BatchRequest | None) -> None:
        self._order = order
        self._watch_this_thread()

    def _doing(self) -> Hashable | None:
        activity = worker_status.activity(self._status)
        return None if activity.phase in (Phase.IDLE, Phase.LAUNCHING) else activity

    def _report(self, headline: str) -> str:
        activity = worker_status.activity(self._status)
        where = reports.whereabouts(activity, self._order, is_iterable=self._is_iterable)
        suspended = self._fetcher.suspended_frames(activity.position)
        stack = _stack(suspended or _frames_of(activity.thread or self._watched_thread))
        return reports.stuck(f"{headline} {where}.", stack, "It is loading without workers.")


class SamplerWatchdog(_Watchdog):
    """Only for a sampler of the user's: those of torch and stoker wait for nothing."""

    def __init__(self, settings: Settings, record: Record) -> None:
        super().__init__(settings, record)
        self._wanted &= not settings.sampling.is_known
        self._call: object | None = None

    def call(self, function: Callable[..., _T], *args: Any, **kwargs: Any) -> _T:
        if not self._wanted:
            return function(*args, **kwargs)
        self._call = object()
        try:
            self._watch_this_thread()
            return function(*args, **kwargs)
        finally:
            self._call = None

    def _doing(self) -> Hashable | None:
        return self._call

    def _report(self, headline: str) -> str:
        stack = reports.show_stack(_stack(_frames_of(self._watched_thread)))
        return (
            f"{headline} in its sampler.\n{stack}\nLikely cause and fix: The last line above is "
            "slow, or waits for something, such as a result of the loop's or another rank. The "
            "sampler runs in the training process, several batches ahead of the loop if there are "
            "workers, and timeout does not apply to it."
        )


def _frames_of(thread: int) -> list[FrameType]:
    top = sys._current_frames().get(thread)
    return [frame for frame, _ in traceback.walk_stack(top)][::-1] if top else []


def _stack(frames: list[FrameType]) -> list[reports.Frame]:
    return [reports.Frame(f.f_code.co_filename, f.f_lineno, f.f_code.co_name) for f in frames]
