"""The evidence for a verdict: failures, memory, the loader's own warnings, and the hot spots."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace

from stoker.doctor.analysis import failures, hotspots
from stoker.doctor.analysis.history import LoaderHistory
from stoker.doctor.analysis.verdicts import LoaderEvidence
from stoker.doctor.records import FAULTS, ContainerSize, Note
from stoker.doctor.report import Finding, Kind, Location, count, duration, size

_KINDS: dict[str, Kind] = {
    **dict.fromkeys(("repeats", "generator", "set_epoch"), "repeats"),
    **dict.fromkeys(("raised", "error", "restart", "spawned", *FAULTS), "error"),
    "repair": "repair",
}


def gather(evidence: LoaderEvidence) -> list[Finding]:
    """Those behind the verdict come first."""
    history = evidence.history
    crashed = evidence.crash and evidence.crash.note
    told = [crashed, *evidence.wrong_data, *evidence.proven_hangs]
    found = [*_crash(evidence), *_notes(evidence, evidence.wrong_data)]
    found += [*_hangs(evidence), *_memory(evidence)]
    if evidence.is_slow:
        found += [*hotspots.gather(evidence), *_lost_cache(evidence)]
    found += _notes(evidence, [note for note in history.notes if note not in told])
    found += native_pools(history)
    if not failures.some_samples_load(history):
        found = [replace(each, message=_without_skipping(each.message)) for each in found]
    return list({(f.kind, f.location, f.message): f for f in found}.values())


def _without_skipping(message: str) -> str:
    """The loader, which sees one sample at a time, may suggest what cannot help."""
    return re.sub(r' ?[^.\n]*on_error="[^.\n]*\.', "", message)


def _crash(evidence: LoaderEvidence) -> Iterator[Finding]:
    if (crash := evidence.crash) is not None:
        location, callers = evidence.history.locate(crash.frames)
        message = _without_stack(crash.message)
        yield Finding("error", message, location or evidence.history.site, callers)


def _who(worker: int | None) -> str:
    return "The training process" if worker is None else f"Worker {worker}"


def _hangs(evidence: LoaderEvidence) -> Iterator[Finding]:
    history = evidence.history
    seen = set()
    for hang in evidence.hangs:
        location, callers = history.locate(hang.frames)
        if location not in seen:
            seen.add(location)
            seconds = duration(hang.ended - hang.began)
            inner = hotspots.inside(hang.frames)
            message = f"{_who(hang.worker)} has been stuck for {seconds} {hang.where}{inner}."
            yield Finding("hang", message, location, callers)
    seen.clear()  # a deadlock in a worker says why the training process is now stuck there
    for note in reversed(evidence.proven_hangs):  # the last says how it ended
        location, callers = history.locate(note.frames)
        if location not in seen:
            seen.add(location)
            yield Finding("hang", _without_stack(note.message), location, callers)


def _without_stack(message: str) -> str:
    stack = r'(?m)^(Its stack .*|Traceback .*|Original Traceback .*|  File ".*|    .*)$\n?'
    return re.sub(r"\n+", "\n", re.sub(stack, "", message)).strip()


def _memory(evidence: LoaderEvidence) -> Iterator[Finding]:
    if (growth := evidence.growth) is None:
        return
    history = evidence.history
    held = growth.container
    grew = f"{_who(growth.worker)} grew by {size(growth.size)} in {duration(growth.seconds)}"
    if held is None:
        ticks = evidence.attribution.ticks["load"]
        location = next(
            (finding.location for finding in hotspots.lines_of(history, ticks, 1, "")), None
        )
        yield Finding(
            "memory", f"{grew}, steadily: something keeps a part of each sample.", location
        )
    elif growth.copied:
        name = re.escape(held.name)
        message = (
            f"{grew}, as it read {held.path}, a {held.kind} of {count(held.length, 'object')}. "
            "Reading an object writes to its reference count, so each worker copies its pages."
        )
        yield Finding("memory", message, history.search(rf"\b{name}\[", rf"\b{name}\b"))
    elif memo := memoised(history, held):
        message = (
            f"{grew}, while the cache of {memo.function} grew to {count(held.length, 'item')}."
        )
        yield Finding("memory", message, memo)
    else:
        message = f"{grew}, while {held.path} grew to {count(held.length, 'item')}."
        yield Finding("memory", message, _addition_to(history, held))


def _addition_to(history: LoaderHistory, container: ContainerSize) -> Location | None:
    name = re.escape(container.name)
    adds = rf"\b{name}(\.(append|add|extend|setdefault|update|insert)|\[.*\] *=[^=]| *\+=)"
    return history.search(adds, rf"\b{name}\b")


def _lost_cache(evidence: LoaderEvidence) -> Iterator[Finding]:
    if (cache := evidence.lost_cache) is not None:
        history = evidence.history
        memo = memoised(history, cache.container)
        name = f"the cache of {memo.function}" if memo else cache.container.path
        message = (
            f"Each worker fills its own copy of {name} (one had {count(cache.items, 'item')}), "
            "which is lost when the worker exits. So every epoch starts with an empty cache."
        )
        yield Finding("cache", message, memo or _addition_to(history, cache.container))


def memoised(history: LoaderHistory, container: ContainerSize) -> Location | None:
    """The decorator, if the container is the cache that functools keeps for a function."""
    if not (owner := re.search(r"(\w+)\.cache$", container.path)):
        return None
    for function in history.loader.functions:
        for line in range(function.first, function.last) if function.name == owner[1] else ():
            source = history.recording.source(function.file, line)
            if re.match(r"@(functools\.)?(lru_)?cache\b", source):
                return Location(function.file, line, function.name, source)
    return None


def _notes(evidence: LoaderEvidence, notes: list[Note]) -> Iterator[Finding]:
    history = evidence.history
    quoted = [failures.fault_behind(history, n) for n in history.notes if n.kind not in FAULTS]
    seen = set()
    for note in notes:
        if (
            note in quoted
            or note.kind == "interrupted"
            or (note.kind == "stall" and evidence.hangs)
        ):
            continue
        location, callers = history.locate(note.frames)
        location = location or _mentioned(history, note)
        gist = note.kind, location, re.sub(r"\d+", "", note.message)
        if gist not in seen:
            seen.add(gist)
            kind = _KINDS.get(note.kind, "hazard")
            yield Finding(kind, _without_stack(note.message), location, callers)


def _mentioned(history: LoaderHistory, note: Note) -> Location | None:
    """The loader names an attribute, such as dataset.capture, where the doctor can name a line."""
    names = re.findall(r"\b(?:dataset|collate_fn)(?:\.\w+|\[[^\]]*\])*\.(\w+)", note.message)
    if location := history.search(*(rf"\.{re.escape(name)}\b" for name in names)):
        return location
    if note.kind == "short":
        return history.search(r"//", r"def __iter__", reading_only=True) or history.site
    if note.kind in ("repeats", "generator", "cursor", "history"):
        return history.search(r"def __(iter|getitem)__", reading_only=True) or history.site
    return history.site


def native_pools(history: LoaderHistory) -> Iterator[Finding]:
    """The loader stops them before every fork. It is news only if workers use that pool."""
    uses = {
        "OpenCV": (r"setNumThreads\(", r"\bcv2\.(resize|warp|\w*[bB]lur|filter|cvtColor|remap)"),
        "OpenMP": (r"set_num_threads\((?!\s*1\s*\))",),
    }
    for pool in history.loader.pools if history.workers else ():
        if location := history.search(*uses[pool]):
            message = (
                f"{pool}'s threads were running in the training process, and a fork does not copy "
                "them: under torch's loader this line can wait for them for ever. stoker stopped "
                "them before it forked."
            )
            yield Finding("repair", message, location)
