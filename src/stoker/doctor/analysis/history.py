"""Gathers the records of each loader, and reads its loop off the calls."""

from __future__ import annotations

import functools
import itertools
import re
import statistics
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from stoker.doctor import locations
from stoker.doctor.records import (
    CacheUse,
    Call,
    ContainerSize,
    Frame,
    Function,
    ImageWork,
    LoaderInfo,
    Note,
    Recording,
    ResourceSample,
    Stack,
    Tick,
    Trial,
    Work,
    WorkerStarted,
)
from stoker.doctor.report import Location

_READING = ("__getitem__", "__getitems__", "__iter__", "__next__")


class Step(NamedTuple):
    """One training step: the time between two calls for a batch."""

    began: float
    seconds: float
    cpu: float


@dataclass
class LoaderHistory:
    """The records of one loader, or of all that one line made in turn, as for each epoch."""

    loader: LoaderInfo  # the latest
    recording: Recording
    stacks: dict[tuple[int, int], list[Frame]]
    instances: int = 1
    calls: list[Call] = field(default_factory=list)
    started: list[WorkerStarted] = field(default_factory=list)
    works: list[Work] = field(default_factory=list)
    images: ImageWork | None = None  # the latest
    cache: CacheUse | None = None  # likewise
    ticks: list[Tick] = field(default_factory=list)
    resources: list[ResourceSample] = field(default_factory=list)
    containers: list[ContainerSize] = field(default_factory=list)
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
        within = list[Step]()
        across = list[Step]()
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
        """What followed a lone batch: a look at the data, or a step that outlasted profiling."""
        last = self.calls[-1]
        last_seen = max((v.at for v in self.resources if v.pid == self.loader.pid), default=0.0)
        if last.kind != "batch" or last_seen <= last.ended:
            return []
        return [Step(last.ended, last_seen - last.ended, 0.0)]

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
        records: list[Any] = [*self.works, *self.started]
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

    def location(self, frame: Frame | None) -> Location | None:
        if frame is None:
            return None
        return Location(*frame[:3], self.recording.source(frame.file, frame.line))

    def locate(self, frames: list[Frame]) -> tuple[Location | None, tuple[Location, ...]]:
        """The line to point at, and the user's lines that called it."""
        # A comprehension has a frame of its own, on the line of the function that holds it.
        lines = {frame[:2]: frame for frame in reversed(frames) if frame.users}
        users = [location for frame in lines.values() if (location := self.location(frame))]
        return users[0] if users else self.location(locations.innermost_of_user(frames)), tuple(
            users[1:3]
        )

    @property
    def site(self) -> Location | None:
        return self.location(locations.innermost_of_user(self.loader.site))

    @property
    def made_at(self) -> Location | None:
        """Above any subclass's __init__, which all of its loaders share."""
        passed = (self.location(frame) for frame in reversed(self.loader.site))
        return next((p for p in passed if p and ".__init__(" not in p.source), self.site)

    def construction(self, name: str) -> Location | None:
        """Where the script, or a file of its loading code, makes an object of that class."""
        files: list[Frame | Function] = [*reversed(self.loader.site), *self.loader.functions]
        for file in dict.fromkeys(each.file for each in files):
            for line, source in enumerate(self.recording.sources.get(file, []), 1):
                if re.search(rf"(?<!class )\b{re.escape(name)}\(", source.partition("#")[0]):
                    return Location(file, line, "", source.strip())
        return None

    def search(self, *patterns: str, reading_only: bool = False) -> Location | None:
        """The first line of the loading code that matches, trying the patterns in turn."""
        functions = sorted(self.loader.functions, key=lambda function: function.name == "__init__")
        for pattern, function in itertools.product(patterns, functions):
            if reading_only and function.name not in _READING:
                continue
            for line in range(function.first, function.last + 1):
                source = self.recording.source(function.file, line)
                if re.search(pattern, source.partition("#")[0]):
                    return Location(function.file, line, function.name, source)
        return None


def histories(recording: Recording) -> list[LoaderHistory]:
    owned: dict[str, dict[type, list[Any]]] = defaultdict(lambda: defaultdict(list))
    for record in recording.records:
        owned[getattr(record, "loader", "")][type(record)].append(record)
    stacks = {(stack.pid, stack.number): stack.frames for stack in owned[""][Stack]}
    used = [loader for loader in recording.of(LoaderInfo) if owned[loader.loader][Call]]
    for loader in used:
        owned[loader.loader][Call].sort(key=lambda call: call.began)
    used.sort(key=lambda loader: (loader.rank or 0, owned[loader.loader][Call][0].began))
    found: list[LoaderHistory] = []
    latest: dict[Any, LoaderHistory] = {}
    for loader in used:
        own = owned[loader.loader]
        purpose = loader.pid, tuple(loader.site), loader.dataset, loader.length
        history = latest.get(purpose)
        if history is not None and history.calls[-1].ended <= own[Call][0].began:
            history.loader = loader
            history.instances = history.instances + 1
        else:
            history = latest[purpose] = LoaderHistory(loader, recording, stacks)
            found.append(history)
        history.calls += own[Call]
        history.started += own[WorkerStarted]
        history.works += own[Work]
        history.images = next(reversed(own[ImageWork]), history.images)
        history.cache = next(reversed(own[CacheUse]), history.cache)
        history.ticks += own[Tick]
        history.resources += own[ResourceSample]
        history.containers += own[ContainerSize]
        history.notes += own[Note]
        history.trials += own[Trial]
    for history in found:
        history.resources += [v for v in owned[""][ResourceSample] if v.pid == history.loader.pid]
    return found
