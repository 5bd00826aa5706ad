"""Loads in the training process."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from stoker.audit import provisions
from stoker.audit.scene import Scene
from stoker.fetching import progress, tensor_dataset
from stoker.fetching.fetcher import Setting
from stoker.fetching.job import EndOfStream
from stoker.fetching.map_style import MapFetcher
from stoker.fetching.progress import PHASE, TASK, Phase
from stoker.fetching.stream import StreamFetcher
from stoker.iteration import mistakes
from stoker.iteration.orders import Orders
from stoker.iteration.record import ErrorLedger, Record
from stoker.iteration.settings import Settings
from stoker.iteration.watchdog import Watchdog
from stoker.system import memory


class LocalFeed:
    processes = ()

    def __init__(self, settings: Settings, record: Record) -> None:
        job = settings.job
        self._settings, self._record = settings, record
        self._cells = progress.private_cells()
        kind = StreamFetcher if job.is_stream else MapFetcher
        setting = Setting(self._cells, "in the training process", event_loops=record.event_loops)
        self._keeper = None
        if job.caps_native_threads and not tensor_dataset.applies_to(job):
            build_copies = provisions.copy_builder(job)
            setting = replace(setting, prepare_thread=build_copies)
            if job.by_sample:
                build_copies()
                scene = Scene(job, loads_here=True)
                setting = replace(setting, seeder=provisions.make_seeder(scene))
                self._keeper = provisions.DrawKeeper(scene)
        if job.threads != 1:
            memory.tune_allocator()
        self._fetcher = kind(job, setting)
        self._watchdog = Watchdog(self._cells, settings, self._fetcher)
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
        if self._keeper is not None:
            self._keeper.save()
        try:
            batch = fetcher.fetch(order)
        except EndOfStream:
            assert isinstance(fetcher, StreamFetcher)
            mistakes.check_stream_length(self._settings.job, fetcher.drawn, self._record)
            raise StopIteration from None
        finally:
            self._cells[PHASE] = Phase.IDLE
            if self._keeper is not None:
                self._keeper.restore()
            dropped = fetcher.dropped
            fetcher.forget()
            if dropped:
                self._ledger.charge(dropped)
        stage = self._settings.stage
        return batch if stage is None else stage.hand_over(stage.prepare(batch, None))

    def close(self) -> None:
        self._watchdog.stop()
        self._fetcher.close()
