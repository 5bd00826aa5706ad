"""What a worker process is started with."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from stoker.fetch.iterable import StreamPosition
from stoker.fetch.spec import FetchSpec
from stoker.safety.analysis import Repair
from stoker.system.lifeline import Pipe
from stoker.transport.channel import Channel
from stoker.worker.status_buffer import StatusBuffer


@dataclass
class Heritage:
    """What a replacement needs to make the draws that its predecessor would have made."""

    rng_states: dict[str, Any] = field(default_factory=dict)
    late_generators: dict[str, bytes] = field(default_factory=dict)
    stream: StreamPosition | None = None  # where a checkpoint left it


@dataclass
class WorkerSetup:
    id: int
    workers: int
    base_seed: int
    heritage: Heritage = field(default_factory=Heritage)
    threads: int = 1  # where "auto" starts


@dataclass
class Forked:
    spec: FetchSpec
    repairs: tuple[Repair, ...]
    collector_was_on: bool


@dataclass
class WorkerChannels:
    channel: Channel
    status_buffer: StatusBuffer
    lifeline: Pipe
    stack_pipe: Pipe
