"""A worker as the pool and its supervisor see it, on this machine or another."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from stoker.fetch.worker_status import Activity
from stoker.pool.probes import ExitDescriber
from stoker.system import lifeline
from stoker.transport.channel import Channel

# Seconds for a worker to finish its sample, and then to unwind, before it is killed.
_TO_FINISH = 0.4
_TO_FINISH_IF_SHARING = 5.0  # what torch gives every worker
_TO_UNWIND = 0.2
_BETWEEN_LOOKS = 0.1


class Death(NamedTuple):
    """How a worker ended."""

    ending: str
    cause: str  # with its fix
    dump: str = ""  # faulthandler's
    lost_with: str | None = None  # the machine that took it along, so that no sample is to blame
    fatal: bool = False  # a replacement would fare no better
    crashed: bool = False  # it may have ended itself


class Proof(Protocol):
    """A deadlock proof in the making: see `probes.DeadlockProof`."""

    @property
    def in_native_code(self) -> bool: ...
    def holds(self) -> bool: ...


class Worker(Protocol):
    """A handle on one worker process."""

    method: str
    started: float
    missing_threads: list[str]  # the names of those that its fork left behind
    channel: Channel
    status: memoryview  # to be read only: it may be a copy

    @property
    def lag(self) -> float:
        """Seconds by which the status may be behind."""

    @property
    def pid(self) -> int:
        """On the worker's own machine. 0 while a cluster has yet to start it."""

    @property
    def label(self) -> str:
        """What finds the process."""

    @property
    def process(self) -> Any:
        """For outside code, which reads pid, exitcode and is_alive() of torch's workers."""

    def exit_descriptors(self) -> list[int]:
        """Readable once it has ended. Without any, the end of the channel tells."""

    def silence(self) -> Death | None:
        """What it comes to, if its whole machine did not answer the last `stack_dump`."""

    def is_alive(self) -> bool: ...
    def is_suspended(self) -> bool: ...
    def activity(self) -> Activity: ...
    def deadlock_proof(self) -> Proof: ...
    def stack_dump(self) -> str: ...
    def describe_exit(self, describer: ExitDescriber) -> Death: ...
    def needs_more_time(self, *, after_epoch: bool) -> bool: ...
    def children(self) -> list[Any]: ...
    def signal(self, number: int) -> None: ...
    def spare_sigterm(self, spares: bool) -> None: ...
    def ask_to_stop(self) -> None: ...
    def interrupt(self) -> None: ...
    def wait_for_exit(self, deadline: float) -> bool: ...
    def dispose(self) -> None:
        """Kill it if it still runs, and let go of everything."""


def stop_all(workers: Sequence[Worker], *, after_epoch: bool = False) -> None:
    """Ask, then interrupt, then kill. A sample may finish first: it may hold a shared lock."""
    children = []
    try:
        for worker in workers:
            children += worker.children()
            worker.ask_to_stop()
        last = time.monotonic() + _TO_FINISH_IF_SHARING
        late = _outlasting(workers, _TO_FINISH)
        while time.monotonic() < last and any(
            worker.needs_more_time(after_epoch=after_epoch) for worker in late
        ):
            late = _outlasting(late, _BETWEEN_LOOKS)
        for worker in late:
            children += worker.children()
            worker.interrupt()
        _outlasting(late, _TO_UNWIND)
    finally:
        for worker in workers:
            worker.dispose()
        lifeline.kill(children)


def _outlasting(workers: Sequence[Worker], seconds: float) -> list[Worker]:
    deadline = time.monotonic() + seconds
    return [worker for worker in workers if not worker.wait_for_exit(deadline)]
