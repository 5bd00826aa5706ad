"""Where a slow loader's time goes: lines, transforms, transfer, samples, competing threads."""

from __future__ import annotations

import os
import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator

from stoker.doctor import locations
from stoker.doctor.analysis.attribution import Cause, wall
from stoker.doctor.analysis.history import LoaderHistory
from stoker.doctor.analysis.verdicts import LARGE_BATCH, LoaderEvidence
from stoker.doctor.records import Frame, Tick
from stoker.doctor.report import Finding, Location, SlowSample, count, duration, size

_MAX_LISTED = 5
_MIN_SHARE = 0.05
_MIN_CAUSE_SHARE = 0.2  # of the wait
_STANDS_OUT = 3.0  # times the typical sample
_NOTICEABLE = 0.001  # seconds
_CROWDED = 1.5  # busy threads for each core
_DURING: dict[Cause, str] = {
    "load": "",
    "startup": ", as an epoch starts",
    "stragglers": ", in the slow samples",
    "transfer": ", in making and moving batches",
}
_SETS_THREADS = r"(set_num_threads|setNumThreads|threadpool_limits)\((?!\s*(limits=)?[01]\s*\))"


def gather(evidence: LoaderEvidence) -> list[Finding]:
    first = list(lines(evidence))
    later = [finding for _, finding in _transforms(evidence)]
    if installed_transform(evidence) and not any(map(_is_users, first)):
        first, later = later, first[:1]  # the line that makes it is all that the user can change
    rest = [*_transfer(evidence), *_slow_samples(evidence), *oversubscription(evidence)]
    return [*first, *_starts(evidence), *later, *_images(evidence.history), *rest]


def _is_users(finding: Finding) -> bool:
    return finding.location is not None and locations.is_users(finding.location.file)


def inside(frames: list[Frame]) -> str:
    """Names what the user's line has called, unless it is the user's own or native."""
    innermost_of_user = locations.innermost_of_user(frames)
    if innermost_of_user is None or innermost_of_user is frames[-1]:
        return ""
    module = re.split(r"[/\\]", frames[-1].file)[-1]
    return f", inside {frames[-1].function} ({module})"


def _starts(evidence: LoaderEvidence) -> Iterator[Finding]:
    if evidence.cause == "startup":
        history = evidence.history
        each = duration(evidence.attribution.waits["startup"] / len(history.epochs))
        message = f"An epoch takes {each} to start, on average over {len(history.epochs)}."
        yield Finding("startup", message, None if any(lines(evidence)) else history.site)


def lines(evidence: LoaderEvidence) -> Iterator[Finding]:
    """Those behind the verdict come first."""
    waits = evidence.attribution.waits
    total = wall(evidence.history.ticks)
    for cause in sorted(waits, key=lambda cause: (cause != evidence.cause, -waits[cause])):
        if cause == evidence.cause or waits[cause] >= _MIN_CAUSE_SHARE * sum(waits.values()):
            found = list(
                lines_of(evidence.history, evidence.attribution.ticks[cause], total, _DURING[cause])
            )
            yield from found[: _MAX_LISTED if cause == evidence.cause else 1]


def lines_of(
    history: LoaderHistory, ticks: list[Tick], total: float, during: str
) -> Iterator[Finding]:
    by_line = defaultdict[tuple[str, int], list[Tick]](list)
    for tick in ticks:
        innermost_of_user = locations.innermost_of_user(history.frames(tick))
        # Where the dataset is a library's, its lines are all that there is to show.
        is_dataset = tick.stage in ("sample", "batch")
        if innermost_of_user and (
            innermost_of_user.users or (is_dataset and not innermost_of_user.file.startswith("<"))
        ):
            by_line[innermost_of_user.file, innermost_of_user.line].append(tick)
    least = _MIN_SHARE * wall(ticks)
    for each in sorted(by_line.values(), key=wall, reverse=True):
        if wall(each) < least:
            break
        ways = Counter[tuple[int, int]]((tick.pid, tick.stack) for tick in each)
        frames = history.stacks[ways.most_common(1)[0][0]]
        share = wall(each) / total
        if share < _MIN_SHARE and not any(frame.users for frame in frames):
            continue
        message = f"{share:.0%} of the loading time{during}{inside(frames)}."
        yield Finding("line", message, *history.locate(frames), share)


def installed_transform(evidence: LoaderEvidence) -> tuple[Frame, Finding] | None:
    """A library's that the user has made, if it takes much of the time of the hottest line."""
    hottest = next(lines(evidence), None)
    (frame, finding) = next(_transforms(evidence), (None, None))
    if frame is None or finding is None or frame.users or finding.location is None:
        return None
    least = (hottest.share or 0) / 2 if hottest else 0
    return (frame, finding) if (finding.share or 0) >= least else None


def _transforms(evidence: LoaderEvidence) -> Iterator[tuple[Frame, Finding]]:
    history = evidence.history
    total = wall(evidence.history.ticks)
    seconds = defaultdict[str, float](float)
    seen = dict[str, Frame]()
    for tick in history.ticks:
        called = [frame for frame in history.frames(tick) if frame.transform]
        if called and tick.stage in ("sample", "batch", "collate", "loop"):
            frame = next((f for f in reversed(called) if f.users), called[-1])
            # A container of the user's only passes the sample on.
            frame = called[-1] if re.search("Compose|Sequential", frame.transform) else frame
            seconds[frame.transform] += tick.seconds * tick.share
            seen[frame.transform] = frame
    for name in sorted(seconds, key=lambda name: -seconds[name])[:_MAX_LISTED]:
        if (share := seconds[name] / total) >= _MIN_SHARE:
            message = f"{name} takes {share:.0%} of the loading time."
            yield seen[name], Finding("transform", message, history.construction(name), share=share)


def _images(history: LoaderHistory) -> Iterator[Finding]:
    """The share of image work that took the fast path, and what kept the rest off it."""
    if (work := history.images) is None:
        return
    if work.off_reason:
        frames = (frame for stack in history.stacks.values() for frame in stack)
        if work.fast or any("PIL" in re.split(r"[/\\]", frame.file) for frame in frames):
            yield Finding("images", f"stoker's image kernels are off: {work.off_reason}.")
        return
    message = f"{work.fast / (work.fast + work.slow):.0%} of the image work took the fast path."
    place, _, cause = work.slow_line.partition(": ")
    name, _, line = place.rpartition(":")
    files = (file for file in history.recording.sources if os.path.basename(file) == name)
    location = None
    if cause and (file := next(files, None)):
        location = history.location(Frame(file, int(line), "", locations.is_users(file)))
    if cause:
        message += f" Most of the rest is {cause}{'' if location else f', at {place}'}."
    yield Finding("images", message, location)


def _transfer(evidence: LoaderEvidence) -> Iterator[Finding]:
    history = evidence.history
    ours = [
        t
        for t in evidence.attribution.ticks["transfer"]
        if not any(f.users for f in history.frames(t))
    ]
    share = wall(ours) / (wall(history.ticks) or 1)
    if share >= _MIN_CAUSE_SHARE and (
        evidence.cause == "transfer" or history.batch_bytes >= LARGE_BATCH
    ):
        each = f" Each has {size(history.batch_bytes)}." if history.batch_bytes >= 1024 else ""
        message = f"{share:.0%} of the loading time is spent collating and moving batches.{each}"
        yield Finding("transfer", message, returned_at(history), share=share)


def returned_at(history: LoaderHistory) -> Location | None:
    return history.search(r"\b(return|yield)\b", reading_only=True) or history.site


def _typical_sample(history: LoaderHistory) -> float:
    return statistics.median([work.typical for work in history.works if work.slowest] or [0.0])


def slowest(history: LoaderHistory) -> list[SlowSample]:
    worst: dict[str, SlowSample] = {}
    timed = (SlowSample(key, seconds) for work in history.works for seconds, key in work.slowest)
    for sample in sorted(timed, key=lambda sample: -sample.seconds):
        worst.setdefault(repr(sample.key), sample)
        if len(worst) == 2 * _MAX_LISTED:
            break
    return list(worst.values())


def _slow_samples(evidence: LoaderEvidence) -> Iterator[Finding]:
    history = evidence.history
    typical = _typical_sample(evidence.history)
    rare = [unit for unit, cause in evidence.attribution.slow.items() if cause == "stragglers"]
    samples = slowest(history)
    if evidence.cause == "stragglers":
        least = max(_STANDS_OUT * typical, min(unit.seconds for unit in rare) / 2)
        samples = [sample for sample in samples if sample.seconds >= least]
    elif evidence.cause == "load" and not evidence.is_outside_the_dataset:
        samples = samples[:3]
    else:
        return
    if samples and samples[0].seconds >= _NOTICEABLE:
        listed = ", ".join(f"{sample.key!r} ({duration(sample.seconds)})" for sample in samples)
        what = "positions in a worker's iterator" if history.loader.is_iterable else "indices"
        message = f"A typical sample takes {duration(typical)}. The slowest {what}: {listed}."
        yield Finding("slow-samples", message, samples=tuple(samples))


def oversubscription(evidence: LoaderEvidence) -> Iterator[Finding]:
    history = evidence.history
    cores = evidence.history.loader.cores
    if evidence.slowness not in ("cpu", "transfer") or history.loader.arguments["threads"] != 1:
        return
    loading = [v for v in history.resources if (v.worker is None) == (not history.workers)]
    each = round(statistics.median([reading.busy_threads for reading in loading] or [0]))
    processes = max(1, history.workers)
    if each * processes <= _CROWDED * cores or (each == 1 and processes <= 2 * cores):
        return
    who = f"Each of {count(processes, 'worker')}" if history.workers else "The training process"
    message = (
        f"{who} keeps {count(each, 'thread')} busy, on {count(cores, 'core')} in all. "
        "They spend their time taking turns."
    )
    location = history.search(_SETS_THREADS, r"ThreadPool\w*\(") if each > 1 else None
    yield Finding("oversubscription", message, location or history.site)
