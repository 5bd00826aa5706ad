"""schedule="sample": whichever worker has room takes a part of the oldest unfinished batch."""

from __future__ import annotations

import itertools
import time
from collections import deque
from dataclasses import dataclass, field
from typing import Any

from stoker.compat import torch_private
from stoker.engine.autoscale import Scaler
from stoker.engine.config import Settings
from stoker.engine.loader_state import Record
from stoker.engine.multi_process import Batch, ParallelFeed
from stoker.fetch import parts, tensor_dataset
from stoker.fetch.failure import Failure
from stoker.fetch.map_style import reads_whole_batches
from stoker.fetch.spec import BatchRequest, FetchSpec
from stoker.pool.ladder import Ladder
from stoker.pool.pool import Arrival, Seat, Task
from stoker.scheduling.splitter import Splitter
from stoker.scheduling.window import Window
from stoker.scheduling.worker_autotuner import MAX_WORKERS
from stoker.system import cores
from stoker.transport import packing
from stoker.transport.slab import Slab
from stoker.worker.protocol import Result

_MAX_WINDOW = 4  # times torch's, while a slow sample holds up the oldest batch


@dataclass(eq=False)
class _Split:
    batch: Batch
    allowance: int | None = None  # None until the budget admits it
    part_size: int = 0
    handed_out: int = 0  # positions
    outstanding: int = 0  # tasks
    slab: Slab | None = None
    results: dict[int, Result] = field(default_factory=dict)  # by first position


def _can_split(spec: FetchSpec) -> bool:
    """Threads already share a batch out, and a whole read cannot be cut."""
    whole = reads_whole_batches(spec) or tensor_dataset.applies_to(spec)
    edited_rules = spec.collates_by_default and not torch_private.collate_rules_are_torchs()
    shares_memory = spec.executor == "local"
    return spec.batched and spec.threads == 1 and shares_memory and not (whole or edited_rules)


class SampleFeed(ParallelFeed):
    def __init__(self, settings: Settings, record: Record, base_seed: int, ladder: Ladder) -> None:
        self._splitter = Splitter(cores.available())
        self._splitter.splits = _can_split(settings.spec)
        super().__init__(settings, record, base_seed, ladder)
        self._task_numbers = itertools.count()
        self._splits: dict[int, _Split] = {}
        self._left_at: float | None = None
        self._scaler = None
        if settings.scales and ladder.hazard is None:
            self._scaler = Scaler(record, self._pool, ladder, base_seed)

    @property
    def _most_batches(self) -> int:
        workers = MAX_WORKERS if self._settings.scales else len(self._pool.seats)
        return _MAX_WINDOW * self._settings.prefetch * workers

    def _new_window(self) -> Window:
        self._unsent: deque[_Split] = deque()
        self._heard: set[Seat] = set()
        self._follow_ups: deque[tuple[_Split, BatchRequest]] = deque()
        self._left_at = None
        return Window(1, self._size, in_order=self._settings.in_order)

    def next(self) -> Any:
        if self._left_at is not None:
            self._splitter.stepped(time.monotonic() - self._left_at)
        if self._scaler is not None and not self._closed:
            self._scaler.clock(waiting=False, counts=self._left_at is not None)
        batch = super().next()
        if self._scaler is not None:
            self._scaler.delivered()
        self._left_at = time.monotonic()
        return batch

    def _pump(self, *, wait: bool) -> None:
        super()._pump(wait=wait)
        if self._scaler is not None:
            self._scaler.clock(waiting=wait)
            if not self._sampler_ended or self._unsent:
                self._scaler.adjust()
                self._owed = max(self._owed, self._size - len(self._window))

    def _enter(self, batch: Batch, worker: int) -> None:
        self._splits[batch.number] = _Split(batch)
        self._unsent.append(self._splits[batch.number])

    def _submit(self, *, loop_is_waiting: bool) -> None:
        seats = [seat for seat in self._pool.seats if seat.takes_work]
        load = {seat: sum(task.samples for task in seat.tasks) for seat in seats}
        while self._follow_ups:
            split, order = self._follow_ups.popleft()
            self._send(split, order, min(seats, key=load.__getitem__), load)
        # A worker that has not answered since it was last given work may be on a slow sample.
        heard, self._heard = self._heard, set()
        if loop_is_waiting:
            seats = [seat for seat in seats if seat in heard or len(seat.tasks) < 2]
        while seats:
            seat = min(seats, key=load.__getitem__)
            queued = len(seat.tasks)
            if not self._splitter.wants_more(queued, load[seat], loop_is_waiting=loop_is_waiting):
                return
            may_look_further = len(self._window) < _MAX_WINDOW * self._size
            if not self._unsent and loop_is_waiting and may_look_further:
                self._pull_unless_ended()
            if not self._unsent or not self._start(split := self._unsent[0], len(load)):
                return
            order, size = split.batch.order, len(split.batch.order.keys)
            part = range(split.handed_out, min(size, split.handed_out + split.part_size))
            split.handed_out = part.stop
            if part.stop == size:
                self._unsent.popleft()
            self._send(split, order if len(part) == size else order._replace(part=part), seat, load)

    def _pull_unless_ended(self) -> None:
        if not self._sampler_ended:
            self._pull()
            self._pool.slabs.look_further(len(self._window))

    def _start(self, split: _Split, workers: int) -> bool:
        if split.allowance is None:
            split.allowance = self._budget.admit(split.batch.number)
            split.part_size = self._splitter.part_size(len(split.batch.order.keys), workers)
        return split.allowance is not None

    def _send(self, split: _Split, order: BatchRequest, seat: Seat, load: dict[Seat, int]) -> None:
        if split.batch.finished or (packed := self._pack(split.batch, order)) is None:
            return
        if (
            order.part is not None
            and split.slab is None
            and self._settings.spec.collates_by_default
        ):
            split.slab = self._pool.slab_to_share()
        task = Task(next(self._task_numbers), split.batch.number, order, packed)
        task.allowance, task.shared = split.allowance or 0, split.slab
        split.outstanding += 1
        load[seat] += task.samples
        self._pool.submit(seat, task)

    def _accept(self, arrival: Arrival) -> None:
        task, result = arrival.task, arrival.result
        split = self._splits[task.batch]
        split.outstanding -= 1
        self._heard.add(arrival.seat)
        if task.samples and not task.order.gathered:
            sent = 0 if task.order.part is None else arrival.size
            self._splitter.worked(task.samples, result.seconds, sent)
            if self._scaler is not None:
                self._scaler.worked(task.samples, result)
        if task.order.part is None:
            del self._splits[task.batch]
            self._complete(split.batch, arrival)
            return
        split.results[task.order.part.start] = result
        if not split.outstanding and split.handed_out == len(task.order.keys):
            self._join(split)

    def _join(self, split: _Split) -> None:
        batch, results = split.batch, [split.results[start] for start in sorted(split.results)]
        outcomes = [result.outcome for result in results]
        packed = [outcome for outcome in outcomes if isinstance(outcome, packing.Packed)]
        batch.dropped = [dropped for result in results for dropped in result.dropped]
        batch.failure = next((o for o in outcomes if isinstance(o, Failure)), None)
        batch.samples = sum(result.timing.samples for result in results)
        size = sum(part.size for part in packed)
        try:
            if batch.failure is None:
                if len(packed) < len(results) or len(batch.dropped) >= len(batch.order.keys):
                    self._splitter.splits &= len(packed) == len(results)
                    raise parts.Irregular
                if split.slab is None:
                    self._follow_ups.append((split, batch.order._replace(gathered=packed)))
                    return
                size += self._assemble(split, split.slab, list(map(packing.unpack, packed)))
        except parts.Irregular:
            batch.dropped = []
            self._follow_ups.append((split, batch.order))
        else:
            del self._splits[batch.number]
            self._finish(batch, size)
        finally:
            self._return_slab(split)

    def _assemble(self, split: _Split, slab: Slab, loaded: list[parts.Part]) -> int:
        """Returns the bytes of the rows."""
        spans = [column.span for column in parts.common_columns(loaded)]
        if spans and any(part.columns is None for part in loaded):
            raise parts.Irregular  # that part has not reserved its pages
        contents = []
        if spans:
            slab.reserved = max(slab.reserved, parts.extent(spans))
            split.batch.memory, split.slab = slab.mapping(), None
            contents = self._pool.slabs.lend(slab, spans, reusable=True)
        split.batch.value = parts.assemble(loaded, contents)
        return sum(span.size for span in spans)

    def _return_slab(self, split: _Split) -> None:
        if split.slab is not None:
            self._pool.slabs.put(split.slab)
            split.slab = None

    def _abandon_epoch(self) -> None:
        """No later draw depends on abandoned batches, so only what was sent is waited for."""
        self._unsent.clear()
        while self._pool.is_busy:
            self._follow_ups.clear()
            self._pool.answer_needs(lambda batch, size: True)
            self._pool.flush()
            ParallelFeed._pump(self, wait=True)
        for number in list(self._batches):
            self._drop(number)

    def _drop(self, number: int) -> None:
        if (split := self._splits.pop(number, None)) is not None:
            self._return_slab(split)
        super()._drop(number)
