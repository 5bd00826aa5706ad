"""Reports a stall in the training process."""

from __future__ import annotations

import math
import sys
import threading
import time
import traceback

from torch.utils.data import get_worker_info

from stoker import reports
from stoker.fetching import progress
from stoker.fetching.fetcher import Fetcher
from stoker.fetching.job import Order
from stoker.fetching.progress import Phase
from stoker.iteration.record import Record
from stoker.iteration.settings import Settings
from stoker.scheduling.stalls import StallClock, check_interval


class Watchdog:
    """Reports a stall from a thread of its own, since the loading thread cannot."""

    def __init__(
        self, cells: memoryview, settings: Settings, fetcher: Fetcher, record: Record
    ) -> None:
        self._cells, self._record = cells, record
        self._fetcher = fetcher
        self._patience = settings.limits.stall_warning
        self._is_stream = settings.job.is_stream
        self._order: Order | None = None
        self._loading_thread = 0
        self._thread: threading.Thread | None = None
        self._stopping = threading.Event()
        # Inside a worker the pool reports, and a thread that ticks would hide a deadlock from it.
        self._wanted = math.isfinite(self._patience) and get_worker_info() is None

    def watch(self, order: Order | None) -> None:
        self._order, self._loading_thread = order, threading.get_ident()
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
            activity = progress.activity(self._cells)
            busy = activity.phase not in (Phase.IDLE, Phase.LAUNCHING)
            stalled = clock.observe(activity if busy else None, time.monotonic())
            if clock.report_due(stalled):
                where = reports.whereabouts(activity, self._order, is_stream=self._is_stream)
                headline = f"The DataLoader has made no progress for {stalled:.1f} s {where}."
                closing = "It is loading without workers."
                self._record.warn("stall", reports.stuck(headline, self._stack(activity), closing))

    def _stack(self, activity: progress.Activity) -> list[reports.Frame]:
        top = sys._current_frames().get(activity.thread or self._loading_thread)
        running = [frame for frame, _ in traceback.walk_stack(top)][::-1] if top else []
        frames = self._fetcher.suspended_frames(activity.position) or running
        return [reports.Frame(f.f_code.co_filename, f.f_lineno, f.f_code.co_name) for f in frames]
