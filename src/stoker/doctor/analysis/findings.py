"""The evidence for a verdict: lines, transforms, samples, hazards."""

from __future__ import annotations

import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator

from stoker.doctor import places
from stoker.doctor.analysis import hangs
from stoker.doctor.analysis.blame import Cause, wall
from stoker.doctor.analysis.subject import Subject
from stoker.doctor.analysis.verdicts import LARGE_BATCH, Case
from stoker.doctor.records import Frame, Note, Tick
from stoker.doctor.report import Finding, Kind, Place, Sample, count, duration, size

_MOST = 5
_LEAST_SHARE = 0.05
_ALSO_A_CAUSE = 0.2  # of the wait
_STANDS_OUT = 3.0  # times the typical sample
_NOTICEABLE = 0.001  # seconds
_CROWDED = 1.5  # busy threads for each core
_KINDS: dict[str, Kind] = {
    **dict.fromkeys(("repeats", "generator", "set_epoch"), "repeats"),
    **dict.fromkeys(("raised", "error", "restart"), "error"),
    "repair": "repair",
}
_DURING: dict[Cause, str] = {
    "load": "",
    "startup": ", as an epoch starts",
    "stragglers": ", in the slow samples",
    "transfer": ", in making and moving batches",
}
_SETS_THREADS = r"(set_num_threads|setNumThreads|threadpool_limits)\((?!\s*(limits=)?[01]\s*\))"


def gather(case: Case) -> list[Finding]:
    found = [*_hangs(case), *_memory(case)]
    if case.slowness != "not-bottleneck" and case.verdict != "hang":
        hot, steps = list(lines(case)), list(transforms(case))
        if installed_transform(case) and not any(_is_users(line) for line in hot):
            hot, steps = steps, hot[:1]  # the line that makes it is all that the user can change
        found += [*hot, *_starts(case), *steps, *_transfer(case), *_slow_samples(case)]
        found += oversubscription(case)
    return [*found, *_notes(case), *native_pools(case.subject)]


def _is_users(finding: Finding) -> bool:
    return finding.place is not None and places.is_users(finding.place.file)


def _who(worker: int | None) -> str:
    return "The training process" if worker is None else f"Worker {worker}"


def _hangs(case: Case) -> Iterator[Finding]:
    subject, seen = case.subject, set()
    for hang in case.hangs:
        place, callers = subject.blamed(hang.frames)
        if place not in seen:
            seen.add(place)
            seconds, inner = duration(hang.ended - hang.began), _inside(hang.frames)
            message = f"{_who(hang.worker)} has been stuck for {seconds} {hang.where}{inner}."
            yield Finding("hang", message, place, callers)
    seen.clear()  # a deadlock in a worker says why the training process is now stuck there
    for note in reversed(hangs.proven(subject)):  # the last says how it ended
        place, callers = subject.blamed(note.frames)
        if place not in seen:
            seen.add(place)
            yield Finding("hang", _without_stack(note.message), place, callers)


def _inside(frames: list[Frame]) -> str:
    """Names what the user's line has called, unless it is the user's own or native."""
    culprit = places.culprit(frames)
    if culprit is None or culprit is frames[-1]:
        return ""
    module = re.split(r"[/\\]", frames[-1].file)[-1]
    return f", inside {frames[-1].function} ({module})"


def _without_stack(message: str) -> str:
    stack = r'(?m)^(Its stack .*|Traceback .*|Original Traceback .*|  File ".*|    .*)$\n?'
    return re.sub(r"\n+", "\n", re.sub(stack, "", message)).strip()


def _memory(case: Case) -> Iterator[Finding]:
    if (growth := case.growth) is None:
        return
    subject, held, name = case.subject, growth.holding, re.escape(growth.name)
    grew = f"{_who(growth.worker)} grew by {size(growth.size)} in {duration(growth.seconds)}"
    if held is None:
        ticks = case.blame.ticks["load"]
        place = next((finding.place for finding in _lines_of(subject, ticks, 1, "")), None)
        yield Finding("memory", f"{grew}, steadily: something keeps a part of each sample.", place)
    elif growth.copied:
        message = (
            f"{grew}, as it read {held.path}, a {held.kind} of {count(held.length, 'object')}. "
            "Reading an object writes to its reference count, so each worker copies its pages."
        )
        yield Finding("memory", message, subject.search(rf"\b{name}\[", rf"\b{name}\b"))
    elif memo := memoised(case):
        message = (
            f"{grew}, while the cache of {memo.function} grew to {count(held.length, 'item')}."
        )
        yield Finding("memory", message, memo)
    else:
        message = f"{grew}, while {held.path} grew to {count(held.length, 'item')}."
        adds = rf"\b{name}(\.(append|add|extend|setdefault|update|insert)|\[.*\] *=[^=]| *\+=)"
        yield Finding("memory", message, subject.search(adds, rf"\b{name}\b"))


def memoised(case: Case) -> Place | None:
    """The decorator, if what grows is the cache that functools keeps for a function."""
    held = case.growth and case.growth.holding
    if not held or not (owner := re.search(r"(\w+)\.cache$", held.path)):
        return None
    for function in case.subject.loader.functions:
        for line in range(function.first, function.last) if function.name == owner[1] else ():
            source = case.subject.recording.source(function.file, line)
            if re.match(r"@(functools\.)?(lru_)?cache\b", source):
                return Place(function.file, line, function.name, source)
    return None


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
            found = list(_lines_of(case.subject, case.blame.ticks[cause], total, _DURING[cause]))
            yield from found[: _MOST if cause == case.cause else 1]


def _lines_of(subject: Subject, ticks: list[Tick], total: float, during: str) -> Iterator[Finding]:
    by_line = defaultdict[Frame, list[Tick]](list)
    for tick in ticks:
        culprit = places.culprit(subject.frames(tick))
        # Where the dataset is a library's, its lines are all that there is to show.
        is_dataset = tick.stage in ("sample", "batch")
        if culprit and (culprit.users or (is_dataset and not culprit.file.startswith("<"))):
            by_line[culprit._replace(transform="")].append(tick)
    least = _LEAST_SHARE * wall(ticks)
    for each in sorted(by_line.values(), key=wall, reverse=True):
        if wall(each) < least:
            break
        ways = Counter[tuple[int, int]]((tick.pid, tick.stack) for tick in each)
        frames = subject.stacks[ways.most_common(1)[0][0]]
        share = wall(each) / total
        if share < _LEAST_SHARE and not any(frame.users for frame in frames):
            continue
        message = f"{share:.0%} of the loading time{during}{_inside(frames)}."
        yield Finding("line", message, *subject.blamed(frames), share)


def transforms(case: Case) -> Iterator[Finding]:
    return (finding for _, finding in _transforms(case))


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


def typical_sample(subject: Subject) -> float:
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
    subject, typical = case.subject, typical_sample(case.subject)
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


def _notes(case: Case) -> Iterator[Finding]:
    subject, told, seen = case.subject, hangs.proven(case.subject), set()
    for note in subject.notes:
        if note in told or note.topic == "interrupted" or (note.topic == "stall" and case.hangs):
            continue
        place, callers = subject.blamed(note.frames)
        place = place or _mentioned(subject, note)
        gist = note.topic, place, re.sub(r"\d+", "", note.message)
        if gist not in seen:
            seen.add(gist)
            kind = _KINDS.get(note.topic, "hazard")
            yield Finding(kind, _without_stack(note.message), place, callers)


def _mentioned(subject: Subject, note: Note) -> Place | None:
    """The loader names an attribute, such as dataset.capture, where the doctor can name a line."""
    names = re.findall(r"\b(?:dataset|collate_fn)(?:\.\w+|\[[^\]]*\])*\.(\w+)", note.message)
    if place := subject.search(*(rf"\.{re.escape(name)}\b" for name in names)):
        return place
    if note.topic == "short":
        return subject.search(r"//", r"def __iter__", reading_only=True) or subject.site
    if note.topic in ("repeats", "generator", "cursor"):
        return subject.search(r"def __(iter|getitem)__", reading_only=True) or subject.site
    return subject.site


def native_pools(subject: Subject) -> Iterator[Finding]:
    """The loader stops them before every fork. It is news only if workers use that pool."""
    uses = {
        "OpenCV": (r"setNumThreads\(", r"\bcv2\.(resize|warp|\w*[bB]lur|filter|cvtColor|remap)"),
        "OpenMP": (r"set_num_threads\((?!\s*1\s*\))",),
    }
    for pool in subject.loader.pools if subject.workers else ():
        if place := subject.search(*uses[pool]):
            message = (
                f"{pool}'s threads were running in the training process, and a fork does not copy "
                "them: under torch's loader this line can wait for them for ever. stoker stopped "
                "them before it forked."
            )
            yield Finding("repair", message, place)
