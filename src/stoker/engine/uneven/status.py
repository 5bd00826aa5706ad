"""A rank's status, which a thread keeps in the store since the rank itself may be stuck."""

from __future__ import annotations

import json
import os
import threading
import weakref
from collections.abc import Sequence
from multiprocessing import util
from typing import Any, NamedTuple, Protocol

from stoker.compat import process_group
from stoker.errors import log
from stoker.samplers import ranks
from stoker.scheduling.uneven_ranks import StreamCount

_MAX_RANKS_NAMED = 8
_MAX_EXIT_SECONDS = 2.0


class RankStatus(NamedTuple):
    """What the other ranks can read of one."""

    ends: dict[str, StreamCount]  # of streams that have ended and not begun again, by their class
    heartbeat: int = 0  # rises once the rank has used "stop" or "repeat"
    waits_in: int | None = None  # the number of the collective that it is in
    has_exited: bool = False  # or has destroyed its process group


class Watch(Protocol):
    """Something that the thread does every `interval` seconds, until `look` returns False."""

    interval: float

    def look(self, thread: StatusThread) -> bool: ...


def key(*parts: object) -> str:
    """torchrun's store outlives the ranks that it restarts."""
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    return "/".join(map(str, ("stoker", attempt, *parts)))


def read_present(store: Any, keys: Sequence[str]) -> list[Any]:
    """Each key's JSON, or None if it is not there. Reading a missing key would wait for it."""
    if store.check(keys):
        return list(map(json.loads, store.multi_get(keys)))
    return [json.loads(store.get(one)) if store.check([one]) else None for one in keys]


def read_statuses(store: Any, wanted: Sequence[int]) -> dict[int, RankStatus]:
    found = {}
    stored = read_present(store, [key("status", rank) for rank in wanted])
    for rank, fields in zip(wanted, stored, strict=True):
        if fields is not None:
            ends = {name: StreamCount(*count) for name, count in fields[0].items()}
            found[rank] = RankStatus(ends, *fields[1:])
    return found


def name_ranks(numbers: Sequence[int]) -> str:
    rest = len(numbers) - _MAX_RANKS_NAMED
    listed = ", ".join(map(str, numbers[:_MAX_RANKS_NAMED]))
    return f"rank{'s' * (len(numbers) > 1)} {listed}" + (f" and {rest} more" if rest > 0 else "")


class StatusThread:
    """The thread of one process group. It sleeps while it has nothing to watch."""

    _current: StatusThread | None = None

    def __init__(self, group: Any) -> None:
        self.ranks = ranks.current()
        self.status = RankStatus({})
        """What the watches want the others to read. Only they change it, and never in place."""
        self.watches: list[Watch] = []
        self._group = weakref.ref(group)
        self._published: RankStatus | None = None
        self._connection: Any = None
        self._wake = threading.Event()
        self._is_stopped = False
        self._thread = threading.Thread(target=self._run, name="stoker-ranks", daemon=True)
        self._thread.start()
        # A thread that returns from torch's C++ while Python shuts down aborts the process.
        self._stop_once = util.Finalize(None, self._stop, exitpriority=10)

    @classmethod
    def get(cls) -> StatusThread:
        group = process_group.default_group()
        if cls._current is None or cls._current._group() is not group:
            if cls._current is not None:
                cls._current._stop_once()
            cls._current = cls(group)
        return cls._current

    @property
    def store(self) -> Any:
        return process_group.store() if self._connection is None else self._connection

    def add(self, watch: Watch) -> None:
        if not self._is_stopped:
            self.watches.append(watch)
            self.wake()

    def wake(self) -> None:
        self._wake.set()

    def _stop(self) -> None:
        self._is_stopped = True
        self.wake()
        self._thread.join(_MAX_EXIT_SECONDS)

    def _run(self) -> None:
        try:
            self._connection = process_group.new_connection()
            while True:
                self._wake.wait(min((watch.interval for watch in self.watches), default=None))
                self._wake.clear()
                has_exited = self._is_stopped or not self._has_its_group()
                if has_exited and self.status.heartbeat:
                    self.status = self.status._replace(has_exited=True)
                if self._has_its_group():
                    self._look()
                self._publish()
                if has_exited:
                    return
        except Exception as error:  # the store's host may well end before this rank does
            log.info("The other ranks can no longer hear of this one: %r", error)
        finally:
            self._is_stopped = True
            self._connection = None
            self.watches.clear()

    def _has_its_group(self) -> bool:
        group = process_group.default_group()
        return group is not None and group is self._group()

    def _look(self) -> None:
        for watch in list(self.watches):
            if not watch.look(self):
                self.watches.remove(watch)

    def _publish(self) -> None:
        store = self.store if self._has_its_group() else self._connection
        if store is not None and self.status != self._published:
            self._published = self.status
            store.set(key("status", self.ranks.own), json.dumps(self.status))
