"""The ranks' agreement on how many batches one epoch has, under "stop" and "repeat"."""

from __future__ import annotations

import contextlib
import itertools
import json
import math
import threading
import time
from collections.abc import Iterator
from typing import Any

from stoker.compat import process_group
from stoker.engine.config import LoaderConfig
from stoker.engine.loader_state import Warnings
from stoker.engine.uneven import status
from stoker.engine.uneven.status import StatusThread, name_ranks
from stoker.errors import log
from stoker.scheduling.stalls import StallClock, check_interval
from stoker.scheduling.uneven_ranks import Supply, certain_batches, has_batch

_MIN_PAUSE = 50e-6  # seconds, between two reads; it grows with the wait
_MAX_PAUSE = 0.05
_PATIENCE_WITHOUT_REPORTS = 300.0
_SAME_EPOCHS = (
    "Every rank must call iter() on such loaders equally often, and in the same order: that "
    'includes a look at one batch. A loader that only some ranks use needs uneven_ranks="warn".'
)

_epochs = itertools.count()  # of all such loaders, which is what pairs them between ranks


class _Heartbeat:
    """The watch that shows the others that this rank lives, and whether it is in a collective."""

    def __init__(self, interval: float) -> None:
        self.interval = interval
        self.loop_thread = threading.get_ident()

    def look(self, thread: StatusThread) -> bool:
        is_waiting = process_group.is_in_collective(self.loop_thread)
        waits_in = (process_group.collectives_issued() or 0) if is_waiting else None
        thread.status = thread.status._replace(
            heartbeat=thread.status.heartbeat + 1, waits_in=waits_in
        )
        return True

    @classmethod
    def keep_up(cls, interval: float) -> None:
        thread = StatusThread.get()
        beat = next((one for one in list(thread.watches) if isinstance(one, cls)), None)
        if beat is None:
            thread.add(cls(interval))
        else:
            beat.interval = min(beat.interval, interval)
            beat.loop_thread = threading.get_ident()


class Agreement:
    """One rank's part: it tells what it has loaded, and reads the others' counts when it must."""

    def __init__(self, config: LoaderConfig, warnings: Warnings) -> None:
        self._policy = config.uneven_ranks
        self._ranks = config.ranks
        self._stall_warning = config.stall_warning
        self._warnings = warnings
        epoch = next(_epochs)
        self._keys = [status.key("epoch", epoch, rank) for rank in range(config.ranks.total)]
        self._all_have_begun = False
        self._certain = 0  # batches that the epoch is known to have
        self.supplies: list[Supply] = []  # as last read, once every rank has begun
        self.told = Supply(self._policy, 0)
        self.is_interrupted = False
        _Heartbeat.keep_up(4 * check_interval(config.stall_warning / 4))
        self._write()

    def tell(self, batches: int, *, has_ended: bool) -> None:
        if (supply := Supply(self._policy, batches, has_ended)) != self.told:
            self.told = supply
            self._write()

    def leave(self) -> None:
        """Before the epoch's end. It may run in a finaliser, after the job is over."""
        self.told = self.told._replace(has_left=True)
        try:
            self._write()
        except RuntimeError as error:
            log.info("%s", error)

    def _write(self) -> None:
        with self._store() as store:
            store.set(self._keys[self._ranks.own], json.dumps(self.told))

    @contextlib.contextmanager
    def _store(self) -> Iterator[Any]:
        try:
            if (store := process_group.store()) is None:
                raise RuntimeError("the process group has been destroyed")
            yield store
        except RuntimeError as error:
            raise RuntimeError(
                f"uneven_ranks={self._policy!r} cannot reach the other ranks: "
                f"{str(error).partition(chr(10))[0]}\nLikely cause and fix: The process that hosts "
                "the store, usually rank 0 or its launcher, has ended. Look at its output."
            ) from error

    def is_certain(self, number: int) -> bool:
        return number <= self._certain

    def has_batch(self, number: int) -> bool:
        """Waits until that is known. Raises RuntimeError if it never will be."""
        began = time.monotonic()
        wait = None
        while True:
            supplies = self._read()
            if self._all_have_begun:
                self._certain = certain_batches(self._policy, self.supplies)
                if (answer := has_batch(self._policy, number, self.supplies)) is not None:
                    return answer
            wait = wait or _Wait(self._policy, number, self._stall_warning, self._warnings)
            with self._store() as store:
                problem = wait.find_problem(store, self._keys, supplies)
            if self.is_interrupted:
                problem = "This DataLoader iterator cannot go on: it was closed."
            if problem:
                raise RuntimeError(problem)
            time.sleep(min(_MAX_PAUSE, max(_MIN_PAUSE, (time.monotonic() - began) / 16)))

    def _read(self) -> list[Supply] | None:
        """None until every rank has begun the epoch."""
        with self._store() as store:
            self._all_have_begun = self._all_have_begun or store.check(self._keys)
            if not self._all_have_begun:
                return None
            self.supplies = [Supply(*json.loads(one)) for one in store.multi_get(self._keys)]
        for rank, supply in enumerate(self.supplies):
            if supply.policy != self._policy:
                raise RuntimeError(
                    f"This loader has uneven_ranks={self._policy!r}, but rank {rank}'s has "
                    f"{supply.policy!r}. {_SAME_EPOCHS}"
                )
        return self.supplies


class _Wait:
    """One wait for other ranks. A rank that is merely slow is reported, and waited for."""

    def __init__(self, policy: str, number: int, stall_warning: float, warnings: Warnings) -> None:
        self._headline = f"uneven_ranks={policy!r} has waited {{:.1f}} s to hear of batch {number}"
        self._number = number
        self._warnings = warnings
        self._clock = StallClock(stall_warning)
        is_finite = math.isfinite(stall_warning)
        self._patience = 2 * stall_warning if is_finite else _PATIENCE_WITHOUT_REPORTS
        self._interval = 4 * check_interval(stall_warning / 4)
        self._next_look = time.monotonic() + self._interval
        self._clock.observe(True, time.monotonic())
        # By rank: for how long its heartbeat, and the collective that it is in, have been the same.
        self._silences: dict[int, StallClock] = {}
        self._collectives: dict[int, StallClock] = {}

    def find_problem(self, store: Any, keys: list[str], supplies: list[Supply] | None) -> str:
        """Why the wait cannot end, if that has become clear."""
        if left := [rank for rank, one in self._awaited(supplies or []) if one and one.has_left]:
            return (
                f"This epoch cannot go on to batch {self._number}: {name_ranks(left)} left it "
                f"early, by a break or an error.\nLikely cause and fix: Look at that rank's "
                f"output. {_SAME_EPOCHS}"
            )
        if (now := time.monotonic()) < self._next_look:
            return ""
        self._next_look = now + self._interval
        present = supplies or [one and Supply(*one) for one in status.read_present(store, keys)]
        awaited = [rank for rank, one in self._awaited(present) if supplies or one is None]
        waited = self._clock.observe(True, now)
        headline = f"{self._headline.format(waited)} from {name_ranks(awaited)}"
        if awaited and (
            reason := self._why_hopeless(status.read_statuses(store, awaited), awaited)
        ):
            return f"{headline}. {reason}"
        if awaited and self._clock.report_due(waited):
            self._warnings.warn(
                "stall", f"{headline}, which may be busy elsewhere, or slow. It keeps waiting."
            )
        return ""

    def _awaited(self, supplies: list[Any]) -> list[tuple[int, Supply | None]]:
        return [
            (rank, one)
            for rank, one in enumerate(supplies)
            if one is None or not (one.has_ended or one.batches >= self._number)
        ]

    def _why_hopeless(self, statuses: dict[int, status.RankStatus], awaited: list[int]) -> str:
        now = time.monotonic()
        for rank in awaited:
            found = statuses.get(rank, status.RankStatus({}))
            silent = self._silences.setdefault(rank, StallClock(0)).observe(found.heartbeat, now)
            stuck = self._collectives.setdefault(rank, StallClock(0)).observe(found.waits_in, now)
            if found.has_exited:
                what = "has exited"
            elif silent >= self._patience and found.heartbeat:
                what = "has stopped answering: it has died, or is frozen"
            elif silent >= self._patience:
                what = "has never begun an epoch of such a loader"
            elif stuck >= self._patience:
                what = "is in a collective that this rank has not joined"
            else:
                continue
            return (
                f"Rank {rank} {what}.\nLikely cause and fix: Look at that rank's output. "
                f"{_SAME_EPOCHS} If it is only late, raise stall_warning."
            )
        return ""
