"""Decides whether a loader cannot deliver, gives wrong data, or is stuck as opposed to slow."""

from __future__ import annotations

import bisect
from typing import NamedTuple

from stoker.doctor import locations
from stoker.doctor.analysis.attribution import WaitAttribution
from stoker.doctor.analysis.history import LoaderHistory
from stoker.doctor.records import FAULTS, Frame, Note, ResourceSample, StackDump, WorkerStarted

# The kinds of warning which mean that samples were lost, repeated or changed.
WRONG_DATA = {
    "repeats": "Workers give the same records.",
    "generator": "Workers make the same random numbers.",
    "cursor": "Records can be lost or repeated.",
    "history": "Samples depend on what their worker has loaded before.",
    "shared-file": "Workers disturb one another in an open file.",
    "stale": "Workers read a value that is out of date.",
    "short": "The dataset ends before its length.",
    "unsplit": "Every rank gets all the records.",
    "order": "The resumed sampler gives another order.",
}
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
    """A piece of work that the loop was still waiting for when profiling ended."""

    worker: int | None
    began: float
    ended: float
    where: str
    frames: list[Frame]
    in_sample: bool = True


class Crash(NamedTuple):
    """The failure that kept a loader from delivering its batches."""

    message: str
    frames: list[Frame]
    note: Note | None = None  # None if it ended the training process

    @property
    def in_sample(self) -> bool:
        return bool(self.frames) and self.frames[0].function in ("__getitem__", "__getitems__")


def fault_behind(history: LoaderHistory, note: Note) -> Note | None:
    """The note of one of FAULTS that this one is, or quotes."""
    earlier = (fault for fault in reversed(history.notes) if fault.at <= note.at)
    faults = (fault for fault in earlier if fault.kind in FAULTS)
    return next((f for f in faults if f.message.partition("\n")[0] in note.message), None)


def _about(history: LoaderHistory, *kinds: str) -> list[Note]:
    faults = ((note, fault_behind(history, note)) for note in history.notes)
    return [note for note, fault in faults if fault is not None and fault.kind in kinds]


def proven_hangs(history: LoaderHistory) -> list[Note]:
    """What the loader itself has said of deadlocks and timeouts."""
    return _about(history, "deadlock", "timeout")


def out_of_memory(history: LoaderHistory) -> list[Note]:
    return _about(history, "out-of-memory")


def wrong_data(history: LoaderHistory) -> list[Note]:
    return [note for note in history.notes if note.kind in WRONG_DATA]


def crash(history: LoaderHistory) -> Crash | None:
    """What cut an epoch short, unless that was a hang or a lack of memory, which say more."""
    explained = [*proven_hangs(history), *out_of_memory(history)]
    starts = [call.began for call in history.calls]
    for note in reversed(history.notes):
        following = history.calls[bisect.bisect(starts, note.at) :][:1]
        # A loop may catch an exception, and get its next batch from the same iterator.
        ends_epoch = note.kind == "raised" and all(call.kind == "iter" for call in following)
        fails_throughout = note.kind in ("raised", "error") and not history.batches
        if (ends_epoch or fails_throughout) and note not in explained:
            return Crash(note.message, note.frames, note)
    ending = history.recording.ending
    if ending.status and history.calls[-1].kind == "open" and not history.workers:
        dumps = (dump for dump in history.recording.of(StackDump) if dump.pid == history.loader.pid)
        frames = next((locations.called_by_loader(dump.frames) for dump in dumps), [])
        return Crash("The training process died while it was loading.", frames)
    return None


def some_samples_load(history: LoaderHistory) -> bool:
    """Whether the last epoch shows that not every sample fails. Only then can skipping help."""
    epoch = history.epochs[-1]
    if any(call.kind == "batch" for call in epoch):
        return True
    arguments = history.loader.arguments
    if arguments["on_error"] != "raise":
        return False
    if any(work.slowest for work in history.works if work.began >= epoch[0].began):
        return True
    # A batch's samples are read in turn, so one that has begun shows that those before it loaded.
    in_turn = arguments["threads"] == 1 and arguments["schedule"] != "sample"
    ticks = (tick for tick in history.ticks if tick.ended >= epoch[0].began and tick.share == 1)
    return in_turn and any(tick.stage == "sample" and tick.position > 0 for tick in ticks)


def unended_hangs(history: LoaderHistory, attribution: WaitAttribution) -> list[Hang]:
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
            frames = locations.called_by_loader(dump.frames)
            where = "in native code that holds the GIL"
            hangs.append(Hang(sign.worker, sign.at, last.ended, where, frames))
    quiet = last.ended - max([last.began, *(unit.ended for unit in working), *starts])
    if not hangs and quiet >= least and len(starts) >= history.loader.arguments["num_workers"]:
        where = "waiting, and nothing that loads for it shows a sign of life"
        hangs.append(Hang(None, last.ended - quiet, last.ended, where, [], in_sample=False))
    return sorted(hangs, key=lambda hang: hang.began)
