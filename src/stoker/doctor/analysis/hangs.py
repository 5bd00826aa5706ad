"""Decides whether a loader is stuck, as opposed to slow."""

from __future__ import annotations

from typing import NamedTuple

from stoker.doctor import places
from stoker.doctor.analysis import messages
from stoker.doctor.analysis.blame import Blame
from stoker.doctor.analysis.subject import Subject
from stoker.doctor.records import Dump, Frame, Joined, Note, Vitals

LEAST_SECONDS = 3.0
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
    worker: int | None
    began: float
    ended: float
    where: str
    frames: list[Frame]
    in_sample: bool = True


def proven(subject: Subject) -> list[Note]:
    """What the loader itself has said of deadlocks and timeouts."""
    return [note for note in subject.notes if messages.proves_a_hang(note)]


def unended(subject: Subject, blame: Blame) -> list[Hang]:
    """What the loop was still waiting for when the watch ended. The longest comes first."""
    last = subject.calls[-1]
    cut_short = last.kind != "batch" and any(n.topic == "interrupted" for n in subject.notes)
    if not (last.kind == "open" or cut_short) or last.ended - last.began < LEAST_SECONDS:
        return []
    working = [run for run in blame.runs if run.ticks[0].stage != "receive"]
    going = {run for run in working if run.ended >= last.ended - _STILL_GOING}
    done = [run.seconds for run in working if run.ended < last.began]
    least = max(LEAST_SECONDS, _TIMES_THE_SLOWEST * max(done, default=0.0))
    hangs, births = [], [joined.at for joined in subject.joined]
    for run in going:
        if run.sampled >= least:
            tick = run.ticks[-1]
            where = _STAGES[tick.stage]
            if tick.key is not None:
                where = f"on sample {tick.key!r}{' of its stream' * subject.loader.is_stream}"
            frames = subject.frames(tick)
            in_sample = tick.stage in ("sample", "batch")
            hangs.append(Hang(tick.worker, run.began, last.ended, where, frames, in_sample))
    # Native code that keeps the GIL silences the sampler, but not faulthandler.
    signs: list[Joined | Vitals] = [*subject.joined, *subject.vitals]
    heard = {sign.pid: sign for sign in signs}
    for dump in subject.recording.of(Dump):
        vitals = heard.get(dump.pid)
        if vitals is not None and last.ended - vitals.at >= least:
            own = [n for n, frame in enumerate(dump.frames) if places.is_loaders(frame.file)]
            frames = dump.frames[max(own, default=-1) + 1 :]
            where = "in native code that holds the GIL"
            hangs.append(Hang(vitals.worker, vitals.at, last.ended, where, frames))
    quiet = last.ended - max([last.began, *(run.ended for run in working), *births])
    if not hangs and quiet >= least and len(births) >= subject.loader.arguments["num_workers"]:
        where = "waiting, and nothing that loads for it shows a sign of life"
        hangs.append(Hang(None, last.ended - quiet, last.ended, where, [], in_sample=False))
    return sorted(hangs, key=lambda hang: hang.began)
