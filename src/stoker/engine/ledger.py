"""Counts the samples that on_error drops, warns of the first, and raises past max_errors."""

from __future__ import annotations

from stoker.engine.loader_state import Record
from stoker.errors import show
from stoker.fetch.spec import Dropped, FetchSpec

_MAX_ERRORS_LISTED = 10_000


class ErrorLedger:
    """The samples that on_error has dropped in one epoch."""

    def __init__(self, spec: FetchSpec, record: Record) -> None:
        self._spec = spec
        self._record = record
        self._count = 0

    def charge(self, dropped: list[Dropped]) -> None:
        spec, errors = self._spec, self._record.errors
        for key, failure in dropped:
            self._count += 1
            if len(errors) < _MAX_ERRORS_LISTED:
                errors.setdefault(show(key), key)
            if self._count > spec.max_errors:
                raise failure.prefixed(
                    f"Sample {show(key)} is one more than "
                    f"max_errors={spec.max_errors} allows in an epoch. "
                    "loader.stats().errors lists them.\n"
                ).rebuild()
            if self._count == 1:
                done = "skipped" if spec.on_error == "skip" else "replaced"
                self._record.warn(
                    "error",
                    f"Sample {show(key)} was {done}: {failure.summary}\nOthers in this epoch are "
                    f"{done} without a warning, up to max_errors={spec.max_errors}. "
                    "loader.stats().errors lists them.",
                )
