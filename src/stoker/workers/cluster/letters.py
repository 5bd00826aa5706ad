"""Everything that travels between a relay and its host."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from stoker.transport.slab import Bytes
from stoker.workers.arguments import Identity
from stoker.workers.cluster.surroundings import Surroundings
from stoker.workers.worker import Death

LOOK_INTERVAL = 0.1  # seconds between a host's looks at its worker
MOVING_INTERVAL = 1.0  # between reports of a worker that gets on: each costs milliseconds

# To the host.


class Begin(NamedTuple):
    """Start a worker. The pickled job comes along. The last news of that worker is an Ended."""

    identity: Identity
    surroundings: Surroundings


class Forward(NamedTuple):
    """A message of the pool's."""

    message: Any


class Signal(NamedTuple):
    name: str


class SpareSigterm(NamedTuple):
    spares: bool


class DumpStack(NamedTuple):
    """Answered by a Stack."""


class Stop(NamedTuple):
    pass


class Kill(NamedTuple):
    pass


# From the host.


class Begun(NamedTuple):
    pid: int
    node: str
    address: str


class Progress(NamedTuple):
    cells: bytes  # without the lanes that are not in use
    moving: bool = False  # when that ends, the next look reports it
    deadlocked: bool = False
    suspended: bool = False


class Delivery(NamedTuple):
    """A message of the worker's, with the parts of the slab that it refers to."""

    message: bytes
    pieces: Sequence[tuple[int, Bytes]]  # each with its offset
    sent: float  # by the host's monotonic clock


class Weight(NamedTuple):
    private_bytes: int | None


class Stack(NamedTuple):
    dump: str
    sources: dict[str, list[str]]  # of the files that it names


class Ended(NamedTuple):
    death: Death
    exit_code: int | None
    sources: dict[str, list[str]]
