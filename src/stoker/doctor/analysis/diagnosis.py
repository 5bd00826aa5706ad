"""Puts the report together, with the timeline of what the loop and each worker did."""

from __future__ import annotations

import signal
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from stoker.doctor import locations
from stoker.doctor.analysis import (
    advice,
    failures,
    findings,
    hotspots,
    tuning,
    verdicts,
)
from stoker.doctor.analysis.attribution import ThreadTime
from stoker.doctor.analysis.history import LoaderHistory, histories
from stoker.doctor.analysis.verdicts import LoaderEvidence
from stoker.doctor.records import Frame, LoaderCreated, Recording, StackDump, UncaughtError
from stoker.doctor.report import LoaderReport, Report, Span, SpanKind, count, duration

_MIN_BATCHES = 5
_CROWDED = 0.4  # of the time, queueing for a core
_SUMMARIES = {
    "cpu": "Loading is limited by CPU time.",
    "io": "Samples mostly wait, on storage, the network or a lock, and leave the cores idle.",
    "stragglers": "A few slow samples hold up everything behind them.",
    "transfer": "Collating batches and handing them over takes the time.",
    "startup": "The time is spent starting each epoch.",
    "memory": "Memory grows as samples are loaded.",
    "hang": "The loader gets stuck.",
    "not-bottleneck": "The loader is not the bottleneck.",
}
_WAITS = {"iter": "iter()", "batch": "next()", "end": "the epoch's end", "open": "next(), unended"}


def trial_plans(recording: Recording, seconds: float) -> list[tuning.TrialPlan]:
    """The loader that was waited for longest comes first."""
    ranked = sorted(histories(recording), key=lambda history: -history.waited)
    return [plan for each in ranked if (plan := tuning.plan(verdicts.judge(each), seconds))]


def diagnose(recording: Recording, script: str) -> Report:
    found = histories(recording)
    ending = recording.ending
    outcome: Any = {"deadline": "stopped", "interrupted": "interrupted"}.get(ending.how)
    outcome = outcome or ("failed" if ending.status else "finished")
    loaders = [_report(verdicts.judge(history)) for history in found]
    notes = [_ending(recording), *_absences(recording, found), *_too_brief(found)]
    return Report(script, outcome, ending.status, notes, loaders)


def _report(evidence: LoaderEvidence) -> LoaderReport:
    history = evidence.history
    loader = evidence.history.loader
    made = sum(work.samples for work in history.works)
    return LoaderReport(
        dataset=loader.dataset,
        location=history.made_at,
        rank=loader.rank,
        arguments=loader.arguments,
        verdict=evidence.verdict,
        summary=_summary(evidence),
        wait_fraction=evidence.wait_fraction,
        wait_by_cause=evidence.wait_by_cause,
        seconds=history.seconds,
        batches=history.batches,
        samples=round(made * history.batches / history.batches_made),
        slowest=hotspots.slowest(history),
        findings=[*findings.gather(evidence), *advice.advise(evidence)],
        spans=_spans(evidence),
        memory=_memory_curves(history),
    )


def _summary(evidence: LoaderEvidence) -> str:
    history = evidence.history
    if evidence.verdict == "crash":
        return f"The loader fails after {count(history.batches, 'batch')}."
    waits = f"The loop waits for data {evidence.wait_fraction:.0%} of its time"
    if evidence.verdict == "wrong-data":
        faults = dict.fromkeys(failures.WRONG_DATA[note.kind] for note in evidence.wrong_data)
        slow = [f"{waits}.", _SUMMARIES[evidence.slowness]] * evidence.is_slow
        return " ".join([*faults, *slow])
    cause = _SUMMARIES[evidence.verdict]
    if evidence.verdict == "not-bottleneck" and not history.batches:
        return "It gave no batch, so there is no speed to judge."
    if evidence.verdict == "memory" and evidence.growth is None:
        return f"{waits}. Loading ran out of memory."
    if evidence.verdict == "not-bottleneck" and evidence.wait_fraction >= verdicts.MIN_WAIT_SHARE:
        if history.workers and evidence.wait_by_cause["startup"] > 0.5:
            busy = ThreadTime.of(evidence.attribution.ticks["startup"]).queued_share > _CROWDED
            start = f"an ordinary start of its workers{', on busy cores' * busy}"
            return f"{waits}, but mostly for {start}. {cause}"
        return f"{waits}, but that is only {duration(history.waited)} in all. {cause}"
    return f"{waits}. {cause}"


def _at(recording: Recording, frames: list[Frame]) -> str:
    if (frame := locations.innermost_of_user(frames)) is None:
        return ""
    source = recording.source(frame.file, frame.line)
    return f" at {frame.file}:{frame.line}" + (f" ({source})" if source else "")


def _ending(recording: Recording) -> str:
    ending = recording.ending
    after = f"after {duration(recording.ending.seconds)}"
    if ending.how == "interrupted":
        return f"The doctor was interrupted {after}."
    if ending.how == "deadline":
        return f"The script was stopped {after}."
    if not ending.status:
        return f"The script finished {after}."
    if ending.status < 0:
        known = {number.value: number.name for number in signal.Signals}
        name = known.get(-ending.status, str(-ending.status))
        where = "".join(_at(recording, dump.frames) for dump in recording.of(StackDump)[:1])
        return f"The script crashed {after}{where}: it was killed by signal {name}."
    failed = f"The script failed with exit status {ending.status} {after}"
    for crash in recording.of(UncaughtError):
        return f"{failed}{_at(recording, crash.frames)}: {crash.summary.splitlines()[0]}"
    return f"{failed}. Its own output, above, may say why."


def _too_brief(found: list[LoaderHistory]) -> list[str]:
    most = max((history.batches for history in found), default=_MIN_BATCHES)
    stopped = any(history.calls[-1].kind == "stop" for history in found)
    if not stopped or most >= _MIN_BATCHES:
        return []
    return [f"That was time for only {count(most, 'batch')}. For surer figures, raise --seconds."]


def _absences(recording: Recording, found: list[LoaderHistory]) -> list[str]:
    """Says why there is nothing, or nothing more, to report."""
    dumps = recording.of(StackDump)
    if found:
        last = max(found, key=lambda history: history.calls[-1].ended)
        own = [dump for dump in dumps if dump.pid == last.loader.pid]
        if recording.ending.how == "exited" or not own:
            return []
        if any(history.calls[-1].kind == "open" for history in found):
            return []
        return [
            f"It had not asked for a batch for over {failures.MIN_HANG_SECONDS:.0f} s: it was "
            f"busy or stuck outside its loaders{_at(recording, own[0].frames)}."
        ]
    made = recording.of(LoaderCreated)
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


def _spans(evidence: LoaderEvidence) -> list[Span]:
    """Later ones are details, to be drawn over the earlier."""
    history = evidence.history
    found = [Span(None, step.began, step.began + step.seconds, "step") for step in history.steps]
    waits = (call for call in history.calls if call.kind in _WAITS)
    found += [Span(None, call.began, call.ended, "wait", _WAITS[call.kind]) for call in waits]
    found += _works(history)
    for unit in evidence.attribution.units:
        tick = unit.ticks[-1]
        cause = evidence.attribution.slow.get(unit)
        if tick.worker is not None and tick.stage == "start":
            found.append(Span(tick.worker, unit.began, unit.ended, "startup"))
        elif cause is not None and tick.share == 1:
            kind: SpanKind = "startup" if cause == "startup" else "slow"
            label = "" if tick.key is None else f"sample {tick.key!r}"
            found.append(Span(tick.worker, unit.began, unit.ended, kind, label))
    found += [Span(h.worker, h.began, h.ended, "stuck", h.where) for h in evidence.hangs]
    return found


def _works(history: LoaderHistory) -> Iterator[Span]:
    for work in history.works:
        ended = work.began + work.seconds
        loaded = max(work.began, ended - work.collate - work.pack)
        yield Span(work.worker, work.began, loaded, "load", count(work.samples, "sample"))
        yield Span(work.worker, loaded, ended, "transfer")


def _memory_curves(history: LoaderHistory) -> dict[tuple[int | None, int], list[tuple[float, int]]]:
    began = history.calls[0].began
    ended = history.calls[-1].ended
    curves = defaultdict[tuple[int | None, int], list[tuple[float, int]]](list)
    for reading in history.resources:
        if began <= reading.at <= ended:
            curves[reading.worker, reading.pid].append(
                (reading.at, reading.private or reading.allocated)
            )
    return dict(curves)
