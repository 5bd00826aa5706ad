"""Loads in the training process."""

from __future__ import annotations

import functools
import os
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from stoker.audit import generators, provisions
from stoker.audit.scene import Scene
from stoker.fetching import progress, random_state, tensor_dataset
from stoker.fetching.fetcher import Setting
from stoker.fetching.job import EndOfStream, Order
from stoker.fetching.map_style import MapFetcher
from stoker.fetching.progress import PHASE, TASK, Phase
from stoker.fetching.stream import StreamFetcher
from stoker.iteration import mistakes
from stoker.iteration.ledger import ErrorLedger
from stoker.iteration.orders import Orders
from stoker.iteration.record import Record
from stoker.iteration.settings import Settings
from stoker.iteration.watchdog import LoadingWatchdog
from stoker.resume.bookmark import Bookmark, Page, pages_of
from stoker.resume.state import State
from stoker.system import memory


class LocalFeed:
    processes = ()

    def __init__(
        self, settings: Settings, record: Record, reason: str, state: State | None
    ) -> None:
        job = settings.job
        self._settings, self._record = settings, record
        self._state = state
        self._cells = progress.private_cells()
        kind = StreamFetcher if job.is_stream else MapFetcher
        setting = Setting(self._cells, "in the training process", event_loops=record.event_loops)
        setting = replace(setting, first_threads=record.meter.threads)
        self._draw_keeper = None
        if job.caps_native_threads and not tensor_dataset.applies_to(job):
            build_copies = provisions.copy_builder(job)
            setting = replace(setting, prepare_thread=build_copies)
            if job.by_sample:
                build_copies()
                scene = Scene(job, loads_here=True)
                setting = replace(setting, seeder=provisions.make_seeder(scene))
                self._draw_keeper = provisions.DrawKeeper(scene)
        if job.is_stream:
            own = generators.own_generators(Scene(job, loads_here=True).nodes)
            self._recorder = random_state.Recorder(own)
            setting = replace(setting, generators=self._recorder.generators)
        if job.threads != 1:
            memory.tune_allocator()
        self._fetcher = kind(job, setting)
        self._watchdog = LoadingWatchdog(self._cells, settings, self._fetcher, record)
        self._where = None, os.getpid()
        record.started(0, "none", reason)
        if job.worker_hook is not None:
            job.worker_hook(None, self._cells)

    def start_epoch(self, orders: Orders, mark: Bookmark) -> None:
        self._orders, self._mark = orders, mark
        mark.workers, mark.pages = 0, []
        state, self._state = self._state, None
        self._ledger = ErrorLedger(self._settings.job, self._record)
        if self._settings.job.by_sample and orders.untouched:
            orders.look_ahead()
        if self._settings.job.is_stream:
            self._watchdog.watch(None)
        try:
            if isinstance(self._fetcher, StreamFetcher):
                self._open_stream(self._fetcher, state)
            else:
                self._fetcher.start_epoch()
        finally:
            self._cells[PHASE] = Phase.IDLE

    def _open_stream(self, fetcher: StreamFetcher, state: State | None) -> None:
        keeper, saved = self._record.keeper, pages_of(state, 0)
        if saved and state is not None and state.within is not None:
            self._mark.pages = saved
            fetcher.resume(saved[0].stream, self._recorder.changes())
            # Those that the stream has made anew on its way to the checkpoint.
            nodes = Scene(self._settings.job, loads_here=True).nodes
            known = set(map(id, self._recorder.generators().values()))
            generators.put_back(
                [
                    n
                    for n in nodes
                    if id(n.value) not in known and random_state.is_generator(n.value)
                ],
                state.dataset_generators,
            )
            return
        last = keeper.bookmark
        earlier = saved or (last.pages if last is not None and not last.workers else [])
        page = earlier[0].next_epoch() if earlier else Page()
        page.draws = self._recorder.changes()
        page.stream = page.stream._replace(draws=dict(page.draws))
        self._mark.pages, fetcher.may_be_spent = [page], keeper.has_loaded
        fetcher.start_epoch()

    def _page_turner(self) -> Callable[[], object] | None:
        if not isinstance(fetcher := self._fetcher, StreamFetcher):
            return None
        step = fetcher.step()
        draws = {} if step.anchor is None else self._recorder.changes()
        return functools.partial(self._mark.pages[0].advance, draws, step)

    def next(self) -> Any:
        fetcher, order = self._fetcher, self._orders.pull()
        if order is None:
            raise StopIteration
        self._cells[TASK] += 1
        self._watchdog.watch(order)
        if self._draw_keeper is not None:
            mistakes.check_seeding_thread(self._record)
            self._draw_keeper.save()
        cpu_began = None if fetcher.stopwatch.times is None else time.process_time()
        began = time.monotonic()
        try:
            batch = fetcher.fetch(order)
            self._measure(order, began, cpu_began)
            self._mark.due = order, self._page_turner()
        except EndOfStream:
            assert isinstance(fetcher, StreamFetcher)
            self._mark.pages[0].ran_out = True
            mistakes.check_stream_length(self._settings.job, fetcher.drawn, self._record)
            raise StopIteration from None
        except Exception:
            self._mark.due = order, self._page_turner()
            raise
        finally:
            self._cells[PHASE] = Phase.IDLE
            if self._draw_keeper is not None:
                self._draw_keeper.restore()
            dropped = fetcher.dropped
            fetcher.forget()
            if dropped:
                self._ledger.charge(dropped)
        stage = self._settings.stage
        return batch if stage is None else stage.hand_over(stage.prepare(batch, None))

    def _measure(self, order: Order, began: float, cpu_began: float | None) -> None:
        seconds, meter, fetcher = time.monotonic() - began, self._record.meter, self._fetcher
        meter.samples += len(fetcher.keys)
        if cpu_began is None:
            meter.worked_briefly(seconds, fetcher.stopwatch.collate_seconds)
            fetcher.stopwatch.earn(seconds)
            return
        cpu = time.process_time() - cpu_began
        timing = fetcher.lap(began, seconds)
        meter.worked(self._where, seconds, cpu, timing, self._settings.job.key_finder(order))

    def close(self) -> None:
        self._watchdog.stop()
        self._fetcher.close()
