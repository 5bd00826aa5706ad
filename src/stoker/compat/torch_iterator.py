"""What other libraries do to torch's own iterators, and what torch's loader has gained."""

from __future__ import annotations

import functools
import inspect
import operator
from collections.abc import Callable
from typing import Any

import torch.utils.data

BASE: type = getattr(torch.utils.data.dataloader, "_BaseDataLoaderIter", type(None))

QUEUE_NAMES = frozenset(
    {
        *("_dataset_fetcher", "_data_queue", "_index_queues", "_worker_result_queue", "_task_info"),
        *(
            "_worker_queue_idx_cycle",
            "_workers_status",
            "_workers_done_event",
            "_pin_memory_thread",
        ),
        *("_try_put_index", "_try_get_data", "_get_data", "_mark_worker_as_unavailable"),
    }
)
"""The attributes of torch's iterators that stoker's has no counterpart for."""

_STEPS = {
    "dataloader._BaseDataLoaderIter": "__init__ _reset __next__",
    "dataloader._SingleProcessDataLoaderIter": "__init__ __next__ _next_index _next_data",
    "dataloader._MultiProcessingDataLoaderIter": "__init__ _reset __next__ _next_index _next_data "
    "_try_put_index _process_data",
    "_utils.fetch._MapDatasetFetcher": "fetch",
    "_utils.fetch._IterableDatasetFetcher": "fetch",
    "_utils.worker": "_worker_loop",
}


def patcher() -> str | None:
    """The module that has replaced a step of torch's loading, as SpeechBrain does at its import."""
    return _patcher_of(_read_steps()(torch.utils.data))


@functools.cache
def _read_steps() -> Callable[[Any], tuple[Any, ...]]:
    paths = [f"{owner}.{name}" for owner, names in _STEPS.items() for name in names.split()]
    return operator.attrgetter(*filter(_exists, paths))


def _exists(path: str) -> bool:
    try:
        operator.attrgetter(path)(torch.utils.data)
    except AttributeError:
        return False
    return True


@functools.lru_cache(maxsize=1)
def _patcher_of(steps: tuple[Any, ...]) -> str | None:
    for step in steps:
        # functools.wraps copies __module__, but a function's globals stay its own.
        is_function = type(step) is type(patcher)
        home = step.__globals__.get("__name__") if is_function else type(step).__module__
        if not str(home).startswith("torch."):
            return str(home)
    return None


@functools.lru_cache(maxsize=1)
def parameters(init: Callable[..., None]) -> dict[str, inspect.Parameter]:
    """Those of torch's constructor that can be given by name."""
    found = list(inspect.signature(init).parameters.values())[1:]
    return {one.name: one for one in found if one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD)}
