"""Runs every rule over a dataset."""

from __future__ import annotations

from dataclasses import dataclass

from stoker.fetch.spec import FetchSpec
from stoker.inspect import graph
from stoker.safety.analysis import DatasetAnalysis, Finding, Hazard, Repair
from stoker.safety.rules import captures, connections, cursors, executors, feeders, files

# These hold however a worker is started.
_RULES = (feeders.check, cursors.check)
# These concern what a forked worker inherits. Repairs run in this order.
_FORK_RULES = (files.check, connections.check, executors.check, captures.check)


@dataclass(frozen=True)
class Audit:
    hazard: Hazard | None  # the one that allows the fewest workers
    repairs: tuple[Repair, ...]
    has_helper_threads: bool


def inspect(spec: FetchSpec, workers: int, *, forking: bool) -> Audit:
    analysis = DatasetAnalysis(spec)
    rules = (*_RULES, *(_FORK_RULES if forking else ()))
    findings: list[Finding] = []
    for rule in rules:
        with graph.best_effort():
            for finding in rule(analysis):
                findings.append(finding)
    has_helper_threads = False
    with graph.best_effort():
        has_helper_threads = feeders.has_helper_threads(analysis)
    hazards = [
        found for found in findings if isinstance(found, Hazard) and found.max_workers < workers
    ]
    return Audit(
        hazard=min(hazards, key=lambda hazard: hazard.max_workers, default=None),
        repairs=tuple(found for found in findings if isinstance(found, Repair)),
        has_helper_threads=has_helper_threads,
    )
