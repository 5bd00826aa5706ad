"""What a loader tells whoever watches it. Times are time.monotonic()'s."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from stoker.fetch.spec import WorkerHook


class Work(NamedTuple):
    """A batch, or a part of one, that a worker or the training process has made."""

    worker: int | None  # None: the training process
    pid: int
    began: float
    seconds: float
    cpu_seconds: float  # of the whole process
    collate_seconds: float  # within `seconds`, as is the next
    pack_seconds: float
    samples: int
    size: int  # bytes handed over
    sample_times: Sequence[tuple[float, Any]]  # seconds and key, slowest first


class Observer:
    """The base of what watches a loader, such as the doctor. Every sample then gets timed.

    It is called on the loop's thread, but for a stall without workers.
    """

    worker_hook: WorkerHook | None = None
    """Called with a worker's number and status in each worker, before worker_init_fn, and
    with None in the training process for each iterator that loads there. It may be pickled."""

    measures_cache = False
    """Whether a loader with no `cache=` adds up the decoding that one could keep."""

    def entered(self, at: float, *, new_epoch: bool) -> None:
        """The loop has called iter(), or else next()."""

    def left(self, at: float, *, delivered: bool) -> None:
        """That call has returned or raised."""

    def worked(self, work: Work) -> None:
        pass

    def noted(self, topic: str, message: str) -> None:
        """The topic is "repair", "stall", "restart", "error", or that of a warning given once."""


make_observer: Callable[[Any], Observer | None] | None = None
"""Called with each loader at the end of its __init__, or else at its first iter()."""


def no_hook(worker: int | None, status: memoryview) -> None:
    """The hook of an observer that has none, so that its workers know they are watched."""
