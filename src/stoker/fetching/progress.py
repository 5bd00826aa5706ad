"""A few integers that say what a fetcher is doing, readable even when it is stuck or dead."""

from __future__ import annotations

import enum
from typing import NamedTuple

CELLS = 8
PHASE, TASK, POSITION, STOP, SPARES_SIGTERM, HELPER_THREAD, ALARM = range(7)


class Phase(enum.IntEnum):
    LAUNCHING = 0  # too early to be asked for a stack
    STARTING = enum.auto()
    WORKER_INIT = enum.auto()
    OPENING_STREAM = enum.auto()
    SAMPLE = enum.auto()
    GETITEMS = enum.auto()
    COLLATE = enum.auto()
    PACKING = enum.auto()
    WAITING_FOR_MEMORY = enum.auto()
    IDLE = enum.auto()


class Activity(NamedTuple):
    phase: Phase
    task: int
    position: int


class Stopped(BaseException):
    """Unwinds a worker that was told to stop, past any `except Exception` of the dataset's."""


def private_cells() -> memoryview:
    return memoryview(bytearray(8 * CELLS)).cast("q")


def activity(cells: memoryview) -> Activity:
    return Activity(Phase(cells[PHASE]), cells[TASK], cells[POSITION])
