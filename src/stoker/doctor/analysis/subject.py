"""Gathers the records of each loader, and reads its loop off the calls."""

from __future__ import annotations

import functools
import itertools
import re
import statistics
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from stoker.doctor import places
from stoker.doctor.records import (
    Call,
    Frame,
    Function,
    Holding,
    Joined,
    Loader,
    Note,
    Recording,
    Stack,
    Tick,
    Trial,
    Vitals,
    Work,
)
from stoker.doctor.report import Place

_READING = ("__getitem__", "__getitems__", "__iter__", "__next__")


class Step(NamedTuple):
    began: float
    seconds: float
    cpu: float


@dataclass
class Subject:
    """One loader, or all that one line has made in turn, such as one for each epoch."""

    loader: Loader  # the latest
    recording: Recording
    stacks: dict[tuple[int, int], list[Frame]]
    instances: int = 1
    calls: list[Call] = field(default_factory=list)
    joined: list[Joined] = field(default_factory=list)
    works: list[Work] = field(default_factory=list)
    ticks: list[Tick] = field(default_factory=list)
    vitals: list[Vitals] = field(default_factory=list)
    holdings: list[Holding] = field(default_factory=list)
    notes: list[Note] = field(default_factory=list)
    trials: list[Trial] = field(default_factory=list)

    @functools.cached_property
    def epochs(self) -> list[list[Call]]:
        epochs: list[list[Call]] = []
        for call in self.calls:
            if call.kind == "iter" or not epochs:
                epochs.append([])
            epochs[-1].append(call)
        return epochs

    @functools.cached_property
    def steps(self) -> list[Step]:
        """What lies between epochs, such as validation, is no part of this loader's loop."""
        within, across = list[Step](), list[Step]()
        for call, following in itertools.pairwise(self.calls):
            if call.kind == "batch":
                step = Step(call.ended, max(0.0, following.began - call.ended), following.step_cpu)
                (across if following.kind == "iter" else within).append(step)
        if not within:  # as with next(iter(loader)) in each step
            return across or self._unended_step()
        usual = statistics.median(step.seconds for step in within)
        cpu = statistics.median(step.cpu for step in within)
        cut = [Step(s.began, min(s.seconds, usual), min(s.cpu, cpu)) for s in across]
        return sorted(within + cut)

    def _unended_step(self) -> list[Step]:
        """What followed a lone batch: a look at the data, or a step that outlasted the watch."""
        last = self.calls[-1]
        heard = max((v.at for v in self.vitals if v.pid == self.loader.pid), default=0.0)
        if last.kind != "batch" or heard <= last.ended:
            return []
        return [Step(last.ended, heard - last.ended, 0.0)]

    @functools.cached_property
    def waited(self) -> float:
        return sum(call.ended - call.began for call in self.calls)

    @functools.cached_property
    def stepped(self) -> float:
        return sum(step.seconds for step in self.steps)

    @functools.cached_property
    def batches(self) -> int:
        return sum(call.kind == "batch" for call in self.calls)

    @property
    def seconds(self) -> float:
        return self.waited + self.stepped

    @functools.cached_property
    def workers(self) -> int:
        """Those that really loaded, which may be fewer than were asked for."""
        records: list[Any] = [*self.works, *self.joined]
        return len({record.worker for record in records} - {None})

    @functools.cached_property
    def batches_made(self) -> float:
        """With those that were loaded ahead. Parts of a batch add up."""
        size = self.loader.arguments["batch_size"]
        made = sum(work.samples for work in self.works) / size if size else len(self.works)
        return max(made, self.batches, 1)

    @property
    def batch_bytes(self) -> float:
        return sum(work.size for work in self.works) / self.batches_made

    def frames(self, tick: Tick) -> list[Frame]:
        return self.stacks.get((tick.pid, tick.stack), [])

    def place(self, frame: Frame | None) -> Place | None:
        if frame is None:
            return None
        return Place(*frame[:3], self.recording.source(frame.file, frame.line))

    def blamed(self, frames: list[Frame]) -> tuple[Place | None, tuple[Place, ...]]:
        """The line to point at, and the user's lines that called it."""
        # A comprehension has a frame of its own, on the line of the function that holds it.
        lines = {frame[:2]: frame for frame in reversed(frames) if frame.users}
        users = [place for frame in lines.values() if (place := self.place(frame))]
        return users[0] if users else self.place(places.culprit(frames)), tuple(users[1:3])

    @property
    def site(self) -> Place | None:
        return self.place(places.culprit(self.loader.site))

    @property
    def made_at(self) -> Place | None:
        """Above any subclass's __init__, which all of its loaders share."""
        places_passed = (self.place(frame) for frame in reversed(self.loader.site))
        return next((p for p in places_passed if p and ".__init__(" not in p.source), self.site)

    def construction(self, name: str) -> Place | None:
        """Where the script, or a file of its loading code, makes an object of that class."""
        files: list[Frame | Function] = [*reversed(self.loader.site), *self.loader.functions]
        for file in dict.fromkeys(each.file for each in files):
            for line, source in enumerate(self.recording.sources.get(file, []), 1):
                if re.search(rf"(?<!class )\b{re.escape(name)}\(", source.partition("#")[0]):
                    return Place(file, line, "", source.strip())
        return None

    def search(self, *patterns: str, reading_only: bool = False) -> Place | None:
        """The first line of the loading code that matches, trying the patterns in turn."""
        functions = sorted(self.loader.functions, key=lambda function: function.name == "__init__")
        for pattern, function in itertools.product(patterns, functions):
            if reading_only and function.name not in _READING:
                continue
            for line in range(function.first, function.last + 1):
                source = self.recording.source(function.file, line)
                if re.search(pattern, source.partition("#")[0]):
                    return Place(function.file, line, function.name, source)
        return None


def subjects(recording: Recording) -> list[Subject]:
    owned: dict[str, dict[type, list[Any]]] = defaultdict(lambda: defaultdict(list))
    for record in recording.records:
        owned[getattr(record, "loader", "")][type(record)].append(record)
    stacks = {(stack.pid, stack.number): stack.frames for stack in owned[""][Stack]}
    used = [loader for loader in recording.of(Loader) if owned[loader.loader][Call]]
    for loader in used:
        owned[loader.loader][Call].sort(key=lambda call: call.began)
    used.sort(key=lambda loader: (loader.rank or 0, owned[loader.loader][Call][0].began))
    found: list[Subject] = []
    latest: dict[Any, Subject] = {}
    for loader in used:
        own = owned[loader.loader]
        purpose = loader.pid, tuple(loader.site), loader.dataset, loader.length
        subject = latest.get(purpose)
        if subject is not None and subject.calls[-1].ended <= own[Call][0].began:
            subject.loader, subject.instances = loader, subject.instances + 1
        else:
            subject = latest[purpose] = Subject(loader, recording, stacks)
            found.append(subject)
        subject.calls += own[Call]
        subject.joined += own[Joined]
        subject.works += own[Work]
        subject.ticks += own[Tick]
        subject.vitals += own[Vitals]
        subject.holdings += own[Holding]
        subject.notes += own[Note]
        subject.trials += own[Trial]
    for subject in found:
        subject.vitals += [v for v in owned[""][Vitals] if v.pid == subject.loader.pid]
    return found
