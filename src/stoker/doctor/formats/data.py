"""The report as JSON."""

from __future__ import annotations

import json
from typing import Any

from stoker.doctor.report import Finding, LoaderReport, Location, Report, SlowSample


def render(report: Report) -> str:
    document = {
        "script": report.script,
        "outcome": report.outcome,
        "exit_status": report.exit_status,
        "notes": report.notes,
        "loaders": list(map(_loader, report.loaders)),
    }
    return json.dumps(document, indent=2) + "\n"


def _place(location: Location | None) -> dict[str, Any]:
    return dict.fromkeys(Location._fields) if location is None else location._asdict()


def _sample(sample: SlowSample) -> dict[str, Any]:
    return {"index": sample.key, "seconds": round(sample.seconds, 6)}


def _loader(loader: LoaderReport) -> dict[str, Any]:
    return {
        "verdict": loader.verdict,
        "wait_fraction": round(loader.wait_fraction, 4),
        "summary": loader.summary,
        "dataset": loader.dataset,
        **_place(loader.location),
        "rank": loader.rank,
        "batch_size": loader.arguments["batch_size"],
        "num_workers": loader.arguments["num_workers"],
        "seconds": round(loader.seconds, 4),
        "batches": loader.batches,
        "samples": loader.samples,
        "wait_by_cause": {cause: round(share, 4) for cause, share in loader.wait_by_cause.items()},
        "slowest_samples": list(map(_sample, loader.slowest)),
        "findings": list(map(_finding, loader.findings)),
    }


def _finding(finding: Finding) -> dict[str, Any]:
    found: dict[str, Any] = {"kind": finding.kind, "message": finding.message}
    found |= _place(finding.location)
    if finding.callers:
        found["callers"] = list(map(_place, finding.callers))
    if finding.share is not None:
        found["share"] = round(finding.share, 4)
    if finding.samples:
        found["samples"] = list(map(_sample, finding.samples))
    if finding.kind == "advice":
        found["code"] = finding.code or None
        found["gain"] = None if finding.gain is None else round(finding.gain, 2)
        found["measured"] = finding.measured
    return found
