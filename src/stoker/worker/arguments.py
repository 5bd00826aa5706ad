"""What a worker process is started with."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

from stoker.fetch.spec import FetchSpec
from stoker.fetch.worker_status import STATUS_FIELDS
from stoker.safety.analysis import Repair, WatchedFile
from stoker.system.lifeline import Pipe
from stoker.system.shared_file import Mapping, SharedFile
from stoker.transport.channel import Channel
from stoker.transport.slab import Lease
from stoker.worker.state import WorkerState

_SIZE = 8 * STATUS_FIELDS


class WorkerSetup(NamedTuple):
    """What tells one worker from the others."""

    id: int
    workers: int
    base_seed: int
    state: WorkerState = WorkerState()  # of its predecessor, or from a checkpoint
    resumes_stream: bool = False  # from `state`, in place of starting it
    threads: int = 1  # where "auto" starts
    compares_samples: bool = False  # its first ones, with the other workers'
    connections: frozenset[int] = frozenset()  # the inodes of inherited ones that it may read


@dataclass
class InheritedSpec:
    """The fetch spec as a forked worker gets it, with the repairs to make first."""

    spec: FetchSpec
    repairs: tuple[Repair, ...]
    watched_files: tuple[WatchedFile, ...]
    collector_was_on: bool


class StatusBuffer:
    """The shared memory that holds a worker's status: see `fetch.worker_status`."""

    def __init__(self, file: SharedFile) -> None:
        self.file = file  # needed only until the worker has started
        self.status = Lease(Mapping(file, _SIZE), 0, _SIZE).array().data.cast("B").cast("q")

    @classmethod
    def create(cls) -> StatusBuffer:
        file = SharedFile.create("status")
        file.reserve(0, _SIZE)
        return cls(file)

    def __reduce__(self) -> tuple[Any, ...]:
        return StatusBuffer, (self.file,)


@dataclass
class WorkerChannels:
    """A worker's ends of all that connects it to the training process."""

    channel: Channel
    status_buffer: StatusBuffer
    lifeline: Pipe
    stack_pipe: Pipe
