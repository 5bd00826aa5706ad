"""Puts the report together."""

from __future__ import annotations

import signal
from typing import Any

from stoker.doctor import places
from stoker.doctor.analysis import (
    advice,
    findings,
    hangs,
    hotspots,
    plans,
    timeline,
    verdicts,
)
from stoker.doctor.analysis.blame import Effort
from stoker.doctor.analysis.subject import Subject, subjects
from stoker.doctor.analysis.verdicts import Case
from stoker.doctor.records import Crash, Dump, Frame, Made, Recording
from stoker.doctor.report import LoaderReport, Report, count, duration

_ENOUGH_BATCHES = 5
_CROWDED = 0.4  # of the time, queueing for a core
_CAUSES = {
    "cpu": "Loading is limited by CPU time.",
    "io": "Samples mostly wait, on storage, the network or a lock, and leave the cores idle.",
    "stragglers": "A few slow samples hold up everything behind them.",
    "transfer": "Collating batches and handing them over takes the time.",
    "startup": "The time goes on starting an epoch.",
    "memory": "Memory grows as samples are loaded.",
    "hang": "The loader gets stuck.",
    "not-bottleneck": "The loader is not the bottleneck.",
}


def trial_plans(recording: Recording, seconds: float) -> list[plans.Plan]:
    """The loader that was waited for longest comes first."""
    ranked = sorted(subjects(recording), key=lambda subject: -subject.waited)
    return [plan for each in ranked if (plan := plans.plan(verdicts.judge(each), seconds))]


def diagnose(recording: Recording, script: str) -> Report:
    found, ending = subjects(recording), recording.ending
    outcome: Any = {"deadline": "stopped", "interrupted": "interrupted"}.get(ending.how)
    outcome = outcome or ("failed" if ending.status else "finished")
    loaders = [_report(verdicts.judge(subject)) for subject in found]
    notes = [_ending(recording), *_absences(recording, found), *_too_brief(found)]
    return Report(script, outcome, ending.status, notes, loaders)


def _report(case: Case) -> LoaderReport:
    subject, loader = case.subject, case.subject.loader
    made = sum(work.samples for work in subject.works)
    return LoaderReport(
        dataset=loader.dataset,
        place=subject.made_at,
        rank=loader.rank,
        arguments=loader.arguments,
        verdict=case.verdict,
        summary=_summary(case),
        wait_fraction=case.wait_fraction,
        wait_by_cause=case.wait_by_cause,
        seconds=subject.seconds,
        batches=subject.batches,
        samples=round(made * subject.batches / subject.batches_made),
        slowest=hotspots.slowest(subject),
        findings=[*findings.gather(case), *advice.advise(case)],
        spans=timeline.spans(case),
        memory=timeline.memory(subject),
    )


def _summary(case: Case) -> str:
    subject, cause = case.subject, _CAUSES[case.verdict]
    waits = f"The loop waits for data {case.wait_fraction:.0%} of its time"
    if case.verdict == "not-bottleneck" and not subject.batches:
        return "It gave no batch, so there is no speed to judge."
    if case.verdict == "memory" and case.growth is None:
        return f"{waits}. Loading ran out of memory."
    if case.verdict == "not-bottleneck" and case.wait_fraction >= verdicts.WAITING:
        if subject.workers and case.wait_by_cause["startup"] > 0.5:
            busy = Effort.of(case.blame.ticks["startup"]).queued_share > _CROWDED
            start = f"an ordinary start of its workers{', on busy cores' * busy}"
            return f"{waits}, but mostly for {start}. {cause}"
        return f"{waits}, but that is only {duration(subject.waited)} in all. {cause}"
    return f"{waits}. {cause}"


def _at(recording: Recording, frames: list[Frame]) -> str:
    if (frame := places.culprit(frames)) is None:
        return ""
    source = recording.source(frame.file, frame.line)
    return f" at {frame.file}:{frame.line}" + (f" ({source})" if source else "")


def _ending(recording: Recording) -> str:
    ending, after = recording.ending, f"after {duration(recording.ending.seconds)}"
    if ending.how == "interrupted":
        return f"The watch was interrupted {after}."
    if ending.how == "deadline":
        return f"The script was stopped {after}."
    if not ending.status:
        return f"The script finished {after}."
    if ending.status < 0:
        known = {number.value: number.name for number in signal.Signals}
        name = known.get(-ending.status, str(-ending.status))
        where = "".join(_at(recording, dump.frames) for dump in recording.of(Dump)[:1])
        return f"The script crashed {after}{where}: it was killed by signal {name}."
    failed = f"The script failed with exit status {ending.status} {after}"
    for crash in recording.of(Crash):
        return f"{failed}{_at(recording, crash.frames)}: {crash.summary.splitlines()[0]}"
    return f"{failed}. Its own output, above, may say why."


def _too_brief(found: list[Subject]) -> list[str]:
    most = max((subject.batches for subject in found), default=_ENOUGH_BATCHES)
    stopped = any(subject.calls[-1].kind == "stop" for subject in found)
    if not stopped or most >= _ENOUGH_BATCHES:
        return []
    return [f"That was time for only {count(most, 'batch')}. For surer figures, raise --seconds."]


def _absences(recording: Recording, found: list[Subject]) -> list[str]:
    """Says why there is nothing, or nothing more, to report."""
    dumps = recording.of(Dump)
    if found:
        last = max(found, key=lambda subject: subject.calls[-1].ended)
        own = [dump for dump in dumps if dump.pid == last.loader.pid]
        if recording.ending.how == "exited" or not own:
            return []
        if any(subject.calls[-1].kind == "open" for subject in found):
            return []
        return [
            f"It had not asked for a batch for over {hangs.LEAST_SECONDS:.0f} s: it was busy or "
            f"stuck outside its loaders{_at(recording, own[0].frames)}."
        ]
    made = recording.of(Made)
    notes = ["It made no DataLoader, so there is no loader to report on."]
    if made:
        where = _at(recording, made[0].site)
        notes = [f"It made {count(len(made), 'DataLoader')}{where}, but iterated none."]
        notes.append("A DataPipe, or a subclass with an iterator of its own, cannot be observed.")
    if recording.ending.how == "deadline":
        where = _at(recording, dumps[0].frames) if dumps else ""
        notes.append(
            f"It was still setting up, or stuck{where}. If it needs longer, pass --setup-seconds."
        )
    return notes
