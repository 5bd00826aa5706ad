"""uneven_ranks="stop" and "repeat": an epoch of as many batches on each rank.

A few batches are loaded ahead of the loop, so that the other ranks hear of each in good time. The
source therefore has a progress of its own, and the loop's, which checkpoints save, follows it.
"""

from __future__ import annotations

import time
from collections import deque
from typing import Any, NamedTuple

from stoker.engine import nesting
from stoker.engine.config import LoaderConfig
from stoker.engine.loader_state import LoaderState
from stoker.engine.multi_process import MultiProcessIter
from stoker.engine.progress import END, EpochProgress
from stoker.engine.single_process import SingleProcessIter
from stoker.engine.uneven.agreement import Agreement
from stoker.engine.uneven.status import name_ranks
from stoker.errors import log
from stoker.fetch import rng_state
from stoker.pool.supervisor import WorkersUnusable
from stoker.scheduling import uneven_ranks
from stoker.worker.state import WorkerState

MAX_CHECKS = 4  # of a pass's batches, for whether the dataset or collate_fn keeps hold of them

ANOTHER_PASS = object()
"""Returned in place of a batch: the iterator must start this rank's stream again."""


class _Loaded(NamedTuple):
    """What one call of the source gave."""

    batch: Any
    error: Exception | None
    offered: Any  # as EpochProgress.offered
    samples: int


class _SharedGenerators:
    """The generators that loading without workers shares with the loop and with checkpoints.

    So batches are loaded ahead only while they draw nothing. If one does after all, the generators
    are set back until its turn.
    """

    def __init__(self, generators: dict[str, Any]) -> None:
        self._generators = generators
        self._tracker = rng_state.RngTracker(generators)
        self._states: dict[str, Any] = {}
        self._loads = 0
        self._draws = False
        self._held: tuple[int, dict[str, Any]] | None = None  # a batch's number, the states after
        self.allows_look_ahead = False

    def before_loads(self) -> None:
        """The loop may have drawn since the last."""
        if not self._draws:
            self._states.update(self._tracker.changes())

    def after_load(self, number: int, *, is_early: bool) -> None:
        if self._draws:
            return
        drawn = self._tracker.changes()
        self._loads += 1
        self._draws = bool(drawn) and self._loads > 1  # the first may only shuffle the shards
        self.allows_look_ahead = not drawn
        if drawn and is_early:
            self._held = number, drawn
            rng_state.set_states(self._generators, {name: self._states[name] for name in drawn})
            self._tracker.moved()
        else:
            self._states.update(drawn)

    def catch_up(self, number: float) -> None:
        if self._held is not None and self._held[0] <= number:
            moved = self._tracker.moved()  # by the loop, whose draws must not be taken back
            states = {name: state for name, state in self._held[1].items() if name not in moved}
            rng_state.set_states(self._generators, states)
            self._held = None


class EvenEpoch:
    """A source of batches that cuts another's short, or has it start again."""

    def __init__(self, config: LoaderConfig, state: LoaderState) -> None:
        self._config = config
        self._repeats = config.uneven_ranks == "repeat"
        self._metrics = state.metrics
        self._warnings = state.warnings
        self._agreement = Agreement(config, state.warnings)
        self._queue: deque[_Loaded] = deque()  # only the last can be an error
        self._failed: Any = None  # what was offered with the error that the loop got last
        self._batch_bytes: int | None = None
        self._called_at = 0.0
        self._pass_was_asked_for = False
        self._is_over = False
        self._has_left = False

    def start_pass(
        self,
        source: SingleProcessIter | MultiProcessIter,
        progress: EpochProgress,
        length_told: int | None,
    ) -> None:
        self._source = source
        self._progress = progress
        self._stream_ended = False
        self._pass_is_empty = self._pass_was_asked_for or not progress.batches
        ahead = self._ahead = EpochProgress(progress.epoch, progress.base_seed, progress.indices)
        if not self._pass_was_asked_for:
            ahead.batches = progress.batches
            ahead.next_worker = progress.next_worker
        source.start_epoch(ahead, length_told)
        progress.is_repeating |= self._pass_was_asked_for
        self._follow_source()
        self._generators = None
        self._may_look_ahead = True
        self._checks_left = 0
        if isinstance(source, SingleProcessIter) and not progress.is_repeating:
            self._generators = _SharedGenerators(source.generators())
            spec = self._config.spec
            self._checks_left = 0 if spec.batched and spec.collates_by_default else MAX_CHECKS

    def _follow_source(self) -> None:
        """When the loop is level with it."""
        self._progress.workers = self._ahead.workers
        self._progress.worker_states = list(self._ahead.worker_states)
        self._progress.next_worker = self._ahead.next_worker

    def next_batch(self) -> Any:
        """A batch, END or ANOTHER_PASS."""
        if self._is_over:
            return END
        if self._has_left:
            raise RuntimeError("This DataLoader iterator cannot go on: it was closed.")
        progress = self._progress
        queue = self._queue
        agreement = self._agreement
        if self._failed is not None:  # the loop has caught it, and taken no step
            progress.offer(*self._failed)
            progress.commit()
            progress.batches -= 1
            self._failed = None
        number = progress.batches + 1
        if self._generators is not None:
            self._generators.catch_up(number)
        if not progress.is_repeating:
            self._load_ahead(number)
        needs_no_word = bool(queue) and (self._repeats or queue[0].error is not None)
        must_ask = not (needs_no_word or agreement.is_certain(number))
        if must_ask or self._stream_ended or agreement.told.batches < number + len(queue) // 2:
            self._tell()
        if must_ask and not agreement.has_batch(number):
            return self._end()
        if not queue and not self._stream_ended:
            self._load()
        return self._deliver() if queue else self._ask_for_another_pass()

    def _tell(self) -> None:
        agreement = self._agreement
        if not agreement.told.has_ended:
            has_ended = self._stream_ended or self._progress.is_repeating
            agreement.tell(self._progress.batches + self._batches_held, has_ended=has_ended)

    @property
    def _batches_held(self) -> int:
        return len(self._queue) - (bool(self._queue) and self._queue[-1].error is not None)

    def _load_ahead(self, number: int) -> None:
        now = time.monotonic()
        depth = uneven_ranks.look_ahead(now - self._called_at, self._batch_bytes or 0)
        self._called_at = now
        queue = self._queue
        generators = self._generators
        loads = uneven_ranks.loads_due(number, len(queue), depth, in_process=generators is not None)
        for load in range(loads):
            draws = generators is not None and not generators.allows_look_ahead
            if queue and (draws or not self._may_look_ahead or queue[-1].error is not None):
                return
            if self._stream_ended:
                return
            if generators is not None and not load:
                generators.before_loads()
            self._load()

    def _load(self) -> None:
        metrics = self._metrics
        generators = self._generators
        samples_before = metrics.samples
        batch = error = None
        try:
            batch = self._source.next_batch()
        except WorkersUnusable:
            raise
        except Exception as caught:
            error = caught
        if generators is not None:
            number = self._progress.batches + len(self._queue) + 1
            generators.after_load(number, is_early=bool(self._queue))
        if batch is END:
            self._stream_ended = True
            return
        if self._checks_left and error is None:  # the next batch may be written to the same buffer
            holder = [batch]
            batch = None
            self._may_look_ahead = nesting.is_unshared(holder)
            self._checks_left = self._checks_left - 1 if self._may_look_ahead else 0
            batch = holder.pop()
        if self._batch_bytes is None and error is None:
            tensors = nesting.contents(batch).tensors
            self._batch_bytes = sum(one.numel() * one.element_size() for one in tensors)
        samples = metrics.samples - samples_before
        metrics.samples = samples_before  # until it is delivered
        self._queue.append(_Loaded(batch, error, self._ahead.offered, samples))
        self._ahead.commit()
        del error  # whose traceback holds this frame

    def _deliver(self) -> Any:
        batch, error, offered, samples = self._queue.popleft()
        if error is not None:
            self._failed = offered
            try:
                raise error
            finally:
                del error
        self._progress.offer(*offered)
        self._pass_is_empty = False
        self._metrics.samples += samples
        if self._progress.is_repeating:
            self._metrics.samples_repeated += samples
        return batch

    def _ask_for_another_pass(self) -> object:
        if self._pass_is_empty:
            if self._progress.batches:
                cause = "gives nothing when it is iterated again. Make each __iter__ start anew"
            else:
                cause = (
                    "gives this rank no batch at all, as when there are fewer shards than ranks. "
                    "Write more shards, or split by sample"
                )
            raise RuntimeError(
                f'uneven_ranks="repeat" has nothing to repeat: the IterableDataset {cause}.'
            )
        self._pass_was_asked_for = True
        self._follow_source()
        return ANOTHER_PASS

    def _end(self) -> object:
        delivered = self._progress.batches
        if self._generators is not None:
            self._generators.catch_up(float("inf"))
            self._generators = None
        if not self._repeats:
            self._count_the_rest(uneven_ranks.batches_to_count(delivered))
        if self._config.persistent or isinstance(self._source, SingleProcessIter):
            self._abandon_pass()
        self._follow_source()
        self._is_over = True
        supplies = self._agreement.supplies
        empty = [rank for rank, one in enumerate(supplies) if one.has_ended and not one.batches]
        if not delivered and not self._repeats:
            self._warnings.warn_once(
                "uneven",
                f"The IterableDataset of {name_ranks(empty)} gave no batch, so under "
                'uneven_ranks="stop" the epoch is empty on every rank.\nLikely cause and fix: '
                "There are fewer shards than ranks. Write more shards, or split by sample.",
            )
        return END

    def _abandon_pass(self) -> None:
        """Leave copies of the dataset that serve the next epoch as a resumed run will find them.

        Loading a state is not enough for that, since many a dataset would then begin its next pass
        there. So the checkpoint has an earlier state, and how many samples to read on from it.
        """
        ahead = self._ahead
        is_stateful = any(state.stream.snapshot for state in ahead.worker_states)
        self._discard(ahead.workers if is_stateful else 0)  # so that each has a state of this pass
        earlier = list(ahead.worker_states)
        if not isinstance(self._source, MultiProcessIter):
            self._discard(1 if is_stateful else 0)
        elif not self._stream_ended:
            self._source.cut_short()
        ahead.worker_states = list(map(WorkerState.abandoned_after, ahead.worker_states, earlier))

    def _discard(self, batches: int) -> None:
        for _ in range(batches):
            if not self._stream_ended:
                self._load()
        self._queue.clear()

    def _count_the_rest(self, most: int) -> None:
        for _ in range(most):
            if not self._queue and not self._stream_ended:
                self._load()
            if not self._queue:
                return
            loaded = self._queue.popleft()
            self._metrics.samples_dropped += loaded.samples
            if loaded.error is not None:
                log.info("A batch past the epoch's end failed: %r", loaded.error)
                if loaded.offered is None:  # it was the source that failed
                    break
        self._metrics.dropped_more = True

    def interrupt(self) -> None:
        self._agreement.is_interrupted = True

    def leave(self) -> None:
        self._queue.clear()
        if not (self._is_over or self._has_left):
            self._has_left = True
            self._agreement.leave()
