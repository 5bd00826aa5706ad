"""Gives each loader its verdict."""

from __future__ import annotations

from dataclasses import dataclass

from stoker.doctor.analysis import failures, memory
from stoker.doctor.analysis.attribution import (
    Cause,
    ThreadTime,
    WaitAttribution,
    attribute_waits,
    wall,
)
from stoker.doctor.analysis.failures import Crash, Hang
from stoker.doctor.analysis.history import LoaderHistory
from stoker.doctor.analysis.memory import LostCache, MemoryGrowth
from stoker.doctor.records import Note
from stoker.doctor.report import Verdict

MIN_WAIT_SHARE = 0.15  # of the loop's time: below this the loader is not what holds it up
MIN_WAIT = 0.1  # seconds in all
LARGE_BATCH = 32 << 20
_USUAL_START = 0.25  # seconds, once: what any loader takes to start its workers


@dataclass(frozen=True)
class LoaderEvidence:
    """All that the analysis has found out about one loader, with the verdict that follows."""

    history: LoaderHistory
    attribution: WaitAttribution
    crash: Crash | None
    wrong_data: list[Note]
    hangs: list[Hang]
    proven_hangs: list[Note]
    out_of_memory: list[Note]
    growth: MemoryGrowth | None
    lost_cache: LostCache | None
    slowness: Verdict  # what the verdict is if nothing fails

    @property
    def verdict(self) -> Verdict:
        if self.crash:
            return "crash"
        if self.wrong_data:
            return "wrong-data"
        if self.is_stuck:
            return "hang"
        return "memory" if self.growth or self.out_of_memory else self.slowness

    @property
    def is_stuck(self) -> bool:
        return bool(self.hangs or self.proven_hangs)

    @property
    def is_slow(self) -> bool:
        """Whether the loop waits for a loader that does deliver."""
        return self.slowness != "not-bottleneck" and not (self.crash or self.is_stuck)

    @property
    def wait_fraction(self) -> float:
        return self.history.waited / (self.history.seconds or 1)

    @property
    def cause(self) -> Cause:
        slowness = self.slowness
        return slowness if slowness in ("startup", "stragglers", "transfer") else "load"

    @property
    def is_outside_the_dataset(self) -> bool:
        """Whether the time is spent in a sampler or a batch_transform, which no worker runs."""
        ticks = self.attribution.ticks["load"]
        outside = wall([tick for tick in ticks if tick.stage == "loop"])
        return self.cause == "load" and outside > max(wall(ticks), self.history.waited) / 2

    @property
    def wait_by_cause(self) -> dict[str, float]:
        waits = self.attribution.waits
        io = self.attribution.io_share
        seconds = {"cpu": waits["load"] * (1 - io), "io": waits["load"] * io}
        seconds |= {str(cause): waited for cause, waited in waits.items() if cause != "load"}
        total = sum(seconds.values()) or 1
        return {
            cause: seconds[cause] / total for cause in sorted(seconds, key=lambda c: -seconds[c])
        }


def judge(history: LoaderHistory) -> LoaderEvidence:
    attribution = attribute_waits(history)
    slowness = _slowness(history, attribution)
    growth = memory.growth(history)
    # A cache matters only if a later epoch would read it, and one that leaks is told as a leak.
    may_repeat = history.recording.ending.how != "exited" and not growth
    cache_matters = slowness != "not-bottleneck" and (len(history.epochs) > 1 or may_repeat)
    return LoaderEvidence(
        history=history,
        attribution=attribution,
        crash=failures.crash(history),
        wrong_data=failures.wrong_data(history),
        hangs=failures.unended_hangs(history, attribution),
        proven_hangs=failures.proven_hangs(history),
        out_of_memory=failures.out_of_memory(history),
        growth=growth,
        lost_cache=memory.lost_cache(history) if cache_matters else None,
        slowness=slowness,
    )


def _slowness(history: LoaderHistory, attribution: WaitAttribution) -> Verdict:
    waits = dict(attribution.waits)
    if not history.workers:
        # Others' use of the cores stretches a short load much more than a step that sleeps.
        waits["load"] *= 1 - attribution.time_used.queued_share
        waits["transfer"] *= 1 - attribution.time_used.queued_share
    elif history.batches == 1 and history.stepped > history.waited:
        return "not-bottleneck"  # the workers would have had the next batch ready
    elif len(history.steps) > 1:
        forgiven = _USUAL_START + attribution.filling / len(history.epochs)
        # A fork queues for a core too, before it can be sampled.
        starting = ThreadTime.of(attribution.ticks["startup"])
        forgiven += max(starting.queued / history.workers, starting.queued_share * waits["startup"])
        waits["startup"] = max(0.0, waits["startup"] - forgiven)
    waited = sum(waits.values())
    # On a busy machine even the first, cold batches of a healthy loader add up to that much.
    running_share = max(1 - attribution.time_used.queued_share, 0.25) if history.workers else 1
    least = MIN_WAIT / running_share
    if waited < least or waited < MIN_WAIT_SHARE * (waited + history.stepped):
        return "not-bottleneck"
    if len(history.epochs) > 1:  # a start that recurs counts in full against the other causes
        waits["startup"] = attribution.waits["startup"]
    # Both also cost more than their own time: in idle workers, and in the samples' allocation.
    waits["stragglers"] *= 1.5
    waits["transfer"] *= 2 if history.batch_bytes >= LARGE_BATCH else 1
    if len(history.epochs) == 1 and history.recording.ending.how != "exited":
        waits["startup"] /= 2  # it would have counted for less in a longer profile
    cause = max(waits, key=waits.__getitem__)
    if cause == "load":
        return "io" if attribution.io_share > 0.5 else "cpu"
    return cause
