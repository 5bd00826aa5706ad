"""Loads in the training process."""

from __future__ import annotations

import functools
import os
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from stoker.checkpoint.bookmark import Bookmark, Page, pages_of
from stoker.checkpoint.state import State
from stoker.engine import checks
from stoker.engine.config import Settings
from stoker.engine.index_stream import Orders
from stoker.engine.ledger import ErrorLedger
from stoker.engine.loader_state import Record
from stoker.engine.watchdog import LoadingWatchdog
from stoker.fetch import rng_state, tensor_dataset, worker_status
from stoker.fetch.fetcher import FetchContext
from stoker.fetch.iterable import IterableFetcher
from stoker.fetch.map_style import MapFetcher
from stoker.fetch.spec import BatchRequest, EndOfStream
from stoker.fetch.worker_status import PHASE, TASK, Phase
from stoker.inspect import generators
from stoker.safety import provisions
from stoker.safety.analysis import DatasetAnalysis
from stoker.system import memory


class LocalFeed:
    processes = ()

    def __init__(
        self, settings: Settings, record: Record, reason: str, state: State | None
    ) -> None:
        spec = settings.spec
        self._settings, self._record = settings, record
        self._state = state
        self._status = worker_status.private_status()
        kind = IterableFetcher if spec.is_iterable else MapFetcher
        context = FetchContext(
            self._status, "in the training process", event_loops=record.event_loops
        )
        context = replace(context, first_threads=record.meter.threads)
        self._draw_keeper = None
        if spec.caps_native_threads and not tensor_dataset.applies_to(spec):
            build_copies = provisions.copy_builder(spec)
            context = replace(context, prepare_thread=build_copies)
            if spec.by_sample:
                build_copies()
                analysis = DatasetAnalysis(spec, loads_here=True)
                context = replace(context, seeder=provisions.make_seeder(analysis))
                self._draw_keeper = provisions.RngGuard(analysis)
        if spec.is_iterable:
            own = generators.own_generators(DatasetAnalysis(spec, loads_here=True).nodes)
            self._rng_tracker = rng_state.RngTracker(own)
            context = replace(context, generators=self._rng_tracker.generators)
        if spec.threads != 1:
            memory.tune_allocator()
        self._fetcher = kind(spec, context)
        self._watchdog = LoadingWatchdog(self._status, settings, self._fetcher, record)
        self._where = None, os.getpid()
        record.started(0, "none", reason)
        if spec.worker_hook is not None:
            spec.worker_hook(None, self._status)

    def start_epoch(self, orders: Orders, mark: Bookmark) -> None:
        self._orders, self._mark = orders, mark
        mark.workers, mark.pages = 0, []
        state, self._state = self._state, None
        self._ledger = ErrorLedger(self._settings.spec, self._record)
        if self._settings.spec.by_sample and orders.untouched:
            orders.look_ahead()
        if self._settings.spec.is_iterable:
            self._watchdog.watch(None)
        try:
            if isinstance(self._fetcher, IterableFetcher):
                self._open_stream(self._fetcher, state)
            else:
                self._fetcher.start_epoch()
        finally:
            self._status[PHASE] = Phase.IDLE

    def _open_stream(self, fetcher: IterableFetcher, state: State | None) -> None:
        keeper, saved = self._record.keeper, pages_of(state, 0)
        if saved and state is not None and state.within is not None:
            self._mark.pages = saved
            fetcher.resume(saved[0].stream, self._rng_tracker.changes())
            # Those that the stream has made anew on its way to the checkpoint.
            nodes = DatasetAnalysis(self._settings.spec, loads_here=True).nodes
            known = set(map(id, self._rng_tracker.generators().values()))
            generators.put_back(
                [n for n in nodes if id(n.value) not in known and rng_state.is_generator(n.value)],
                state.dataset_generators,
            )
            return
        last = keeper.bookmark
        earlier = saved or (last.pages if last is not None and not last.workers else [])
        page = earlier[0].next_epoch() if earlier else Page()
        page.draws = self._rng_tracker.changes()
        page.stream = page.stream._replace(draws=dict(page.draws))
        self._mark.pages, fetcher.may_be_spent = [page], keeper.has_loaded
        fetcher.start_epoch()

    def _page_turner(self) -> Callable[[], object] | None:
        if not isinstance(fetcher := self._fetcher, IterableFetcher):
            return None
        step = fetcher.step()
        draws = {} if step.anchor is None else self._rng_tracker.changes()
        return functools.partial(self._mark.pages[0].advance, draws, step)

    def next(self) -> Any:
        fetcher, order = self._fetcher, self._orders.pull()
        if order is None:
            raise StopIteration
        self._status[TASK] += 1
        self._watchdog.watch(order)
        if self._draw_keeper is not None:
            checks.check_seeding_thread(self._record)
            self._draw_keeper.save()
        cpu_began = None if fetcher.stopwatch.times is None else time.process_time()
        began = time.monotonic()
        try:
            batch = fetcher.fetch(order)
            self._measure(order, began, cpu_began)
            self._mark.due = order, self._page_turner()
        except EndOfStream:
            assert isinstance(fetcher, IterableFetcher)
            self._mark.pages[0].ran_out = True
            checks.check_stream_length(self._settings.spec, fetcher.drawn, self._record)
            raise StopIteration from None
        except Exception:
            self._mark.due = order, self._page_turner()
            raise
        finally:
            self._status[PHASE] = Phase.IDLE
            if self._draw_keeper is not None:
                self._draw_keeper.restore()
            dropped = fetcher.dropped
            fetcher.forget()
            if dropped:
                self._ledger.charge(dropped)
        stage = self._settings.stage
        return batch if stage is None else stage.hand_over(stage.prepare(batch, None))

    def _measure(self, order: BatchRequest, began: float, cpu_began: float | None) -> None:
        seconds, meter, fetcher = time.monotonic() - began, self._record.meter, self._fetcher
        meter.samples += len(fetcher.keys)
        if cpu_began is None:
            meter.worked_briefly(seconds, fetcher.stopwatch.collate_seconds)
            fetcher.stopwatch.earn(seconds)
            return
        cpu = time.process_time() - cpu_began
        timing = fetcher.lap(began, seconds)
        meter.worked(self._where, seconds, cpu, timing, self._settings.spec.key_finder(order))

    def close(self) -> None:
        self._watchdog.stop()
        self._fetcher.close()
