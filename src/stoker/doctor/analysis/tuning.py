"""Which arguments are worth trying on a loader, how a trial runs, and what each change gains."""

from __future__ import annotations

import math
import statistics
from typing import Any, NamedTuple

from stoker.doctor.analysis.attribution import ThreadTime, wall
from stoker.doctor.analysis.history import LoaderHistory
from stoker.doctor.analysis.verdicts import LoaderEvidence
from stoker.doctor.records import Trial

Changes = dict[str, Any]

_MAX_THREADS = 32
_MAX_WAITING_WORKERS = 8  # for each core
_ENDLESS = 1000  # batches or epochs, where the real number is not known
_MAX_TRIAL_SECONDS = 15.0
_MIN_STARTUP_SHARE = 0.15  # of the wait
HANDOVER = 3e-4  # seconds that even the smallest batch from a worker costs the loop
_MIN_CORES_TAKEN = 0.3  # of the cores
_LIKE_THE_SCRIPT = 0.55, 1.8  # a trial's epoch over the script's, with the same arguments


class TrialPlan(NamedTuple):
    """The trials to run for one loader."""

    loader: str
    candidates: list[Changes]
    batches: int  # in one of the script's epochs
    cut: int  # if not 0, a trial's epochs end after that many batches
    seconds: float  # for which to time it
    limit: float  # seconds after which it is given up
    step: float
    step_cpu: float
    repeats: bool  # there are several epochs


def epoch_length(history: LoaderHistory) -> int:
    """As the script uses it, which may break off early."""
    epochs = history.epochs
    is_cut = history.recording.ending.how != "exited" and epochs[-1][-1].kind != "end"
    whole = epochs[:-1] if is_cut else epochs
    longest = max((sum(call.kind == "batch" for call in epoch) for epoch in whole), default=0)
    is_preview = is_cut and sum(call.kind == "batch" for call in epochs[-1]) > longest
    return longest if longest and not is_preview else history.loader.length or _ENDLESS


def epoch_count(history: LoaderHistory) -> int:
    return len(history.epochs) if history.recording.ending.how == "exited" else _ENDLESS


def mean_step(history: LoaderHistory) -> tuple[float, float]:
    """Seconds that a training step takes, and its CPU seconds."""
    count = len(history.steps) or 1
    seconds = history.stepped / count
    cpu = sum(step.cpu for step in history.steps) / count
    return seconds, min(cpu, seconds * history.loader.cores)


def batch_time(evidence: LoaderEvidence) -> tuple[float, float]:
    """Seconds that a batch takes with a core to itself, and its CPU seconds."""
    ticks = evidence.attribution.ticks
    made = evidence.history.batches_made
    time_used = ThreadTime.of(ticks["load"] + ticks["stragglers"] + ticks["transfer"])
    return (time_used.cpu + time_used.blocked) / made, time_used.cpu / made


def has_tiny_batches(evidence: LoaderEvidence) -> bool:
    """They are loaded in about the time that it takes to hand one over."""
    history = evidence.history
    ticks = evidence.attribution.ticks
    collating = [tick for tick in ticks["transfer"] if tick.stage == "collate"]
    time_used = ThreadTime.of(ticks["load"] + ticks["stragglers"] + collating)
    sampled = history.loader.arguments["executor"] == "local"
    is_quick = (time_used.cpu + time_used.blocked) / history.batches_made < 2 * HANDOVER
    return sampled and is_quick and evidence.slowness in ("cpu", "transfer")


def candidates(evidence: LoaderEvidence) -> list[Changes]:
    """The plainest first."""
    history = evidence.history
    loader = evidence.history.loader
    given = loader.arguments
    cores = loader.cores
    workers = history.workers
    if workers < given["num_workers"] and loader.stateful:
        return []  # the loader has refused those that were asked for
    if evidence.is_outside_the_dataset:
        return []
    if has_tiny_batches(evidence):
        return [{"num_workers": 0}] if workers and not loader.needs_workers else []
    # Workers that would keep up with the step, with some to spare.
    enough = math.ceil(1.5 * batch_time(evidence)[0] / max(mean_step(history)[0], 1e-4))
    to_compute = max(1, min(cores, max(enough, 2)))
    to_wait = min(max(enough, 2 * workers, 2), max(_MAX_WAITING_WORKERS * cores, 2 * workers))
    found: list[Changes] = []
    if evidence.slowness in ("cpu", "transfer") and (workers < to_compute or workers > cores):
        found = [{"num_workers": to_compute}]
    elif evidence.slowness == "io":
        threads = min(given["batch_size"] or 1, _MAX_THREADS)
        found = [{"num_workers": to_wait}]
        if not (loader.is_iterable or loader.shares_handles) and threads > thread_count(
            given, threads
        ):
            found.insert(0, {"num_workers": max(workers, min(cores, 2)), "threads": threads})
    elif evidence.slowness == "stragglers":
        slow = ThreadTime.of(evidence.attribution.ticks["stragglers"])
        spread = {"prefetch_factor": 8} if loader.is_iterable else {"schedule": "sample"}
        found = [{"num_workers": max(workers, to_compute), **spread}]
        if slow.blocked > slow.cpu:
            found.append({"num_workers": max(2 * workers, 4 * min(cores, 4)), **spread})
    if loader.stateful or (loader.is_iterable and not loader.splits_itself):
        # One worker overlaps the step. More would each start from the same state.
        found = [{"num_workers": 1}] if found and loader.is_iterable and not workers else []
    if workers and epoch_count(history) > 1 and not given["persistent_workers"]:
        starts = evidence.wait_by_cause["startup"] >= _MIN_STARTUP_SHARE
        if evidence.slowness == "startup" or (starts and len(history.epochs) > 1):
            found = [{**changes, "persistent_workers": True} for changes in found or [{}]]
        elif evidence.lost_cache:  # so that this advice does not undo the cache's
            found = [{**changes, "persistent_workers": True} for changes in found]
    fixed = ("num_workers",) if given["auto_workers"] and evidence.slowness != "io" else ()
    found = [{k: v for k, v in each.items() if given[k] != v and k not in fixed} for each in found]
    return [changes for changes in found if changes]


def thread_count(arguments: dict[str, Any], automatic: int) -> int:
    threads = arguments.get("threads", 1)
    return automatic if threads == "auto" else int(threads)


def why_unsafe(history: LoaderHistory) -> str:
    """Why no trial may load samples that the script did not ask for."""
    loader = history.loader
    if loader.is_iterable:
        return "reading an iterable dataset again might consume its source"
    if loader.arguments["executor"] != "local":
        return "its workers are not on this machine"
    return loader.stateful or loader.side_effect


def plan(evidence: LoaderEvidence, seconds: float) -> TrialPlan | None:
    history = evidence.history
    lacks_memory = evidence.growth or evidence.out_of_memory
    if not evidence.is_slow or lacks_memory or why_unsafe(history) or not history.batches:
        return None
    if not (changes := candidates(evidence)):
        return None
    batches = epoch_length(history)
    workers = max(1, history.workers)
    startup = evidence.attribution.waits["startup"]
    period = (history.seconds - startup) / history.batches
    start = startup / len(history.epochs)
    seconds *= 2 if evidence.slowness == "stragglers" else 1  # enough of them must turn up
    count = 0
    needed = max(seconds, 3 * workers * period)
    if evidence.slowness == "startup":
        count = min(batches, max(3 * workers, math.ceil(seconds / 2 / period)))
        needed = count * period
    if needed + start > _MAX_TRIAL_SECONDS:
        return None
    limit = 6 + 3 * (needed + 2 * start)
    name = history.loader.loader
    repeats = epoch_count(history) > 1
    return TrialPlan(name, changes, batches, count, seconds, limit, *mean_step(history), repeats)


def whole_epoch(plan: TrialPlan, arrivals: list[float], seconds: float, workers: int) -> float:
    """What an epoch would take, of which a trial has loaded the first batches in `seconds`."""
    count = len(arrivals)
    if count >= plan.batches:
        return seconds
    if count <= workers:
        return seconds * plan.batches / max(count, 1)
    # Workers deliver in rounds, and the first round holds their start.
    period = max(plan.step, (arrivals[-1] - arrivals[workers - 1]) / (count - workers))
    return seconds + (plan.batches - count) * period


def _per_epoch(trial: Trial, epochs: int) -> float:
    first, *later = trial.epochs
    return (first + (epochs - 1) * statistics.mean(later or [first])) / epochs


def measured_gains(evidence: LoaderEvidence) -> tuple[list[tuple[Changes, float]], str]:
    """Each change that was tried with its gain, or else why there is no measurement."""
    history = evidence.history
    baseline = next((trial for trial in history.trials if not trial.changes), None)
    tried = [trial for trial in history.trials if trial.changes and trial.epochs]
    if failed := next((trial for trial in history.trials if trial.failure and not tried), None):
        if history.recording.ending.how == "exited" and "FileNotFoundError" in failed.failure:
            return [], "the dataset's files had gone by the time that the script ended"
        return [], f"the trial was given up, as {failed.failure}"
    if baseline is None or not baseline.epochs or not tried:
        return [], why_unsafe(history)
    before = _per_epoch(baseline, epoch_count(history))
    seen = history.seconds / max(history.batches, 1) * epoch_length(history)
    if not _LIKE_THE_SCRIPT[0] <= before / seen <= _LIKE_THE_SCRIPT[1]:
        return [], "a trial did not run at the script's pace, perhaps because of a cache"
    # A short trial meets few slow samples, so the script's own run has a say in the baseline.
    if evidence.slowness == "stragglers":
        before = (before + 2 * seen) / 3
    return [(t.changes, before / _per_epoch(t, epoch_count(history))) for t in tried], ""


def cores_taken(history: LoaderHistory) -> float:
    """By other programs, while the trials ran. 0 unless that is enough to matter."""
    idle = [trial.idle_cores for trial in history.trials if trial.idle_cores is not None]
    taken = history.loader.cores - statistics.median(idle) if idle else 0.0
    return taken if taken >= _MIN_CORES_TAKEN * history.loader.cores else 0.0


def estimated_gain(evidence: LoaderEvidence, changes: Changes) -> float:
    """The loop can go no faster than its step, its workers, or its cores."""
    history = evidence.history
    after = {**history.loader.arguments, "num_workers": history.workers, **changes}
    (step, step_cpu) = mean_step(history)
    (alone, cpu) = batch_time(evidence)
    startup = evidence.attribution.waits["startup"]
    batches = max(history.batches, 1)
    steady = (history.seconds - startup) / batches
    if changes.get("num_workers") == 0:
        loading = wall(evidence.attribution.ticks["load"]) / history.batches_made
        return steady / (step + loading + HANDOVER / 2)
    if changes.keys() - {"persistent_workers"}:
        processes = max(1, after["num_workers"])
        alone /= thread_count(after, 1) / thread_count(history.loader.arguments, 1)
        bounds = (
            step + HANDOVER,
            alone / processes,
            cpu / processes,
            (cpu + step_cpu) / history.loader.cores,
        )
        one_process = steady * history.workers or steady - step
        in_proportion = one_process / processes / thread_count(changes, 1)
        steady = min(steady, max(*bounds, in_proportion))
    start = startup / len(history.epochs)
    length = epoch_length(history)
    before = start + length * (history.seconds - startup) / batches
    if changes.get("persistent_workers"):
        start /= epoch_count(history)
    return before / max(start + length * steady, 1e-9)


def gain_without(evidence: LoaderEvidence, share: float) -> float:
    """The gain from doing away with that share of the work of loading."""
    history = evidence.history
    in_place = history.stepped + history.waited * (1 - share)
    after = max(history.stepped, history.seconds * (1 - share)) if history.workers else in_place
    return history.seconds / max(after, history.seconds / 100, 1e-9)
