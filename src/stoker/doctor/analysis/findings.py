"""The evidence for a verdict: hangs, memory, the loader's own warnings, and the hot spots."""

from __future__ import annotations

import re
from collections.abc import Iterator

from stoker.doctor.analysis import hangs, hotspots
from stoker.doctor.analysis.subject import Subject
from stoker.doctor.analysis.verdicts import Case
from stoker.doctor.records import Note
from stoker.doctor.report import Finding, Kind, Place, count, duration, size

_KINDS: dict[str, Kind] = {
    **dict.fromkeys(("repeats", "generator", "set_epoch"), "repeats"),
    **dict.fromkeys(("raised", "error", "restart"), "error"),
    "repair": "repair",
}


def gather(case: Case) -> list[Finding]:
    found = [*_hangs(case), *_memory(case)]
    if case.slowness != "not-bottleneck" and case.verdict != "hang":
        found += hotspots.gather(case)
    return [*found, *_notes(case), *native_pools(case.subject)]


def _who(worker: int | None) -> str:
    return "The training process" if worker is None else f"Worker {worker}"


def _hangs(case: Case) -> Iterator[Finding]:
    subject, seen = case.subject, set()
    for hang in case.hangs:
        place, callers = subject.blamed(hang.frames)
        if place not in seen:
            seen.add(place)
            seconds, inner = duration(hang.ended - hang.began), hotspots.inside(hang.frames)
            message = f"{_who(hang.worker)} has been stuck for {seconds} {hang.where}{inner}."
            yield Finding("hang", message, place, callers)
    seen.clear()  # a deadlock in a worker says why the training process is now stuck there
    for note in reversed(hangs.proven(subject)):  # the last says how it ended
        place, callers = subject.blamed(note.frames)
        if place not in seen:
            seen.add(place)
            yield Finding("hang", _without_stack(note.message), place, callers)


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
        place = next((finding.place for finding in hotspots.lines_of(subject, ticks, 1, "")), None)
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
