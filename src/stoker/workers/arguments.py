"""What a worker process is started with."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from stoker.audit.scene import Repair
from stoker.fetching.job import Job
from stoker.fetching.stream import StreamPlace
from stoker.system.lifeline import Pipe
from stoker.transport.channel import Channel
from stoker.workers.board import Board


@dataclass
class Heritage:
    """What a replacement needs to make the draws that its predecessor would have made."""

    random_states: dict[str, Any] = field(default_factory=dict)
    late_generators: dict[str, bytes] = field(default_factory=dict)
    stream: StreamPlace | None = None  # where a checkpoint left it


@dataclass
class Identity:
    id: int
    workers: int
    base_seed: int
    heritage: Heritage = field(default_factory=Heritage)
    threads: int = 1  # where "auto" starts


@dataclass
class Forked:
    job: Job
    repairs: tuple[Repair, ...]
    collector_was_on: bool


@dataclass
class Wiring:
    channel: Channel
    board: Board
    lifeline: Pipe
    stack_pipe: Pipe
