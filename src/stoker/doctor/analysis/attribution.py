"""Attributes the loop's waiting time to its causes.

Each moment of a wait is charged to whatever was being done for the loader at that moment. So a slow
sample that leaves the other workers idle is charged with all, and work that the loop never had
to wait for gets none.
"""

from __future__ import annotations

import bisect
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

from stoker.doctor.analysis.history import LoaderHistory
from stoker.doctor.records import Tick, Work

Cause = Literal["startup", "stragglers", "transfer", "load"]

_TIME_SLICE = 0.025
_MIN_SLOW_SECONDS = 0.025
_SLOW_FACTOR = 6.0  # times the mean of the other samples
_KEEPING_UP = 0.1  # waiting, for each second of steps
_MAX_SLOW_SHARE = 0.2  # of all samples
_FIRST_FEW = 0.6  # of the slow samples: if that many are a worker's first, they are its start-up


@dataclass(eq=False)
class WorkUnit:
    """The ticks of one sample, or of one stage of a batch."""

    ticks: list[Tick]

    @property
    def began(self) -> float:
        return self.ticks[0].ended - self.ticks[0].seconds

    @property
    def ended(self) -> float:
        return self.ticks[-1].ended

    @property
    def seconds(self) -> float:
        """Without its waits for a core, which make any sample slow on a busy machine."""
        return sum(
            max(0.0, tick.seconds - tick.queued / tick.share) for tick in self._distinct_ticks
        )

    @property
    def sampled(self) -> float:
        return sum(tick.seconds for tick in self._distinct_ticks)

    @property
    def _distinct_ticks(self) -> Iterable[Tick]:
        """One tick for each moment, though each thread of a pool that works on it has one."""
        return {tick.ended: tick for tick in self.ticks}.values()


@dataclass(frozen=True)
class ThreadTime:
    """A thread's seconds of work, by what it was doing."""

    cpu: float
    queued: float
    blocked: float

    @classmethod
    def of(cls, ticks: list[Tick]) -> ThreadTime:
        cpu = sum(tick.cpu for tick in ticks)
        queued = sum(tick.queued for tick in ticks)
        return cls(cpu, queued, max(0.0, wall(ticks) - cpu - queued))

    @property
    def queued_share(self) -> float:
        return self.queued / (self.cpu + self.queued + self.blocked or 1)


@dataclass(frozen=True)
class WaitAttribution:
    """The loop's waiting time and the profiler's ticks, divided among the causes."""

    waits: dict[Cause, float]  # seconds of the loop's
    ticks: dict[Cause, list[Tick]]
    units: list[WorkUnit]
    slow: dict[WorkUnit, Cause]
    time_used: ThreadTime  # of ordinary samples and their batches
    io_share: float  # of "load"
    filling: float  # of "startup": the ordinary loading of first batches


def wall(ticks: list[Tick]) -> float:
    """Their seconds, with samples in flight together counted once."""
    return sum(tick.seconds * tick.share for tick in ticks)


def attribute_waits(history: LoaderHistory) -> WaitAttribution:
    by_unit = defaultdict[tuple[int, int], list[Tick]](list)
    for tick in history.ticks:
        by_unit[tick.pid, tick.unit].append(tick)
    units = list(map(WorkUnit, by_unit.values()))
    slow = _slow_units(history, units)
    ticks: dict[Cause, list[Tick]] = {"startup": [], "stragglers": [], "transfer": [], "load": []}
    for unit in units:
        for tick in unit.ticks:
            ticks[slow.get(unit) or _usual_cause(tick)].append(tick)
    # A tick's CPU time may reach back into the stage before, so only the sum over both is right.
    time_used = ThreadTime.of(ticks["load"] + ticks["transfer"])
    loading = wall(ticks["load"])
    blocked = min(time_used.blocked, loading)
    computing = (loading - blocked) * time_used.cpu / (time_used.cpu + time_used.queued or 1)
    io_share = blocked / (blocked + computing or 1)
    waits = _charge(history, ticks)
    filling = min(waits["load"], max(0.0, _first_waits(history) - waits["startup"]))
    waits["load"] -= filling
    waits["startup"] += filling
    return WaitAttribution(waits, ticks, units, slow, time_used, io_share, filling)


def _first_waits(history: LoaderHistory) -> float:
    """The waits for each epoch's first batch and its end, if workers keep up in between."""
    later = [c for epoch in history.epochs for c in epoch[2:] if c.kind != "end"]
    waited = sum(call.ended - call.began for call in later)
    keeps_up = len(later) >= 2 * history.workers and waited < _KEEPING_UP * history.stepped
    return history.waited - waited if history.workers and keeps_up else 0.0


def _usual_cause(tick: Tick) -> Cause:
    if tick.stage == "start":
        return "startup"
    return "transfer" if tick.stage in ("collate", "pack", "receive") else "load"


def _slow_units(history: LoaderHistory, units: list[WorkUnit]) -> dict[WorkUnit, Cause]:
    slow: list[WorkUnit] = []
    counts = {"sample": sum(work.samples for work in history.works), "batch": len(history.works)}
    for stage, count in counts.items():
        timed = [(unit.seconds, unit) for unit in units if unit.ticks[0].stage == stage]
        timed.sort(key=lambda entry: -entry[0])
        count = max(count, len(timed))
        rest = sum(seconds for seconds, _ in timed)
        best = 0
        for number, (seconds, _) in enumerate(timed[: math.floor(_MAX_SLOW_SHARE * count)], 1):
            rest -= seconds
            if seconds >= max(_MIN_SLOW_SECONDS, _SLOW_FACTOR * rest / (count - number)):
                best = number
        slow += [unit for _, unit in timed[:best]]
    slow = list(_confirmed(history, slow))
    first = _firsts(history, slow)
    opening = sum(unit.seconds for unit in first) >= _FIRST_FEW * sum(unit.seconds for unit in slow)
    return {unit: "startup" if opening and unit in first else "stragglers" for unit in slow}


def _confirmed(history: LoaderHistory, slow: list[WorkUnit]) -> Iterator[WorkUnit]:
    """Those whose exact times agree: a profiler that was held up makes a sample seem long."""
    works = defaultdict[int, list[Work]](list)
    for each in history.works if slow else ():
        works[each.pid].append(each)
    for unit in slow:
        tick = unit.ticks[0]
        position = bisect.bisect(works[tick.pid], tick.ended, key=lambda work: work.began)
        work = works[tick.pid][position - 1] if position else None
        if work is None or work.began + work.seconds + _TIME_SLICE < tick.ended:
            confirmed = len(unit.ticks) > 1  # its batch was never finished
        else:
            confirmed = (work.slowest[0][0] if work.slowest else work.seconds) >= unit.seconds / 2
        if confirmed:
            yield unit


def _firsts(history: LoaderHistory, slow: list[WorkUnit]) -> set[WorkUnit]:
    """Those that a process began an epoch with, as when it opens its files at the first read."""
    starts = [epoch[0].began for epoch in history.epochs]
    first_work: dict[tuple[int, int], float] = {}
    for work in history.works:
        first_work.setdefault((work.pid, bisect.bisect(starts, work.began)), work.began)
    whole = history.loader.arguments["schedule"] != "sample"
    found = set()
    for unit in slow:
        tick = unit.ticks[0]
        began = first_work.get((tick.pid, bisect.bisect(starts, tick.ended)), math.inf)
        at_front = tick.position == 0 or tick.stage == "batch" or tick.share < 1 or not whole
        if at_front and unit.began <= began + _TIME_SLICE:
            found.add(unit)
    return found


def _time_slices(began: float, ended: float) -> Iterator[tuple[int, float]]:
    for slice_number in range(math.floor(began / _TIME_SLICE), math.ceil(ended / _TIME_SLICE)):
        yield (
            slice_number,
            min(ended, (slice_number + 1) * _TIME_SLICE) - max(began, slice_number * _TIME_SLICE),
        )


def _charge(history: LoaderHistory, ticks: dict[Cause, list[Tick]]) -> dict[Cause, float]:
    """The seconds of waiting that each cause explains. The training process's own work is first."""
    Amounts = defaultdict[int, defaultdict[Cause, float]]
    in_loop = Amounts(lambda: defaultdict(float))
    in_workers = Amounts(lambda: defaultdict(float))
    for cause, each in ticks.items():
        for tick in each:
            doing = in_loop if tick.worker is None else in_workers
            for slice_number, seconds in _time_slices(tick.ended - tick.seconds, tick.ended):
                doing[slice_number][cause] += seconds * tick.share
    waiting = defaultdict[int, float](float)
    starting = defaultdict[int, float](float)
    for call in history.calls:
        for slice_number, seconds in _time_slices(call.began, call.ended):
            waiting[slice_number] += seconds
    for began, ended in _starts_and_ends(history):
        for slice_number, seconds in _time_slices(began, ended):
            starting[slice_number] += seconds
    waits = dict.fromkeys(ticks, 0.0)
    for slice_number, left in waiting.items():
        for amounts, is_loops in ((in_loop[slice_number], True), (in_workers[slice_number], False)):
            total = sum(amounts.values())
            # Workers at work explain all the rest of a moment, unless they have only just begun.
            explains_all = total and not is_loops and not starting[slice_number]
            taken = left if explains_all else min(left, total)
            for cause, seconds in amounts.items():
                forking = (
                    is_loops and cause == "transfer" and history.workers and starting[slice_number]
                )
                waits["startup" if forking else cause] += taken * seconds / (total or 1)
            left -= taken
        waits["startup"] += min(left, starting[slice_number])
    # Waits too short for a tick to land in are like those that one did land in.
    seen = sum(waits.values()) - waits["startup"]
    rest = max(0.0, history.waited - waits["startup"])
    if not seen:
        return {**waits, "load": rest}
    return {c: s if c == "startup" else s * rest / seen for c, s in waits.items()}


def _starts_and_ends(history: LoaderHistory) -> Iterator[tuple[float, float]]:
    """When workers were being started or ended, which no tick of theirs can show."""
    starts = sorted(started.at for started in history.started)
    asked = history.loader.arguments["num_workers"]
    for epoch in history.epochs:
        first = epoch[0]
        last = epoch[-1]
        new = starts[bisect.bisect(starts, first.began) : bisect.bisect(starts, last.ended)]
        not_started = asked and not starts and not history.works
        yield first.began, last.ended if not_started else max([first.ended, *new[:asked]])
        if last.kind == "end" and history.workers:
            yield last.began, last.ended
