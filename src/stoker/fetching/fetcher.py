"""What fetching from a map-style dataset and from a stream have in common."""

from __future__ import annotations

import contextlib
import signal
import traceback
from collections.abc import Callable, Sequence
from typing import Any

from torch.utils.data import default_collate

from stoker.errors import add_note, name_samples, show
from stoker.failure import Failure
from stoker.fetching import diagnosis
from stoker.fetching.job import Dropped, Job, Order
from stoker.fetching.progress import PHASE, Phase
from stoker.fetching.rows import Allocate, Rows

# An exit is no way for a sample to end: it would pass for the end of the epoch, or of the program.
SAMPLE_ERRORS = (Exception, SystemExit)


class Fetcher:
    """Makes batches one at a time. The public attributes describe the latest, until `forget`."""

    def __init__(self, job: Job, cells: memoryview, place: str, allocate: Allocate | None) -> None:
        self._job = job
        self._cells = cells
        self._place = place
        self._allocate = allocate
        self._rows: Rows | None = None
        self.samples: Any = []
        self.keys: Sequence[Any] = ()
        self.dropped: list[Dropped] = []

    def start_epoch(self) -> None:
        pass

    def fetch(self, order: Order) -> Any:
        raise NotImplementedError

    def forget(self) -> None:
        self.samples, self.keys, self.dropped, self._rows = [], (), [], None

    def _make_rows(self, capacity: int) -> Rows | None:
        job = self._job
        if self._allocate is not None and job.batched and job.collate_fn is default_collate:
            self._rows = Rows(capacity, self._allocate)
        return self._rows

    def _collate(self) -> Any:
        self._cells[PHASE] = Phase.COLLATE
        job = self._job
        try:
            if self._rows is not None:
                return self._rows.collate(self.samples)
            return job.collate_fn(self.samples if job.batched else self.samples[0])
        except SAMPLE_ERRORS as error:
            raise self._blame(error, "collate_fn", self._explain_collate())  # noqa: B904

    def _explain_collate(self) -> str:
        found = self.diagnose(diagnosis.odd_one_out)
        if found is None and self._job.collate_fn is default_collate:
            found = self.refused_field(lambda field: default_collate([field]))
            found = found and f"{found}, which the default collate_fn cannot batch."
        return f"Raised by collate_fn on {name_samples(self.keys)}. {found or ''}".strip()

    def refused_field(self, attempt: Callable[[Any], object]) -> str | None:
        return self.diagnose(lambda samples, keys: diagnosis.refused_field(samples, keys, attempt))

    def diagnose(self, method: Callable[[Any, Any], str | None]) -> str | None:
        # __getitems__ may have returned anything, and a failed diagnosis must not hide the error.
        with contextlib.suppress(Exception):
            if isinstance(self.samples, list | tuple):
                return method(self.samples, self.keys)
        return None

    def _blame(self, error: BaseException, culprit: str, note: str) -> BaseException:
        """The exception to raise for `error`, which says where it happened."""
        if isinstance(error, StopIteration | SystemExit):
            if _raised_by_signal_handler(error):
                raise error
            cause, name = error, type(error).__name__
            hint = "a next() on an empty iterator" if name == "StopIteration" else "sys.exit()"
            error = RuntimeError(
                f"{culprit} raised {name}, which would pass for a normal end. "
                f"Look for {hint}. {note}"
            )
            error.__cause__ = cause
        else:
            add_note(error, note)
        return error

    def _drop(self, key: Any, error: BaseException) -> None:
        """Apply on_error to a sample that raised."""
        error = self._blame(error, "The dataset", f"Raised while loading sample {show(key)}.")
        if self._job.on_error == "raise":
            raise error
        self.dropped.append(Dropped(key, Failure.capture(error, self._place)))
        if len(self.dropped) > self._job.max_errors:
            raise error


def _raised_by_signal_handler(error: BaseException) -> bool:
    """A script's handler that calls sys.exit() interrupts whichever sample is being loaded."""
    handlers = (signal.getsignal(number) for number in signal.valid_signals())
    functions = (getattr(handler, "func", handler) for handler in handlers)
    codes = {getattr(function, "__code__", None) for function in functions}
    return any(frame.f_code in codes for frame, _ in traceback.walk_tb(error.__traceback__))
