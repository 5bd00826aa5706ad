"""Turns what the sampler yields into orders."""

from __future__ import annotations

import copy
from collections import deque
from collections.abc import Iterable, Sequence
from typing import Any

from stoker.checkpoint.pulls import Pulls
from stoker.checkpoint.subject import Subject
from stoker.engine.keys import hold
from stoker.engine.watchdog import SamplerWatchdog
from stoker.fetch.spec import BatchRequest

_RECENT_KEYS = 256
_MIN_SPARES = 32


class Orders:
    """One epoch's. A sampler's error is raised at its turn, and the sampler is asked again."""

    def __init__(
        self, subject: Subject, pulls: Pulls, seed: int, watchdog: SamplerWatchdog
    ) -> None:
        spec = self._spec = subject.spec
        self._pulls, self._watchdog = pulls, watchdog
        self._pending, self._so_far = pulls.trail.pending, pulls.trail.so_far
        self._seed = seed
        self.untouched = True
        self._returned: deque[BatchRequest] = deque()
        self._is_iterable = spec.is_iterable
        self._needs_spares = spec.on_error != "raise" and not spec.is_iterable
        self._all_keys = subject.sampling.all_keys() if self._needs_spares else None
        self._recent: deque[Any] = deque(maxlen=_RECENT_KEYS)
        self._ahead: deque[Sequence[Any]] = deque()

    def catch_up(self) -> bool:
        """Pull as far as the checkpointed run had. False if the sampler gives another order."""
        saved = copy.copy(self._so_far)
        self._so_far.given, self._so_far.ended, self._so_far.pending = self._pulls.count, False, {}
        whole = True
        while whole and self._so_far.given < saved.given:
            order = self._next_order()
            whole = order is not None
            if order is not None and order.number in saved.pending:
                place, keys = saved.pending[order.number]
                order = order._replace(place=place, keys=order.keys if keys is None else keys)
                self._pending[order.number] = order
                self._returned.append(order)
        for _ in range(saved.pulled - self._pulls.count + saved.ended):
            self.look_ahead()
        self._so_far.pulled, self._so_far.ended = self._pulls.count, saved.ended
        self.untouched = not self._pulls.count
        self._so_far.next_place = saved.next_place
        digests = saved.first_keys, self._pulls.first_keys
        return whole and (None in digests or digests[0] == digests[1])

    def put_back(self, orders: Iterable[BatchRequest]) -> None:
        self._returned.extendleft(reversed(list(orders)))

    def look_ahead(self) -> None:
        """Start the sampler now, as workers would, so that its draws do not depend on them."""
        if (keys := self._pull_keys()) is not None:
            self._ahead.append(keys)

    def pull(self) -> BatchRequest | None:
        self.untouched = False
        if self._returned:
            return self._returned.popleft()
        order = self._next_order()
        if order is not None and not self._is_iterable:
            self._pending[order.number] = order
        return order

    def _next_order(self) -> BatchRequest | None:
        so_far = self._so_far
        keys = self._ahead.popleft() if self._ahead else self._pull_keys()
        so_far.ended = keys is None
        if keys is None:
            return None
        spares = self._spares() if self._needs_spares else ()
        order = BatchRequest(keys, so_far.next_place, self._seed, so_far.given, spares)
        so_far.given += 1
        so_far.next_place += len(keys)
        return order

    def _spares(self) -> Sequence[Any]:
        """Only keys that the sampler gives: others may be the validation set."""
        while self._all_keys is None and len(self._recent) < _MIN_SPARES:
            pulled = len(self._ahead)
            self.look_ahead()
            if len(self._ahead) == pulled:
                break
        return self._all_keys or list(self._recent)

    def _pull_keys(self) -> Sequence[Any] | None:
        try:
            pulled = self._watchdog.call(next, self._pulls)
        except StopIteration:
            return None
        self._so_far.pulled = self._pulls.count
        keys = hold(pulled, batched=self._spec.batched)
        if self._needs_spares and self._all_keys is None:
            self._recent.extend(keys)
        return keys
