"""One worker's place in the pool, and what can be seen of the process that fills it."""

from __future__ import annotations

import enum
import signal
from collections import deque
from typing import NamedTuple

from stoker.fetch import reports, worker_status
from stoker.fetch.worker_status import CONNECTION, CONNECTION_USE, Activity, Phase
from stoker.pool import probes
from stoker.pool.handle import Proof, Worker
from stoker.scheduling.scheduler import Task
from stoker.scheduling.stalls import StallClock
from stoker.scheduling.start_policy import ConnectionUse
from stoker.transport.slab import Slab, SlabId
from stoker.worker.arguments import WorkerSetup

# Seconds.
_SUSPECT_AFTER = 0.2
_IDLE_WAIT = 2.5
_SIGCONT_AFTER = 5.0
MAX_START_SECONDS = 60.0  # for a replacement or an actor, which `timeout` does not count


class Symptom(enum.Enum):
    """What a look at a worker can find."""

    EXITED = enum.auto()
    DEADLOCKED = enum.auto()
    IDLE_WAIT = enum.auto()  # see probes.IdleWait
    WAS_SUSPENDED = enum.auto()  # and has been sent SIGCONT
    STALLED = enum.auto()  # for so long that a report is due


class WorkerStatus(NamedTuple):
    """A read-only view of one worker at one moment."""

    id: int
    name: str  # for reports, as is the next
    where: str
    method: str
    started: float
    activity: Activity
    task: Task | None  # that it is on
    oldest_task: Task | None  # that it has not answered, unless it waits for memory
    samples_in_flight: int
    stalled: float  # seconds
    is_replacement: bool
    has_loaded: bool  # this process has loaded a sample
    would_repeat_records: bool  # a replacement would repeat records
    in_native_code: bool  # as far as a deadlock proof has shown
    missing_threads: list[str]
    connection: int  # the inode of an inherited one that it has read from, or 0
    connection_use: ConnectionUse


class WorkerSlot:
    """A worker's place in the pool, which outlasts the processes that fill it."""

    def __init__(
        self, setup: WorkerSetup, worker: Worker, tasks: deque[Task], stall_warning: float
    ) -> None:
        self.setup = setup
        self.state = setup.state  # after the last result received
        self.tasks = tasks  # the scheduler's queue, which only the scheduler changes
        self.has_cursor = False  # __getitem__ reads one record after another, whatever its index
        self.gave_data = False  # for an IterableDataset: in this epoch, and it has more to give
        self.is_replacement = False
        self.trial: WorkerSlot | None = None  # another process, which tries its oldest task too
        self._stall_warning = stall_warning
        self.fill(worker)

    def fill(self, worker: Worker) -> None:
        self.worker = worker
        self.channel = worker.channel
        self.descriptor = worker.channel.fileno()
        self.exit_descriptors = worker.exit_descriptors()
        self.granted: dict[SlabId, Slab] = {}
        self.known: set[SlabId] = set()
        self.bytes_needed = 0  # while it waits for an allowance
        self.messages = 0
        self.has_answered = False
        self.last_task: int | None = None  # that it has been sent, if it is to be replaced then
        self.stalled = 0.0
        self._clock = StallClock(self._stall_warning)
        self._forget_stall()

    def _forget_stall(self) -> None:
        self._proof: Proof | None = None
        self._idle_wait: probes.IdleWait | None = None
        self._sent_sigcont = False

    @property
    def is_starting(self) -> bool:
        return not self.messages and self.worker.activity().phase is not Phase.IDLE

    def check(self, now: float, *, joining: bool, is_iterable: bool) -> Symptom | None:
        """Called a few times a second while the loop waits."""
        worker = self.worker
        if not worker.is_alive() and not self.channel.has_input():
            return Symptom.EXITED  # its children kept its descriptors open
        # A cluster takes seconds to start an actor, which is no stall of the dataset's.
        has_no_host = not worker.pid and now - worker.started < MAX_START_SECONDS
        busy = (bool(self.tasks) or joining) and not self.bytes_needed and not has_no_host
        activity = worker.activity()
        doing = (worker.pid, activity, self.messages) if busy else None
        self.stalled = self._clock.observe(doing, now) - worker.lag
        if self.stalled < min(_SUSPECT_AFTER, self._stall_warning):
            self._forget_stall()
            return None
        if activity.phase is not Phase.LAUNCHING:
            self._proof = self._proof or worker.deadlock_proof()
            if self._proof.holds():
                return Symptom.DEADLOCKED
        if self.stalled >= _SIGCONT_AFTER and not self._sent_sigcont and worker.is_suspended():
            self._sent_sigcont = True
            worker.signal(signal.SIGCONT)
            return Symptom.WAS_SUSPENDED
        if self._clock.report_due(self.stalled):
            return Symptom.STALLED
        if worker.missing_threads and self.tasks:
            self._idle_wait = self._idle_wait or probes.IdleWait(worker.pid, worker.status)
            if self._idle_wait.seconds(is_iterable=is_iterable) >= _IDLE_WAIT:
                return Symptom.IDLE_WAIT
        return None

    def status(self, *, is_iterable: bool) -> WorkerStatus:
        worker = self.worker
        activity = worker.activity()
        task = next((task for task in self.tasks if task.number == activity.task), None)
        request = None if task is None else task.request
        return WorkerStatus(
            id=self.setup.id,
            name=f"DataLoader worker ({worker.label}, worker {self.setup.id})",
            where=reports.whereabouts(activity, request, is_iterable=is_iterable),
            method=worker.method,
            started=worker.started,
            activity=activity,
            task=task,
            oldest_task=self.tasks[0] if self.tasks and not self.bytes_needed else None,
            samples_in_flight=len(worker_status.in_flight(worker.status)),
            stalled=self.stalled,
            is_replacement=self.is_replacement,
            has_loaded=self.gave_data or activity.position > 0,
            would_repeat_records=self.gave_data and (is_iterable or self.has_cursor),
            in_native_code=self._proof is not None and self._proof.in_native_code,
            missing_threads=worker.missing_threads,
            connection=worker.status[CONNECTION],
            connection_use=ConnectionUse(worker.status[CONNECTION_USE]),
        )
