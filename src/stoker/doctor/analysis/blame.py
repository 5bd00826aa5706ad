"""Shares the loop's waiting out among its causes.

Each moment of a wait is charged to whatever was being done for the loader at that moment. So a slow
sample that leaves the other workers idle gets all of the blame, and work that the loop never had
to wait for gets none.
"""

from __future__ import annotations

import bisect
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

from stoker.doctor.analysis.subject import Subject
from stoker.doctor.records import Tick, Work

Cause = Literal["startup", "stragglers", "transfer", "load"]

_MOMENT = 0.025
_SLOW_SECONDS = 0.025
_SLOW_FACTOR = 6.0  # times the mean of the other samples
_KEEPING_UP = 0.1  # waiting, for each second of steps
_RARE = 0.2  # of all samples
_FIRST_FEW = 0.6  # of the slow samples: if that many are a worker's first, they are its start-up


@dataclass(eq=False)
class Run:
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
        return sum(max(0.0, tick.seconds - tick.queued / tick.share) for tick in self._looks)

    @property
    def sampled(self) -> float:
        return sum(tick.seconds for tick in self._looks)

    @property
    def _looks(self) -> Iterable[Tick]:
        """One look gives a tick for each thread of a pool that works on it."""
        return {tick.ended: tick for tick in self.ticks}.values()


@dataclass(frozen=True)
class Effort:
    """Seconds of work, by what the thread was doing."""

    cpu: float
    queued: float
    blocked: float

    @classmethod
    def of(cls, ticks: list[Tick]) -> Effort:
        cpu, queued = sum(tick.cpu for tick in ticks), sum(tick.queued for tick in ticks)
        return cls(cpu, queued, max(0.0, wall(ticks) - cpu - queued))

    @property
    def queued_share(self) -> float:
        return self.queued / (self.cpu + self.queued + self.blocked or 1)


@dataclass(frozen=True)
class Blame:
    waits: dict[Cause, float]  # seconds of the loop's
    ticks: dict[Cause, list[Tick]]
    runs: list[Run]
    slow: dict[Run, Cause]
    effort: Effort  # of ordinary samples and their batches
    io_share: float  # of "load"
    filling: float  # of "startup": the ordinary loading of first batches


def wall(ticks: list[Tick]) -> float:
    """Their seconds, with samples in flight together counted once."""
    return sum(tick.seconds * tick.share for tick in ticks)


def assign(subject: Subject) -> Blame:
    by_unit = defaultdict[tuple[int, int], list[Tick]](list)
    for tick in subject.ticks:
        by_unit[tick.pid, tick.unit].append(tick)
    runs = list(map(Run, by_unit.values()))
    slow = _slow_runs(subject, runs)
    ticks: dict[Cause, list[Tick]] = {"startup": [], "stragglers": [], "transfer": [], "load": []}
    for run in runs:
        for tick in run.ticks:
            ticks[slow.get(run) or _usual_cause(tick)].append(tick)
    # A tick's CPU time may reach back into the stage before, so only the sum over both is right.
    effort, loading = Effort.of(ticks["load"] + ticks["transfer"]), wall(ticks["load"])
    blocked = min(effort.blocked, loading)
    computing = (loading - blocked) * effort.cpu / (effort.cpu + effort.queued or 1)
    io_share = blocked / (blocked + computing or 1)
    waits = _charge(subject, ticks)
    filling = min(waits["load"], max(0.0, _first_waits(subject) - waits["startup"]))
    waits["load"] -= filling
    waits["startup"] += filling
    return Blame(waits, ticks, runs, slow, effort, io_share, filling)


def _first_waits(subject: Subject) -> float:
    """The waits for each epoch's first batch and its end, if workers keep up in between."""
    later = [c for epoch in subject.epochs for c in epoch[2:] if c.kind != "end"]
    waited = sum(call.ended - call.began for call in later)
    keeps_up = len(later) >= 2 * subject.workers and waited < _KEEPING_UP * subject.stepped
    return subject.waited - waited if subject.workers and keeps_up else 0.0


def _usual_cause(tick: Tick) -> Cause:
    if tick.stage == "start":
        return "startup"
    return "transfer" if tick.stage in ("collate", "pack", "receive") else "load"


def _slow_runs(subject: Subject, runs: list[Run]) -> dict[Run, Cause]:
    slow: list[Run] = []
    counts = {"sample": sum(work.samples for work in subject.works), "batch": len(subject.works)}
    for stage, count in counts.items():
        timed = [(run.seconds, run) for run in runs if run.ticks[0].stage == stage]
        timed.sort(key=lambda entry: -entry[0])
        count, rest, best = max(count, len(timed)), sum(seconds for seconds, _ in timed), 0
        for number, (seconds, _) in enumerate(timed[: math.floor(_RARE * count)], 1):
            rest -= seconds
            if seconds >= max(_SLOW_SECONDS, _SLOW_FACTOR * rest / (count - number)):
                best = number
        slow += [run for _, run in timed[:best]]
    slow = list(_confirmed(subject, slow))
    first = _firsts(subject, slow)
    opening = sum(run.seconds for run in first) >= _FIRST_FEW * sum(run.seconds for run in slow)
    return {run: "startup" if opening and run in first else "stragglers" for run in slow}


def _confirmed(subject: Subject, slow: list[Run]) -> Iterator[Run]:
    """A sampler that was itself held up makes one quick sample look long. Its exact time tells."""
    works = defaultdict[int, list[Work]](list)
    for each in subject.works if slow else ():
        works[each.pid].append(each)
    for run in slow:
        tick = run.ticks[0]
        place = bisect.bisect(works[tick.pid], tick.ended, key=lambda work: work.began)
        work = works[tick.pid][place - 1] if place else None
        if work is None or work.began + work.seconds + _MOMENT < tick.ended:
            confirmed = len(run.ticks) > 1  # its batch was never finished
        else:
            confirmed = (work.slowest[0][0] if work.slowest else work.seconds) >= run.seconds / 2
        if confirmed:
            yield run


def _firsts(subject: Subject, slow: list[Run]) -> set[Run]:
    """Those that a process began an epoch with, as when it opens its files at the first read."""
    starts = [epoch[0].began for epoch in subject.epochs]
    first_work: dict[tuple[int, int], float] = {}
    for work in subject.works:
        first_work.setdefault((work.pid, bisect.bisect(starts, work.began)), work.began)
    whole = subject.loader.arguments["schedule"] != "sample"
    found = set()
    for run in slow:
        tick = run.ticks[0]
        began = first_work.get((tick.pid, bisect.bisect(starts, tick.ended)), math.inf)
        at_front = tick.position == 0 or tick.stage == "batch" or tick.share < 1 or not whole
        if at_front and run.began <= began + _MOMENT:
            found.add(run)
    return found


def _moments(began: float, ended: float) -> Iterator[tuple[int, float]]:
    for moment in range(math.floor(began / _MOMENT), math.ceil(ended / _MOMENT)):
        yield moment, min(ended, (moment + 1) * _MOMENT) - max(began, moment * _MOMENT)


def _charge(subject: Subject, ticks: dict[Cause, list[Tick]]) -> dict[Cause, float]:
    """The seconds of waiting that each cause explains. The training process's own work is first."""
    Amounts = defaultdict[int, defaultdict[Cause, float]]
    in_loop = Amounts(lambda: defaultdict(float))
    in_workers = Amounts(lambda: defaultdict(float))
    for cause, each in ticks.items():
        for tick in each:
            doing = in_loop if tick.worker is None else in_workers
            for moment, seconds in _moments(tick.ended - tick.seconds, tick.ended):
                doing[moment][cause] += seconds * tick.share
    waiting, starting = defaultdict[int, float](float), defaultdict[int, float](float)
    for call in subject.calls:
        for moment, seconds in _moments(call.began, call.ended):
            waiting[moment] += seconds
    for began, ended in _starts_and_ends(subject):
        for moment, seconds in _moments(began, ended):
            starting[moment] += seconds
    waits = dict.fromkeys(ticks, 0.0)
    for moment, left in waiting.items():
        for amounts, is_loops in ((in_loop[moment], True), (in_workers[moment], False)):
            total = sum(amounts.values())
            # Workers at work explain all the rest of a moment, unless they have only just begun.
            explains_all = total and not is_loops and not starting[moment]
            taken = left if explains_all else min(left, total)
            for cause, seconds in amounts.items():
                forking = is_loops and cause == "transfer" and subject.workers and starting[moment]
                waits["startup" if forking else cause] += taken * seconds / (total or 1)
            left -= taken
        waits["startup"] += min(left, starting[moment])
    # Waits too short for a tick to land in are like those that one did land in.
    seen = sum(waits.values()) - waits["startup"]
    rest = max(0.0, subject.waited - waits["startup"])
    if not seen:
        return {**waits, "load": rest}
    return {c: s if c == "startup" else s * rest / seen for c, s in waits.items()}


def _starts_and_ends(subject: Subject) -> Iterator[tuple[float, float]]:
    """When workers were being started or ended, which no tick of theirs can show."""
    births = sorted(joined.at for joined in subject.joined)
    asked = subject.loader.arguments["num_workers"]
    for epoch in subject.epochs:
        first, last = epoch[0], epoch[-1]
        new = births[bisect.bisect(births, first.began) : bisect.bisect(births, last.ended)]
        unborn = asked and not births and not subject.works
        yield first.began, last.ended if unborn else max([first.ended, *new[:asked]])
        if last.kind == "end" and subject.workers:
            yield last.began, last.ended
