"""The change to make, as code, with its gain."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

from stoker.doctor.analysis import (
    findings,
    gains,
    hangs,
    hotspots,
    messages,
    plans,
    remedies,
    rewrite,
)
from stoker.doctor.analysis.plans import Changes
from stoker.doctor.analysis.subject import Subject
from stoker.doctor.analysis.verdicts import Case
from stoker.doctor.report import Finding, size

_WORTHWHILE = 1.12
# A plainer change is preferred if it has this share of the best gain.
_AS_GOOD, _AS_GOOD_BY_ESTIMATE = 0.9, 0.45
_CAVEATS = {
    "threads": "The dataset must be thread-safe.",
    "schedule": "Each sample gets its own seed, so random draws differ from torch's.",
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


def advise(case: Case) -> Iterator[Finding]:
    if case.verdict == "hang":
        yield from _for_a_hang(case)
        return
    yield from _for_repairs(case.subject)
    yield from _for_memory(case)
    yield from _for_wrong_data(case.subject)
    ran_out = case.verdict == "memory" and case.growth is None  # more workers would add to that
    if case.slowness == "not-bottleneck" or ran_out or not case.subject.batches:
        return
    yield from _for_crowding(case)
    better = _better_arguments(case)
    found = [better] if better else []
    if better is None or (case.slowness == "transfer" and not better.measured):
        found += remedies.less_work(case)
    # Advice with no gain of its own is dropped only if the advice beside it gains too little.
    stated = [advice.gain for advice in found if advice.gain is not None]
    if max(stated, default=math.inf) >= _WORTHWHILE:
        yield from (advice for advice in found if (advice.gain or math.inf) >= _WORTHWHILE)


def _for_repairs(subject: Subject) -> Iterator[Finding]:
    """What the doctor has watched is stoker's loader, which the script alone would not get."""
    repaired = any(note.topic == "repair" for note in subject.notes)
    lines = subject.recording.sources.get(subject.site.file, []) if subject.site else []
    has_it = any(
        re.search(r"from stoker import .*DataLoader|stoker\.(DataL|install)", s) for s in lines
    )
    if (repaired or any(findings.native_pools(subject))) and not has_it:
        message = (
            "Use stoker's loader, or start the script with `stoker run`. It made the repairs "
            "above, without which the script can hang or get wrong data."
        )
        yield Finding("advice", message, subject.site, code=rewrite.with_arguments(subject, {}))


def _for_crowding(case: Case) -> Iterator[Finding]:
    subject = case.subject
    for crowding in hotspots.oversubscription(case):
        if (place := crowding.place) is None or (place == subject.site and subject.workers):
            continue  # too many workers, which other arguments put right
        if "ThreadPool" in place.source and subject.workers:
            message = "Shrink the pool: the workers already fill the cores."
            threads = max(1, subject.loader.cores // subject.workers)
            code = re.sub(r"(ThreadPool\w*)\(.*\)", rf"\1({threads})", place.source)
        else:
            message = "Give each loading thread one native thread, so that they do not compete."
            code = "cv2.setNumThreads(1)" if "cv2" in place.source else "torch.set_num_threads(1)"
        yield Finding("advice", message, place, code=code)


def _better_arguments(case: Case) -> Finding | None:
    subject = case.subject
    rated, reason = gains.measured(case)
    measured = bool(rated)
    rated = rated or [(each, gains.estimated(case, each)) for each in plans.candidates(case)]
    best, taken = max((gain for _, gain in rated), default=0.0), gains.cores_taken(subject)
    if measured and best < _WORTHWHILE and taken:
        rated, measured = [(each, gains.estimated(case, each)) for each, _ in rated], False
        best, reason = max(gain for _, gain in rated), "other programs were using the cores"
    if best < _WORTHWHILE:
        return None
    enough = max(best * (_AS_GOOD if measured else _AS_GOOD_BY_ESTIMATE), _WORTHWHILE)
    changes, gain = next(each for each in rated if each[1] >= enough)
    parts = [f"Pass {rewrite.listed(changes)}."]
    if subject.instances > 1 and "persistent_workers" in changes:
        parts.insert(0, "Make the loader once, before the loop over epochs.")
    parts += [caveat for name, caveat in _CAVEATS.items() if name in changes]
    if reason:
        parts.append(f"The gain was not measured: {reason}.")
    elif measured and taken:
        parts.append(f"Other programs were using {taken:.1f} of the cores during the trial.")
    code = rewrite.with_arguments(subject, changes)
    return Finding("advice", " ".join(parts), subject.site, code=code, gain=gain, measured=measured)


def _for_a_hang(case: Case) -> Iterator[Finding]:
    subject, loader = case.subject, case.subject.loader
    proven = hangs.proven(subject)
    if case.hangs:  # the loader's own reports come with their cause
        from stoker.fetch import reports  # which imports torch

        frames = case.hangs[0].frames
        stack: Any = [
            SimpleNamespace(file=f.file, source=subject.recording.source(f.file, f.line))
            for f in frames
        ]
        message = f"{reports.likely_cause(stack)} If it is only slow, watch for more --seconds."
        in_dataset = "PerWorker" in message and case.hangs[0].in_sample and loader.functions
        code = rewrite.per_worker(subject) if in_dataset else ""
        yield Finding("advice", message, subject.blamed(frames)[0], code=code)
    cured = any(map(messages.says_forks_were_given_up, proven))
    if cured and not case.hangs and not any(note.topic == "raised" for note in proven):
        yield Finding("advice", _PER_WORKER, subject.site, code=rewrite.per_worker(subject))
    elif cured and case.hangs and case.hangs[0].worker is None:
        pass  # a timeout does not apply in the training process
    elif not loader.is_stream and all(hang.in_sample for hang in case.hangs):
        longest = max((sample.seconds for sample in hotspots.slowest(subject)), default=0.0)
        changes: Changes = {"timeout": max(10, math.ceil(10 * longest)), "on_error": "skip"}
        changes |= {} if loader.arguments["num_workers"] else {"num_workers": 1}
        message = "Until that is fixed, the loader can leave out a sample that hangs, and go on."
        yield Finding(
            "advice", message, subject.site, code=rewrite.with_arguments(subject, changes)
        )
    elif not proven and case.hangs[0].worker is not None:
        message = "Until that is fixed, the loader can raise an error rather than wait for ever."
        code = rewrite.with_arguments(subject, {"timeout": 60})
        yield Finding("advice", message, subject.site, code=code)


def _for_wrong_data(subject: Subject) -> Iterator[Finding]:
    loader, said = subject.loader, {note.topic: note.message for note in subject.notes}
    if "PerWorker" in said.get("fewer", ""):
        message = f"{_PER_WORKER} Each copy must then read a share of its own."
        share = f"\n\n# in {loader.dataset}.__init__:\n{remedies.OWN_SHARE}"
        yield Finding("advice", message, subject.site, code=rewrite.per_worker(subject) + share)
    if "repeats" in said and loader.is_stream:
        message = (
            "Wrap the dataset, so that each worker keeps its own records. Splitting the source "
            "itself in __iter__ also saves reading it in every worker."
        )
        code = rewrite.around_dataset(subject, "SplitByWorker(source)", _SPLIT)
        yield Finding("advice", message, subject.site, code=code)
    if (
        "short" in said
        and subject.workers > 1
        and (split := subject.search("//", reading_only=True))
    ):
        message = "If this splits the records between workers, round so that none is left over."
        yield Finding("advice", message, split, code=_WHOLE_SPLIT)
    if "generator" in said:
        message = "Draw from the sample's own generator, which differs between workers and epochs."
        yield Finding("advice", message, code="import stoker\n\nrng = stoker.rng()  # in each read")
    if "set_epoch" in said:
        code = "loader.sampler.set_epoch(epoch)"
        yield Finding("advice", "Shuffle anew before each epoch.", subject.site, code=code)


def _for_running_out(subject: Subject) -> Iterator[Finding]:
    note = next(filter(messages.says_out_of_memory, subject.notes))
    if place := subject.blamed(note.frames)[0]:
        yield Finding("advice", "Check how much this line allocates for that sample.", place)
    if subject.workers > 1:
        changes = {"num_workers": subject.workers // 2, "prefetch_factor": 1}
        message = "If no one sample is to blame, keep fewer of them in memory at once."
        code = rewrite.with_arguments(subject, changes)
        yield Finding("advice", message, subject.site, code=code)


def _for_memory(case: Case) -> Iterator[Finding]:
    subject, growth = case.subject, case.growth
    if growth is None:
        yield from _for_running_out(subject) if case.verdict == "memory" else ()
        return
    held = growth.holding
    if held is None:
        message = "Look for a cache or a list that each read adds to, here or in a library."
        yield Finding("advice", message)
        return
    is_attribute = bool(re.match(r"(dataset|collate_fn)\b", held.path))
    name = f"self.{growth.name}" if is_attribute else growth.name
    place = subject.search(rf"{re.escape(name)}(: .*)? = ")
    copies = ": every worker fills a copy of its own" * bool(subject.workers)
    if growth.copied:
        saved = size(growth.size * max(1, subject.workers))
        message = f"Hold it in one block that workers share. That would have saved about {saved}."
        items = f"{name}.values()" if held.kind == "dict" else name
        note = "  # and look items up by position" * (held.kind == "dict")
        code = f"import stoker\n\n{name} = stoker.SharedList({items}){note}"
    elif memo := findings.memoised(case):
        message, place = f"Remove it, or bound it{copies}.", memo
        code = "@functools.lru_cache(maxsize=100)"
    elif held.kind == "dict":
        message = f"Remove it, or bound it after each addition{copies}."
        place, code = None, f"if len({name}) > 100:\n    del {name}[next(iter({name}))]"
    else:
        message = f"Remove it, or bound it{copies}."
        code = f"import collections\n\n{name} = collections.deque(maxlen=100)"
    yield Finding("advice", message, place, code=code)
