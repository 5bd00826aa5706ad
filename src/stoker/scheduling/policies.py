"""Which worker loads what: whole batches in turn, or parts for whoever has room."""

from __future__ import annotations

import math
from collections import deque

from stoker.scheduling.request import BatchRequest
from stoker.scheduling.scheduler import Batch, Scheduler, Task

MAX_LOOK_AHEAD = 4  # times torch's window, while a slow sample holds up the oldest batch
_MIN_PART = 0.004  # seconds; below this the messages cost more than splitting gains
_MIN_PER_WORKER = 0.0015  # since one process answers them all
_MIN_PER_CROWDING = 0.007  # for each further worker on a core, all paying for messages
_MAX_PART = 0.05
_SOCKET_BYTES_PER_SECOND = 5e8
_MAX_SPENT_ON_SENDING = 0.1


class RoundRobin:
    """The policy of schedule="batch": each batch goes whole to the worker that torch picks."""

    def __init__(self) -> None:
        self._next_worker = 0
        self._unsent: deque[Batch] = deque()

    def start_epoch(self, first_worker: int) -> None:
        self._next_worker = first_worker
        self._unsent.clear()

    def enqueue(self, scheduler: Scheduler, batch: Batch) -> None:
        count = len(scheduler.queues)
        worker = self._next_worker % count
        if scheduler.unavailable or not scheduler.in_order:
            turns = [(worker + step) % count for step in range(count)]
            live = [each for each in turns if each not in scheduler.unavailable] or turns
            if not scheduler.in_order:  # one that holds its share of the window is passed over
                held = [other.worker for other in scheduler.batches.values() if other is not batch]
                share = scheduler.window // len(live)
                live = [each for each in live if held.count(each) < share] or live
            worker = live[0]
        batch.worker = worker
        self._next_worker = worker + 1
        self._unsent.append(batch)

    def assign(self, scheduler: Scheduler, *, waiting: bool, hold_last: bool) -> list[Task]:
        tasks = []
        # Waiting costs nothing only while each worker has other work.
        has_slack = scheduler.prefetch > 1 and len(scheduler.batches) == scheduler.window > 2
        kept = int(hold_last and has_slack)
        while len(self._unsent) > kept and scheduler.admit(batch := self._unsent[0]):
            tasks.append(scheduler.new_task(batch, batch.request, batch.worker))
            self._unsent.popleft()
        return tasks


class SplitBatches:
    """The policy of schedule="sample": any worker with room takes a part of the oldest batch."""

    def __init__(self, cores: float = math.inf, *, splits: bool = True) -> None:
        self._cores = cores
        self.splits = splits
        self._costs: deque[float] = deque(maxlen=9)  # seconds per sample
        self._cost: float | None = None
        self._steps: deque[float] = deque([0.0], maxlen=8)
        self._unsent: deque[Batch] = deque()
        self._follow_ups: deque[tuple[Batch, BatchRequest]] = deque()
        self._answered: set[int] = set()  # workers, since tasks were last handed out

    def start_epoch(self, first_worker: int = 0) -> None:
        self._unsent.clear()
        self._follow_ups.clear()
        self._answered.clear()

    def enqueue(self, scheduler: Scheduler, batch: Batch) -> None:
        self._unsent.append(batch)

    def follow_up(self, batch: Batch, request: BatchRequest) -> None:
        """Have one more task sent for a batch whose parts are in: to collate them, or to reload."""
        self._follow_ups.append((batch, request))

    @property
    def has_unsent(self) -> bool:
        return bool(self._unsent)

    def assign(self, scheduler: Scheduler, *, waiting: bool, hold_last: bool) -> list[Task]:
        queues = scheduler.queues
        workers = [worker for worker in queues if worker not in scheduler.unavailable]
        load = {worker: sum(task.samples for task in queues[worker]) for worker in workers}
        tasks = []

        def send(batch: Batch, request: BatchRequest, worker: int) -> None:
            tasks.append(scheduler.new_task(batch, request, worker))
            load[worker] += tasks[-1].samples

        while self._follow_ups:
            send(*self._follow_ups.popleft(), min(workers, key=load.__getitem__))
        if waiting:  # a worker that has not answered since its last task may be on a slow sample
            workers = [w for w in workers if w in self._answered or len(queues[w]) < 2]
        while workers:
            worker = min(workers, key=load.__getitem__)
            if not self.wants_more(len(queues[worker]), load[worker], loop_is_waiting=waiting):
                break
            if not self._unsent:
                has_room = len(scheduler.batches) < MAX_LOOK_AHEAD * scheduler.window
                if waiting and has_room and not scheduler.sampler_ended:
                    scheduler.credit += 1
                    return tasks  # the caller pulls that batch, and asks again
                break
            batch = self._unsent[0]
            if batch.done:  # an earlier part of it could not be sent
                self._unsent.popleft()
            elif batch.reserved is not None or scheduler.admit(batch):
                send(batch, self._next_part(batch, len(load)), worker)
            else:
                break
        self._answered.clear()
        return tasks

    def _next_part(self, batch: Batch, workers: int) -> BatchRequest:
        size = len(batch.request.keys)
        batch.part_size = batch.part_size or self.part_size(size, workers)
        part = range(batch.positions_sent, min(size, batch.positions_sent + batch.part_size))
        batch.positions_sent = part.stop
        if part.stop == size:
            self._unsent.popleft()
        return batch.request if len(part) == size else batch.request._replace(part=part)

    def heard_from(self, worker: int) -> None:
        self._answered.add(worker)

    def worked(self, samples: int, seconds: float, sent_bytes: int = 0) -> None:
        """`sent_bytes` is what a part had to send besides the rows that it wrote in place."""
        self._costs.append(seconds / max(1, samples))
        self._cost = sorted(self._costs)[len(self._costs) // 2]  # a straggler is not the rule
        if sent_bytes / _SOCKET_BYTES_PER_SECOND > _MAX_SPENT_ON_SENDING * max(seconds, 0.002):
            self.splits = False

    def stepped(self, seconds: float) -> None:
        self._steps.append(seconds)

    def part_size(self, batch_size: int, workers: int) -> int:
        if not self.splits or workers == 1:
            return batch_size
        parts = workers
        if self._cost is not None:
            seconds = self._cost * batch_size
            crowding = (workers / self._cores - 1) * _MIN_PER_CROWDING
            shortest = max(_MIN_PART, workers * _MIN_PER_WORKER, crowding)
            if seconds < workers * shortest:
                parts = max(1, int(seconds / shortest))
            else:
                parts *= math.ceil(seconds / workers / max(_MAX_PART, 2 * shortest))
        return math.ceil(batch_size / parts)

    def wants_more(self, tasks: int, samples: int, *, loop_is_waiting: bool) -> bool:
        """Whether a worker that holds this much should be given another part.

        While the loop waits, it hands out parts as they are needed, so that little is stuck behind
        a slow sample. Before it leaves for a step, workers get enough to last until it is back.
        """
        if tasks < 2 or self._cost is None:
            return tasks < 2
        away = 0.0 if loop_is_waiting else 2 * max(self._steps)
        return samples * self._cost < away + _MIN_PART
