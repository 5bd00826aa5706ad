"""A worker on another machine, as the training process holds it."""

from __future__ import annotations

import queue
import signal
import time
from collections.abc import Callable
from typing import Any

from stoker.fetching import progress
from stoker.fetching.progress import Activity
from stoker.transport.channel import Channel
from stoker.workers import signals
from stoker.workers.cluster import letters
from stoker.workers.cluster.actors import Actor
from stoker.workers.cluster.relay import Relay
from stoker.workers.probes import Coroner
from stoker.workers.worker import Death

_TO_ANSWER = 3.0  # seconds


class RemoteProcess:
    def __init__(self, relay: Relay) -> None:
        self._relay = relay

    @property
    def pid(self) -> int | None:
        begun = self._relay.begun
        return None if begun is None else begun.pid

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
    """It is also its own deadlock proof, as its host has done the looking."""

    method = "ray"
    in_native_code = False  # matters only for workers forked from the training process

    def __init__(
        self, actor: Actor, begin: letters.Begin, job: Any, on_end: Callable[[Actor, bool], None]
    ) -> None:
        """`on_end` gets the actor back, and learns whether it can host another worker."""
        self.started = time.monotonic()
        self._actor: Actor | None = actor
        self._on_end = on_end
        self._answers = True
        self.channel, theirs = Channel.pair()
        self._relay = Relay(actor, theirs, begin, job)
        self.process = RemoteProcess(self._relay)
        self.cells = self._relay.cells
        self.spare_sigterm(signals.script_handles_sigterm())

    @property
    def pid(self) -> int:
        return self.process.pid or 0

    @property
    def lag(self) -> float:
        moving = self._relay.progress.moving
        return 2 * (letters.MOVING_INTERVAL if moving else letters.LOOK_INTERVAL)

    @property
    def label(self) -> str:
        begun = self._relay.begun
        return "on Ray" if begun is None else f"pid {begun.pid} on {begun.address}"

    def exit_descriptors(self) -> list[int]:
        return []

    def would_lose_work(self, *, after_epoch: bool) -> bool:
        return False  # its host stops it, and sees to that

    def children(self) -> list[Any]:
        return []

    def is_alive(self) -> bool:
        return self.process.is_alive()

    def is_suspended(self) -> bool:
        return self._relay.progress.suspended

    def activity(self) -> Activity:
        return progress.activity(self.cells)

    def deadlock_proof(self) -> RemoteWorker:
        return self

    def holds(self) -> bool:
        return self._relay.progress.deadlocked

    def stack_dump(self) -> str:
        relay = self._relay
        while not relay.stacks.empty():  # answers that came too late
            relay.stacks.get()
        self._answers = True
        if relay.begun is not None:
            relay.send(letters.DumpStack())
            try:
                return relay.stacks.get(timeout=_TO_ANSWER)
            except queue.Empty:
                self._answers = False
        return ""

    def silence(self) -> Death | None:
        return None if self._answers else self._relay.loss("It no longer answers.")

    def examine(self, coroner: Coroner) -> Death:
        assert self._relay.death is not None  # it is set before the channel ends
        return self._relay.death

    def signal(self, number: int) -> None:
        self._relay.send(letters.Signal(signal.Signals(number).name))

    def spare_sigterm(self, spares: bool) -> None:
        self._relay.send(letters.SpareSigterm(spares))

    def ask_to_stop(self) -> None:
        self._relay.send(letters.Stop())
        self.channel.hang_up()

    def wait_for_exit(self, deadline: float) -> bool:
        return self._relay.done.wait(max(0.0, deadline - time.monotonic()))

    def dispose(self) -> None:
        actor, self._actor, relay = self._actor, None, self._relay
        if actor is None:
            return
        try:
            self.channel.hang_up()
            if relay.begun is not None:
                relay.send(letters.Kill())
                relay.done.wait(_TO_ANSWER)
            relay.abandon()
            relay.done.wait(_TO_ANSWER)
        finally:
            relay.abandon()
            self.channel.close()
            self._on_end(actor, relay.host_is_free)
