"""What to do about a worker that died, hung or timed out."""

from __future__ import annotations

import enum
from collections.abc import Hashable
from dataclasses import dataclass

from stoker.scheduling.start_policy import StartHistory


class Cause(enum.Enum):
    """What was seen of a worker. The value completes "A forked worker ..."."""

    KILLED = "was killed"
    TIMED_OUT = "timed out"
    CRASHED = "crashed"
    DEADLOCKED = "deadlocked"
    BLOCKED = "waited for threads that a fork does not copy"
    REFUSED = "raised an error about being forked"
    SHARED_CONNECTION = "read from a connection that it inherited"


class Action(enum.Enum):
    """What to do about a fault."""

    RESTART = enum.auto()
    READ_ONE_BY_ONE = enum.auto()  # restart, to find the key that kills __getitems__
    DROP_SAMPLE = enum.auto()  # restart without it
    RESTART_WITH_SPAWN = enum.auto()
    LOAD_IN_PROCESS = enum.auto()
    FAIL_REPEATS = enum.auto()
    FAIL_SAMPLE = enum.auto()
    FAIL_BATCH = enum.auto()
    FAIL_RESTARTS = enum.auto()


# Forking again could not end differently.
_CERTAIN = (Cause.BLOCKED, Cause.REFUSED, Cause.SHARED_CONNECTION)


@dataclass(frozen=True)
class Fault:
    """A worker's failure, and what is known about it."""

    cause: Cause
    worker: int
    forked: bool
    sample: Hashable | None = None  # that it was on, if that is certain
    batch: Hashable | None = None  # that it was on, in __getitems__ or the search that follows
    would_repeat_records: bool = False  # a new worker would repeat records
    has_loaded: bool = False  # this process had loaded other samples
    may_work_in_process: bool = False  # something that the dataset needs stayed in the parent


class Recovery:
    """The decisions about one epoch's faults.

    A crash or a deadlock in a forked worker is tried in another fork, and then in a spawned
    worker. A sample is blamed only if it fails there too, or if none can be started. A kill
    or a timeout is no sign of the fork: its sample is blamed at the second kill, or at once.
    """

    def __init__(self, max_restarts: int, history: StartHistory, *, may_drop: bool) -> None:
        self._max_restarts = max_restarts
        self._history = history
        self._may_drop = may_drop
        self._restarts: list[Hashable | None] = []  # for each, the sample or batch it was on
        self._failed_once: set[Hashable] = set()
        self._searched: set[Hashable] = set()
        self._forked_again: set[int] = set()

    def loaded(self, worker: int, suspects: set[Hashable]) -> None:
        """These did load at a later try, so their restarts were not the samples' doing."""
        self._failed_once -= suspects
        self._forked_again.discard(worker)

    def decide(self, fault: Fault) -> Action:
        if fault.would_repeat_records:
            return Action.FAIL_REPEATS
        if fault.cause in _CERTAIN:
            can_spawn = fault.forked and not self._history.spawn_problem
            return Action.RESTART_WITH_SPAWN if can_spawn else Action.LOAD_IN_PROCESS
        if fault.cause in (Cause.CRASHED, Cause.DEADLOCKED) and (
            action := self._next_start_method(fault)
        ):
            return action
        timed_out = fault.cause is Cause.TIMED_OUT
        if fault.sample is not None:
            if timed_out or fault.sample in self._failed_once or fault.batch in self._searched:
                return self._blame_sample(fault)
        elif fault.batch is not None and (timed_out or fault.batch in self._failed_once):
            if fault.batch in self._searched:
                return Action.FAIL_BATCH
            self._searched.add(fault.batch)
            return Action.READ_ONE_BY_ONE
        return self._count_restart(fault)

    def _next_start_method(self, fault: Fault) -> Action | None:
        history = self._history
        if fault.forked and history.fork_problem:
            self._note_failure(fault)
            return Action.RESTART_WITH_SPAWN
        if fault.forked and fault.cause not in history.not_the_forks_fault:
            if fault.worker not in self._forked_again:
                return self._fork_again(fault)
            if not history.spawn_problem:
                self._note_failure(fault)
                return Action.RESTART_WITH_SPAWN
        in_process = fault.cause is Cause.DEADLOCKED and fault.may_work_in_process
        return Action.LOAD_IN_PROCESS if in_process else None

    def _fork_again(self, fault: Fault) -> Action:
        """What a fork breaks, it breaks in every worker at once, and that costs one restart."""
        at_once = bool(self._forked_again) and (
            fault.cause is Cause.DEADLOCKED or not fault.has_loaded
        )
        self._forked_again.add(fault.worker)
        if not at_once:
            return self._count_restart(fault)
        self._note_failure(fault)
        return Action.RESTART

    def _blame_sample(self, fault: Fault) -> Action:
        if not self._may_drop:
            return Action.FAIL_SAMPLE
        counted_as_errors = {fault.sample, fault.batch} - {None}
        self._restarts = [each for each in self._restarts if each not in counted_as_errors]
        return Action.DROP_SAMPLE

    def _note_failure(self, fault: Fault) -> Hashable | None:
        suspect = fault.sample if fault.sample is not None else fault.batch
        if suspect is not None:
            self._failed_once.add(suspect)
        return suspect

    def _count_restart(self, fault: Fault) -> Action:
        self._restarts.append(self._note_failure(fault))
        # A restart for a sample that may yet be dropped does not count until that is known.
        certain = [r for r in self._restarts if not (self._may_drop and r in self._failed_once)]
        return Action.FAIL_RESTARTS if len(certain) > self._max_restarts else Action.RESTART
