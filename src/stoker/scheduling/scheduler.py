"""The batches in flight between the sampler and the loop, and what to do about each next.

Events go in and tasks come out: there is no process, clock or I/O here. A batch is pulled (`add`),
sent (`next_tasks`), answered (`answered`), done (`finish`) and delivered (`pop_ready`).
"""

from __future__ import annotations

import itertools
from collections import deque
from dataclasses import dataclass
from typing import Any, Protocol

from stoker.scheduling.request import BatchRequest


@dataclass(eq=False, slots=True)
class Batch:
    """A batch that the sampler has given and the loop has yet to get."""

    request: BatchRequest
    result: Any = None  # whatever the caller keeps of the workers' answers
    worker: int = 0  # that loads it, if it is loaded whole and in turn
    reserved: int | None = None  # bytes of memory_limit; None until it is admitted
    size_is_known: bool = False
    part_size: int = 0
    positions_sent: int = 0
    open_tasks: int = 0
    done: bool = False
    ends_stream: bool = False  # its worker's IterableDataset had nothing left for it


@dataclass(eq=False, slots=True)
class Task:
    """What one worker is asked for in one message: a batch, or a part of one."""

    number: int
    batch: Batch
    request: BatchRequest
    worker: int
    samples: int
    allowance: int  # bytes
    shared_slab: Any = None  # that the parts of one batch are written to


class Policy(Protocol):
    """The rule for which worker loads what."""

    def start_epoch(self, first_worker: int) -> None: ...

    def enqueue(self, scheduler: Scheduler, batch: Batch) -> None:
        """Take note of a new batch."""

    def assign(self, scheduler: Scheduler, *, waiting: bool, hold_last: bool) -> list[Task]:
        """The tasks to send now, each made by `scheduler.new_task`."""


class Scheduler:
    """The only table of batches in flight, with the prefetch credit and the byte budget.

    A batch starts with an allowance of bytes, and must ask before it outgrows it. The oldest batch
    is never refused, so one that is larger than the limit still gets through.
    """

    def __init__(
        self, policy: Policy, *, prefetch: int, in_order: bool, memory_limit: int, max_batches: int
    ) -> None:
        self._policy = policy
        self.prefetch = prefetch
        self.in_order = in_order
        self._memory_limit = memory_limit
        self._fair_share = memory_limit // max_batches
        self._recent_sizes: deque[int] = deque([0], maxlen=8)
        self._task_numbers = itertools.count()
        self._arrival_order: deque[Batch] = deque()  # of those that are done, if not in_order
        self.queues: dict[int, deque[Task]] = {}
        """For each worker, the tasks that it has yet to answer, oldest first."""
        self.unavailable: set[int] = set()
        """Workers that get no new task: they are starting, leaving, or at their stream's end."""
        self.batches: dict[int, Batch] = {}
        """By number, in the sampler's order."""
        self.window = 0
        """The batches that torch would keep in flight."""
        self.credit = 0
        """Pulls from the sampler that are due. Adaptive samplers can tell when they come."""
        self.sampler_ended = False
        self.reserved = 0

    def add_worker(self, worker: int) -> deque[Task]:
        self.queues[worker] = deque()
        self.window += self.prefetch
        return self.queues[worker]

    def remove_worker(self, worker: int) -> None:
        del self.queues[worker]
        self.unavailable.discard(worker)
        self.window -= self.prefetch

    def start_epoch(self, first_worker: int = 0) -> None:
        """Every task must have been answered. Batches that were not delivered are forgotten."""
        self.batches = {}
        self._arrival_order.clear()
        self.unavailable.clear()
        self.reserved = 0
        self.credit = self.window
        self.sampler_ended = False
        self._policy.start_epoch(first_worker)

    @property
    def is_busy(self) -> bool:
        return any(self.queues.values())

    def add(self, request: BatchRequest | None) -> None:
        """What a pull from the sampler gave: None at its end."""
        self.sampler_ended = request is None
        if request is not None:
            batch = self.batches[request.number] = Batch(request)
            self._policy.enqueue(self, batch)

    def fill_window(self) -> None:
        """Grant the credit that added workers have brought."""
        self.credit = max(self.credit, self.window - len(self.batches))

    def next_tasks(self, *, waiting: bool, hold_last: bool = False) -> list[Task]:
        """`waiting`: the loop is. `hold_last`: the last batch of a full window may start later."""
        return self._policy.assign(self, waiting=waiting, hold_last=hold_last)

    def new_task(self, batch: Batch, request: BatchRequest, worker: int) -> Task:
        samples = len(request.part or request.keys)
        task = Task(next(self._task_numbers), batch, request, worker, samples, batch.reserved or 0)
        self.queues[worker].append(task)
        batch.open_tasks += 1
        return task

    def withdraw(self, task: Task) -> None:
        """Forget a task that could not be sent."""
        self.queues[task.worker].remove(task)
        task.batch.open_tasks -= 1

    def answered(self, worker: int) -> Task:
        """A worker answers its tasks in order."""
        task = self.queues[worker].popleft()
        task.batch.open_tasks -= 1
        return task

    def finish(self, batch: Batch, size: int = 0) -> None:
        batch.done = True
        if not self.in_order:
            self._arrival_order.append(batch)
        if not batch.ends_stream:
            self._recent_sizes.append(size)
        self._reserve(batch, size)

    def end_stream(self, batch: Batch) -> None:
        """As in torch, its worker keeps its turns until this batch comes up for delivery."""
        batch.ends_stream = True
        self.finish(batch)

    @property
    def has_ready(self) -> bool:
        if not self.in_order:
            return bool(self._arrival_order)
        return bool(self.batches) and next(iter(self.batches.values())).done

    def next_ready(self, count: int) -> list[Batch]:
        """Those of the next `count` to be delivered that are done."""
        order = self.batches.values() if self.in_order else self._arrival_order
        return [batch for batch in itertools.islice(order, count) if batch.done]

    def pop_ready(self) -> Batch | None:
        """The batch to deliver, if it is done. Each earns one more pull from the sampler."""
        while self.has_ready:
            oldest = next(iter(self.batches.values()))
            batch = oldest if self.in_order else self._arrival_order.popleft()
            self.drop(batch)
            if not batch.ends_stream:
                self.credit += len(self.batches) + self.credit < self.window
                return batch
            if batch.worker not in self.unavailable:
                self.unavailable.add(batch.worker)
                self.credit += len(self.unavailable) < len(self.queues)
        return None

    def drop(self, batch: Batch) -> None:
        del self.batches[batch.request.number]
        self.reserved -= batch.reserved or 0
        batch.reserved = None

    def admit(self, batch: Batch) -> bool:
        """Reserve its allowance, unless it must wait for memory. Called in the batches' order."""
        allowance = max(self._fair_share, *self._recent_sizes)
        if self.reserved and self.reserved + allowance > self._memory_limit:
            return False
        batch.reserved = allowance
        self.reserved += allowance
        return True

    def may_grow(self, worker: int, size: int) -> bool:
        """Whether this worker may go on with a batch that needs `size` bytes."""
        # An older batch that is queued behind that one must not wait for ever.
        batch = min((task.batch for task in self.queues[worker]), key=lambda b: b.request.number)
        admitted = [other for other in self.batches.values() if other.reserved is not None]
        if batch not in admitted:
            return True
        # Others with a smaller allowance are taken to be alike, and so to be waiting as well.
        others = sum(
            reserved
            for other in admitted
            if other is not batch
            and ((reserved := other.reserved or 0) >= size or other.size_is_known)
        )
        if batch is not admitted[0] and others + size > self._memory_limit:
            return False
        self._reserve(batch, max(size, batch.reserved or 0))
        return True

    def _reserve(self, batch: Batch, size: int) -> None:
        self.reserved += size - (batch.reserved or 0)
        batch.reserved = size
        batch.size_is_known = True
