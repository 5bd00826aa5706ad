"""Finds processes whose memory grows as they load, and the container that is behind it."""

from __future__ import annotations

import itertools
import re
from collections import defaultdict
from typing import NamedTuple

from stoker.doctor.analysis.subject import Subject
from stoker.doctor.records import Holding, Vitals

_LEAST_IN_ONE = 24 << 20
_LEAST_IN_ALL = 48 << 20
_PARTS = 4
_STEADY = 0.1  # of the whole growth, from each part of the time to the next
_MANY_OBJECTS = 50_000


class Growth(NamedTuple):
    copied: bool  # pages of the training process's, as opposed to new ones
    worker: int | None
    size: int  # in the process that grew most
    seconds: float
    holding: Holding | None

    @property
    def name(self) -> str:
        """Of the attribute or variable."""
        path = re.sub(r"\[.*", "", self.holding.path) if self.holding else ""
        return path.rpartition(".")[2]


def growth(subject: Subject) -> Growth | None:
    lives = defaultdict[int, list[Vitals]](list)
    for vitals in subject.vitals:
        if (vitals.worker is None) == (subject.workers == 0):
            lives[vitals.pid].append(vitals)
    for find in (_leak, _copying):
        found = [each for life in lives.values() if (each := find(subject, life))]
        by_worker = {each.worker: each.size for each in sorted(found, key=lambda g: g.size)}
        if sum(by_worker.values()) >= _LEAST_IN_ALL:
            return max(found, key=lambda each: each.size)
    return None


def _leak(subject: Subject, life: list[Vitals]) -> Growth | None:
    """A working set is reached in the first batches, and rises and falls. A leak's floor rises."""
    works = [work for work in subject.works if work.pid == life[0].pid]
    if len(works) < 2 * _PARTS:
        return None
    began, ended = works[1].began, works[-1].began + works[-1].seconds
    life = [vitals for vitals in life if began <= vitals.at <= ended]
    if len(life) < _PARTS:
        return None
    parts = [life[len(life) * n // _PARTS : len(life) * (n + 1) // _PARTS] for n in range(_PARTS)]
    floors = [min(vitals.allocated for vitals in part) for part in parts]
    rise = floors[-1] - floors[0]
    steady = all(b - a >= _STEADY * rise for a, b in itertools.pairwise(floors))
    holding = _growing(subject, life[0].pid)
    size = life[-1].allocated - floors[0] if steady or holding else 0
    # The training process grows for many reasons that are not the loader's.
    if size < _LEAST_IN_ONE or rise < _LEAST_IN_ONE / 2 or (life[0].worker is None and not holding):
        return None
    return Growth(False, life[0].worker, size, life[-1].at - life[0].at, holding)


def _growing(subject: Subject, pid: int) -> Holding | None:
    first: dict[str, int] = {}
    gains: dict[Holding, int] = {}
    for holding in subject.holdings:
        if holding.pid == pid:
            gains[holding] = holding.length - first.setdefault(holding.path, holding.length)
    best = max(gains, key=gains.__getitem__, default=None)
    return best if best is not None and gains[best] > 0 else None


def _copying(subject: Subject, life: list[Vitals]) -> Growth | None:
    """Pages also part when the training process writes to them, so it takes a container too."""
    held = [h for h in subject.holdings if h.pid == life[0].pid and h.length >= _MANY_OBJECTS]
    if not held or life[0].worker is None:
        return None
    # The first reading comes after the worker's own start, which copies some too.
    copied = [vitals.private - (vitals.allocated - life[0].allocated) for vitals in life]
    size = min(max(copied), max(vitals.private for vitals in life)) - copied[0]
    if size < _LEAST_IN_ONE:
        return None
    largest = max(held, key=lambda holding: holding.length)
    return Growth(True, life[0].worker, size, life[-1].at - life[0].at, largest)
