"""The workers of one iterator: tasks out, results in, and one wait over results and exits."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from stoker.fetch.failure import Failure
from stoker.fetch.spec import BatchRequest
from stoker.fetch.worker_status import PHASE, Phase
from stoker.pool.handle import Worker, stop_all
from stoker.system.shared_file import SharedFile
from stoker.transport import packing
from stoker.transport.channel import wait_for
from stoker.transport.slab import Slab, SlabId
from stoker.transport.slab_pool import SlabPool
from stoker.worker import signals
from stoker.worker.arguments import WorkerSetup
from stoker.worker.protocol import Allow, Created, Forget, Grant, Load, Need, NewEpoch, Result


@dataclass(eq=False)
class Task:
    number: int
    batch: int
    order: BatchRequest
    packed: packing.Packed
    allowance: int = 0
    shared: Slab | None = None

    @property
    def samples(self) -> int:
        return len(self.order.part or self.order.keys)


@dataclass(eq=False)
class Seat:
    """A worker's place in the pool, which outlasts the processes that fill it."""

    setup: WorkerSetup
    worker: Worker
    tasks: deque[Task] = field(default_factory=deque)  # sent and unanswered, oldest first
    granted: dict[SlabId, Slab] = field(default_factory=dict)
    known: set[SlabId] = field(default_factory=set)
    need: Need | None = None
    messages_heard: int = 0
    replaced: bool = False
    has_cursor: bool = False
    gave_data: bool = False  # for a stream: in this epoch, and it has more to give
    joining: bool = False  # added to a running pool, and perhaps still starting
    leaving: bool = False

    @property
    def takes_work(self) -> bool:
        if self.joining:
            self.joining = self.worker.status[PHASE] != Phase.IDLE
        return not (self.joining or self.leaving)


@dataclass
class Arrival:
    """A result, with the slab that holds its large fields."""

    seat: Seat
    task: Task
    result: Result
    slab: Slab | None

    @property
    def size(self) -> int:
        outcome = self.result.outcome
        return outcome.size if isinstance(outcome, packing.Packed) else 0

    def failures(self) -> list[Failure]:
        outcome, dropped = self.result.outcome, self.result.dropped
        return [f for f in (outcome, *(item.failure for item in dropped)) if isinstance(f, Failure)]


class Pool:
    def __init__(self, seats: list[Seat], slabs: SlabPool, prefetch: int) -> None:
        self.seats = seats
        self.slabs = slabs
        self._prefetch = prefetch
        self._spares_sigterm = signals.script_handles_sigterm()

    def submit(self, seat: Seat, task: Task) -> None:
        seat.tasks.append(task)
        grant, file = (None, None) if task.shared is None else self._introduce(seat, task.shared)
        seat.worker.channel.post(Load(task.number, task.packed, task.allowance, grant), file)

    @staticmethod
    def _introduce(seat: Seat, slab: Slab) -> tuple[Grant, SharedFile | None]:
        file = None if slab.name in seat.known else slab.file
        seat.known.add(slab.name)
        return Grant(slab.name, slab.reserved), file

    def slab_to_share(self) -> Slab:
        self.slabs.reclaim()
        return self.slabs.take() or Slab.create()

    @property
    def is_busy(self) -> bool:
        return any(seat.tasks for seat in self.seats)

    def restart_streams(self) -> None:
        for seat in self.seats:
            seat.gave_data = False
            seat.worker.channel.post(NewEpoch())

    def answer_needs(self, may_grow: Callable[[int, int], bool]) -> None:
        for seat in self.seats:
            # An older batch that is queued behind this one must not wait for ever.
            if seat.need and may_grow(min(task.batch for task in seat.tasks), seat.need.size):
                seat.worker.channel.post(Allow(seat.need.size))
                seat.need = None

    def flush(self) -> None:
        """Hand out free slabs, and send what is queued."""
        self.slabs.window = self._prefetch * len(self.seats)
        self.slabs.reclaim()
        if self.slabs.has_free:
            self._grant_slabs()
        while self.slabs.dropped:
            self._forget(self.slabs.dropped.pop())
        for seat in self.seats:
            if seat.worker.channel.has_unsent:
                seat.worker.channel.flush()

    def _grant_slabs(self) -> None:
        # The tasks that start soonest come first.
        waiting = [
            (place, task.number, seat)
            for seat in self.seats
            for place, task in enumerate(t for t in seat.tasks if t.order.part is None)
            if place >= len(seat.granted)
        ]
        for _, _, seat in sorted(waiting, key=lambda entry: entry[:2]):
            if (slab := self.slabs.take()) is None:
                return
            seat.worker.channel.post(*self._introduce(seat, slab))
            seat.granted[slab.name] = slab

    def _forget(self, slab: Slab) -> None:
        for seat in self.seats:
            if slab.name in seat.known:
                seat.known.remove(slab.name)
                seat.worker.channel.post(Forget(slab.name))
        slab.file.close()

    def share_sigterm_policy(self) -> None:
        """A script can set its handler at any time, also after the workers have started."""
        if (spares := signals.script_handles_sigterm()) != self._spares_sigterm:
            self._spares_sigterm = spares
            for seat in self.seats:
                seat.worker.spare_sigterm(spares)

    def wait(self, timeout: float) -> set[int]:
        """Changes nothing, so that Ctrl-C may land here at no cost."""
        readers, writers = list[int](), list[int]()
        for seat in self.seats:
            channel = seat.worker.channel
            readers += (channel.fileno(), *seat.worker.exit_descriptors())
            if channel.has_unsent:
                writers.append(channel.fileno())
        return wait_for(readers, writers, timeout)

    def collect(self, ready: set[int]) -> tuple[list[Arrival], list[Seat]]:
        """What has come in, and whose workers have gone."""
        arrivals, gone = [], []
        for seat in self.seats if ready else ():
            worker = seat.worker
            exited = not ready.isdisjoint(worker.exit_descriptors())
            if exited or worker.channel.fileno() in ready:
                arrivals += self.read(seat)
            if exited or worker.channel.peer_gone:
                gone.append(seat)
        return arrivals, gone

    def read(self, seat: Seat) -> list[Arrival]:
        arrivals = []
        for message, file in seat.worker.channel.receive():
            seat.messages_heard += 1
            if isinstance(message, Created) and file is not None:
                seat.granted[message.slab] = Slab(message.slab, file)
                seat.known.add(message.slab)
            elif isinstance(message, Need):
                seat.need = message
            else:
                if not seat.tasks or seat.tasks[0].number != message.task:
                    raise RuntimeError(
                        f"DataLoader worker {seat.setup.id} answered out of turn, as it may "
                        "after an exception from a signal handler. Call iter() again."
                    )
                slab = None
                if message.slab is not None:
                    slab = seat.granted.pop(message.slab.slab)
                    slab.reserved = message.slab.reserved
                arrivals.append(Arrival(seat, seat.tasks.popleft(), message, slab))
        return arrivals

    def open(self, arrival: Arrival) -> Any:
        """The batch. Its large fields are on loan."""
        packed, use = arrival.result.outcome, arrival.result.slab
        assert isinstance(packed, packing.Packed)
        if arrival.slab is None or use is None or not packed.spans:
            self.discard(arrival)
            return packing.unpack(packed)
        slab, arrival.slab = arrival.slab, None
        return packing.unpack(packed, self.slabs.lend(slab, packed.spans, reusable=use.reusable))

    def discard(self, arrival: Arrival) -> None:
        if arrival.slab is not None and arrival.result.slab is not None:
            self.slabs.put(arrival.slab, reusable=arrival.result.slab.reusable)
            arrival.slab = None

    def vacate(self, seat: Seat) -> None:
        """End a seat's worker, and take back its slabs."""
        seat.worker.dispose()
        for slab in seat.granted.values():
            self.slabs.put(slab, reusable=slab.reserved > 0)
        seat.granted, seat.known, seat.need = {}, set(), None

    def refill(self, seat: Seat, worker: Worker) -> None:
        """Give a new worker the tasks that its predecessor left."""
        seat.worker, seat.replaced = worker, True
        tasks, seat.tasks = seat.tasks, deque()
        for task in tasks:
            self.submit(seat, task)

    def end_epoch(self) -> None:
        self.slabs.end_epoch()
        self.flush()

    def dismiss(self, seats: list[Seat]) -> None:
        if seats:
            stop_all([seat.worker for seat in seats])
            for seat in seats:
                self.vacate(seat)
                self.seats.remove(seat)

    def close(self, *, after_epoch: bool) -> None:
        stop_all([seat.worker for seat in self.seats], after_epoch=after_epoch)
        for seat in self.seats:
            self.vacate(seat)
            seat.tasks.clear()  # a stream that has ended leaves some unanswered

    @property
    def processes(self) -> Sequence[Any]:
        return [seat.worker.process for seat in self.seats]
