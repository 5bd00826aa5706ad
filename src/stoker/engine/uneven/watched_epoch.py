"""uneven_ranks="warn": reports a rank that waits for one whose stream has ended.

The loop's thread only takes notes. All that touches the store runs on the status thread.
"""

from __future__ import annotations

import threading
import time
import weakref
from collections import deque
from typing import Any

from stoker.compat import process_group
from stoker.engine.config import LoaderConfig
from stoker.engine.loader_state import LoaderState
from stoker.engine.progress import END, EpochProgress
from stoker.engine.uneven.status import StatusThread, name_ranks, read_statuses
from stoker.scheduling.stalls import check_interval
from stoker.scheduling.uneven_ranks import StreamCount, unmatched_steps

_SHARE_OF_PATIENCE = 0.5  # of stall_warning, which leaves time for the news of the other rank
_MAX_STEPS_REMEMBERED = 256
_MAX_WATCH_AFTER_END = 600.0  # seconds


class WatchedEpoch:
    """A source of batches that passes on another's, and notes when the loop takes them."""

    def __init__(self, config: LoaderConfig, state: LoaderState) -> None:
        # The status thread keeps this for a while, and must not keep a loader's buffers with it.
        self._state = weakref.proxy(state)
        self._warnings = state.warnings
        self._name = type(config.spec.dataset).__qualname__  # all that ranks' loaders must share
        self._patience = config.stall_warning
        self.interval = check_interval(self._patience / 2)
        self._earlier = state.finished_streams
        self._batches = 0
        self._loop_thread = 0
        self._collectives: deque[int | None] = deque(maxlen=_MAX_STEPS_REMEMBERED)  # at each batch
        self._left_at: float | None = None  # when the loop left the loader, if it is away
        self._ended: StreamCount | None = None
        self._is_over = False
        self._is_joined = False
        self._read_at = 0.0
        self._thread = StatusThread.get()
        for other in self._others_of_its_name():
            other._is_over |= other._ended is not None
        self._thread.add(self)

    def _others_of_its_name(self) -> list[WatchedEpoch]:
        epochs = [one for one in list(self._thread.watches) if isinstance(one, WatchedEpoch)]
        return [one for one in epochs if one._name == self._name and one is not self]

    # On the loop's thread.

    def start_pass(self, source: Any, progress: EpochProgress, length_told: int | None) -> None:
        self._source = weakref.proxy(source)
        self._batches = progress.batches
        source.start_epoch(progress, length_told)

    def next_batch(self) -> Any:
        if self._ended is not None:
            return self._source.next_batch()
        self._left_at = None
        batch = self._source.next_batch()
        if batch is END:
            self._note_end()
        else:
            self._batches += 1
            self._collectives.append(process_group.collectives_issued())
        self._left_at = time.monotonic()
        return batch

    def _note_end(self) -> None:
        self._loop_thread = threading.get_ident()
        self._ended = self._count()
        self._state.finished_streams = self._earlier[0] + 1, self._earlier[1] + self._batches
        # Inside another epoch of its name, such as validation in training, it is not the last word.
        others = self._others_of_its_name()
        self._is_over = any(not one._is_over and one._batches > 1 for one in others)
        # A rank that took many steps alone has kept nobody waiting, and the store may be gone.
        is_long = len(self._collectives) == _MAX_STEPS_REMEMBERED
        self._is_over |= is_long and not self._has_issued_collectives(_MAX_STEPS_REMEMBERED)
        self._thread.wake()

    def interrupt(self) -> None:
        """It never waits."""

    def leave(self) -> None:
        self._is_over |= self._ended is None

    def _count(self) -> StreamCount:
        return StreamCount(self._batches, *self._earlier, process_group.collectives_issued())

    def _has_issued_collectives(self, steps: int) -> bool:
        """In its latest steps. Taken to be so where torch does not count them."""
        now = (self._ended or self._count()).collectives
        counts = list(self._collectives)[-steps:]
        return bool(counts) and (now is None or now != counts[0])

    # On the status thread.

    def look(self, thread: StatusThread) -> bool:
        now = time.monotonic()
        left_at = self._left_at
        ends = {name: end for name, end in thread.status.ends.items() if name != self._name}
        if self._ended is not None and not self._is_over:
            self._is_joined |= process_group.is_joined(self._loop_thread)
            ends[self._name] = self._count()._replace(is_joined=self._is_joined)
        thread.status = thread.status._replace(ends=ends)
        if self._is_over:
            return False
        away = 0.0 if left_at is None else now - left_at
        wait = _SHARE_OF_PATIENCE * self._patience
        if away >= wait and now - self._read_at >= max(self._patience, away) / 8:
            self._read_at = now
            self._warn_if_stranded(thread, away)
        return self._ended is None or away < min(self._patience, _MAX_WATCH_AFTER_END)

    def _warn_if_stranded(self, thread: StatusThread, away: float) -> None:
        if self._warnings.has_warned("uneven"):
            return
        if not self._has_issued_collectives(_MAX_STEPS_REMEMBERED):
            return
        own = self._ended or self._count()
        everyone = range(thread.ranks.total)
        short = {
            rank: end
            for rank, status in read_statuses(thread.store, everyone).items()
            if (end := status.ends.get(self._name)) is not None and self._is_left_by(own, end)
        }
        if not short:
            return
        least = min(end.batches for end in short.values())
        went_on = [rank for rank in everyone if rank not in short]
        drift = max(unmatched_steps(own, end) for end in short.values()) != own.batches - least
        message = (
            f"The IterableDataset of {name_ranks(list(short))} ended after {least} batches, but "
            f"{name_ranks(went_on)} went on. This rank has taken batch {own.batches}"
            f"{', after longer epochs than theirs,' if drift else ''} and has not come back to "
            f"the loader for {away:.1f} s. It is probably in a collective, such as DDP's "
            "all-reduce, that a rank which has ended will never join.\nFix: Pass "
            'uneven_ranks="stop" to end every rank\'s epoch at the shortest, or "repeat" to fill '
            "up to the longest. Or use DDP's Join."
        )
        try:
            self._warnings.warn("uneven", message)
        except Warning as error:  # a filter has raised it, and no other thread can
            details = type(error), error, error.__traceback__, threading.current_thread()
            threading.excepthook(threading.ExceptHookArgs(details))

    def _is_left_by(self, own: StreamCount, end: StreamCount) -> bool:
        steps = unmatched_steps(own, end)
        if not steps or not self._has_issued_collectives(steps):
            return False
        # A GPU lets the loop run to its end before it waits. Under Join the counts would be level.
        return self._ended is None or (end.collectives or 0) < (own.collectives or 0)
