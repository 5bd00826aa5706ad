"""Runs every rule over a dataset."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from stoker.errors import log
from stoker.safety.analysis import DatasetAnalysis, Finding, Hazard, Repair, WatchedFile
from stoker.safety.rules import captures, cursors, feeders, files, helpers

Rule = Callable[[DatasetAnalysis], Iterator[Finding]]


@dataclass(frozen=True)
class Audit:
    """What the rules have found."""

    hazard: Hazard | None = None  # the one that allows the fewest workers
    repairs: tuple[Repair, ...] = ()
    watched_files: tuple[WatchedFile, ...] = ()
    has_helper_threads: bool = False
    unchecked: tuple[str, ...] = ()  # for each check that could not run, its subject and the error


def inspect(
    analysis: DatasetAnalysis,
    workers: int,
    *,
    forking: bool,
    persistent: bool = False,
    batch_size: int | None = None,
) -> Audit:
    """`workers` is the most that there may be. The last two arguments only shape the advice."""
    rules: dict[str, Rule] = {
        "threads that feed the dataset": functools.partial(feeders.check, batch_size=batch_size),
        "cursors": functools.partial(cursors.check, persistent=persistent, batch_size=batch_size),
    }
    if forking:  # repairs run in this order
        rules["open files"] = functools.partial(files.check, has_one_worker=workers == 1)
        rules["thread pools and HTTP connections"] = helpers.check
        rules["video captures"] = captures.check
    findings: list[Finding] = []
    unchecked = []
    has_helper_threads = False
    for subject, rule in rules.items():
        try:
            findings.extend(rule(analysis))  # keeps what came before an error
            if subject.startswith("threads"):
                has_helper_threads = feeders.has_helper_threads(analysis)
        except Exception as error:
            log.debug("The check of %s failed.", subject, exc_info=True)
            unchecked.append(f"{subject} ({type(error).__name__}: {error})")
    if analysis.failure:
        unchecked = [f"the dataset's code ({analysis.failure})"]
    hazards = [f for f in findings if isinstance(f, Hazard) and f.max_workers < workers]
    return Audit(
        hazard=min(hazards, key=lambda hazard: hazard.max_workers, default=None),
        repairs=tuple(found for found in findings if isinstance(found, Repair)),
        watched_files=tuple(found for found in findings if isinstance(found, WatchedFile)),
        has_helper_threads=has_helper_threads,
        unchecked=tuple(unchecked),
    )
