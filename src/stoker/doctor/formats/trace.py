"""The timeline in the Trace Event Format, which Perfetto and chrome://tracing open."""

from __future__ import annotations

import bisect
import json
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from stoker.doctor.formats import text
from stoker.doctor.report import LoaderReport, Report, Span

_SAMPLED = ("startup", "slow", "stuck")


def render(report: Report) -> str:
    origin = min((span.began for each in report.loaders for span in each.spans), default=0.0)
    events = [
        {**event, "pid": number}
        for number, loader in enumerate(report.loaders, 1)
        for event in _events(loader, number, origin)
    ]
    return json.dumps({"traceEvents": events, "displayTimeUnit": "ms"}) + "\n"


def _name(lane: int | None) -> str:
    return "loop" if lane is None else f"worker {lane}"


def _events(loader: LoaderReport, number: int, origin: float) -> Iterator[dict[str, Any]]:
    title = text.visible(f"{loader.title}: {loader.verdict}")
    yield {"ph": "M", "name": "process_name", "tid": 0, "ts": 0, "args": {"name": title}}
    lanes = defaultdict[int | None, list[Span]](list)
    for span in loader.spans:
        lanes[span.lane].append(span)
    for lane, spans in lanes.items():
        # Thread numbers must differ between loaders too, or viewers join their tracks.
        thread = 10_000 * number + (1 if lane is None else lane + 2)
        names = {"name": _name(lane)}
        yield {"ph": "M", "name": "thread_name", "tid": thread, "ts": 0, "args": names}
        for span, began, ended in _nested(spans, origin):
            detail = {"detail": text.visible(span.label)} if span.label else {}
            when = {"ts": began, "dur": ended - began}
            yield {"ph": "X", "name": span.kind, "tid": thread, **when, "args": detail}
    for (lane, _), curve in loader.memory.items():
        for at, size in curve:
            name = f"memory of {_name(lane)}"
            time = max(0, round((at - origin) * 1e6))
            yield {"ph": "C", "name": name, "tid": 0, "ts": time, "args": {"MiB": size >> 20}}


def _nested(spans: list[Span], origin: float) -> Iterator[tuple[Span, int, int]]:
    """In microseconds. Viewers drop a slice that overlaps another in part.

    The edges of a sampled span are a few milliseconds out, so it is fitted to the exact ones.
    """

    def microseconds(span: Span) -> tuple[int, int]:
        return round((span.began - origin) * 1e6), round((span.ended - origin) * 1e6)

    exact = sorted((*microseconds(span), span) for span in spans if span.kind not in _SAMPLED)
    starts = [began for began, _, _ in exact]
    fitted = list(exact)
    for span in (span for span in spans if span.kind in _SAMPLED):
        began, ended = microseconds(span)
        position = bisect.bisect(starts, (began + ended) // 2)
        if position and exact[position - 1][1] > (began + ended) // 2:
            began = max(began, exact[position - 1][0])
            ended = min(ended, exact[position - 1][1])
        else:
            began = max(began, exact[position - 1][1]) if position else began
            ended = min(ended, starts[position]) if position < len(starts) else ended
        fitted.append((began, ended, span))
    ends: list[int] = []
    for began, ended, span in sorted(fitted, key=lambda entry: (entry[0], -entry[1])):
        while ends and ends[-1] <= began:
            ends.pop()
        ended = min([ended, *ends])
        if ended > began:
            ends.append(ended)
            yield span, began, ended
