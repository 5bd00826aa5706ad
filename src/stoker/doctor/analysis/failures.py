"""Decides whether a loader is stuck, as opposed to slow."""

from __future__ import annotations

from typing import NamedTuple

from stoker.doctor import locations
from stoker.doctor.analysis import messages
from stoker.doctor.analysis.attribution import WaitAttribution
from stoker.doctor.analysis.history import LoaderHistory
from stoker.doctor.records import Frame, Note, ResourceSample, StackDump, WorkerStarted

MIN_HANG_SECONDS = 3.0
_TIMES_THE_SLOWEST = 2.0  # of all that did end
_STILL_GOING = 1.0
_STAGES = {
    "start": "while starting",
    "sample": "on one sample",
    "batch": "in __getitems__",
    "collate": "in collate_fn",
    "pack": "while handing a batch over",
    "loop": "outside the dataset",
}


class Hang(NamedTuple):
    """Work that the loop was still waiting for when profiling ended."""

    worker: int | None
    began: float
    ended: float
    where: str
    frames: list[Frame]
    in_sample: bool = True


def proven(history: LoaderHistory) -> list[Note]:
    """What the loader itself has said of deadlocks and timeouts."""
    return [note for note in history.notes if messages.proves_a_hang(note)]


def unended(history: LoaderHistory, attribution: WaitAttribution) -> list[Hang]:
    """What the loop was still waiting for when profiling ended. The longest comes first."""
    last = history.calls[-1]
    cut_short = last.kind != "batch" and any(n.kind == "interrupted" for n in history.notes)
    if not (last.kind == "open" or cut_short) or last.ended - last.began < MIN_HANG_SECONDS:
        return []
    working = [unit for unit in attribution.units if unit.ticks[0].stage != "receive"]
    going = {unit for unit in working if unit.ended >= last.ended - _STILL_GOING}
    done = [unit.seconds for unit in working if unit.ended < last.began]
    least = max(MIN_HANG_SECONDS, _TIMES_THE_SLOWEST * max(done, default=0.0))
    hangs = []
    starts = [started.at for started in history.started]
    for unit in going:
        if unit.sampled >= least:
            tick = unit.ticks[-1]
            where = _STAGES[tick.stage]
            if tick.key is not None:
                where = f"on sample {tick.key!r}{' of its iterator' * history.loader.is_iterable}"
            frames = history.frames(tick)
            in_sample = tick.stage in ("sample", "batch")
            hangs.append(Hang(tick.worker, unit.began, last.ended, where, frames, in_sample))
    # Native code that keeps the GIL silences the profiler, but not faulthandler.
    signs: list[WorkerStarted | ResourceSample] = [*history.started, *history.resources]
    last_seen = {sign.pid: sign for sign in signs}
    for dump in history.recording.of(StackDump):
        sign = last_seen.get(dump.pid)
        if sign is not None and last.ended - sign.at >= least:
            own = [n for n, frame in enumerate(dump.frames) if locations.is_loaders(frame.file)]
            frames = dump.frames[max(own, default=-1) + 1 :]
            where = "in native code that holds the GIL"
            hangs.append(Hang(sign.worker, sign.at, last.ended, where, frames))
    quiet = last.ended - max([last.began, *(unit.ended for unit in working), *starts])
    if not hangs and quiet >= least and len(starts) >= history.loader.arguments["num_workers"]:
        where = "waiting, and nothing that loads for it shows a sign of life"
        hangs.append(Hang(None, last.ended - quiet, last.ended, where, [], in_sample=False))
    return sorted(hangs, key=lambda hang: hang.began)
