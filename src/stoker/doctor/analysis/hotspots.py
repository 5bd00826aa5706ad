"""Where a slow loader's time goes: lines, transforms, transfer, samples, competing threads."""

from __future__ import annotations

import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator

from stoker.doctor import places
from stoker.doctor.analysis.blame import Cause, wall
from stoker.doctor.analysis.subject import Subject
from stoker.doctor.analysis.verdicts import LARGE_BATCH, Case
from stoker.doctor.records import Frame, Tick
from stoker.doctor.report import Finding, Place, Sample, count, duration, size

_MOST = 5
_LEAST_SHARE = 0.05
_ALSO_A_CAUSE = 0.2  # of the wait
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


def gather(case: Case) -> list[Finding]:
    first, later = list(lines(case)), [finding for _, finding in _transforms(case)]
    if installed_transform(case) and not any(map(_is_users, first)):
        first, later = later, first[:1]  # the line that makes it is all that the user can change
    rest = [*_transfer(case), *_slow_samples(case), *oversubscription(case)]
    return [*first, *_starts(case), *later, *rest]


def _is_users(finding: Finding) -> bool:
    return finding.place is not None and places.is_users(finding.place.file)


def inside(frames: list[Frame]) -> str:
    """Names what the user's line has called, unless it is the user's own or native."""
    culprit = places.culprit(frames)
    if culprit is None or culprit is frames[-1]:
        return ""
    module = re.split(r"[/\\]", frames[-1].file)[-1]
    return f", inside {frames[-1].function} ({module})"


def _starts(case: Case) -> Iterator[Finding]:
    if case.cause == "startup":
        subject = case.subject
        each = duration(case.blame.waits["startup"] / len(subject.epochs))
        message = f"An epoch takes {each} to start, on average over {len(subject.epochs)}."
        yield Finding("startup", message, None if any(lines(case)) else subject.site)


def lines(case: Case) -> Iterator[Finding]:
    """Those behind the verdict come first."""
    waits, total = case.blame.waits, wall(case.subject.ticks)
    for cause in sorted(waits, key=lambda cause: (cause != case.cause, -waits[cause])):
        if cause == case.cause or waits[cause] >= _ALSO_A_CAUSE * sum(waits.values()):
            found = list(lines_of(case.subject, case.blame.ticks[cause], total, _DURING[cause]))
            yield from found[: _MOST if cause == case.cause else 1]


def lines_of(subject: Subject, ticks: list[Tick], total: float, during: str) -> Iterator[Finding]:
    by_line = defaultdict[tuple[str, int], list[Tick]](list)
    for tick in ticks:
        culprit = places.culprit(subject.frames(tick))
        # Where the dataset is a library's, its lines are all that there is to show.
        is_dataset = tick.stage in ("sample", "batch")
        if culprit and (culprit.users or (is_dataset and not culprit.file.startswith("<"))):
            by_line[culprit.file, culprit.line].append(tick)
    least = _LEAST_SHARE * wall(ticks)
    for each in sorted(by_line.values(), key=wall, reverse=True):
        if wall(each) < least:
            break
        ways = Counter[tuple[int, int]]((tick.pid, tick.stack) for tick in each)
        frames = subject.stacks[ways.most_common(1)[0][0]]
        share = wall(each) / total
        if share < _LEAST_SHARE and not any(frame.users for frame in frames):
            continue
        message = f"{share:.0%} of the loading time{during}{inside(frames)}."
        yield Finding("line", message, *subject.blamed(frames), share)


def installed_transform(case: Case) -> tuple[Frame, Finding] | None:
    """A library's that the user has made, if it takes much of the time of the hottest line."""
    hottest, (frame, finding) = next(lines(case), None), next(_transforms(case), (None, None))
    if frame is None or finding is None or frame.users or finding.place is None:
        return None
    least = (hottest.share or 0) / 2 if hottest else 0
    return (frame, finding) if (finding.share or 0) >= least else None


def _transforms(case: Case) -> Iterator[tuple[Frame, Finding]]:
    subject, total = case.subject, wall(case.subject.ticks)
    seconds, seen = defaultdict[str, float](float), dict[str, Frame]()
    for tick in subject.ticks:
        called = [frame for frame in subject.frames(tick) if frame.transform]
        if called and tick.stage in ("sample", "batch", "collate", "loop"):
            frame = next((f for f in reversed(called) if f.users), called[-1])
            # A container of the user's only passes the sample on.
            frame = called[-1] if re.search("Compose|Sequential", frame.transform) else frame
            seconds[frame.transform] += tick.seconds * tick.share
            seen[frame.transform] = frame
    for name in sorted(seconds, key=lambda name: -seconds[name])[:_MOST]:
        if (share := seconds[name] / total) >= _LEAST_SHARE:
            message = f"{name} takes {share:.0%} of the loading time."
            yield seen[name], Finding("transform", message, subject.construction(name), share=share)


def _transfer(case: Case) -> Iterator[Finding]:
    subject = case.subject
    ours = [t for t in case.blame.ticks["transfer"] if not any(f.users for f in subject.frames(t))]
    share = wall(ours) / (wall(subject.ticks) or 1)
    if share >= _ALSO_A_CAUSE and (case.cause == "transfer" or subject.batch_bytes >= LARGE_BATCH):
        each = f" Each has {size(subject.batch_bytes)}." if subject.batch_bytes >= 1024 else ""
        message = f"{share:.0%} of the loading time goes on collating and moving batches.{each}"
        yield Finding("transfer", message, returned_at(subject), share=share)


def returned_at(subject: Subject) -> Place | None:
    return subject.search(r"\b(return|yield)\b", reading_only=True) or subject.site


def _typical_sample(subject: Subject) -> float:
    return statistics.median([work.typical for work in subject.works if work.slowest] or [0.0])


def slowest(subject: Subject) -> list[Sample]:
    worst: dict[str, Sample] = {}
    timed = (Sample(key, seconds) for work in subject.works for seconds, key in work.slowest)
    for sample in sorted(timed, key=lambda sample: -sample.seconds):
        worst.setdefault(repr(sample.key), sample)
        if len(worst) == 2 * _MOST:
            break
    return list(worst.values())


def _slow_samples(case: Case) -> Iterator[Finding]:
    subject, typical = case.subject, _typical_sample(case.subject)
    rare = [run for run, cause in case.blame.slow.items() if cause == "stragglers"]
    samples = slowest(subject)
    if case.cause == "stragglers":
        least = max(_STANDS_OUT * typical, min(run.seconds for run in rare) / 2)
        samples = [sample for sample in samples if sample.seconds >= least]
    elif case.cause == "load" and not case.is_outside_the_dataset:
        samples = samples[:3]
    else:
        return
    if samples and samples[0].seconds >= _NOTICEABLE:
        listed = ", ".join(f"{sample.key!r} ({duration(sample.seconds)})" for sample in samples)
        what = "places in a worker's stream" if subject.loader.is_stream else "indices"
        message = f"A typical sample takes {duration(typical)}. The slowest {what}: {listed}."
        yield Finding("slow-samples", message, samples=tuple(samples))


def oversubscription(case: Case) -> Iterator[Finding]:
    subject, cores = case.subject, case.subject.loader.cores
    if case.slowness not in ("cpu", "transfer") or subject.loader.arguments["threads"] != 1:
        return
    loading = [v for v in subject.vitals if (v.worker is None) == (not subject.workers)]
    each = round(statistics.median([vitals.busy_threads for vitals in loading] or [0]))
    processes = max(1, subject.workers)
    if each * processes <= _CROWDED * cores or (each == 1 and processes <= 2 * cores):
        return
    who = f"Each of {count(processes, 'worker')}" if subject.workers else "The training process"
    message = (
        f"{who} keeps {count(each, 'thread')} busy, on {count(cores, 'core')} in all. "
        "They spend their time taking turns."
    )
    place = subject.search(_SETS_THREADS, r"ThreadPool\w*\(") if each > 1 else None
    yield Finding("oversubscription", message, place or subject.site)
