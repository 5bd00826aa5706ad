"""A cheap start for programs that make hundreds of iterators a second, without workers.

Setting up a `LoaderIterator` takes several times as long as torch takes for a whole tiny epoch. So
once iterators over one class of dataset come that often, a plain loader gets one that only loads
and counts. As soon as anything more is needed (a checkpoint, stats(), an error, a slow batch, a
long epoch), that one is promoted: it becomes a `LoaderIterator` that stands at the same place.
"""

from __future__ import annotations

import dataclasses
import functools
import inspect
import sys
import threading
import time
import types
import weakref
from typing import Any, NoReturn

import numpy as np
import torch
from torch.utils.data import BatchSampler, RandomSampler, SequentialSampler, Subset, TensorDataset

from stoker import sample_rng
from stoker.compat import torch_private
from stoker.engine import watchdog
from stoker.engine.checkpointer import Checkpointer
from stoker.engine.iterator import LoaderIterator
from stoker.engine.loader_state import LoaderState
from stoker.engine.read_ahead import CALLS_NOTED, Consumer
from stoker.engine.torch_attributes import TorchAttributes
from stoker.errors import name_rank, warn
from stoker.fetch import reports, tensor_dataset
from stoker.fetch.fetcher import SAMPLE_ERRORS, blame, blame_sample, explain_collate
from stoker.fetch.seeding import identify_sample
from stoker.fetch.worker_status import Activity, Phase
from stoker.scheduling import seeds
from stoker.scheduling.request import BatchRequest
from stoker.scheduling.stalls import StallClock

_KEY = "_stoker_short_epochs"
_IN_COLLATE = -1
# Seconds. Beyond these, the usual set-up adds about 1%, and faster image operations may repay it.
_MAX_GAP = 0.02
_MAX_BATCH = 0.001
_MAX_BATCHES = 64
# Each prompt iterator earns one credit, and each that needs the usual set-up costs several.
_MIN_CREDIT = 32
_MAX_CREDIT = 64
_PENALTY = 8
_MAX_CLASSES = 64


class _Pace:
    """How often iterators over one class of dataset are being made."""

    credit = 0
    last_start = 0.0


_paces: dict[int, _Pace] = {}  # by the id of the class, which must not be kept alive


def note_usual_start(dataset: Any) -> None:
    """A map-style dataset has passed every check, and got a `LoaderIterator` without workers."""
    if id(type(dataset)) not in _paces:
        if len(_paces) >= _MAX_CLASSES:
            _paces.clear()
        _paces[id(type(dataset))] = _Pace()


def start(loader: Any) -> ShortEpochIterator | None:
    """For a loader with no workers and none of stoker's arguments. None: it needs the other."""
    own = loader.__dict__
    dataset = own["dataset"]
    pace = _paces.get(id(type(dataset)))
    if pace is None:
        return None
    now = time.monotonic()
    is_prompt = now - pace.last_start < _MAX_GAP
    pace.last_start = now
    if not is_prompt or pace.credit < _MAX_CREDIT:
        pace.credit = pace.credit + 1 if is_prompt else max(0, pace.credit - _PENALTY)
        if not is_prompt or pace.credit < _MIN_CREDIT:
            return None
    batches = own["batch_sampler"]
    if type(batches) is not BatchSampler or own["generator"] or own["pin_memory"] or own["timeout"]:
        return None
    sampler: Any = batches.sampler
    shuffles = type(sampler) is RandomSampler and sampler.generator is None
    inner = dataset.dataset if type(dataset) is Subset else dataset
    if not (shuffles or type(sampler) is SequentialSampler) or hasattr(inner, "__getitems__"):
        return None
    record = own.get(_KEY)
    if record is None:
        state = own.get("_stoker_state")
        if state is not None and (state.iterators() or state.checkpointer.is_in_use):
            return None
        record = own[_KEY] = _Record()
        record.pace = pace
        record.state = own.pop("_stoker_state", None)  # so that any use of it calls `loader_state`
        record.consumer = Consumer() if state is None else state.consumer
    elif record.pace is None or record.iterator() is not None:
        return None
    else:
        record.begin_another()
    Checkpointer.epochs_begun += 1
    iterator = ShortEpochIterator(loader, record, dataset, batches, shuffles=shuffles)
    record.iterator = weakref.ref(iterator)
    record.left_at = time.monotonic()
    record.waited += record.left_at - now
    watchdog.watch(record)
    return iterator


def loader_state(loader: Any) -> LoaderState:
    """Make a loader's state, or bring it up to date with its short epochs."""
    own = vars(loader)
    record: _Record | None = own.get(_KEY)
    state: LoaderState = own.setdefault(
        "_stoker_state", getattr(record, "state", None) or LoaderState()
    )
    if record is not None:
        record.hand_over(loader, state)
        own.pop(_KEY, None)
    return state


class _Record:
    """What a loader's short epochs have done. It outlives their iterators."""

    stall_warning = 30.0
    state: LoaderState | None = None
    pace: _Pace | None = None  # until it is handed over
    iterator: weakref.ref[ShortEpochIterator]
    consumer: Consumer
    # Of the epochs before the latest.
    earlier_epochs = earlier_peeks = earlier_batches = earlier_samples = 0
    # Of all of them, in seconds.
    waited = stepped = left_at = 0.0
    # Of the latest.
    base_seed: torch.Tensor
    rng_state: torch.Tensor | None = None  # from which it was shuffled
    first_keys: list[int] | None = None
    loading: list[int] | None = None
    position = batches = samples = thread = 0
    finished = False
    rng: tuple[tuple[int, ...], np.random.Generator] | None = None
    _clock: StallClock | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of a loader starts afresh."""
        return type(None), ()

    def begin_another(self) -> None:
        self.earlier_epochs += 1
        self.earlier_peeks += self.batches <= 1 and not self.finished
        self.earlier_batches += self.batches
        self.earlier_samples += self.samples
        self.batches = self.samples = 0
        self.rng_state = self.first_keys = self.loading = None
        self.finished = False

    def _is_under_way(self) -> bool:
        # A batch that began before the hand-over is not the new iterator's to watch.
        is_ours = self.pace is not None or self.loading is not None
        return is_ours and not self.finished and self.iterator() is not None

    def look(self) -> None:
        """Called on the watchdog's thread, a few times a second."""
        keys = self.loading
        position = self.position
        if not self._is_under_way():
            watchdog.forget(self)
            if self._is_under_way():
                watchdog.watch(self)  # the loop has begun another meanwhile
            return
        clock = self._clock = self._clock or StallClock(self.stall_warning)
        doing = None if keys is None else (self.earlier_epochs, self.batches, position)
        if clock.report_due(stalled := clock.observe(doing, time.monotonic())) and keys:
            phase = Phase.COLLATE if position == _IN_COLLATE else Phase.SAMPLE
            activity = Activity(phase, 0, position)
            request = BatchRequest(keys, 0, 0)
            where = reports.whereabouts(activity, request, is_iterable=False)
            warn(watchdog.loading_report(stalled, where, watchdog.frames_of(self.thread)), "stall")

    def hand_over(self, loader: Any, state: LoaderState) -> None:
        """Book it all in `state`, through a `LoaderIterator` that continues the latest epoch."""
        iterator: Any = self.iterator()
        if iterator is None:
            iterator = object.__new__(ShortEpochIterator)
        own = vars(iterator)
        with own.get("_lock") or threading.RLock():
            if self.pace is None:
                return
            self.pace.credit = max(0, self.pace.credit - _PENALTY)
            self.pace = None
            self.state = state
            state.consumer = self.consumer
            state.epochs += self.earlier_epochs
            state.checkpointer.count_peeks(self.earlier_peeks)
            config = loader._stoker_config()
            if "_collate" in own:  # the loader may have been given another since
                spec = dataclasses.replace(config.spec, collate_fn=own["_collate"])
                config = config._replace(spec=spec)
            lock = own.get("_lock")
            keys = own.get("_batches", iter(()))
            for name in own.keys() - {"_lock"}:
                del own[name]
            iterator.__class__ = LoaderIterator
            iterator._base_seed = int(self.base_seed)  # so that it draws none
            LoaderIterator.__init__(iterator, loader, config, state)
            Checkpointer.epochs_begun -= 1
            iterator._lock = lock or iterator._lock
            state.add_iterator(iterator)
            self._move_on(iterator, keys, state)

    def _move_on(self, iterator: Any, keys: Any, state: LoaderState) -> None:
        progress = iterator._progress
        metrics = state.metrics
        shuffled_from = None if self.rng_state is None else self.rng_state.numpy().tobytes()
        progress.indices.go_on_with(
            keys, shuffled_from, self.first_keys, self.batches, self.samples
        )
        progress.batches = iterator._yielded = self.batches
        if self.loading is not None:
            progress.loading = progress.indices.request_for(self.loading)
        metrics.batches += self.earlier_batches + self.batches
        metrics.samples += self.earlier_samples + self.samples
        metrics.wait += self.waited
        metrics.step += self.stepped
        metrics.worked_briefly(self.waited, 0.0)
        iterator._left_at = self.left_at if self.batches else None
        if self.finished:
            iterator._end_epoch()


class ShortEpochIterator(TorchAttributes):
    """An iterator that only loads and counts, until it is needed as a `LoaderIterator`."""

    def __init__(
        self, loader: Any, record: _Record, dataset: Any, batches: BatchSampler, *, shuffles: bool
    ) -> None:
        self._lock = threading.RLock()
        self._loader = loader
        self._record = record
        self._samples = dataset
        self._collate = loader.collate_fn
        self._shuffles = shuffles
        self._batch_sampler = batches
        self._batches = iter(batches)
        record.base_seed = torch.empty((), dtype=torch.int64).random_()

    def __iter__(self) -> ShortEpochIterator:
        return self

    def __len__(self) -> int:
        return len(self._batch_sampler)

    def __getstate__(self) -> NoReturn:
        raise NotImplementedError("A DataLoader iterator cannot be pickled.")

    def __getattr__(self, name: str) -> Any:
        return getattr(self._promoted(), name)

    def _promoted(self) -> Any:
        loader = self._loader
        self._record.hand_over(loader, loader_state(loader))
        return self

    def __next__(self) -> Any:
        with self._lock:
            record = self.__dict__.get("_record")
            if record is None:  # another thread has promoted it
                return next(self)
            if record.batches == _MAX_BATCHES or record.loading or torch_private.profiler_is_on():
                self._promoted()
                record.loading = None  # if Ctrl-C has cut its batch short
                return next(self)
            began = time.monotonic()
            if self._shuffles and not (record.batches or record.finished):
                record.rng_state = torch.default_generator.get_state()
            keys = record.loading = next(self._batches, None)
            if keys is None:
                record.finished = True
                raise StopIteration
            if record.batches:
                record.stepped += began - record.left_at
            else:
                record.first_keys = keys
            if record.batches < CALLS_NOTED:
                record.consumer.note(sys._getframe(1), is_first=not record.batches)
            record.thread = threading.get_ident()
            batch = _load(self, record, keys)
            if batch is _IS_ASYNC:
                progress = self._promoted()._progress
                progress.indices.returned.append(progress.loading)
                record.loading = None
                return next(self)
            if record.pace is None:  # it was promoted meanwhile
                record.loading = None
                _count_as_usual(self, len(keys))
                return batch
            record.loading = None
            record.batches += 1
            record.samples += len(keys)
            record.left_at = ended = time.monotonic()
            record.waited += ended - began
            if ended - began > _MAX_BATCH:
                self._promoted()
            return batch


_IS_ASYNC = object()


def _load(iterator: Any, record: _Record, keys: list[int]) -> Any:
    dataset = iterator._samples
    collate = iterator._collate
    loader = iterator._loader
    if type(dataset) is TensorDataset and tensor_dataset.can_select(dataset, collate):
        batch = tensor_dataset.read_batch(dataset, keys, None)
        if batch is not None:
            return batch
    samples = []
    token = sample_rng.source.set(functools.partial(_sample_rng, loader, record, iterator))
    try:
        for record.position, key in enumerate(keys):
            samples.append(dataset[key])
        if types.CoroutineType in map(type, samples):
            for sample in filter(inspect.iscoroutine, samples):
                sample.close()
            return _IS_ASYNC
        record.position = _IN_COLLATE
        return collate(samples)
    except SAMPLE_ERRORS as error:
        loader_state(loader)
        progress = iterator._progress
        spec = iterator._config.spec
        progress.offer(progress.loading, 0, None)
        record.loading = None
        name_rank(error)
        if record.position == _IN_COLLATE:
            note = explain_collate(error, spec, samples, keys)
            raise blame(error, "collate_fn", note)  # noqa: B904
        raise blame_sample(error, spec, keys[record.position])  # noqa: B904
    finally:
        sample_rng.source.reset(token)


def _sample_rng(loader: Any, record: _Record, iterator: Any) -> np.random.Generator:
    """stoker.rng(), whose seeds only a `LoaderIterator` knows."""
    loader_state(loader)
    request = iterator._progress.loading
    identity = identify_sample(request, record.position)
    if record.position == _IN_COLLATE:
        identity = seeds.collate_number(request.offset), 0, request.seed
    if record.rng is None or record.rng[0] != identity:
        record.rng = identity, np.random.default_rng(identity)
    return record.rng[1]


def _count_as_usual(iterator: Any, samples: int) -> None:
    progress = iterator._progress
    progress.offer(progress.loading, 0, None)
    progress.commit()
    iterator._yielded += 1
    iterator._metrics.batches += 1
    iterator._metrics.samples += samples
