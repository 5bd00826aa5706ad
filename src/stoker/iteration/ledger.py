"""Counts the samples that on_error drops, warns of the first, and raises past max_errors."""

from __future__ import annotations

from stoker.errors import show
from stoker.fetching.job import Dropped, Job
from stoker.iteration.record import Record

_MOST_ERRORS_LISTED = 10_000


class ErrorLedger:
    """The samples that on_error has dropped in one epoch."""

    def __init__(self, job: Job, record: Record) -> None:
        self._job = job
        self._record = record
        self._count = 0

    def charge(self, dropped: list[Dropped]) -> None:
        job, errors = self._job, self._record.errors
        for key, failure in dropped:
            self._count += 1
            if len(errors) < _MOST_ERRORS_LISTED:
                errors.setdefault(show(key), key)
            if self._count > job.max_errors:
                raise failure.prefixed(
                    f"Sample {show(key)} is one more than "
                    f"max_errors={job.max_errors} allows in an epoch. "
                    "loader.stats().errors lists them.\n"
                ).rebuild()
            if self._count == 1:
                done = "skipped" if job.on_error == "skip" else "replaced"
                self._record.warn(
                    "error",
                    f"Sample {show(key)} was {done}: {failure.summary}\nOthers in this epoch are "
                    f"{done} without a warning, up to max_errors={job.max_errors}. "
                    "loader.stats().errors lists them.",
                )
