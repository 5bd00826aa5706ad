"""The change to make, as code, with its gain."""

from __future__ import annotations

import math
import re
import textwrap
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

from stoker.doctor.analysis import (
    caching,
    failures,
    findings,
    hotspots,
    remedies,
    rewrite,
    tuning,
)
from stoker.doctor.analysis.attribution import wall
from stoker.doctor.analysis.history import LoaderHistory
from stoker.doctor.analysis.tuning import Changes
from stoker.doctor.analysis.verdicts import LoaderEvidence
from stoker.doctor.records import Note
from stoker.doctor.report import Finding, size

_MIN_GAIN = 1.12
# A plainer change is preferred if it has this share of the best gain.
_AS_GOOD = 0.9
_AS_GOOD_BY_ESTIMATE = 0.45
_CAVEATS = {
    "threads": "The dataset must be thread-safe.",
    "schedule": "Each sample gets its own seed, so random numbers differ from torch's.",
    "persistent_workers": "Workers then keep their copy of the dataset between epochs.",
}
_PER_WORKER = "Build the dataset in each worker, where its threads and handles then live."
_SPLIT = """\
import itertools

import torch


class SplitByWorker(torch.utils.data.IterableDataset):
    def __init__(self, dataset):
        self.dataset = dataset

    def __iter__(self):
        info = torch.utils.data.get_worker_info()
        first, step = (info.id, info.num_workers) if info else (0, 1)
        return itertools.islice(self.dataset, first, None, step)"""
_WHOLE_SPLIT = """\
info = torch.utils.data.get_worker_info()
own, workers = (info.id, info.num_workers) if info else (0, 1)
positions = range(len(self) * own // workers, len(self) * (own + 1) // workers)"""


def advise(evidence: LoaderEvidence) -> Iterator[Finding]:
    yield from _for_a_crash(evidence)
    yield from _for_wrong_data(evidence)
    if evidence.is_stuck:
        yield from _for_a_hang(evidence)
        return
    yield from _for_repairs(evidence.history)
    yield from _for_memory(evidence)
    # More workers would add to a lack of memory.
    if not evidence.is_slow or evidence.out_of_memory or not evidence.history.batches:
        return
    yield from _for_a_lost_cache(evidence)
    yield from _for_crowding(evidence)
    for advice in caching.for_decoding(evidence):
        if advice.gain is None or advice.gain >= _MIN_GAIN:
            yield advice
    better = _better_arguments(evidence)
    found = [better] if better else []
    if better is None or (evidence.slowness == "transfer" and not better.measured):
        found += remedies.less_work(evidence)
    # Advice with no gain of its own is dropped only if the advice beside it gains too little.
    stated = [advice.gain for advice in found if advice.gain is not None]
    if max(stated, default=math.inf) >= _MIN_GAIN:
        yield from (advice for advice in found if (advice.gain or math.inf) >= _MIN_GAIN)


def _for_a_crash(evidence: LoaderEvidence) -> Iterator[Finding]:
    if (crash := evidence.crash) is None:
        return
    history = evidence.history
    arguments = history.loader.arguments
    location = history.locate(crash.frames)[0] or history.site
    if not failures.some_samples_load(history):
        message = (
            "Fix this failure first. No sample of the epoch was seen to load, so look for a cause "
            "that all share, such as a path, a missing package or a mistake in the code."
        )
        yield Finding("advice", message, location)
        return
    yield Finding("advice", "Fix this failure first.", location)
    if crash.in_sample and arguments["on_error"] == "raise" and not history.loader.is_iterable:
        changes: Changes = {"on_error": "skip"}
        if crash.note is None:  # only a worker's death can be survived
            changes["num_workers"] = 1
        message = "Other samples load. If only a few are bad, the loader can skip them."
        yield Finding(
            "advice", message, history.site, code=rewrite.with_arguments(history, changes)
        )


def _for_a_lost_cache(evidence: LoaderEvidence) -> Iterator[Finding]:
    if evidence.lost_cache is None or evidence.growth is not None:
        return
    history = evidence.history
    message = (
        "Make the loader once, before the loop over epochs. "
        * (history.instances > 1)
        + "Pass persistent_workers=True, so that the cache outlives the epoch. With shuffling, "
        "each worker comes to hold all of it: for one copy, put @stoker.cached on the function "
        "that fills it, and pass cache=. The gain is for a cache that is full after the first "
        "epoch."
    )
    code = rewrite.with_arguments(history, {"persistent_workers": True})
    share = 1 - wall(evidence.attribution.ticks["transfer"]) / (wall(history.ticks) or 1)
    gain = tuning.gain_without(evidence, share * (1 - 1 / tuning.epoch_count(history)))
    yield Finding("advice", message, history.site, code=code, gain=gain)


def _for_repairs(history: LoaderHistory) -> Iterator[Finding]:
    """What the doctor has profiled is stoker's loader, which the script alone would not get."""
    repaired = any(note.kind == "repair" for note in history.notes)
    lines = history.recording.sources.get(history.site.file, []) if history.site else []
    has_it = any(
        re.search(r"from stoker import .*DataLoader|stoker\.(DataL|install)", s) for s in lines
    )
    if (repaired or any(findings.native_pools(history))) and not has_it:
        message = (
            "Use stoker's loader, or start the script with `stoker run`. It made the repairs "
            "above, without which the script can hang or get wrong data."
        )
        yield Finding("advice", message, history.site, code=rewrite.with_arguments(history, {}))


def _for_crowding(evidence: LoaderEvidence) -> Iterator[Finding]:
    history = evidence.history
    for crowding in hotspots.oversubscription(evidence):
        if (location := crowding.location) is None or (
            location == history.site and history.workers
        ):
            continue  # too many workers, which other arguments put right
        if "ThreadPool" in location.source and history.workers:
            message = "Shrink the pool: the workers already fill the cores."
            threads = max(1, history.loader.cores // history.workers)
            code = re.sub(r"(ThreadPool\w*)\(.*\)", rf"\1({threads})", location.source)
        else:
            message = "Give each loading thread one native thread, so that they do not compete."
            code = (
                "cv2.setNumThreads(1)" if "cv2" in location.source else "torch.set_num_threads(1)"
            )
        yield Finding("advice", message, location, code=code)


def _better_arguments(evidence: LoaderEvidence) -> Finding | None:
    history = evidence.history
    rated, reason = tuning.measured_gains(evidence)
    measured = bool(rated)
    rated = rated or [
        (each, tuning.estimated_gain(evidence, each)) for each in tuning.candidates(evidence)
    ]
    best = max((gain for _, gain in rated), default=0.0)
    taken = tuning.cores_taken(history)
    if measured and best < _MIN_GAIN and taken:
        rated = [(each, tuning.estimated_gain(evidence, each)) for each, _ in rated]
        measured = False
        best = max(gain for _, gain in rated)
        reason = "other programs were using the cores"
    if best < _MIN_GAIN:
        return None
    enough = max(best * (_AS_GOOD if measured else _AS_GOOD_BY_ESTIMATE), _MIN_GAIN)
    changes, gain = next(each for each in rated if each[1] >= enough)
    parts = [f"Pass {rewrite.listed(changes)}."]
    if history.instances > 1 and "persistent_workers" in changes:
        parts.insert(0, "Make the loader once, before the loop over epochs.")
    parts += [caveat for name, caveat in _CAVEATS.items() if name in changes]
    if reason:
        parts.append(f"The gain was not measured: {reason}.")
    elif measured and taken:
        parts.append(f"Other programs were using {taken:.1f} of the cores during the trial.")
    code = rewrite.with_arguments(history, changes)
    return Finding("advice", " ".join(parts), history.site, code=code, gain=gain, measured=measured)


def _for_a_hang(evidence: LoaderEvidence) -> Iterator[Finding]:
    history = evidence.history
    loader = evidence.history.loader
    proven = evidence.proven_hangs
    if evidence.hangs:  # the loader's own reports come with their cause
        from stoker.fetch import reports  # which imports torch

        frames = evidence.hangs[0].frames
        stack: Any = [
            SimpleNamespace(file=f.file, source=history.recording.source(f.file, f.line))
            for f in frames
        ]
        message = f"{reports.likely_cause(stack)} If it is only slow, raise --seconds."
        in_dataset = "PerWorker" in message and evidence.hangs[0].in_sample and loader.functions
        code = rewrite.per_worker(history) if in_dataset else ""
        yield Finding("advice", message, history.locate(frames)[0], code=code)
    # Whether the loader gave up forked workers, and so got past the hang.
    cured = any(
        n.kind in ("spawned", "fewer") and n.at >= p.at for n in history.notes for p in proven
    )
    can_skip = not loader.is_iterable and failures.some_samples_load(history)
    if cured and not evidence.hangs and not any(note.kind == "raised" for note in proven):
        yield Finding("advice", _PER_WORKER, history.site, code=rewrite.per_worker(history))
    elif cured and evidence.hangs and evidence.hangs[0].worker is None:
        pass  # a timeout does not apply in the training process
    elif can_skip and all(hang.in_sample for hang in evidence.hangs):
        longest = max((sample.seconds for sample in hotspots.slowest(history)), default=0.0)
        changes: Changes = {"timeout": max(10, math.ceil(10 * longest)), "on_error": "skip"}
        changes |= {} if loader.arguments["num_workers"] else {"num_workers": 1}
        message = "Until that is fixed, the loader can skip a sample that hangs."
        yield Finding(
            "advice", message, history.site, code=rewrite.with_arguments(history, changes)
        )
    elif not proven and evidence.hangs[0].worker is not None:
        message = "Until that is fixed, the loader can raise an error rather than wait for ever."
        code = rewrite.with_arguments(history, {"timeout": 60})
        yield Finding("advice", message, history.site, code=code)


def _for_wrong_data(evidence: LoaderEvidence) -> Iterator[Finding]:
    history = evidence.history
    loader = history.loader
    said = {note.kind for note in history.notes}
    fixes = [note.message.partition("\nFix: ")[2] for note in history.notes if note.kind == "fewer"]
    if own_fix := next((fix for fix in fixes if fix and "PerWorker" not in fix), None):
        message, _, code = own_fix.partition("\n\n")  # it was made for this very dataset
        yield Finding("advice", message, history.site, code=textwrap.dedent(code))
    elif (fixes and not evidence.is_stuck) or "shared-file" in said:
        message = f"{_PER_WORKER} If it reads records in turn, each copy then needs its own shard."
        share = f"\n\n# in {loader.dataset}.__init__:\n{remedies.SHARD_BY_WORKER}"
        yield Finding("advice", message, history.site, code=rewrite.per_worker(history) + share)
    if "repeats" in said and loader.is_iterable:
        message = (
            "Wrap the dataset, so that each worker keeps its own records. Splitting the source "
            "itself in __iter__ also saves reading it in every worker."
        )
        code = rewrite.around_dataset(history, "SplitByWorker(source)", _SPLIT)
        yield Finding("advice", message, history.site, code=code)
    if (
        "short" in said
        and history.workers > 1
        and (split := history.search("//", reading_only=True))
    ):
        message = "If this splits the records between workers, round so that none is left over."
        yield Finding("advice", message, split, code=_WHOLE_SPLIT)
    if "generator" in said:
        message = "Use the sample's own RNG, which differs between workers and epochs."
        yield Finding("advice", message, code="import stoker\n\nrng = stoker.rng()  # in each read")
    if "repeats" in said and not loader.is_iterable:
        message = "Read the record that the index names, and not the next one."
        yield Finding("advice", message, history.search("def __getitem__", reading_only=True))
    if said & {"cursor", "history"}:
        changes = {"num_workers": max(1, loader.arguments["num_workers"]), "schedule": "batch"}
        message = "Give each batch to a fixed worker, as torch does."
        yield Finding(
            "advice", message, history.site, code=rewrite.with_arguments(history, changes)
        )
    if "stale" in said:
        message = "Restart the workers after the change, so that they get the new value."
        yield Finding("advice", message, code="loader.close()")
    if "set_epoch" in said:
        code = "loader.sampler.set_epoch(epoch)"
        yield Finding("advice", "Shuffle anew before each epoch.", history.site, code=code)


def _for_running_out(history: LoaderHistory, note: Note) -> Iterator[Finding]:
    if location := history.locate(note.frames)[0]:
        yield Finding("advice", "Check how much this line allocates for that sample.", location)
    if history.workers > 1:
        changes = {"num_workers": history.workers // 2, "prefetch_factor": 1}
        message = "If no one sample is to blame, keep fewer of them in memory at once."
        code = rewrite.with_arguments(history, changes)
        yield Finding("advice", message, history.site, code=code)


def _for_memory(evidence: LoaderEvidence) -> Iterator[Finding]:
    history = evidence.history
    growth = evidence.growth
    if growth is None:
        for note in evidence.out_of_memory[:1]:
            yield from _for_running_out(history, note)
        return
    held = growth.container
    if held is None:
        message = "Look for a cache or a list that each read adds to, here or in a library."
        yield Finding("advice", message)
        return
    is_attribute = bool(re.match(r"(dataset|collate_fn)\b", held.path))
    name = f"self.{held.name}" if is_attribute else held.name
    location = history.search(rf"{re.escape(name)}(: .*)? = ")
    copies = ": every worker fills a copy of its own" * bool(history.workers)
    if growth.copied:
        saved = size(growth.size * max(1, history.workers))
        message = f"Hold it in one block that workers share. That would have saved about {saved}."
        items = f"{name}.values()" if held.kind == "dict" else name
        remark = "  # and look items up by position" * (held.kind == "dict")
        code = f"import stoker\n\n{name} = stoker.SharedList({items}){remark}"
    elif memo := findings.memoised(history, held):
        message = f"Remove it, or bound it{copies}."
        location = memo
        code = "@functools.lru_cache(maxsize=100)"
    elif held.kind == "dict":
        message = f"Remove it, or bound it after each addition{copies}."
        location = None
        code = f"if len({name}) > 100:\n    del {name}[next(iter({name}))]"
    else:
        message = f"Remove it, or bound it{copies}."
        code = f"import collections\n\n{name} = collections.deque(maxlen=100)"
    yield Finding("advice", message, location, code=code)
