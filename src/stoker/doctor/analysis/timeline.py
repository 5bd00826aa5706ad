"""What the loop and each worker were doing when, for the page and the trace."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from stoker.doctor.analysis.subject import Subject
from stoker.doctor.analysis.verdicts import Case
from stoker.doctor.report import Span, SpanKind, count

_WAITS = {"iter": "iter()", "batch": "next()", "end": "the epoch's end", "open": "next(), unended"}


def spans(case: Case) -> list[Span]:
    """Later ones are details, to be drawn over the earlier."""
    subject = case.subject
    found = [Span(None, step.began, step.began + step.seconds, "step") for step in subject.steps]
    waits = (call for call in subject.calls if call.kind in _WAITS)
    found += [Span(None, call.began, call.ended, "wait", _WAITS[call.kind]) for call in waits]
    found += _works(subject)
    for run in case.blame.runs:
        tick, cause = run.ticks[-1], case.blame.slow.get(run)
        if tick.worker is not None and tick.stage == "start":
            found.append(Span(tick.worker, run.began, run.ended, "startup"))
        elif cause is not None and tick.share == 1:
            kind: SpanKind = "startup" if cause == "startup" else "slow"
            label = "" if tick.key is None else f"sample {tick.key!r}"
            found.append(Span(tick.worker, run.began, run.ended, kind, label))
    found += [Span(h.worker, h.began, h.ended, "stuck", h.where) for h in case.hangs]
    return found


def _works(subject: Subject) -> Iterator[Span]:
    for work in subject.works:
        ended = work.began + work.seconds
        loaded = max(work.began, ended - work.collate - work.pack)
        yield Span(work.worker, work.began, loaded, "load", count(work.samples, "sample"))
        yield Span(work.worker, loaded, ended, "transfer")


def memory(subject: Subject) -> dict[tuple[int | None, int], list[tuple[float, int]]]:
    began, ended = subject.calls[0].began, subject.calls[-1].ended
    curves = defaultdict[tuple[int | None, int], list[tuple[float, int]]](list)
    for vitals in subject.vitals:
        if began <= vitals.at <= ended:
            curves[vitals.worker, vitals.pid].append(
                (vitals.at, vitals.private or vitals.allocated)
            )
    return dict(curves)
