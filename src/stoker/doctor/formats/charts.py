"""A loader's timeline, step waits and memory, as SVG on one time axis.

Horizontal places are percentages, so that a chart stretches without distorting its text.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from xml.etree.ElementTree import Element

from stoker.doctor.formats.markup import Content, tag
from stoker.doctor.report import LoaderReport, Span, SpanKind, duration, size

LEGEND: dict[SpanKind, str] = {
    "step": "training step",
    "wait": "waiting for data",
    "load": "loading",
    "transfer": "collate and transfer",
    "startup": "start-up",
    "slow": "slow sample",
    "stuck": "stuck",
}
_LANE, _GAP, _PLOT = 20, 4, 84
_MOST_MARKS = 1500  # of one kind in one lane


class Charts:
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
            crowded = len(spans) > _MOST_MARKS
            groups[int(self._x(span.began) * _MOST_MARKS / 100) if crowded else number].append(span)
        return list(groups.values())

    def _waits(self) -> tuple[Content, Element]:
        groups = self._grouped([span for span in self._lanes[None] if span.kind == "wait"])
        waits = [max(group, key=lambda span: span.ended - span.began) for group in groups]
        longest = max(max(span.ended - span.began for span in waits), 1e-6)
        bars = []
        for span in waits:
            seconds = span.ended - span.began
            height, tip = _PLOT * seconds / longest, f"{span.label}: {duration(seconds)}"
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
            points = points[:: len(points) // _MOST_MARKS + 1] + points[-1:]
            who = "training process" if worker is None else f"worker {worker}"
            tip = tag("title", f"{who}: {size(curve[0][1])} to {size(curve[-1][1])}")
            lines.append(
                tag("polyline", tip, points=" ".join(f"{x:.3f},{y:.2f}" for x, y in points))
            )
        plot = tag("svg", lines, viewBox="0 0 100 100", preserveAspectRatio="none")
        name = "worker memory" if self._has_workers else "memory"
        label = [tag("div", name), tag("div", f"up to {size(most)}", kind="top")]
        return label, self._svg("memory", _PLOT, plot)
