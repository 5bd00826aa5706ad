"""A few integers that say what a fetcher is doing, readable even when it is stuck or dead."""

from __future__ import annotations

import enum
from typing import NamedTuple

PHASE, TASK, POSITION, STOP, SPARES_SIGTERM, HELPER_THREAD, ALARM, LANES = range(8)
MILLICORES = 8  # a worker's share of the cores while their number changes; otherwise 0
# When samples load at once, each lane has two cells: its position plus one, and its thread.
FIRST_LANE = 9
MOST_LANES = 1024
CELLS = FIRST_LANE + 2 * MOST_LANES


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
    position: int  # of the samples in flight, the one that started first
    thread: int = 0  # 0: the thread that fetches


class Stopped(BaseException):
    """Unwinds a worker that was told to stop, past any `except Exception` of the dataset's."""


def private_cells() -> memoryview:
    return memoryview(bytearray(8 * CELLS)).cast("q")


def in_flight(cells: memoryview) -> list[tuple[int, int]]:
    """The position and thread of each sample that a lane is loading."""
    lanes = cells[FIRST_LANE : FIRST_LANE + 2 * cells[LANES]].tolist()
    pairs = zip(lanes[::2], lanes[1::2], strict=True)
    return sorted((position - 1, thread) for position, thread in pairs if position)


def activity(cells: memoryview) -> Activity:
    position, thread = next(iter(in_flight(cells)), (cells[POSITION], 0))
    return Activity(Phase(cells[PHASE]), cells[TASK], position, thread)
