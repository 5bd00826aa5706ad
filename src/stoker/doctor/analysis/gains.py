"""How much faster a change makes the loop: as a trial has measured it, or by a model."""

from __future__ import annotations

import statistics

from stoker.doctor.analysis.blame import wall
from stoker.doctor.analysis.plans import (
    HANDOVER,
    Changes,
    batch_effort,
    epoch_count,
    epoch_length,
    mean_step,
    thread_count,
    why_unsafe,
)
from stoker.doctor.analysis.subject import Subject
from stoker.doctor.analysis.verdicts import Case
from stoker.doctor.records import Trial

_CROWDED = 0.3  # of the cores
_LIKE_THE_SCRIPT = 0.55, 1.8  # a trial's epoch over the script's, with the same arguments


def _per_epoch(trial: Trial, epochs: int) -> float:
    first, *later = trial.epochs
    return (first + (epochs - 1) * statistics.mean(later or [first])) / epochs


def measured(case: Case) -> tuple[list[tuple[Changes, float]], str]:
    """Each change that was tried with its gain, or else why there is no measurement."""
    subject, verdict = case.subject, case.verdict
    baseline = next((trial for trial in subject.trials if not trial.changes), None)
    tried = [trial for trial in subject.trials if trial.changes and trial.epochs]
    if failed := next((trial for trial in subject.trials if trial.failure and not tried), None):
        if subject.recording.ending.how == "exited" and "FileNotFoundError" in failed.failure:
            return [], "the dataset's files had gone by the time that the script ended"
        return [], f"the trial was given up, as {failed.failure}"
    if baseline is None or not baseline.epochs or not tried:
        return [], why_unsafe(subject)
    before = _per_epoch(baseline, epoch_count(subject))
    seen = subject.seconds / max(subject.batches, 1) * epoch_length(subject)
    if not _LIKE_THE_SCRIPT[0] <= before / seen <= _LIKE_THE_SCRIPT[1]:
        return [], "a trial did not run at the script's pace, perhaps because of a cache"
    # A short trial meets few slow samples, so the script's own run has a say in the baseline.
    if verdict == "stragglers":
        before = (before + 2 * seen) / 3
    return [(t.changes, before / _per_epoch(t, epoch_count(subject))) for t in tried], ""


def cores_taken(subject: Subject) -> float:
    """By other programs, while the trials ran. 0 unless that is enough to matter."""
    idle = [trial.idle_cores for trial in subject.trials if trial.idle_cores is not None]
    taken = subject.loader.cores - statistics.median(idle) if idle else 0.0
    return taken if taken >= _CROWDED * subject.loader.cores else 0.0


def estimated(case: Case, changes: Changes) -> float:
    """The loop can go no faster than its step, its workers, or its cores."""
    subject = case.subject
    after = {**subject.loader.arguments, "num_workers": subject.workers, **changes}
    (step, step_cpu), (alone, cpu) = mean_step(subject), batch_effort(case)
    startup, batches = case.blame.waits["startup"], max(subject.batches, 1)
    steady = (subject.seconds - startup) / batches
    if changes.get("num_workers") == 0:
        loading = wall(case.blame.ticks["load"]) / subject.batches_made
        return steady / (step + loading + HANDOVER / 2)
    if changes.keys() - {"persistent_workers"}:
        lanes = max(1, after["num_workers"])
        alone /= thread_count(after, 1) / thread_count(subject.loader.arguments, 1)
        bounds = (
            step + HANDOVER,
            alone / lanes,
            cpu / lanes,
            (cpu + step_cpu) / subject.loader.cores,
        )
        one_lane = steady * subject.workers or steady - step
        in_proportion = one_lane / lanes / thread_count(changes, 1)
        steady = min(steady, max(*bounds, in_proportion))
    start, length = startup / len(subject.epochs), epoch_length(subject)
    before = start + length * (subject.seconds - startup) / batches
    if changes.get("persistent_workers"):
        start /= epoch_count(subject)
    return before / max(start + length * steady, 1e-9)


def without(case: Case, share: float) -> float:
    """The gain from doing away with that share of the work of loading."""
    subject = case.subject
    in_place = subject.stepped + subject.waited * (1 - share)
    after = max(subject.stepped, subject.seconds * (1 - share)) if subject.workers else in_place
    return subject.seconds / max(after, subject.seconds / 100, 1e-9)
