"""The messages between a relay in the training process and its host actor."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from stoker.pool.handle import Death
from stoker.ray.payload import ProcessEnv
from stoker.transport.slab import Bytes
from stoker.worker.arguments import WorkerSetup

CHECK_INTERVAL = 0.1  # seconds between a host's checks of its worker
PROGRESS_INTERVAL = 1.0  # between reports of a worker that makes progress: each costs milliseconds

# To the host.


class Start(NamedTuple):
    """The call to start a worker, with the pickled fetch spec. Its last message is an Ended."""

    setup: WorkerSetup
    env: ProcessEnv


class Forward(NamedTuple):
    """A message from the worker pool, to be passed to the worker."""

    message: Any


class Signal(NamedTuple):
    """The call to send the worker a signal."""

    name: str


class SpareSigterm(NamedTuple):
    """The call to set whether the worker outlives a SIGTERM, as when the script handles that."""

    spares: bool


class DumpStack(NamedTuple):
    """The request for the worker's stack. The answer is a Stack."""


class Stop(NamedTuple):
    """The request that the worker exit."""


class Kill(NamedTuple):
    """The call to kill the worker."""


# From the host.


class Started(NamedTuple):
    """The worker's process exists."""

    pid: int
    node: str
    address: str


class Progress(NamedTuple):
    """A copy of the worker's status, with what the host has found out about it."""

    status: bytes  # without the slots that are not in use
    moving: bool = False  # when that ends, the next check reports it
    deadlocked: bool = False
    suspended: bool = False


class Delivery(NamedTuple):
    """A message of the worker's, with the parts of the slab that it refers to."""

    message: bytes
    pieces: Sequence[tuple[int, Bytes]]  # each with its offset
    sent: float  # by the host's monotonic clock


class MemoryUse(NamedTuple):
    """The worker's private memory."""

    private_bytes: int | None


class Stack(NamedTuple):
    """The worker's stack dump."""

    dump: str
    sources: dict[str, list[str]]  # of the files that it names


class Ended(NamedTuple):
    """The worker has exited."""

    death: Death
    exit_code: int | None
    sources: dict[str, list[str]]
