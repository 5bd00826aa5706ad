"""Wording that the terminal and the page share."""

from __future__ import annotations

import re
import unicodedata

from stoker.doctor.report import Finding, Kind, LoaderReport, count, duration

_HEADINGS: dict[str, tuple[Kind, ...]] = {
    "Where it is stuck": ("hang",),
    "Memory": ("memory",),
    "Where the time goes": (
        "line",
        "transform",
        "images",
        "startup",
        "cache",
        "transfer",
        "slow-samples",
        "oversubscription",
    ),
    "Errors": ("error",),
    "Hazards": ("repeats", "hazard"),
    "Repaired by stoker": ("repair",),
    "What to change": ("advice",),
}
_MIN_WAIT_SHOWN = 0.15
_INVISIBLE = ("Cc", "Cf", "Cs", "Zl", "Zp")


def sections(loader: LoaderReport) -> list[tuple[str, list[Finding]]]:
    """Headings with their findings, in the report's order: the verdict's evidence comes first."""
    headings = {kind: heading for heading, kinds in _HEADINGS.items() for kind in kinds}
    grouped: dict[str, list[Finding]] = {}
    for finding in loader.findings:
        grouped.setdefault(headings[finding.kind], []).append(finding)
    return list(grouped.items())


def gain(finding: Finding) -> str:
    if finding.gain is None:
        return ""
    how = "measured in a trial" if finding.measured else "an estimate"
    return f"{finding.gain:.1f}x as fast ({how})"


def origin(loader: LoaderReport) -> str:
    location = loader.location
    return f"{loader.title} at {location.file}:{location.line}" if location else loader.title


def figures(loader: LoaderReport) -> str:
    rate = loader.samples / loader.seconds if loader.seconds else 0
    batches = f"{count(loader.batches, 'batch')} in {duration(loader.seconds)}"
    return f"{batches}, {rate:,.0f} samples/s.{_causes(loader)}"


def _causes(loader: LoaderReport) -> str:
    if (
        loader.verdict in ("not-bottleneck", "hang", "crash")
        or loader.wait_fraction < _MIN_WAIT_SHOWN
    ):
        return ""
    shares = [f"{cause} {part:.0%}" for cause, part in loader.wait_by_cause.items() if part >= 0.03]
    return f" The wait: {', '.join(shares)}." if shares else ""


def visible(text: object, *, keep: str = "\n") -> str:
    """Escape sequences, and whatever else would act on a terminal or reorder text, as escapes."""

    def escape(found: re.Match[str]) -> str:
        hidden = found[0] not in keep and unicodedata.category(found[0]) in _INVISIBLE
        return found[0].encode("unicode_escape").decode() if hidden else found[0]

    return re.sub(r"[^ -~]", escape, str(text))
