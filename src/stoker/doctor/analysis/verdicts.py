"""The one word for a loader."""

from __future__ import annotations

from dataclasses import dataclass

from stoker.doctor.analysis import blame as blaming
from stoker.doctor.analysis import hangs, memory, messages
from stoker.doctor.analysis.blame import Blame, Cause, Effort, wall
from stoker.doctor.analysis.hangs import Hang
from stoker.doctor.analysis.memory import Growth
from stoker.doctor.analysis.subject import Subject
from stoker.doctor.report import Verdict

WAITING = 0.15  # of the loop's time: below this the loader is not what holds it up
LEAST_WAIT = 0.1  # seconds in all
LARGE_BATCH = 32 << 20
_USUAL_START = 0.25  # seconds, once: what any loader takes to start its workers


@dataclass(frozen=True)
class Case:
    subject: Subject
    blame: Blame
    hangs: list[Hang]
    growth: Growth | None
    slowness: Verdict  # what the verdict is, hangs and memory apart
    verdict: Verdict

    @property
    def wait_fraction(self) -> float:
        return self.subject.waited / (self.subject.seconds or 1)

    @property
    def cause(self) -> Cause:
        slowness = self.slowness
        return slowness if slowness in ("startup", "stragglers", "transfer") else "load"

    @property
    def is_outside_the_dataset(self) -> bool:
        """The time goes on a sampler or a batch_transform, which no worker runs."""
        ticks = self.blame.ticks["load"]
        outside = wall([tick for tick in ticks if tick.stage == "loop"])
        return self.cause == "load" and outside > max(wall(ticks), self.subject.waited) / 2

    @property
    def wait_by_cause(self) -> dict[str, float]:
        waits, io = self.blame.waits, self.blame.io_share
        seconds = {"cpu": waits["load"] * (1 - io), "io": waits["load"] * io}
        seconds |= {str(cause): waited for cause, waited in waits.items() if cause != "load"}
        total = sum(seconds.values()) or 1
        return {
            cause: seconds[cause] / total for cause in sorted(seconds, key=lambda c: -seconds[c])
        }


def judge(subject: Subject) -> Case:
    blame = blaming.assign(subject)
    stuck, growth = hangs.unended(subject, blame), memory.growth(subject)
    verdict = slowness = _slowness(subject, blame)
    if stuck or hangs.proven(subject):
        verdict = "hang"
    elif growth or any(map(messages.says_out_of_memory, subject.notes)):
        verdict = "memory"
    return Case(subject, blame, stuck, growth, slowness, verdict)


def _slowness(subject: Subject, blame: Blame) -> Verdict:
    waits = dict(blame.waits)
    if not subject.workers:
        # Others' use of the cores stretches a short load much more than a step that sleeps.
        waits["load"] *= 1 - blame.effort.queued_share
        waits["transfer"] *= 1 - blame.effort.queued_share
    elif subject.batches == 1 and subject.stepped > subject.waited:
        return "not-bottleneck"  # the workers would have had the next batch ready
    elif len(subject.steps) > 1:
        forgiven = _USUAL_START + blame.filling / len(subject.epochs)
        # A fork queues for a core too, before it can be sampled.
        starting = Effort.of(blame.ticks["startup"])
        forgiven += max(starting.queued / subject.workers, starting.queued_share * waits["startup"])
        waits["startup"] = max(0.0, waits["startup"] - forgiven)
    waited = sum(waits.values())
    # On a busy machine even the first, cold batches of a healthy loader add up to that much.
    least = LEAST_WAIT / max(1 - blame.effort.queued_share, 0.25) if subject.workers else LEAST_WAIT
    if waited < least or waited < WAITING * (waited + subject.stepped):
        return "not-bottleneck"
    if len(subject.epochs) > 1:  # a start that recurs counts in full against the other causes
        waits["startup"] = blame.waits["startup"]
    # Both also cost more than their own time: in idle workers, and in the samples' allocation.
    waits["stragglers"] *= 1.5
    waits["transfer"] *= 2 if subject.batch_bytes >= LARGE_BATCH else 1
    if len(subject.epochs) == 1 and subject.recording.ending.how != "exited":
        waits["startup"] /= 2  # it would have counted for less in a longer watch
    cause = max(waits, key=waits.__getitem__)
    if cause == "load":
        return "io" if blame.io_share > 0.5 else "cpu"
    return cause
