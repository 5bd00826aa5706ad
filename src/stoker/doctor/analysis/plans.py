"""Which arguments are worth trying on a loader, and how a trial of them is to run."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from stoker.doctor.analysis.blame import Effort
from stoker.doctor.analysis.subject import Subject
from stoker.doctor.analysis.verdicts import Case

Changes = dict[str, Any]

_MOST_THREADS = 32
_MOST_WAITING_WORKERS = 8  # for each core
_ENDLESS = 1000  # batches or epochs, where the real number is not known
_LONGEST_TRIAL = 15.0
_WORTH_PERSISTING = 0.15  # of the wait
HANDOVER = 3e-4  # seconds that even the smallest batch from a worker costs the loop


class Plan(NamedTuple):
    loader: str
    candidates: list[Changes]
    batches: int  # in one of the script's epochs
    cut: int  # if not 0, a trial's epochs end after that many batches
    seconds: float  # for which to time it
    limit: float  # seconds after which it is given up
    step: float
    step_cpu: float
    repeats: bool  # there are several epochs


def epoch_length(subject: Subject) -> int:
    """As the script uses it, which may break off early."""
    epochs = subject.epochs
    is_cut = subject.recording.ending.how != "exited" and epochs[-1][-1].kind != "end"
    whole = epochs[:-1] if is_cut else epochs
    longest = max((sum(call.kind == "batch" for call in epoch) for epoch in whole), default=0)
    is_preview = is_cut and sum(call.kind == "batch" for call in epochs[-1]) > longest
    return longest if longest and not is_preview else subject.loader.length or _ENDLESS


def epoch_count(subject: Subject) -> int:
    return len(subject.epochs) if subject.recording.ending.how == "exited" else _ENDLESS


def mean_step(subject: Subject) -> tuple[float, float]:
    """Seconds that a training step takes, and its CPU seconds."""
    count = len(subject.steps) or 1
    seconds, cpu = subject.stepped / count, sum(step.cpu for step in subject.steps) / count
    return seconds, min(cpu, seconds * subject.loader.cores)


def batch_effort(case: Case) -> tuple[float, float]:
    """Seconds that a batch takes with a core to itself, and its CPU seconds."""
    ticks, made = case.blame.ticks, case.subject.batches_made
    effort = Effort.of(ticks["load"] + ticks["stragglers"] + ticks["transfer"])
    return (effort.cpu + effort.blocked) / made, effort.cpu / made


def has_tiny_batches(case: Case) -> bool:
    """They are loaded in about the time that it takes to hand one over."""
    subject, ticks = case.subject, case.blame.ticks
    collating = [tick for tick in ticks["transfer"] if tick.stage == "collate"]
    effort = Effort.of(ticks["load"] + ticks["stragglers"] + collating)
    sampled = subject.loader.arguments["executor"] == "local"
    is_quick = (effort.cpu + effort.blocked) / subject.batches_made < 2 * HANDOVER
    return sampled and is_quick and case.slowness in ("cpu", "transfer")


def candidates(case: Case) -> list[Changes]:
    """The plainest first."""
    subject, loader = case.subject, case.subject.loader
    given, cores, workers = loader.arguments, loader.cores, subject.workers
    if workers < given["num_workers"] and loader.stateful:
        return []  # the loader has refused those that were asked for
    if case.is_outside_the_dataset:
        return []
    if has_tiny_batches(case):
        return [{"num_workers": 0}] if workers and not loader.needs_workers else []
    # Workers that would keep up with the step, with some to spare.
    enough = math.ceil(1.5 * batch_effort(case)[0] / max(mean_step(subject)[0], 1e-4))
    to_compute = max(1, min(cores, max(enough, 2)))
    to_wait = min(max(enough, 2 * workers, 2), max(_MOST_WAITING_WORKERS * cores, 2 * workers))
    found: list[Changes] = []
    if case.slowness in ("cpu", "transfer") and (workers < to_compute or workers > cores):
        found = [{"num_workers": to_compute}]
    elif case.slowness == "io":
        threads = min(given["batch_size"] or 1, _MOST_THREADS)
        found = [{"num_workers": to_wait}]
        if not (loader.is_stream or loader.shares_handles) and threads > thread_count(
            given, threads
        ):
            found.insert(0, {"num_workers": max(workers, min(cores, 2)), "threads": threads})
    elif case.slowness == "stragglers":
        slow = Effort.of(case.blame.ticks["stragglers"])
        spread = {"prefetch_factor": 8} if loader.is_stream else {"schedule": "sample"}
        found = [{"num_workers": max(workers, to_compute), **spread}]
        if slow.blocked > slow.cpu:
            found.append({"num_workers": max(2 * workers, 4 * min(cores, 4)), **spread})
    if loader.stateful or (loader.is_stream and not loader.splits_itself):
        # One worker overlaps the step. More would each start from the same state.
        found = [{"num_workers": 1}] if found and loader.is_stream and not workers else []
    if workers and epoch_count(subject) > 1 and not given["persistent_workers"]:
        starts = case.wait_by_cause["startup"] >= _WORTH_PERSISTING
        if case.slowness == "startup" or (starts and len(subject.epochs) > 1):
            found = [{**changes, "persistent_workers": True} for changes in found or [{}]]
    fixed = ("num_workers",) if given["auto_workers"] and case.slowness != "io" else ()
    found = [{k: v for k, v in each.items() if given[k] != v and k not in fixed} for each in found]
    return [changes for changes in found if changes]


def thread_count(arguments: dict[str, Any], automatic: int) -> int:
    threads = arguments.get("threads", 1)
    return automatic if threads == "auto" else int(threads)


def why_unsafe(subject: Subject) -> str:
    """Why no trial may load samples that the script did not ask for."""
    loader = subject.loader
    if loader.is_stream:
        return "reading an iterable dataset again might consume its source"
    if loader.arguments["executor"] != "local":
        return "its workers are not on this machine"
    return loader.stateful or loader.side_effect


def plan(case: Case, seconds: float) -> Plan | None:
    subject = case.subject
    if case.verdict != case.slowness or why_unsafe(subject) or not subject.batches:
        return None
    if not (changes := candidates(case)):
        return None
    batches, workers = epoch_length(subject), max(1, subject.workers)
    startup = case.blame.waits["startup"]
    period, start = (subject.seconds - startup) / subject.batches, startup / len(subject.epochs)
    seconds *= 2 if case.verdict == "stragglers" else 1  # enough of them must turn up
    count, needed = 0, max(seconds, 3 * workers * period)
    if case.verdict == "startup":
        count = min(batches, max(3 * workers, math.ceil(seconds / 2 / period)))
        needed = count * period
    if needed + start > _LONGEST_TRIAL:
        return None
    limit = 6 + 3 * (needed + 2 * start)
    name, repeats = subject.loader.loader, epoch_count(subject) > 1
    return Plan(name, changes, batches, count, seconds, limit, *mean_step(subject), repeats)


def whole_epoch(plan: Plan, arrivals: list[float], seconds: float, workers: int) -> float:
    """What an epoch would take, of which a trial has loaded the first batches in `seconds`."""
    count = len(arrivals)
    if count >= plan.batches:
        return seconds
    if count <= workers:
        return seconds * plan.batches / max(count, 1)
    # Workers deliver in rounds, and the first round holds their start.
    period = max(plan.step, (arrivals[-1] - arrivals[workers - 1]) / (count - workers))
    return seconds + (plan.batches - count) * period
