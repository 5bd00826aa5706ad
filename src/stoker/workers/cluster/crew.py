"""The actors of one iterator, and those that a loader keeps for its next epoch."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Collection, Sequence

from stoker.fetching.job import Job
from stoker.workers.arguments import Identity
from stoker.workers.cluster import actors, letters, session, shipment
from stoker.workers.cluster.actors import Actor
from stoker.workers.cluster.remote import RemoteWorker
from stoker.workers.cluster.surroundings import Surroundings
from stoker.workers.worker import Worker

_reserves: weakref.WeakSet[Reserve] = weakref.WeakSet()


class Reserve:
    """Actors without a worker. Starting one takes seconds, so any loader may take them over."""

    def __init__(self) -> None:
        self._idle: list[Actor] = []
        self._finalizer: object = None

    def put(self, actor: Actor) -> None:
        if self._finalizer is None:
            self._finalizer = weakref.finalize(self, _kill_all, self._idle)
            _reserves.add(self)
        self._idle.append(actor)

    def take(self, count: int, avoiding: Collection[str | None] = ()) -> list[Actor]:
        """Up to `count`, its own first, from nodes other than those."""
        taken: list[Actor] = []
        for reserve in (self, *_reserves):
            for actor in list(reserve._idle):
                if len(taken) < count and actor.node not in avoiding:
                    with contextlib.suppress(ValueError):  # another thread was quicker
                        reserve._idle.remove(actor)
                        if actor.session.is_open:
                            taken.append(actor)
                        else:
                            actor.kill()
        return taken

    def close(self) -> None:
        _kill_all(self._idle)


def _kill_all(idle: list[Actor]) -> None:
    with contextlib.suppress(IndexError):
        while True:
            idle.pop().kill()


class Crew:
    def __init__(self, job: Job, reserve: Reserve) -> None:
        session.import_ray()
        self._job, self._reserve = job, reserve
        self._free: list[Actor] = []
        self._suspects: set[str | None] = set()  # nodes on which an actor was lost

    def start(self, identities: Sequence[Identity]) -> list[Worker]:
        data, libraries = shipment.pack(self._job)
        self._session = session.connect()
        self._session.check_reachable()
        self._surroundings = Surroundings.here(
            libraries,
            caps_blas=self._job.caps_native_threads,
            ray_sends_code=self._session.sends_code,
        )
        self._shipped = session.import_ray().put(data)
        started: list[Worker] = []
        try:
            self._free += self._reserve.take(len(identities))
            self._free += actors.create(self._session, len(identities) - len(self._free))
            for identity in identities:
                started.append(self._seat(self._free.pop(), identity))
        except BaseException:
            for worker in started:
                worker.dispose()
            self.close(keep=False)
            raise
        return started

    def add(self, identities: Sequence[Identity]) -> list[Worker]:
        self._session.check_reachable()
        return [self._seat(self._find_actor(), identity) for identity in identities]

    def _find_actor(self) -> Actor:
        self._free = self._free or self._reserve.take(1, avoiding=self._suspects)
        return self._free.pop() if self._free else actors.crowd_in(self._session, self._suspects)

    def _seat(self, actor: Actor, identity: Identity) -> Worker:
        begin = letters.Begin(identity, self._surroundings)
        return RemoteWorker(actor, begin, self._shipped, self._take_back)

    def _take_back(self, actor: Actor, is_free: bool) -> None:
        if is_free:
            self._free.append(actor)
        else:
            self._suspects.add(actor.node)
            actor.kill()

    def close(self, *, keep: bool) -> None:
        self._shipped = None
        while keep and self._free:
            self._reserve.put(self._free.pop())
        _kill_all(self._free)
