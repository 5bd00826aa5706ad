"""uneven_ranks=: what happens when one rank's IterableDataset ends before another's.

Each policy wraps the iterator's source of batches for one epoch. Ranks hear of each other through
the process group's store, and never through a collective.
"""

from __future__ import annotations

from stoker.compat import process_group
from stoker.engine.config import LoaderConfig
from stoker.engine.loader_state import LoaderState
from stoker.engine.uneven.even_epoch import ANOTHER_PASS, EvenEpoch
from stoker.engine.uneven.watched_epoch import WatchedEpoch

__all__ = ["ANOTHER_PASS", "EvenEpoch", "WatchedEpoch", "wrapper_for"]


def wrapper_for(config: LoaderConfig, state: LoaderState) -> EvenEpoch | WatchedEpoch | None:
    """For an IterableDataset in a job of several ranks."""
    if process_group.is_helper():
        return None
    if process_group.store() is not None:
        return (EvenEpoch if config.evens_ranks else WatchedEpoch)(config, state)
    if config.evens_ranks:
        raise RuntimeError(
            f"uneven_ranks={config.uneven_ranks!r} needs the default process group, through whose "
            f"store the {config.ranks.total} ranks agree. Call "
            "torch.distributed.init_process_group() before iterating this loader."
        )
    return None
