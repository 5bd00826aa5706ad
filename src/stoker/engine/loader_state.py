"""What a loader keeps from one iterator to the next."""

from __future__ import annotations

import threading
import weakref
from collections import deque
from typing import TYPE_CHECKING, Any

from stoker.engine.checkpointer import Checkpointer
from stoker.engine.metrics import Metrics
from stoker.engine.read_ahead import Consumer
from stoker.errors import Kind, log, warn
from stoker.fetch.executors import EventLoops
from stoker.scheduling.start_policy import StartHistory
from stoker.scheduling.worker_autotuner import WorkerAutotuner
from stoker.system.lazy import lazy_property
from stoker.transport.slab_pool import SlabPool

if TYPE_CHECKING:
    from stoker.ray.pool import IdleActors

_MAX_REPAIRS_NOTED = 100
# Loaders that keep their slabs while they are idle: one for training, and one for validation.
_MAX_IDLE_SLAB_POOLS = 2
_idle_slab_owners: deque[weakref.ref[Resources]] = deque()


class Warnings:
    """A loader's voice: it tells the user and the observer, and knows what it has said."""

    def __init__(self, metrics: Metrics) -> None:
        self._metrics = metrics
        self._given: set[str] = set()  # kinds, and the texts of repairs

    def warn(self, kind: Kind, message: str) -> None:
        self._given.add(kind)
        if self._metrics.observer is not None:
            self._metrics.observer.noted(kind, message)
        warn(message, kind)

    def warn_once(self, kind: Kind, message: str) -> None:
        if kind not in self._given:
            self.warn(kind, message)

    def has_warned(self, kind: Kind) -> bool:
        return kind in self._given

    def note_fault(self, cause: str, report: str) -> None:
        """Tell the observer why a worker failed, before the warning or error that quotes it."""
        if self._metrics.observer is not None:
            self._metrics.observer.noted(cause, report)

    def note_repair(self, what: str) -> None:
        if what not in self._given and len(self._given) < _MAX_REPAIRS_NOTED:
            self._given.add(what)
            log.info("%s", what)
            if self._metrics.observer is not None:
                self._metrics.observer.noted("repair", what)


class Resources:
    """What is costly to make, and so waits for a loader's next epoch."""

    idle_actors: IdleActors | None = None

    def __init__(self) -> None:
        self.event_loops = EventLoops()
        self._idle_slabs: list[SlabPool] = []

    def borrow_slabs(self) -> SlabPool:
        """An iterator has its slabs to itself, so that two can run in different threads."""
        try:
            return self._idle_slabs.pop()
        except IndexError:
            return SlabPool()

    def keep_slabs(self, slabs: SlabPool) -> None:
        """The loaders that have been idle longest give theirs up."""
        self._free_slabs()
        self._idle_slabs.append(slabs)
        owners = (reference() for reference in list(_idle_slab_owners))
        others = [one for one in owners if one is not None and one._idle_slabs and one is not self]
        while len(others) >= _MAX_IDLE_SLAB_POOLS:
            others.pop(0)._free_slabs()
        _idle_slab_owners.clear()
        _idle_slab_owners.extend(map(weakref.ref, [*others, self]))

    def _free_slabs(self) -> None:
        while self._idle_slabs:
            self.borrow_slabs().clear()

    def close(self) -> None:
        self._free_slabs()
        self.event_loops.close()
        if self.idle_actors is not None:
            self.idle_actors.close()


class LoaderState:
    """The parts of a loader that outlive its iterators. Each goes only where it is used."""

    epochs = 0  # that have begun
    finished_streams = 0, 0  # epochs and their batches, which ranks compare under "warn"
    autotuner: WorkerAutotuner | None = None
    last_shuffle: object = None  # see checks.check_shuffle

    def __init__(self) -> None:
        self.metrics = Metrics()
        self.warnings = Warnings(self.metrics)
        self.checkpointer = Checkpointer()
        self.consumer = Consumer()
        self.home_thread = threading.get_ident()
        self._iterators: list[weakref.ref[Any]] = []

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of a loader starts afresh."""
        return LoaderState, ()

    @lazy_property
    def resources(self) -> Resources:
        return Resources()

    @lazy_property
    def start_history(self) -> StartHistory:
        return StartHistory()

    def add_iterator(self, iterator: Any) -> None:
        alive = [reference for reference in self._iterators if reference() is not None]
        self._iterators = [*alive, weakref.ref(iterator)]

    def iterators(self) -> list[Any]:
        return [found for reference in self._iterators if (found := reference()) is not None]
