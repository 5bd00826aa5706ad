"""num_workers="auto": measures for the tuner, and starts and stops workers as it says."""

from __future__ import annotations

import time

from stoker.engine.loader_state import Record
from stoker.fetch.worker_status import MILLICORES
from stoker.pool.ladder import Ladder
from stoker.pool.pool import Pool, Seat
from stoker.system import cores, memory
from stoker.worker.arguments import WorkerSetup
from stoker.worker.protocol import Result

_WARM_UP = 0.25  # seconds; a new worker's first samples are not typical


class Scaler:
    def __init__(self, record: Record, pool: Pool, ladder: Ladder, base_seed: int) -> None:
        assert record.tuner is not None
        self._record, self._tuner = record, record.tuner
        self._pool, self._ladder, self._base_seed = pool, ladder, base_seed
        self._cores = cores.available()
        self._clocked = time.monotonic()
        self._settling = True
        self._warm_at = 0.0
        self._idle = cores.IdleMeter()
        self._weighed: tuple[int, int] | None = None  # at this count, the bytes of a worker

    def clock(self, *, waiting: bool, counts: bool = True) -> None:
        """Book the time since the last call."""
        now = time.monotonic()
        if counts and not self._settling:
            occupied = sum(bool(seat.tasks) for seat in self._pool.seats) if waiting else 0
            self._tuner.elapsed(now - self._clocked, waiting=waiting, occupied=occupied)
        self._clocked = now

    def worked(self, samples: int, result: Result) -> None:
        if not self._settling:
            self._tuner.worked(samples, result.seconds, result.cpu_seconds)

    def delivered(self) -> None:
        self._tuner.delivered()

    def adjust(self) -> None:
        seats = self._pool.seats
        self._pool.dismiss([seat for seat in seats if seat.leaving and not seat.tasks])
        self._record.workers = len(seats)
        for seat in seats:
            seat.worker.status[MILLICORES] = 1000 * self._cores // len(seats)
        if self._settling:
            now = time.monotonic()
            if not all(seat.takes_work or seat.leaving for seat in seats):
                self._warm_at = now + _WARM_UP
            self._settling = now < self._warm_at
            self._idle.since_last()
        elif self._tuner.round_is_over:
            idle, threads = self._idle.since_last(), self._record.meter.threads
            self._resize(self._tuner.decide(self._room_for(), idle, threads))

    def _resize(self, wanted: int) -> None:
        seats = self._pool.seats
        for number, seat in enumerate(seats):
            seat.leaving = number >= wanted
        taken = {seat.setup.id for seat in seats}
        numbers = [n for n in range(wanted + len(seats)) if n not in taken]
        setups = [
            WorkerSetup(
                number, max(wanted, number + 1), self._base_seed, threads=self._record.meter.threads
            )
            for number in numbers[: max(0, wanted - len(seats))]
        ]
        if setups:
            try:
                workers = self._ladder.add(setups)
            except OSError:  # out of processes or descriptors: those that run are enough
                self._tuner.cap_at(len(seats))
                return
            seats += (Seat(i, w, joining=True) for i, w in zip(setups, workers, strict=True))
            self._record.workers, self._settling = len(seats), True
            self._warm_at = time.monotonic() + _WARM_UP

    def _room_for(self) -> int:
        """Reading a process's private memory is slow, so it is done once for each count."""
        seats = self._pool.seats
        if self._weighed is None or self._weighed[0] != len(seats):
            self._weighed = (
                len(seats),
                max(64 << 20, memory.private_bytes(seats[0].worker.pid) or 0),
            )
        each = self._weighed[1]
        # One is given back when there would be no room for another to grow.
        free = memory.available()
        return len(seats) + (free // 2 // each if free >= each else -1)
