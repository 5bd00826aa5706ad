"""The report as one page, with no script and nothing to fetch."""

from __future__ import annotations

from importlib import resources
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from stoker.doctor.formats import words
from stoker.doctor.formats.charts import LEGEND, Charts
from stoker.doctor.formats.markup import tag
from stoker.doctor.report import Finding, LoaderReport, Place, Report

_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"
_ZOOMS = 1, 4, 16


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
        tag("p", tag("code", words.origin(loader))),
        tag("p", words.figures(loader), kind="note"),
        _figure(loader, number),
        [
            [tag("h3", heading), tag("ul", map(_finding, findings))]
            for heading, findings in words.sections(loader)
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
    gain = words.gain(finding)
    return tag(
        "li",
        tag("p", tag("strong", f"{gain}. ") if gain else None, finding.message),
        _place(finding.place, "") if finding.place else None,
        [_place(caller, "from ") for caller in finding.callers],
        tag("pre", tag("code", finding.code)) if finding.code else None,
    )


def _place(place: Place, lead: str) -> Element:
    return tag("p", tag("span", f"{lead}{place}"), " ", tag("code", place.source), kind="place")
