"""torchdata's protocol: a stream, sampler or iterator with state_dict and load_state_dict."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from stoker.compat import hf_datasets
from stoker.fetch import rng_state
from stoker.fetch.copies import PerThreadCopies
from stoker.system.throttle import Throttle, cost_clock

_FREE = 0.0005  # seconds that a snapshot may take and still follow every batch
_NO_ACCIDENT = 0.02  # beyond this, one slow snapshot is evidence enough
_MAX_SHARE_OF_TIME = 0.05


class SavedState(NamedTuple):
    """The state_dict() of a source and of its iterator: each a list of one, or empty."""

    own: list[Any]
    iterator: list[Any]


def _holder(source: Any) -> Any:
    copies = getattr(source, "__dict__", {}).get("_copies")
    return copies.get() if type(copies) is PerThreadCopies else source


def is_stateful(value: Any) -> bool:
    """A module's state is its weights, and says nothing of its place."""
    value = _holder(value)
    if getattr(type(value), "state_dict", None) is torch.nn.Module.state_dict:
        return False
    try:
        speaks = callable(value.state_dict) and callable(value.load_state_dict)
        return speaks and not hf_datasets.state_loses_samples(value)
    except Exception:  # whatever a __getattr__ raises
        return False


def snapshot(source: Any, iterator: Any = None) -> SavedState:
    """It may share memory with the source."""
    parts: tuple[Any, Any] = _holder(source), None if iterator is _holder(source) else iterator
    return SavedState(*([part.state_dict()] if is_stateful(part) else [] for part in parts))


def load(source: Any, states: list[Any]) -> None:
    for state in states:
        if not is_stateful(source):
            raise TypeError(
                f"The checkpoint holds the state of a {type(source).__name__}, which now has no "
                "load_state_dict. Resume with the dataset and sampler that saved it."
            )
        _holder(source).load_state_dict(state)
        hf_datasets.note_start(_holder(source))


def new_pass(source: Any) -> Iterator[Any]:
    hf_datasets.forget_start(_holder(source))
    iterator: Iterator[Any] = iter(source)
    return iterator


def reopen(
    source: Any, saved: SavedState, generators: dict[str, Any]
) -> tuple[Iterator[Any], set[str]]:
    """Also returns the generators that the state has set, and that are now the source's to use.

    A generator function runs only at the first next(), and may then shuffle by one of them.
    """
    before = rng_state.fingerprints(generators)
    load(source, saved.own)
    its_own = rng_state.moved(generators, before)
    before = rng_state.fingerprints(generators)
    iterator: Iterator[Any] = iter(source)
    its_own = its_own - rng_state.moved(generators, before)
    before = rng_state.fingerprints(generators)
    load(iterator, saved.iterator)
    return iterator, its_own | rng_state.moved(generators, before)


def go_past(source: Any, saved: SavedState, *, read_on: int | None) -> None:
    """Load a state from an earlier pass, and read on as far as the run did. None: to the end."""
    if read_on != 0:
        deque(itertools.islice(reopen(source, saved, {})[0], read_on), maxlen=0)
    else:
        load(source, saved.own)


class StateSaver:
    """A snapshot after each batch, or rarer ones if they are slow. Resuming replays the gap."""

    def __init__(self, detach: Callable[[SavedState], Any]) -> None:
        self._detach = detach
        self._costs: deque[float] = deque([0.0, 0.0], maxlen=3)  # a first call may be slow
        self._throttle = Throttle(_MAX_SHARE_OF_TIME, _FREE)
        self.error = ""
        """Why there are none. A run that never saves must not fail for that."""

    def take(self, source: Any, iterator: Any) -> Any:
        if self.error or not self._throttle.is_due:
            return None
        began = cost_clock()
        try:
            detached = self._detach(snapshot(source, iterator))
        except Exception as error:
            self.error = f"{type(error).__name__}: {error}"
            return None
        self._costs.append(cost_clock() - began)
        cost = self._costs[-1] if self._costs[-1] > _NO_ACCIDENT else min(self._costs)
        self._throttle.spent(cost)
        return detached
