"""Gives each loader its verdict."""

from __future__ import annotations

from dataclasses import dataclass

from stoker.doctor.analysis import failures, memory, messages
from stoker.doctor.analysis.attribution import (
    Cause,
    ThreadTime,
    WaitAttribution,
    attribute_waits,
    wall,
)
from stoker.doctor.analysis.failures import Hang
from stoker.doctor.analysis.history import LoaderHistory
from stoker.doctor.analysis.memory import MemoryGrowth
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
    hangs: list[Hang]
    growth: MemoryGrowth | None
    slowness: Verdict  # what the verdict is, hangs and memory apart
    verdict: Verdict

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
    stuck = failures.unended(history, attribution)
    growth = memory.growth(history)
    verdict = slowness = _slowness(history, attribution)
    if stuck or failures.proven(history):
        verdict = "hang"
    elif growth or any(map(messages.says_out_of_memory, history.notes)):
        verdict = "memory"
    return LoaderEvidence(history, attribution, stuck, growth, slowness, verdict)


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
    least = (
        MIN_WAIT / max(1 - attribution.time_used.queued_share, 0.25)
        if history.workers
        else MIN_WAIT
    )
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
