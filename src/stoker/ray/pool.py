"""The Ray actors of one iterator, and those that a loader keeps for its next epoch."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Collection, Sequence

from stoker.fetch.spec import FetchSpec
from stoker.pool.handle import Worker
from stoker.ray import actors, messages, payload, session
from stoker.ray.actors import Actor
from stoker.ray.payload import ProcessEnv
from stoker.ray.remote_worker import RemoteWorker
from stoker.worker.arguments import WorkerSetup

_all_idle: weakref.WeakSet[IdleActors] = weakref.WeakSet()


class IdleActors:
    """The actors without a worker. Starting one takes seconds, so any loader may take them over."""

    def __init__(self) -> None:
        self._idle: list[Actor] = []
        self._finalizer: object = None

    def put(self, actor: Actor) -> None:
        if self._finalizer is None:
            self._finalizer = weakref.finalize(self, _kill_all, self._idle)
            _all_idle.add(self)
        self._idle.append(actor)

    def take(self, count: int, avoiding: Collection[str | None] = ()) -> list[Actor]:
        """Up to `count` actors, this loader's first, from nodes that are not in `avoiding`."""
        taken: list[Actor] = []
        for owner in (self, *_all_idle):
            for actor in list(owner._idle):
                if len(taken) < count and actor.node not in avoiding:
                    with contextlib.suppress(ValueError):  # another thread was quicker
                        owner._idle.remove(actor)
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


class ActorPool:
    """The Ray actors that run one iterator's workers, and that it gives back afterwards."""

    def __init__(self, spec: FetchSpec, idle: IdleActors) -> None:
        session.import_ray()
        self._spec = spec
        self._idle = idle
        self._free: list[Actor] = []
        self._suspects: set[str | None] = set()  # nodes on which an actor was lost

    def start(self, setups: Sequence[WorkerSetup]) -> list[Worker]:
        data, libraries = payload.pack(self._spec)
        self._session = session.connect()
        self._session.check_reachable()
        self._env = ProcessEnv.capture(
            libraries,
            caps_blas=self._spec.caps_native_threads,
            ray_sends_code=self._session.sends_code,
        )._replace(cache=self._spec.cache)
        self._spec_reference = session.import_ray().put(data)
        started: list[Worker] = []
        try:
            self._free += self._idle.take(len(setups))
            self._free += actors.create(self._session, len(setups) - len(self._free))
            for setup in setups:
                started.append(self._start_worker(self._free.pop(), setup))
        except BaseException:
            for worker in started:
                worker.dispose()
            self.close(keep=False)
            raise
        return started

    def add(self, setups: Sequence[WorkerSetup]) -> list[Worker]:
        self._session.check_reachable()
        return [self._start_worker(self._find_actor(), setup) for setup in setups]

    def _find_actor(self) -> Actor:
        self._free = self._free or self._idle.take(1, avoiding=self._suspects)
        return (
            self._free.pop()
            if self._free
            else actors.create_unreserved(self._session, self._suspects)
        )

    def _start_worker(self, actor: Actor, setup: WorkerSetup) -> Worker:
        start = messages.Start(setup, self._env)
        return RemoteWorker(actor, start, self._spec_reference, self._release)

    def _release(self, actor: Actor, is_free: bool) -> None:
        if is_free:
            self._free.append(actor)
        else:
            self._suspects.add(actor.node)
            actor.kill()

    def close(self, *, keep: bool) -> None:
        self._spec_reference = None
        while keep and self._free:
            self._idle.put(self._free.pop())
        _kill_all(self._free)
