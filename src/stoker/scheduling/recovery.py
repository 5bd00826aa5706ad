"""What to do about a worker that died, deadlocked or timed out. One instance serves an epoch."""

from __future__ import annotations

import enum
from collections.abc import Hashable
from dataclasses import dataclass


class Cause(enum.Enum):
    DIED = enum.auto()
    DEADLOCKED = enum.auto()
    TIMED_OUT = enum.auto()
    NEEDS_CUDA = enum.auto()


class Verdict(enum.Enum):
    RESTART = enum.auto()
    READ_ONE_BY_ONE = enum.auto()  # restart, to find the key that kills __getitems__
    DROP_SAMPLE = enum.auto()  # restart without it
    GO_FRESH = enum.auto()
    GO_LOCAL = enum.auto()
    FAIL_REPLAY = enum.auto()
    FAIL_SAMPLE = enum.auto()
    FAIL_BATCH = enum.auto()
    FAIL_RESTARTS = enum.auto()


@dataclass(frozen=True)
class Fault:
    cause: Cause
    worker: int
    forked: bool
    sample: Hashable | None = None  # where it struck, if in one sample
    batch: Hashable | None = None  # where it struck, if in __getitems__ or the search that follows
    would_replay: bool = False  # a new worker would repeat records
    may_work_locally: bool = False  # something that the dataset needs stayed in the parent


class Recovery:
    def __init__(self, max_restarts: int, *, may_drop: bool) -> None:
        self._max_restarts = max_restarts
        self._may_drop = may_drop
        self._charges: list[Hashable | None] = []  # for each restart, where the fault struck
        self._struck: set[Hashable] = set()
        self._searched: set[Hashable] = set()
        self._forked_again: set[int] = set()
        self.fresh_is_possible = True

    def finished(self, samples: set[Hashable]) -> None:
        """These did load at the second try, so their restarts were not the samples' doing."""
        self._struck -= samples

    def decide(self, fault: Fault) -> Verdict:
        if fault.would_replay:
            return Verdict.FAIL_REPLAY
        if fault.cause is Cause.NEEDS_CUDA:
            return Verdict.GO_FRESH if self.fresh_is_possible else Verdict.GO_LOCAL
        if fault.cause is Cause.DEADLOCKED and (verdict := self._down_the_ladder(fault)):
            return verdict
        timed_out = fault.cause is Cause.TIMED_OUT
        if fault.sample is not None:
            if timed_out or fault.sample in self._struck or fault.batch in self._searched:
                return self._convict(fault)
        elif fault.batch is not None and (timed_out or fault.batch in self._struck):
            if fault.batch in self._searched:
                return Verdict.FAIL_BATCH
            self._searched.add(fault.batch)
            return Verdict.READ_ONE_BY_ONE
        return self._charge(fault)

    def _down_the_ladder(self, fault: Fault) -> Verdict | None:
        if fault.forked and fault.worker not in self._forked_again:
            # A bad moment to fork strikes every worker at once, and costs one restart.
            shares_a_charge = bool(self._forked_again)
            self._forked_again.add(fault.worker)
            if shares_a_charge:
                self._strike(fault)
                return Verdict.RESTART
            return self._charge(fault)
        if fault.forked and self.fresh_is_possible:
            return Verdict.GO_FRESH
        return Verdict.GO_LOCAL if fault.may_work_locally else None

    def _convict(self, fault: Fault) -> Verdict:
        if not self._may_drop:
            return Verdict.FAIL_SAMPLE
        charged_to_errors = {fault.sample, fault.batch} - {None}
        self._charges = [place for place in self._charges if place not in charged_to_errors]
        return Verdict.DROP_SAMPLE

    def _strike(self, fault: Fault) -> Hashable | None:
        place = fault.sample if fault.sample is not None else fault.batch
        if place is not None:
            self._struck.add(place)
        return place

    def _charge(self, fault: Fault) -> Verdict:
        self._charges.append(self._strike(fault))
        # A restart for a sample that may yet be dropped does not count until that is known.
        certain = [p for p in self._charges if not (self._may_drop and p in self._struck)]
        return Verdict.FAIL_RESTARTS if len(certain) > self._max_restarts else Verdict.RESTART
