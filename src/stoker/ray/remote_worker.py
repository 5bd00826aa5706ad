"""A worker on another machine, as the training process holds it.

Its relay thread takes slabs as a local worker does. So batches arrive in ordinary writable memory,
within memory_limit, and are copied there while the loop is in its step.
"""

from __future__ import annotations

import contextlib
import linecache
import math
import os
import pickle
import queue
import signal
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from stoker.fetch import worker_status
from stoker.fetch.failure import Failure
from stoker.fetch.worker_status import Activity, Stopped
from stoker.pool.handle import Death
from stoker.pool.probes import ExitDescriber
from stoker.ray import messages, payload
from stoker.ray.actors import Actor
from stoker.ray.session import import_ray
from stoker.ray.wakeup import WakeupPipe
from stoker.transport.arena import Arena
from stoker.transport.channel import Channel, Delivery, wait_for
from stoker.worker import signals
from stoker.worker.inbox import Inbox
from stoker.worker.protocol import Allow, Forget, Grant, Load, Result, SlabUse

_LIVENESS_INTERVAL = 1.0  # seconds
_REPLY_TIMEOUT = 3.0
_NODE_REQUIREMENTS = (
    "Every node needs the same Python, torch and stoker as this machine. Install them there, or "
    "name them in ray.init(runtime_env=...). Ray says:"
)


def _forwarded(message: Any) -> messages.Forward:
    if isinstance(message, Load):
        message = message._replace(request=payload.self_contained(message.request))
    return messages.Forward(message)


class _ForwardingChannel(Channel):
    """A channel that forwards the worker's messages as they are read, and keeps those on slabs."""

    def __init__(self, channel: Channel, forward: Callable[[list[Any]], None]) -> None:
        super().__init__(channel.detach())
        self._forward = forward

    def receive(self) -> list[Delivery]:
        arrived = super().receive()
        own = Grant | Forget | Allow
        if onward := [_forwarded(m) for m, _ in arrived if not isinstance(m, own)]:
            self._forward(onward)
        return [item for item in arrived if isinstance(item[0], own | Load)]


class Relay:
    """A thread that acts as a worker's end of a channel, and talks to the worker's host.

    Other threads read its attributes, and call `send` and `abandon`.
    """

    def __init__(self, actor: Actor, channel: Channel, start: messages.Start, spec: Any) -> None:
        self.status = worker_status.private_status()
        self.process_info: messages.Started | None = None
        self.progress = messages.Progress(b"")
        self.private_bytes: int | None = None
        self.stacks: queue.SimpleQueue[str] = queue.SimpleQueue()
        self.death: Death | None = None
        self.exit_code: int | None = None
        self.host_is_free = False
        self.done = threading.Event()
        self._actor = actor
        self._channel = _ForwardingChannel(channel, self._send_to_host)
        self._inbox = Inbox(self._channel, worker_status.private_status())
        self._wakeup = WakeupPipe()
        self._outgoing: deque[Any] = deque()
        self._errors: deque[BaseException] = deque()
        self._clock_offset = math.inf  # of this machine's monotonic clock over the host's
        self._hung_up = False
        self._abandoned = False
        name = f"stoker-relay-{start.setup.id}"
        threading.Thread(target=self._run, args=(start, spec), name=name, daemon=True).start()

    def send(self, command: object) -> None:
        self._outgoing.append(command)
        self._wakeup.wake()

    def abandon(self) -> None:
        self._abandoned = True
        self._wakeup.wake()

    def _run(self, start: messages.Start, spec: Any) -> None:
        try:
            self._send_to_host([start], spec)
            self._loop()
        except BaseException as error:
            self.death = self._explain(error)
        finally:
            self._errors.clear()
            del self._inbox  # with its slabs
            self._wakeup.close()
            self._channel.close()
            self.done.set()

    def _loop(self) -> None:
        reply = self._poll_host()
        while self.death is None and not self._abandoned:
            own = [] if self._hung_up else [self._channel.fileno()]
            ready = wait_for([self._wakeup.fileno(), *own], [], _LIVENESS_INTERVAL)
            self._wakeup.clear()
            if self._outgoing:
                self._send_to_host([self._outgoing.popleft() for _ in range(len(self._outgoing))])
            if not ready.isdisjoint(own):
                self._unless_hung_up(self._inbox.look)
            if reply.done():
                reply = self._handle_reply(reply)
            elif self._errors:
                raise self._errors.popleft()
            elif not ready:
                self._check_liveness()

    def _check_liveness(self) -> None:
        self._check_session()
        if not self._actor.has_started:
            if self._actor.has_lost_placement():
                self.death = self.loss("It had not started yet.")
        elif self._inbox.has_work:
            # An answer that lies on a dead node is awaited for long. A new call fails at once.
            self._send_to_host([])

    def _check_session(self) -> None:
        if not self._actor.session.is_open:
            raise Stopped

    def _send_to_host(self, commands: list[Any], spec: Any = None) -> None:
        self._check_session()
        self._actor.send(commands, spec).add_done_callback(self._note_error)

    def _note_error(self, call: Future[None]) -> None:
        if (error := call.exception()) is not None:
            self._errors.append(error)
            self._wakeup.wake()

    def _poll_host(self) -> Future[list[Any]]:
        self._check_session()
        reply = self._actor.poll()
        reply.add_done_callback(self._wakeup.wake)
        return reply

    def _handle_reply(self, reply: Future[list[Any]]) -> Future[list[Any]]:
        items = reply.result()
        if not any(isinstance(item, messages.Ended) for item in items):
            reply = self._poll_host()  # the next batch travels while this one is copied
        for item in items:
            if isinstance(item, messages.Delivery):
                self._unless_hung_up(self._deliver, item)
            elif isinstance(item, messages.Progress):
                self.status[: len(item.status) // 8] = memoryview(item.status).cast("q")
                self.progress = item
            elif isinstance(item, messages.Started):
                self.process_info = item
                self._actor.node = item.node
                self._actor.has_started = True
            elif isinstance(item, messages.MemoryUse):
                self.private_bytes = item.private_bytes
            elif isinstance(item, messages.Stack):
                _cache_sources(item.sources)
                self.stacks.put(item.dump)
            else:
                _cache_sources(item.sources)
                self.death = item.death
                self.exit_code = item.exit_code
                self.host_is_free = not item.death.fatal
        items.clear()  # which lets go of the object store's copy
        return reply

    def _unless_hung_up(self, action: Callable[..., None], *args: Any) -> None:
        if not self._hung_up:
            with contextlib.suppress(Stopped):
                action(*args)
            self._hung_up = self._channel.peer_gone

    def _deliver(self, delivery: messages.Delivery) -> None:
        message = pickle.loads(delivery.message)
        arrived = time.monotonic()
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
            self._clock_offset = min(self._clock_offset, arrived - delivery.sent)
            timing = message.timing._replace(began=message.timing.began + self._clock_offset)
            message = message._replace(slab=use, timing=timing)
        self._channel.send(message)

    def _explain(self, error: BaseException) -> Death:
        kinds = import_ray().exceptions
        if not self._actor.session.is_open:
            cause = "ray.shutdown() was called. Close the loader first."
            return Death("has lost its cluster", cause, fatal=True)
        # A call also raises when its node's object store has just gone.
        raised = isinstance(error, kinds.RayTaskError) and not self._actor.has_started
        if (
            (raised and not isinstance(getattr(error, "cause", None), kinds.RayError | OSError))
            or isinstance(error, kinds.RuntimeEnvSetupError)
            or getattr(error, "actor_init_failed", False)
        ):
            return Death("cannot start", f"{_NODE_REQUIREMENTS}\n{error}", fatal=True)
        if isinstance(error, kinds.RayError):
            return self.loss("Ray says: " + " ".join(str(error).split()))
        trace = "".join(traceback.format_exception(error))
        return Death("cannot go on", f"Its results cannot be taken in.\n{trace}", fatal=True)

    def loss(self, reason: str) -> Death:
        cause = f"Its node went down or ran out of memory, or the actor was killed. {reason}"
        return Death("was lost with its Ray actor", cause, lost_with=self._actor.node or "")


def _cache_sources(sources: dict[str, list[str]]) -> None:
    for file, lines in sources.items():
        if not os.path.exists(file):
            linecache.cache[file] = sum(map(len, lines)), None, lines, file


class RemoteProcess:
    """The part of `multiprocessing.Process` that outside code reads of torch's workers."""

    def __init__(self, relay: Relay) -> None:
        self._relay = relay

    @property
    def pid(self) -> int | None:
        process_info = self._relay.process_info
        return None if process_info is None else process_info.pid

    @property
    def exitcode(self) -> int | None:
        return self._relay.exit_code

    @property
    def private_bytes(self) -> int | None:
        """As its host last found them."""
        return self._relay.private_bytes if self.is_alive() else None

    def is_alive(self) -> bool:
        return not self._relay.done.is_set()


class RemoteWorker:
    """A `Worker` that runs in a Ray actor. It is its own deadlock proof: its host checks."""

    method = "ray"
    in_native_code = False  # matters only for workers forked from the training process

    def __init__(
        self, actor: Actor, start: messages.Start, spec: Any, on_end: Callable[[Actor, bool], None]
    ) -> None:
        """`on_end` gets the actor back, and learns whether it can host another worker."""
        self.started = time.monotonic()
        self._actor: Actor | None = actor
        self._on_end = on_end
        self._answers = True
        self.missing_threads: list[str] = []
        self.channel, theirs = Channel.pair()
        self._relay = Relay(actor, theirs, start, spec)
        self.process = RemoteProcess(self._relay)
        self.status = self._relay.status
        self.spare_sigterm(signals.script_handles_sigterm())

    @property
    def pid(self) -> int:
        return self.process.pid or 0

    @property
    def lag(self) -> float:
        moving = self._relay.progress.moving
        return 2 * (messages.PROGRESS_INTERVAL if moving else messages.CHECK_INTERVAL)

    @property
    def label(self) -> str:
        process_info = self._relay.process_info
        return (
            "on Ray"
            if process_info is None
            else f"pid {process_info.pid} on {process_info.address}"
        )

    def exit_descriptors(self) -> list[int]:
        return []

    def needs_more_time(self, *, after_epoch: bool) -> bool:
        return False  # its host stops it, and sees to that

    def children(self) -> list[Any]:
        return []

    def is_alive(self) -> bool:
        return self.process.is_alive()

    def is_suspended(self) -> bool:
        return self._relay.progress.suspended

    def activity(self) -> Activity:
        return worker_status.activity(self.status)

    def deadlock_proof(self) -> RemoteWorker:
        return self

    def holds(self) -> bool:
        return self._relay.progress.deadlocked

    def stack_dump(self) -> str:
        relay = self._relay
        while not relay.stacks.empty():  # answers that came too late
            relay.stacks.get()
        self._answers = True
        if relay.process_info is not None:
            relay.send(messages.DumpStack())
            try:
                return relay.stacks.get(timeout=_REPLY_TIMEOUT)
            except queue.Empty:
                self._answers = False
        return ""

    def silence(self) -> Death | None:
        return None if self._answers else self._relay.loss("It no longer answers.")

    def describe_exit(self, describer: ExitDescriber) -> Death:
        assert self._relay.death is not None  # it is set before the channel ends
        return self._relay.death

    def signal(self, number: int) -> None:
        self._relay.send(messages.Signal(signal.Signals(number).name))

    def spare_sigterm(self, spares: bool) -> None:
        self._relay.send(messages.SpareSigterm(spares))

    def ask_to_stop(self) -> None:
        self._relay.send(messages.Stop())
        self.channel.hang_up()

    def interrupt(self) -> None:
        self.signal(signal.SIGTERM)

    def wait_for_exit(self, deadline: float) -> bool:
        return self._relay.done.wait(max(0.0, deadline - time.monotonic()))

    def dispose(self) -> None:
        relay = self._relay
        actor = self._actor
        self._actor = None
        if actor is None:
            return
        try:
            self.channel.hang_up()
            if relay.process_info is not None:
                relay.send(messages.Kill())
                relay.done.wait(_REPLY_TIMEOUT)
            relay.abandon()
            relay.done.wait(_REPLY_TIMEOUT)
        finally:
            relay.abandon()
            self.channel.close()
            self._on_end(actor, relay.host_is_free)
