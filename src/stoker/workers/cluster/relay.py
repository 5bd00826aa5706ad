"""A thread that is a worker's end of a channel, and has a host do the work.

It takes slabs as a worker does, so batches arrive in ordinary writable memory, within memory_limit,
and are copied there while the loop is in its step.
"""

from __future__ import annotations

import contextlib
import linecache
import math
import os
import pickle
import queue
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from stoker.failure import Failure
from stoker.fetching import progress
from stoker.fetching.progress import Stopped
from stoker.transport.arena import Arena
from stoker.transport.channel import Channel, Delivery, wait_for
from stoker.workers.cluster import letters, shipment
from stoker.workers.cluster.actors import Actor
from stoker.workers.cluster.bell import Bell
from stoker.workers.cluster.session import import_ray
from stoker.workers.inbox import Inbox
from stoker.workers.messages import Allow, Forget, Grant, Load, Result, SlabUse
from stoker.workers.worker import Death

_LOOK_AROUND = 1.0  # seconds
_NEEDS = (
    "Every node needs the same Python, torch and stoker as this machine. Install them there, or "
    "name them in ray.init(runtime_env=...). Ray says:"
)


def _letter_for(message: Any) -> letters.Forward:
    if isinstance(message, Load):
        message = message._replace(order=shipment.self_contained(message.order))
    return letters.Forward(message)


class _Tap(Channel):
    """Passes on what is for the worker as soon as it is read, and keeps what concerns slabs."""

    def __init__(self, channel: Channel, tell: Callable[[list[Any]], None]) -> None:
        super().__init__(channel.detach())
        self._tell = tell

    def receive(self) -> list[Delivery]:
        arrived = super().receive()
        own = Grant | Forget | Allow
        if onward := [_letter_for(m) for m, _ in arrived if not isinstance(m, own)]:
            self._tell(onward)
        return [item for item in arrived if isinstance(item[0], own | Load)]


class Relay:
    """Other threads read its attributes, and call `send` and `abandon`."""

    def __init__(self, actor: Actor, channel: Channel, begin: letters.Begin, job: Any) -> None:
        self.cells = progress.private_cells()
        self.begun: letters.Begun | None = None
        self.progress = letters.Progress(b"")
        self.private_bytes: int | None = None
        self.stacks: queue.SimpleQueue[str] = queue.SimpleQueue()
        self.death: Death | None = None
        self.exit_code: int | None = None
        self.host_is_free = False
        self.done = threading.Event()
        self._actor = actor
        self._channel = _Tap(channel, self._tell)
        self._inbox = Inbox(self._channel, progress.private_cells())
        self._bell = Bell()
        self._outgoing: deque[Any] = deque()
        self._errors: deque[BaseException] = deque()
        self._clock_lead = math.inf  # of this machine's monotonic clock over the host's
        self._hung_up = self._abandoned = False
        name = f"stoker-relay-{begin.identity.id}"
        threading.Thread(target=self._run, args=(begin, job), name=name, daemon=True).start()

    def send(self, letter: object) -> None:
        self._outgoing.append(letter)
        self._bell.ring()

    def abandon(self) -> None:
        self._abandoned = True
        self._bell.ring()

    def _run(self, begin: letters.Begin, job: Any) -> None:
        try:
            self._tell([begin], job)
            self._converse()
        except BaseException as error:
            self.death = self._explain(error)
        finally:
            self._errors.clear()
            del self._inbox  # with its slabs
            self._bell.close()
            self._channel.close()
            self.done.set()

    def _converse(self) -> None:
        news = self._ask()
        while self.death is None and not self._abandoned:
            own = [] if self._hung_up else [self._channel.fileno()]
            ready = wait_for([self._bell.fileno(), *own], [], _LOOK_AROUND)
            self._bell.silence()
            if self._outgoing:
                self._tell([self._outgoing.popleft() for _ in range(len(self._outgoing))])
            if not ready.isdisjoint(own):
                self._unless_hung_up(self._inbox.look)
            if news.done():
                news = self._hear(news)
            elif self._errors:
                raise self._errors.popleft()
            elif not ready:
                self._look_around()

    def _look_around(self) -> None:
        self._check_session()
        if not self._actor.has_started:
            if self._actor.has_lost_its_place():
                self.death = self.loss("It had not started yet.")
        elif self._inbox.has_work:
            # An answer that lies on a dead node is awaited for long. A new call fails at once.
            self._tell([])

    def _check_session(self) -> None:
        if not self._actor.session.is_open:
            raise Stopped

    def _tell(self, mail: list[Any], job: Any = None) -> None:
        self._check_session()
        self._actor.tell(mail, job).add_done_callback(self._note_error)

    def _note_error(self, call: Future[None]) -> None:
        if (error := call.exception()) is not None:
            self._errors.append(error)
            self._bell.ring()

    def _ask(self) -> Future[list[Any]]:
        self._check_session()
        news = self._actor.news()
        news.add_done_callback(self._bell.ring)
        return news

    def _hear(self, news: Future[list[Any]]) -> Future[list[Any]]:
        items = news.result()
        if not any(isinstance(item, letters.Ended) for item in items):
            news = self._ask()  # the next batch travels while this one is copied
        for item in items:
            if isinstance(item, letters.Delivery):
                self._unless_hung_up(self._deliver, item)
            elif isinstance(item, letters.Progress):
                self.cells[: len(item.cells) // 8] = memoryview(item.cells).cast("q")
                self.progress = item
            elif isinstance(item, letters.Begun):
                self.begun, self._actor.node, self._actor.has_started = item, item.node, True
            elif isinstance(item, letters.Weight):
                self.private_bytes = item.private_bytes
            elif isinstance(item, letters.Stack):
                _remember(item.sources)
                self.stacks.put(item.dump)
            else:
                _remember(item.sources)
                self.death, self.exit_code = item.death, item.exit_code
                self.host_is_free = not item.death.hopeless
        items.clear()  # which lets go of the object store's copy
        return news

    def _unless_hung_up(self, action: Callable[..., None], *args: Any) -> None:
        if not self._hung_up:
            with contextlib.suppress(Stopped):
                action(*args)
            self._hung_up = self._channel.peer_gone

    def _deliver(self, delivery: letters.Delivery) -> None:
        message, arrived = pickle.loads(delivery.message), time.monotonic()
        if isinstance(message, Result):
            self._inbox.next_work()  # the task that this answers, for its allowance
            arena = Arena(self._inbox.slab_for)
            try:
                if delivery.pieces:
                    block = arena.allocate(max(at + data.size for at, data in delivery.pieces))
                    for offset, data in delivery.pieces:
                        block[offset : offset + data.size] = data
            except MemoryError as error:
                failure = Failure.capture(error, "in the training process")
                message = message._replace(outcome=failure)
            slab = arena.slab
            use = None if slab is None else SlabUse(slab.name, slab.reserved, True)
            self._clock_lead = min(self._clock_lead, arrived - delivery.sent)
            timing = message.timing._replace(began=message.timing.began + self._clock_lead)
            message = message._replace(slab=use, timing=timing)
        self._channel.send(message)

    def _explain(self, error: BaseException) -> Death:
        kinds = import_ray().exceptions
        if not self._actor.session.is_open:
            cause = "ray.shutdown() was called. Close the loader first."
            return Death("has lost its cluster", cause, hopeless=True)
        # A call also raises when its node's object store has just gone.
        raised = isinstance(error, kinds.RayTaskError) and not self._actor.has_started
        if (
            (raised and not isinstance(getattr(error, "cause", None), kinds.RayError | OSError))
            or isinstance(error, kinds.RuntimeEnvSetupError)
            or getattr(error, "actor_init_failed", False)
        ):
            return Death("cannot start", f"{_NEEDS}\n{error}", hopeless=True)
        if isinstance(error, kinds.RayError):
            return self.loss("Ray says: " + " ".join(str(error).split()))
        trace = "".join(traceback.format_exception(error))
        return Death("cannot go on", f"Its results cannot be taken in.\n{trace}", hopeless=True)

    def loss(self, reason: str) -> Death:
        cause = f"Its node went down or ran out of memory, or the actor was killed. {reason}"
        return Death("was lost with its Ray actor", cause, lost_with=self._actor.node or "")


def _remember(sources: dict[str, list[str]]) -> None:
    for file, lines in sources.items():
        if not os.path.exists(file):
            linecache.cache[file] = sum(map(len, lines)), None, lines, file
