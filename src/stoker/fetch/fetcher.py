"""What fetching from a map-style dataset and from a stream have in common."""

from __future__ import annotations

import contextlib
import functools
import signal
import time
import traceback
from collections.abc import Callable, Sequence
from contextvars import Token
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

from torch.utils.data import default_collate, default_convert

from stoker import sample_rng
from stoker.errors import add_note, log, name_samples, show
from stoker.fetch import diagnosis, rng_state
from stoker.fetch.executors import EventLoops
from stoker.fetch.parts import OpenBatch
from stoker.fetch.rows import Allocate, InPlaceCollator
from stoker.fetch.seeding import SampleRng, Seeder
from stoker.fetch.spec import Dropped, FetchSpec
from stoker.fetch.tensor_dataset import is_plain_subset
from stoker.fetch.timing import Stopwatch, Timing
from stoker.fetch.worker_status import PHASE, Phase
from stoker.images import FastImages
from stoker.scheduling import seeds
from stoker.scheduling.request import BatchRequest

if TYPE_CHECKING:
    from stoker.cache.context import Caching

# An exit is no way for a sample to end: it would pass for the end of the epoch, or of the program.
SAMPLE_ERRORS = (Exception, SystemExit)


class RowWriter(Protocol):
    """What writes samples' large fields straight into their batch."""

    def add(self, samples: list[Any], index: int, row: int) -> bool:
        """Move large fields of samples[index] into the batch. False: no later sample need try."""


@dataclass(slots=True)
class FetchContext:
    """What the process that fetches provides."""

    status: memoryview
    where: str  # for errors: "in ..."
    worker: int | None = None
    allocate: Allocate | None = None
    open_batch: OpenBatch | None = None
    seeder: Seeder | None = None
    prepare_thread: Callable[[], object] = object
    observe: Callable[[Any, Any], object] | None = None  # gets keys and samples, before collate_fn
    event_loops: EventLoops | None = None  # to keep between iterators
    first_threads: int = 1  # where "auto" starts
    generators: Callable[[], dict[str, Any]] = rng_state.global_generators  # with its own

    @property
    def in_worker(self) -> bool:
        return self.worker is not None


class Fetcher:
    """The base of what makes batches. Its public attributes describe the latest, until `forget`."""

    caching: Caching | None = None

    def __init__(self, spec: FetchSpec, context: FetchContext) -> None:
        self._spec = spec
        self._context = context
        self._status = context.status
        self._rows: RowWriter | None = None
        self.stopwatch = Stopwatch(context.status, watched=spec.worker_hook is not None)
        self.fast_images = FastImages(spec.fast_images, None if spec.cache else type(spec.dataset))
        # What the user's code runs in.
        self._scope: contextlib.AbstractContextManager[None] = self.fast_images
        if spec.cache is not None:
            from stoker.cache.context import Caching

            self._scope = self.caching = Caching(
                spec.cache, self.fast_images, rng_state.fingerprint, has_threads=spec.threads != 1
            )
        self.samples: Any = []
        self.keys: Sequence[Any] = ()
        self.dropped: list[Dropped] = []

    def start_epoch(self) -> None:
        raise NotImplementedError

    def fetch(self, request: BatchRequest) -> Any:
        token = self._renew_rng(request)
        try:
            with self._scope:
                return self._fetch(request)
        finally:
            sample_rng.source.reset(token)

    def _renew_rng(self, request: BatchRequest) -> Token[Any]:
        return sample_rng.source.set(SampleRng(functools.partial(self._identify, request)))

    def _fetch(self, request: BatchRequest) -> Any:
        raise NotImplementedError

    def _identify(self, request: BatchRequest) -> tuple[int, ...]:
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
        if self.stopwatch.times:  # of a batch that failed
            self.stopwatch.times.clear()
        self.samples = []
        self.keys = ()
        self.dropped = []
        self._rows = None

    def close(self) -> None:
        """End any threads."""

    def suspended_frames(self, position: int) -> list[Any]:
        return []

    def _make_rows(self, capacity: int, otherwise: Allocate | None = None) -> RowWriter | None:
        allocate = self._context.allocate or otherwise
        if allocate is not None and self._spec.collates_by_default:
            self._rows = InPlaceCollator(capacity, allocate, promotes=self._spec.by_sample)
        return self._rows

    def _seed_all(self, request: BatchRequest, number: int) -> None:
        if self._context.seeder is not None:
            self._context.seeder.seed_all(seeds.seed_for(request.seed, number))

    def _collate(self, request: BatchRequest) -> Any:
        self._status[PHASE] = Phase.COLLATE
        spec = self._spec
        if self._context.observe is not None and not request.gathered:
            self._context.observe(self.keys, self.samples)
        began = time.monotonic()
        try:
            if isinstance(self._rows, InPlaceCollator):
                return self._rows.collate(self.samples)
            if self._context.seeder and spec.collate_fn not in (default_collate, default_convert):
                self._seed_all(request, seeds.collate_number(request.offset))
            return spec.collate_fn(self.samples if spec.batched else self.samples[0])
        except SAMPLE_ERRORS as error:
            note = explain_collate(error, spec, self.samples, self.keys)
            raise blame(error, "collate_fn", note)  # noqa: B904
        finally:
            self.stopwatch.collate_seconds = time.monotonic() - began

    def refused_field(self, attempt: Callable[[Any], object]) -> str | None:
        return self.diagnose(functools.partial(diagnosis.refused_field, attempt=attempt))

    def diagnose(self, method: Callable[[Any, Any], str | None]) -> str | None:
        return _diagnose(method, self.samples, self.keys)


def _diagnose(method: Callable[[Any, Any], str | None], samples: Any, keys: Any) -> str | None:
    # __getitems__ may have returned anything, and a failed diagnosis must not hide the error.
    try:
        return method(samples, keys) if isinstance(samples, list | tuple) else None
    except Exception:
        log.debug("The cause of an error could not be found.", exc_info=True)
        return None


def explain_collate(error: BaseException, spec: FetchSpec, samples: Any, keys: Any) -> str:
    """The note for an error that collate_fn has raised."""
    too_deep = isinstance(error, RecursionError) and _diagnose(diagnosis.bottomless, samples, keys)
    found = too_deep or _diagnose(diagnosis.odd_one_out, samples, keys)
    if found is None and spec.collate_fn is default_collate:
        refused = functools.partial(diagnosis.refused_field, attempt=lambda f: default_collate([f]))
        found = _diagnose(refused, samples, keys)
        found = found and f"{found}, which the default collate_fn cannot batch."
    return f"Raised by collate_fn on {name_samples(keys)}. {found or ''}".strip()


def blame(error: BaseException, culprit: str, note: str) -> BaseException:
    """The exception to raise for `error`, which says where it happened."""
    if not isinstance(error, StopIteration | SystemExit):
        add_note(error, note)
        return error
    if _raised_by_signal_handler(error):
        raise error  # the program is ending
    name = type(error).__name__
    hint = "sys.exit()" if isinstance(error, SystemExit) else "a next() on an empty iterator"
    replacement = RuntimeError(
        f"{culprit} raised {name}, which would pass for a normal end. Look for {hint}. {note}"
    )
    replacement.__cause__ = error
    return replacement


def blame_sample(error: BaseException, spec: FetchSpec, key: Any) -> BaseException:
    dataset = spec.dataset
    inner = key
    aside = ""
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
