"""Loads in the training process."""

from __future__ import annotations

import math
import sys
import threading
import time
import traceback
from dataclasses import replace
from typing import Any

from torch.utils.data import get_worker_info

from stoker import reports
from stoker.audit import provisions
from stoker.audit.scene import Scene
from stoker.errors import warn
from stoker.fetching import progress, random_state, tensor_dataset
from stoker.fetching.fetcher import Fetcher, Setting
from stoker.fetching.job import EndOfStream, Order
from stoker.fetching.map_style import MapFetcher
from stoker.fetching.progress import PHASE, TASK, Phase
from stoker.fetching.stream import StreamFetcher
from stoker.iteration import mistakes
from stoker.iteration.orders import Orders
from stoker.iteration.record import ErrorLedger, Record
from stoker.iteration.settings import Settings
from stoker.scheduling.stalls import StallClock, check_interval


class LocalFeed:
    processes = ()

    def __init__(self, settings: Settings, record: Record) -> None:
        job = settings.job
        self._settings, self._record = settings, record
        self._cells = progress.private_cells()
        kind = StreamFetcher if job.is_stream else MapFetcher
        setting = Setting(self._cells, "in the training process")
        self._recorder = None
        if (job.by_sample or job.threads != 1) and not tensor_dataset.applies_to(job):
            build_copies = provisions.copy_builder(job)
            setting = replace(setting, prepare_thread=build_copies)
            if job.by_sample:
                build_copies()
                scene = Scene(job, loads_here=True)
                setting = replace(setting, seeder=provisions.make_seeder(scene))
                self._recorder = random_state.Recorder(provisions.own_generators(scene.nodes))
        self._fetcher = kind(job, setting)
        self._watchdog = _Watchdog(self._cells, settings, self._fetcher)
        record.workers, record.start_method = 0, "none"

    def start_epoch(self, orders: Orders) -> None:
        self._orders = orders
        self._ledger = ErrorLedger(self._settings.job, self._record)
        if self._settings.job.by_sample and orders.untouched:
            orders.look_ahead()
        if self._settings.job.is_stream:
            self._watchdog.watch(None)
        try:
            self._fetcher.start_epoch()
        finally:
            self._cells[PHASE] = Phase.IDLE

    def next(self) -> Any:
        fetcher, order = self._fetcher, self._orders.pull()
        if order is None:
            raise StopIteration
        self._cells[TASK] += 1
        self._watchdog.watch(order)
        if self._recorder is not None:
            self._recorder.changes()
        try:
            batch = fetcher.fetch(order)
        except EndOfStream:
            assert isinstance(fetcher, StreamFetcher)
            mistakes.check_stream_length(self._settings.job, fetcher.drawn, self._record)
            raise StopIteration from None
        finally:
            self._cells[PHASE] = Phase.IDLE
            if self._recorder is not None:
                self._recorder.rewind()
            dropped = fetcher.dropped
            fetcher.forget()
            if dropped:
                self._ledger.charge(dropped)
        stage = self._settings.stage
        return batch if stage is None else stage.hand_over(stage.prepare(batch, None))

    def close(self) -> None:
        self._watchdog.stop()
        self._fetcher.close()


class _Watchdog:
    """Reports a stall from a thread of its own, since the loading thread cannot."""

    def __init__(self, cells: memoryview, settings: Settings, fetcher: Fetcher) -> None:
        self._cells = cells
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
                warn(
                    reports.stuck(headline, self._stack(activity), "It is loading without workers.")
                )

    def _stack(self, activity: progress.Activity) -> list[reports.Frame]:
        top = sys._current_frames().get(activity.thread or self._loading_thread)
        running = [frame for frame, _ in traceback.walk_stack(top)][::-1] if top else []
        frames = self._fetcher.suspended_frames(activity.position) or running
        return [reports.Frame(f.f_code.co_filename, f.f_lineno, f.f_code.co_name) for f in frames]
