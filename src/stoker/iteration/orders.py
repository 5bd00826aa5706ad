"""Turns what the sampler yields into orders."""

from __future__ import annotations

import copy
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from torch.utils.data import (
    BatchSampler,
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
)

from stoker.fetching.job import Job, Order

_RECENT_KEYS = 256
_FEWEST_SPARES = 32


class Orders:
    """One epoch's. A sampler's error is raised at its turn, and the sampler is asked again."""

    def __init__(self, job: Job, sampler: Any, pulls: Iterator[Any], seed: int) -> None:
        self._job = job
        self._pulls = pulls
        self._seed = seed
        self._place = 0
        self.untouched = True
        self._returned: deque[Order] = deque()
        self._needs_spares = job.on_error != "raise" and not job.is_stream
        self._all_keys = _keys_of(sampler, batched=job.batched) if self._needs_spares else None
        self._recent: deque[Any] = deque(maxlen=_RECENT_KEYS)
        self._ahead: deque[Sequence[Any]] = deque()

    def put_back(self, orders: Iterable[Order]) -> None:
        self._returned.extend(orders)

    def look_ahead(self) -> None:
        """Start the sampler now, as workers would, so that its draws do not depend on them."""
        if (keys := self._pull_keys()) is not None:
            self._ahead.append(keys)

    def pull(self) -> Order | None:
        self.untouched = False
        if self._returned:
            return self._returned.popleft()
        keys = self._ahead.popleft() if self._ahead else self._pull_keys()
        if keys is None:
            return None
        place, self._place = self._place, self._place + len(keys)
        return Order(keys, place, self._seed, self._spares() if self._needs_spares else ())

    def _spares(self) -> Sequence[Any]:
        """Only keys that the sampler gives: others may be the validation set."""
        while self._all_keys is None and len(self._recent) < _FEWEST_SPARES:
            pulled = len(self._ahead)
            self.look_ahead()
            if len(self._ahead) == pulled:
                break
        return self._all_keys or list(self._recent)

    def _pull_keys(self) -> Sequence[Any] | None:
        try:
            pulled = next(self._pulls)
        except StopIteration:
            return None
        if not self._job.batched:
            keys = [pulled]
        elif hasattr(pulled, "__getitem__") and hasattr(pulled, "__len__"):
            keys = copy.copy(pulled) if type(pulled) is list else pulled  # samplers reuse lists
        else:
            keys = list(pulled)
        if self._needs_spares and self._all_keys is None:
            self._recent.extend(keys)
        return keys


def _keys_of(sampler: Any, *, batched: bool) -> Sequence[Any] | None:
    """Every key that a sampler can give, where that is known and cheap to send."""
    if batched and type(sampler) is BatchSampler:
        sampler = sampler.sampler
    if type(sampler) in (RandomSampler, SequentialSampler):
        return range(len(sampler.data_source))
    if type(sampler) is DistributedSampler:
        return range(len(sampler.dataset))  # type: ignore[arg-type]
    if type(sampler) is SubsetRandomSampler and isinstance(sampler.indices, range):
        return sampler.indices
    return None
