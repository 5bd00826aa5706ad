"""A few integers that say what a fetcher is doing, readable even when it is stuck or dead."""

from __future__ import annotations

import enum
from typing import NamedTuple

PHASE, TASK, POSITION, STOP, SPARES_SIGTERM, HELPER_THREAD, ALARM, SLOTS = range(8)
MILLICORES = 8  # a worker's share of the cores while their number changes; otherwise 0
# The inode of an inherited connection that the worker has read from, and its ConnectionUse.
CONNECTION = 9
CONNECTION_USE = 10
SOCKETS = 11  # that the worker had open before it ran any of the user's code
WANTS_CONTAINERS = 12  # the training process asks what the worker's dataset holds
# When samples load at once, each slot has two fields: its position plus one, and its thread.
FIRST_SLOT = 13
MAX_SLOTS = 1024
STATUS_FIELDS = FIRST_SLOT + 2 * MAX_SLOTS


class Phase(enum.IntEnum):
    """What a worker is doing."""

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
    """A worker's phase, task and sample at one moment."""

    phase: Phase
    task: int
    position: int  # of the samples in flight, the one that started first
    thread: int = 0  # 0: the thread that fetches


class Stopped(BaseException):
    """The signal that unwinds a worker, past any `except Exception` of the dataset's."""


def private_status() -> memoryview:
    return memoryview(bytearray(8 * STATUS_FIELDS)).cast("q")


def in_flight(status: memoryview) -> list[tuple[int, int]]:
    """The position and thread of each sample that a thread or task is loading."""
    executor = status[FIRST_SLOT : FIRST_SLOT + 2 * status[SLOTS]].tolist()
    pairs = zip(executor[::2], executor[1::2], strict=True)
    return sorted((position - 1, thread) for position, thread in pairs if position)


def activity(status: memoryview) -> Activity:
    position, thread = next(iter(in_flight(status)), (status[POSITION], 0))
    return Activity(Phase(status[PHASE]), status[TASK], position, thread)
