"""The report as one HTML page, with no script and nothing to fetch.

It is built as a tree of elements, in which a string is always text. The charts' horizontal
positions are percentages, so that they stretch without distorting their labels.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from importlib import resources
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from stoker.doctor.formats import text
from stoker.doctor.report import (
    Finding,
    LoaderReport,
    Location,
    Report,
    Span,
    SpanKind,
    duration,
    size,
)

_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"
_ZOOMS = 1, 4, 16
LEGEND: dict[SpanKind, str] = {
    "step": "training step",
    "wait": "waiting for data",
    "load": "loading",
    "transfer": "collate and transfer",
    "startup": "start-up",
    "slow": "slow sample",
    "stuck": "stuck",
}
_LANE = 20
_GAP = 4
_PLOT = 84
_MAX_MARKS = 1500  # of one kind in one lane
Content = Element | str | None | Iterable["Content"]


def render(report: Report) -> str:
    style = resources.files(__package__).joinpath("page.css").read_text(encoding="utf-8")
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", f"stoker doctor: {report.script}"),
        tag("link", rel="icon", href="data:,"),
        tag("style", style),
    )
    body = tag(
        "body",
        tag("h1", "stoker doctor: ", tag("code", report.script)),
        [tag("p", note, kind="note failed" if report.failed else "note") for note in report.notes],
        [_loader(loader, number) for number, loader in enumerate(report.loaders)],
    )
    page = ElementTree.tostring(tag("html", head, body, lang="en"), "unicode", method="html")
    return f"<!DOCTYPE html>\n{page}\n"


def _loader(loader: LoaderReport, number: int) -> Element:
    return tag(
        "section",
        tag(
            "h2", tag("span", loader.verdict, kind=f"verdict {loader.verdict}"), " ", loader.summary
        ),
        tag("p", tag("code", text.origin(loader))),
        tag("p", text.figures(loader), kind="note"),
        _figure(loader, number),
        [
            [tag("h3", heading), tag("ul", map(_finding, findings))]
            for heading, findings in text.sections(loader)
        ],
    )


def _figure(loader: LoaderReport, number: int) -> Element:
    present = {span.kind for span in loader.spans}
    keys = [
        tag("span", tag("i", kind=kind), meaning)
        for kind, meaning in LEGEND.items()
        if kind in present
    ]
    zooms = [
        tag(
            "label",
            tag("input", type="radio", name=f"zoom{number}", value=zoom, **_checked(zoom)),
            f"{zoom}x",
        )
        for zoom in _ZOOMS
    ]
    rows = [[tag("div", label, kind="label"), chart] for label, chart in Charts(loader).rows()]
    return tag(
        "figure",
        tag("figcaption", keys, tag("span", "zoom", zooms, kind="zoom")),
        tag("div", tag("div", rows, kind="charts"), kind="scroll", tabindex=0),
    )


def _checked(zoom: int) -> dict[str, str]:
    return {"checked": ""} if zoom == 1 else {}


def _finding(finding: Finding) -> Element:
    gain = text.gain(finding)
    return tag(
        "li",
        tag("p", tag("strong", f"{gain}. ") if gain else None, finding.message),
        _place(finding.location, "") if finding.location else None,
        [_place(caller, "from ") for caller in finding.callers],
        tag("pre", tag("code", finding.code)) if finding.code else None,
    )


def _place(location: Location, lead: str) -> Element:
    return tag(
        "p", tag("span", f"{lead}{location}"), " ", tag("code", location.source), kind="place"
    )


class Charts:
    """A loader's timeline, waits and memory, as SVG on one time axis."""

    def __init__(self, loader: LoaderReport) -> None:
        self._loader = loader
        self._began = min(span.began for span in loader.spans)
        self._seconds = max(max(span.ended for span in loader.spans) - self._began, 1e-6)
        self._lanes = defaultdict[int | None, list[Span]](list)
        self._has_workers = any(span.lane is not None for span in loader.spans)
        for span in loader.spans:
            # Loading in the training process would hide the wait that it is.
            apart = span.lane is None and span.kind not in ("step", "wait")
            self._lanes[-1 if apart else span.lane].append(span)
        self._order = sorted(self._lanes, key=lambda lane: -2 if lane is None else lane)

    def rows(self) -> Iterator[tuple[Content, Element]]:
        """Each chart with its label."""
        names = {None: "loop", -1: "loading"}
        labels = [
            tag("div", names.get(lane, f"worker {lane}"), kind="lane") for lane in self._order
        ]
        yield labels, self._timeline()
        yield self._waits()
        if self._loader.memory:
            yield self._memory()
        yield None, self._axis()

    def _x(self, at: float) -> float:
        return 100 * (at - self._began) / self._seconds

    def _svg(self, name: str, height: int, *content: Content) -> Element:
        grid = [
            tag("line", x1=f"{x:.3f}%", x2=f"{x:.3f}%", y1=0, y2=height, kind="grid")
            for _, x in self._ticks()
        ]
        return tag("svg", grid, content, height=height, kind=name, role="img", aria_label=name)

    def _ticks(self) -> list[tuple[float, float]]:
        power = 10 ** math.floor(math.log10(self._seconds / 5))
        step = next(power * n for n in (1, 2, 5, 10) if self._seconds / (power * n) <= 12)
        times = [n * step for n in range(math.ceil(0.97 * self._seconds / step))]
        return [(at, self._x(self._began + at)) for at in times]

    def _axis(self) -> Element:
        labels = [tag("text", f"{at:g} s", x=f"{x:.3f}%", dx=3, y=13) for at, x in self._ticks()]
        return self._svg("axis", 18, labels)

    def _mark(self, span: Span, y: float, height: float, width: float, *, tip: str) -> Element:
        where = {"x": f"{self._x(span.began):.4f}%", "width": f"{100 * width / self._seconds:.4f}%"}
        return tag("rect", tag("title", tip), **where, y=y, height=height, kind=span.kind)

    def _timeline(self) -> Element:
        marks = []
        for row, lane in enumerate(self._order):
            for kind in LEGEND:
                spans = [span for span in self._lanes[lane] if span.kind == kind]
                for span, seconds in self._thinned(spans):
                    tip = ", ".join(filter(None, [LEGEND[kind], duration(seconds), span.label]))
                    marks.append(self._mark(span, row * (_LANE + _GAP), _LANE, seconds, tip=tip))
        return self._svg("timeline", len(self._order) * (_LANE + _GAP), marks)

    def _thinned(self, spans: list[Span]) -> Iterator[tuple[Span, float]]:
        """Where spans are too many to draw, one stands for those near it, with their total time."""
        for group in self._grouped(spans):
            label = group[0].label if len(group) == 1 else f"{len(group)} together"
            yield group[0]._replace(label=label), sum(span.ended - span.began for span in group)

    def _grouped(self, spans: list[Span]) -> list[list[Span]]:
        groups = defaultdict[int, list[Span]](list)
        for number, span in enumerate(spans):
            crowded = len(spans) > _MAX_MARKS
            groups[int(self._x(span.began) * _MAX_MARKS / 100) if crowded else number].append(span)
        return list(groups.values())

    def _waits(self) -> tuple[Content, Element]:
        groups = self._grouped([span for span in self._lanes[None] if span.kind == "wait"])
        waits = [max(group, key=lambda span: span.ended - span.began) for group in groups]
        longest = max(max(span.ended - span.began for span in waits), 1e-6)
        bars = []
        for span in waits:
            seconds = span.ended - span.began
            height = _PLOT * seconds / longest
            tip = f"{span.label}: {duration(seconds)}"
            bars.append(self._mark(span, _PLOT - height, height, self._seconds / 400, tip=tip))
        label = [tag("div", "wait per step"), tag("div", f"up to {duration(longest)}", kind="top")]
        return label, self._svg("waits", _PLOT, bars)

    def _memory(self) -> tuple[Content, Element]:
        curves = self._loader.memory
        # Beside the training process, the workers' curves would be too flat to read.
        shown = {who: c for who, c in curves.items() if who[0] is not None} or curves
        most = max(max(used for curve in shown.values() for _, used in curve), 1)
        lines = []
        for (worker, _), curve in shown.items():
            points = [(self._x(at), 100 - 96 * used / most) for at, used in curve]
            points = points[:: len(points) // _MAX_MARKS + 1] + points[-1:]
            who = "training process" if worker is None else f"worker {worker}"
            tip = tag("title", f"{who}: {size(curve[0][1])} to {size(curve[-1][1])}")
            lines.append(
                tag("polyline", tip, points=" ".join(f"{x:.3f},{y:.2f}" for x, y in points))
            )
        plot = tag("svg", lines, viewBox="0 0 100 100", preserveAspectRatio="none")
        name = "worker memory" if self._has_workers else "memory"
        label = [tag("div", name), tag("div", f"up to {size(most)}", kind="top")]
        return label, self._svg("memory", _PLOT, plot)


def tag(name: str, /, *content: Content, **attributes: object) -> Element:
    """An attribute's underscores become hyphens, and `kind` is its class."""
    element = Element(name)
    for attribute, value in attributes.items():
        shown = f"{value:.2f}" if isinstance(value, float) else text.visible(value)
        element.set("class" if attribute == "kind" else attribute.replace("_", "-"), shown)
    _fill(element, content)
    return element


def _fill(element: Element, content: Content) -> None:
    if isinstance(content, Element):
        element.append(content)
    elif isinstance(content, str):
        shown = text.visible(content, keep="\n\t")
        if len(element):
            element[-1].tail = (element[-1].tail or "") + shown
        else:
            element.text = (element.text or "") + shown
    elif content is not None:
        for part in content:
            _fill(element, part)
