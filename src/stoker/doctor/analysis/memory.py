"""Finds memory that grows as a process loads, and caches that end with their workers."""

from __future__ import annotations

import itertools
import math
from collections import Counter, defaultdict
from typing import NamedTuple

from stoker.doctor.analysis.history import LoaderHistory
from stoker.doctor.records import ContainerSize, ResourceSample

_MIN_PROCESS_GROWTH = 24 << 20
_MIN_TOTAL_GROWTH = 48 << 20
_PARTS = 4
_STEADY = 0.1  # of the whole growth, from each part of the time to the next
_MIN_COPIED_OBJECTS = 50_000
_MIN_CACHED_ITEMS = 4
_MIN_ITEMS_PER_SAMPLE = 0.25  # fewer are open files, or a table of labels


class MemoryGrowth(NamedTuple):
    """A process's growth in memory, with the container that is behind it."""

    copied: bool  # pages of the training process's, as opposed to new ones
    worker: int | None
    size: int  # in the process that grew most
    seconds: float
    container: ContainerSize | None


class LostCache(NamedTuple):
    """A container that each worker fills as it loads, and that the next epoch's workers lack."""

    container: ContainerSize  # at its fullest
    items: int


def growth(history: LoaderHistory) -> MemoryGrowth | None:
    lives = defaultdict[int, list[ResourceSample]](list)
    for reading in history.resources:
        if (reading.worker is None) == (history.workers == 0):
            lives[reading.pid].append(reading)
    for find in (_leak, _copying):
        found = [each for life in lives.values() if (each := find(history, life))]
        by_worker = {each.worker: each.size for each in sorted(found, key=lambda g: g.size)}
        if sum(by_worker.values()) >= _MIN_TOTAL_GROWTH:
            return max(found, key=lambda each: each.size)
    return None


def lost_cache(history: LoaderHistory) -> LostCache | None:
    """A cache is a dict that gains items, or a list whose empty slots fill, with the samples."""
    if history.loader.arguments["persistent_workers"] and history.instances == 1:
        return None
    readings = defaultdict[tuple[int, str], list[ContainerSize]](list)
    for container in history.containers:
        if container.pid != history.loader.pid:
            readings[container.pid, container.path].append(container)
    samples = Counter[int]()
    busy_seconds = defaultdict[int, float](float)
    for work in history.works:
        samples[work.pid] += work.samples
        busy_seconds[work.pid] += work.seconds
    caches = []
    for (pid, _), (first, *later) in readings.items():
        last = later[-1] if later else first
        if last.kind == "dict":
            gained = last.length - first.length
        else:
            gained = first.empty_slots - last.empty_slots if first.length == last.length else 0
        loaded = samples[pid] * min(1, (last.at - first.at) / (busy_seconds[pid] or math.inf))
        if gained >= max(_MIN_CACHED_ITEMS, _MIN_ITEMS_PER_SAMPLE * loaded):
            caches.append(LostCache(last, last.length - last.empty_slots))
    return max(caches, key=lambda cache: cache.items, default=None)


def _leak(history: LoaderHistory, life: list[ResourceSample]) -> MemoryGrowth | None:
    """A working set is reached in the first batches, and rises and falls. A leak's floor rises."""
    works = [work for work in history.works if work.pid == life[0].pid]
    if len(works) < 2 * _PARTS:
        return None
    began = works[1].began
    ended = works[-1].began + works[-1].seconds
    life = [reading for reading in life if began <= reading.at <= ended]
    if len(life) < _PARTS:
        return None
    parts = [life[len(life) * n // _PARTS : len(life) * (n + 1) // _PARTS] for n in range(_PARTS)]
    floors = [min(reading.allocated for reading in part) for part in parts]
    rise = floors[-1] - floors[0]
    steady = all(b - a >= _STEADY * rise for a, b in itertools.pairwise(floors))
    container = _growing(history, life[0].pid)
    size = life[-1].allocated - floors[0] if steady or container else 0
    # The training process grows for many reasons that are not the loader's.
    if (
        size < _MIN_PROCESS_GROWTH
        or rise < _MIN_PROCESS_GROWTH / 2
        or (life[0].worker is None and not container)
    ):
        return None
    return MemoryGrowth(False, life[0].worker, size, life[-1].at - life[0].at, container)


def _growing(history: LoaderHistory, pid: int) -> ContainerSize | None:
    first: dict[str, int] = {}
    gains: dict[ContainerSize, int] = {}
    for container in history.containers:
        if container.pid == pid:
            gains[container] = container.length - first.setdefault(container.path, container.length)
    best = max(gains, key=gains.__getitem__, default=None)
    return best if best is not None and gains[best] > 0 else None


def _copying(history: LoaderHistory, life: list[ResourceSample]) -> MemoryGrowth | None:
    """Pages also part when the training process writes to them, so it takes a container too."""
    held = [
        h for h in history.containers if h.pid == life[0].pid and h.length >= _MIN_COPIED_OBJECTS
    ]
    if not held or life[0].worker is None:
        return None
    # The first reading comes after the worker's own start, which copies some too.
    copied = [reading.private - (reading.allocated - life[0].allocated) for reading in life]
    size = min(max(copied), max(reading.private for reading in life)) - copied[0]
    if size < _MIN_PROCESS_GROWTH:
        return None
    largest = max(held, key=lambda container: container.length)
    return MemoryGrowth(True, life[0].worker, size, life[-1].at - life[0].at, largest)
