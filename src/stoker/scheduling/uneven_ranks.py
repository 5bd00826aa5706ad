"""Decisions about ranks whose IterableDatasets give different numbers of batches."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

UnevenRanks = Literal["warn", "stop", "repeat"]

MAX_LOOK_AHEAD = 16  # batches
MAX_LOOK_AHEAD_BYTES = 32 << 20
_LOOK_AHEAD_SECONDS = 0.2
_BURST = 4  # steps
_MIN_BATCHES_COUNTED = 64
_SHARE_COUNTED = 0.02


class Supply(NamedTuple):
    """What one rank has told the others of its epoch, under "stop" or "repeat"."""

    policy: str
    batches: int  # of its own that it has loaded, delivered or not
    has_ended: bool = False  # so that is all of them
    has_left: bool = False  # by a break or an error


def has_batch(policy: str, number: int, supplies: Sequence[Supply]) -> bool | None:
    """Whether the epoch has a batch of this number, from 1. None if that is not known yet.

    A count only grows, and is final once its stream has ended, so every rank gets the same answer.
    """
    if number <= certain_batches(policy, supplies):
        return True
    is_short = [one.has_ended and one.batches < number for one in supplies]
    return False if (any if policy == "stop" else all)(is_short) else None


def certain_batches(policy: str, supplies: Sequence[Supply]) -> int:
    return (min if policy == "stop" else max)(one.batches for one in supplies)


def look_ahead(step_seconds: float, batch_bytes: int) -> int:
    """The batches to hold besides the next. The more there are, the more seldom ranks confer."""
    by_time = math.ceil(_LOOK_AHEAD_SECONDS / max(step_seconds, 1e-6))
    return max(1, min(MAX_LOOK_AHEAD, by_time, MAX_LOOK_AHEAD_BYTES // max(1, batch_bytes)))


def loads_due(number: int, held: int, depth: int, *, in_process: bool) -> int:
    """How many batches to load before this one is delivered.

    One more than are taken, so that the look-ahead builds up without holding up a step. Without
    workers, quick steps share the cost of looking at the generators: on each rank the same ones.
    """
    room = max(0, depth + 1 - held)
    if in_process and held > _BURST:
        return 0 if number % _BURST else min(room, _BURST + 1)
    return min(room, 2)


def batches_to_count(delivered: int) -> int:
    """How far a longer stream is read past the epoch's end, since it may have none.

    It exceeds any look-ahead, so that what later epochs draw does not depend on timing.
    """
    return max(_MIN_BATCHES_COUNTED, int(delivered * _SHARE_COUNTED))


class StreamCount(NamedTuple):
    """How far one rank's loader has got, under "warn"."""

    batches: int  # in its latest epoch
    earlier_epochs: int  # that ran to their end
    earlier_batches: int  # in those
    collectives: int | None = None  # that the rank has issued, if torch tells
    is_joined: bool = False  # it answers the others' collectives, under Join


def unmatched_steps(own: StreamCount, ended: StreamCount) -> int:
    """How many of this rank's latest steps a rank whose stream has ended took no part in.

    A short rank that goes on to its next epoch matches the others' steps, until the last epoch.
    """
    if ended.is_joined or ended.earlier_epochs < own.earlier_epochs:
        return 0
    return max(0, own.earlier_batches + own.batches - ended.earlier_batches - ended.batches)
