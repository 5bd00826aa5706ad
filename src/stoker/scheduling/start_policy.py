"""Where a loader's batches are loaded: in forked or spawned workers, in one, or in none."""

from __future__ import annotations

import enum
from dataclasses import dataclass, field
from typing import NamedTuple


class Hazard(NamedTuple):
    """A reason why more than `max_workers` workers would hang or give wrong data."""

    max_workers: int
    problem: str
    fix: str


class ConnectionUse(enum.IntFlag):
    """The circumstances in which a worker has read from a connection that it inherited."""

    UNDER_LOCK = enum.auto()  # one that processes share
    BY_WORKER_ID = enum.auto()  # the dataset knows which worker it is in
    REQUEST_SENT = enum.auto()  # it was taken for a log, so its answer awaits the next reader


@dataclass
class StartHistory:
    """What a loader has seen of its workers, and keeps for later epochs."""

    fork_problem: str = ""  # what forked workers did, if they are not to be used
    spawn_problem: str = ""  # why the dataset cannot reach a spawned worker
    spawn_works: bool = False  # one has loaded what a forked worker could not
    trials: int = 0  # of a batch in a second process, beside a worker that may be merely slow
    fork_server_fails: bool = False
    hazard: Hazard | None = None  # that showed only while loading
    # The causes of faults that spawning was tried for, and did not cure.
    not_the_forks_fault: set[object] = field(default_factory=set)
    # By inode, the inherited connections that loading needs: each with its worker, or None for all.
    connections: dict[int, int | None] = field(default_factory=dict)
    samples_are_compared: bool = False  # a map-style dataset's workers have given enough of them

    def grant_connection(self, inode: int, worker: int, workers: int, use: ConnectionUse) -> bool:
        """Leave it to this worker, if no other worker can then take its answers."""
        if ConnectionUse.UNDER_LOCK in use:
            self.connections[inode] = None
        elif workers == 1:
            self.connections[inode] = worker
        elif ConnectionUse.BY_WORKER_ID in use:
            self.connections.setdefault(inode, worker)
        return inode in self.granted_to(worker)

    def granted_to(self, worker: int) -> frozenset[int]:
        return frozenset(key for key, owner in self.connections.items() if owner in (None, worker))


class StartPlan(NamedTuple):
    """How many workers start, by which method, and why."""

    workers: int
    method: str  # "fork", "spawn", "forkserver", "ray", or "none" without workers
    reason: str
    hazard: Hazard | None = None  # to warn of


class StartPolicy(NamedTuple):
    """The choice of a start method, from what was asked for and what has been seen since."""

    usual_method: str  # torch's choice, or "ray"
    is_explicit: bool  # multiprocessing_context was given
    may_resort_to_fork: bool  # Python's default is another method, but Linux can still fork

    def method(self, history: StartHistory) -> str:
        if self.may_resort_to_fork and history.spawn_problem:
            return "fork"
        if self.usual_method == "fork" and history.fork_problem:
            return "spawn"
        return self.usual_method

    def plan(self, workers: int, hazard: Hazard | None, history: StartHistory) -> StartPlan:
        """`hazard` is the audit's, for workers that start by `method`."""
        method = self.method(history)
        hazards = [found for found in (history.hazard, hazard) if found is not None]
        if hazards:
            worst = min(hazards, key=lambda found: found.max_workers)
            if not worst.max_workers:
                return StartPlan(0, "none", worst.problem, worst)
            return StartPlan(1, method, f"There is one worker, because {worst.problem}.", worst)
        return StartPlan(workers, method, self._reason(method, history))

    def _reason(self, method: str, history: StartHistory) -> str:
        if method == "ray":
            return 'executor="ray" was given.'
        if method == "spawn" != self.usual_method:
            return f"A forked worker {history.fork_problem}."
        if method != self.usual_method:
            return "The dataset cannot be pickled, as multiprocessing's default here would need."
        if self.is_explicit:
            return "multiprocessing_context was given."
        return "That is multiprocessing's default here, and so torch's."
