"""A worker as the pool and its supervisor see it, on this machine or another."""

from __future__ import annotations

import signal
import time
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from stoker.fetch.worker_status import Activity
from stoker.pool.probes import Coroner
from stoker.system import lifeline
from stoker.transport.channel import Channel

# Seconds for a worker to finish its sample, and then to unwind, before it is killed.
_TO_FINISH, _TO_UNWIND = 0.4, 0.2
_TO_SAVE, _BETWEEN_LOOKS = 5.0, 0.1  # the first is what torch gives every worker


class Death(NamedTuple):
    ending: str
    cause: str  # with its fix
    dump: str = ""  # faulthandler's
    lost_with: str | None = None  # the machine that took it along, so that no sample is to blame
    fatal: bool = False  # a replacement would fare no better


class Proof(Protocol):
    @property
    def in_native_code(self) -> bool: ...
    def holds(self) -> bool: ...


class Worker(Protocol):
    method: str
    started: float
    channel: Channel
    status: memoryview  # to be read only: they may be a copy

    @property
    def lag(self) -> float:
        """Seconds by which the cells may be behind."""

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
    def examine(self, coroner: Coroner) -> Death: ...
    def would_lose_work(self, *, after_epoch: bool) -> bool: ...
    def children(self) -> list[Any]: ...
    def signal(self, number: int) -> None: ...
    def spare_sigterm(self, spares: bool) -> None: ...
    def ask_to_stop(self) -> None: ...
    def wait_for_exit(self, deadline: float) -> bool: ...
    def dispose(self) -> None:
        """Kill it if it still runs, and let go of everything."""


def stop_all(workers: Sequence[Worker], *, after_epoch: bool = False) -> None:
    """Ask, then interrupt, then kill. A sample is let finish first: it may be writing a cache."""
    children = []
    try:
        for worker in workers:
            children += worker.children()
            worker.ask_to_stop()
        late, last = _outlasting(workers, _TO_FINISH), time.monotonic() + _TO_SAVE - _TO_FINISH
        while time.monotonic() < last and any(
            worker.would_lose_work(after_epoch=after_epoch) for worker in late
        ):
            late = _outlasting(late, _BETWEEN_LOOKS)
        for worker in late:
            children += worker.children()
            worker.signal(signal.SIGTERM)
        _outlasting(late, _TO_UNWIND)
    finally:
        for worker in workers:
            worker.dispose()
        lifeline.kill(children)


def _outlasting(workers: Sequence[Worker], seconds: float) -> list[Worker]:
    deadline = time.monotonic() + seconds
    return [worker for worker in workers if not worker.wait_for_exit(deadline)]
