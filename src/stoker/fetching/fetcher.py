"""What fetching from a map-style dataset and from a stream have in common."""

from __future__ import annotations

import contextlib
import functools
import signal
import time
import traceback
from collections.abc import Callable, Sequence
from contextvars import Token
from dataclasses import dataclass, field
from typing import Any, Protocol

from torch.utils.data import default_collate, default_convert

from stoker import sample_rng
from stoker.errors import add_note, name_samples, show
from stoker.fetching import diagnosis, random_state
from stoker.fetching.job import Dropped, Job, Order
from stoker.fetching.lanes import EventLoops
from stoker.fetching.parts import OpenBatch
from stoker.fetching.progress import PHASE, Phase
from stoker.fetching.rows import Allocate, Rows
from stoker.fetching.seeding import SampleRng, Seeder
from stoker.fetching.tensor_dataset import is_plain_subset
from stoker.fetching.timing import Stopwatch, Timing
from stoker.scheduling import seeds

# An exit is no way for a sample to end: it would pass for the end of the epoch, or of the program.
SAMPLE_ERRORS = (Exception, SystemExit)


class Absorber(Protocol):
    def absorb(self, samples: list[Any], index: int, row: int) -> bool:
        """Move large fields of samples[index] into the batch. False: no later sample need try."""


@dataclass(frozen=True)
class Setting:
    """What the process that fetches provides."""

    cells: memoryview
    place: str  # for errors: "in ..."
    worker: int | None = None
    allocate: Allocate | None = None
    open_batch: OpenBatch | None = None
    seeder: Seeder | None = None
    prepare_thread: Callable[[], object] = object
    observe: Callable[[Any], object] = id  # shown the samples before collate_fn can change them
    event_loops: EventLoops = field(default_factory=EventLoops)
    first_threads: int = 1  # where "auto" starts
    generators: Callable[[], dict[str, Any]] = random_state.global_generators  # with its own

    @property
    def in_worker(self) -> bool:
        return self.worker is not None


class Fetcher:
    """Makes batches one at a time. The public attributes describe the latest, until `forget`."""

    def __init__(self, job: Job, setting: Setting) -> None:
        self._job = job
        self._setting = setting
        self._cells = setting.cells
        self._rows: Absorber | None = None
        self.stopwatch = Stopwatch(setting.cells, watched=job.worker_hook is not None)
        self.samples: Any = []
        self.keys: Sequence[Any] = ()
        self.dropped: list[Dropped] = []

    def start_epoch(self) -> None:
        raise NotImplementedError

    def fetch(self, order: Order) -> Any:
        token = self._renew_rng(order)
        try:
            return self._fetch(order)
        finally:
            sample_rng.source.reset(token)

    def _renew_rng(self, order: Order) -> Token[Any]:
        return sample_rng.source.set(SampleRng(functools.partial(self._identify, order)))

    def _fetch(self, order: Order) -> Any:
        raise NotImplementedError

    def _identify(self, order: Order) -> tuple[int, ...]:
        """The seed of stoker.rng() for what is being loaded now."""
        raise NotImplementedError

    @property
    def threads(self) -> int:
        return 1

    def lap(self, began: float, seconds: float, pack_seconds: float = 0.0) -> Timing:
        """Ends the timing of the latest batch."""
        collate_seconds, slowest = self.stopwatch.lap(seconds)
        return Timing(began, collate_seconds, pack_seconds, len(self.keys), slowest, self.threads)

    def forget(self) -> None:
        self.samples, self.keys, self.dropped, self._rows = [], (), [], None

    def close(self) -> None:
        """End any threads."""

    def suspended_frames(self, position: int) -> list[Any]:
        return []

    def _make_rows(self, capacity: int, otherwise: Allocate | None = None) -> Absorber | None:
        allocate = self._setting.allocate or otherwise
        if allocate is not None and self._job.collates_by_default:
            self._rows = Rows(capacity, allocate, promotes=self._job.by_sample)
        return self._rows

    def _seed_all(self, order: Order, slot: int) -> None:
        if self._setting.seeder is not None:
            self._setting.seeder.seed_all(seeds.slot_seed(order.seed, slot))

    def _collate(self, order: Order) -> Any:
        self._cells[PHASE] = Phase.COLLATE
        job = self._job
        self._setting.observe(self.samples)
        began = time.monotonic()
        try:
            if isinstance(self._rows, Rows):
                return self._rows.collate(self.samples)
            if job.collate_fn not in (default_collate, default_convert):
                self._seed_all(order, seeds.collate_slot(order.place))
            return job.collate_fn(self.samples if job.batched else self.samples[0])
        except SAMPLE_ERRORS as error:
            raise blame(error, "collate_fn", self._explain_collate(error))  # noqa: B904
        finally:
            self.stopwatch.collate_seconds = time.monotonic() - began

    def _explain_collate(self, error: BaseException) -> str:
        too_deep = isinstance(error, RecursionError) and self.diagnose(diagnosis.bottomless)
        found = too_deep or self.diagnose(diagnosis.odd_one_out)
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


def blame(error: BaseException, culprit: str, note: str) -> BaseException:
    """The exception to raise for `error`, which says where it happened."""
    if not isinstance(error, StopIteration | SystemExit):
        add_note(error, note)
        return error
    if _raised_by_signal_handler(error):
        raise error
    name = type(error).__name__
    hint = "sys.exit()" if isinstance(error, SystemExit) else "a next() on an empty iterator"
    replacement = RuntimeError(
        f"{culprit} raised {name}, which would pass for a normal end. Look for {hint}. {note}"
    )
    replacement.__cause__ = error
    return replacement


def blame_sample(error: BaseException, job: Job, key: Any) -> BaseException:
    dataset, inner, aside = job.dataset, key, ""
    with contextlib.suppress(Exception):
        while is_plain_subset(dataset):
            dataset, inner = dataset.dataset, dataset.indices[inner]
            aside = f" (index {show(inner)} of the dataset inside the Subset)"
    return blame(error, "The dataset", f"Raised while loading sample {show(key)}{aside}.")


def _raised_by_signal_handler(error: BaseException) -> bool:
    """A script's handler that calls sys.exit() interrupts whichever sample is being loaded."""
    handlers = (signal.getsignal(number) for number in signal.valid_signals())
    functions = (getattr(handler, "func", handler) for handler in handlers)
    codes = {getattr(function, "__code__", None) for function in functions}
    return any(frame.f_code in codes for frame, _ in traceback.walk_tb(error.__traceback__))
