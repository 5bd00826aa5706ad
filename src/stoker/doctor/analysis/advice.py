"""The change to make, as code, with its gain."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

from stoker.doctor import places
from stoker.doctor.analysis import findings, hangs, plans, rewrite
from stoker.doctor.analysis.blame import wall
from stoker.doctor.analysis.plans import Changes
from stoker.doctor.analysis.subject import Subject
from stoker.doctor.analysis.verdicts import LARGE_BATCH, Case
from stoker.doctor.report import Finding, size

_WORTHWHILE = 1.12
# Of the best gain, for a plainer change to be preferred.
_AS_GOOD, _AS_GOOD_BY_ESTIMATE = 0.9, 0.45
_FITS_IN_MEMORY = 2 << 30
_CAVEATS = {
    "threads": "The dataset must be thread-safe.",
    "schedule": "Each sample gets its own seed, so random draws differ from torch's.",
    "persistent_workers": "Workers then keep their copy of the dataset between epochs.",
}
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
_OWN_SHARE = """\
info = torch.utils.data.get_worker_info()
shards = shards[info.id :: info.num_workers] if info else shards"""


def advise(case: Case) -> Iterator[Finding]:
    if case.verdict == "hang":
        yield from _for_a_hang(case)
        return
    yield from _for_memory(case)
    yield from _for_wrong_data(case.subject)
    if case.slowness == "not-bottleneck" or not case.subject.batches:
        return
    yield from _for_crowding(case)
    better = _better_arguments(case)
    found = [better] if better else []
    if better is None or (case.slowness == "transfer" and not better.measured):
        found += _less_work(case)
    yield from (advice for advice in found if (advice.gain or 0) >= _WORTHWHILE)


def _for_crowding(case: Case) -> Iterator[Finding]:
    subject = case.subject
    for crowding in findings.oversubscription(case):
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


def _listed(changes: Changes) -> str:
    return ", ".join(f"{name}={value!r}".replace("'", '"') for name, value in changes.items())


def _better_arguments(case: Case) -> Finding | None:
    subject = case.subject
    gains, reason = plans.measured(case)
    measured = bool(gains)
    gains = gains or [(each, plans.estimated(case, each)) for each in plans.candidates(case)]
    best, taken = max((gain for _, gain in gains), default=0.0), plans.cores_taken(subject)
    if measured and best < _WORTHWHILE and taken:
        gains, measured = [(each, plans.estimated(case, each)) for each, _ in gains], False
        best, reason = max(gain for _, gain in gains), "other programs were using the cores"
    if best < _WORTHWHILE:
        return None
    enough = max(best * (_AS_GOOD if measured else _AS_GOOD_BY_ESTIMATE), _WORTHWHILE)
    changes, gain = next(each for each in gains if each[1] >= enough)
    parts = [f"Pass {_listed(changes)}."]
    if subject.instances > 1 and "persistent_workers" in changes:
        parts.insert(0, "Make the loader once, before the loop over epochs.")
    parts += [caveat for name, caveat in _CAVEATS.items() if name in changes]
    if reason:
        parts.append(f"The gain was not measured: {reason}.")
    elif measured and taken:
        parts.append(f"Other programs were using {taken:.1f} of the cores during the trial.")
    code = rewrite.with_arguments(subject, changes)
    return Finding("advice", " ".join(parts), subject.site, code=code, gain=gain, measured=measured)


def _less_work(case: Case) -> Iterator[Finding]:
    """Where no argument helps."""
    subject, loader = case.subject, case.subject.loader
    hottest = next(findings.lines(case), None)
    place = hottest.place if hottest else None
    share = wall(case.blame.ticks[case.cause]) / (wall(subject.ticks) or 1)
    tried = [_listed(changes) for changes, _ in plans.measured(case)[0]]
    lead = f"A trial of {' and of '.join(tried)} gained nothing. " if tried else ""
    if case.slowness == "startup":
        startup = case.blame.waits["startup"]
        once = len(subject.epochs) == 1 or loader.arguments["persistent_workers"]
        remedy = (
            "Do this work in the dataset's __init__, so that forked workers inherit the result."
            if place
            else "Start fewer workers, or start them by fork if they do not use CUDA."
        )
        message = f"{lead}{'If it happens once, a long run will hardly notice it. ' * once}{remedy}"
        gain = subject.seconds / max(subject.seconds - startup, subject.seconds / 100)
        yield Finding("advice", message, place or subject.site, gain=gain)
    elif case.slowness == "transfer" and (subject.batch_bytes >= LARGE_BATCH or not place):
        message = (
            f"{lead}Hand over less: crop or resize in the worker, keep images as uint8, and return "
            "a few arrays rather than many objects. The gain is for a quarter of the bytes."
        )
        code = (
            "image = image.mul(255).round().to(torch.uint8)  # in the dataset, if it is in [0, 1]\n"
            "images = images.to(device).float().div(255)  # in the step"
        )
        code = code if subject.batch_bytes >= LARGE_BATCH else ""
        gain = plans.without(case, 0.75 * share)
        yield Finding("advice", message, findings.returned_at(subject), code=code, gain=gain)
    elif loader.is_stream and not loader.splits_itself and not loader.stateful:
        workers = loader.cores if case.slowness == "cpu" else 4 * min(loader.cores, 4)
        message = (
            f"Give each worker its own share of the source in __iter__, then pass "
            f"num_workers={workers}. Without that split every worker would read all of it."
        )
        gain = plans.estimated(case, {"num_workers": workers})
        yield Finding("advice", message, subject.search("def __iter__"), code=_OWN_SHARE, gain=gain)
    elif not (loader.stateful and subject.workers < loader.arguments["num_workers"]):
        if case.slowness == "cpu" and not tried and subject.workers >= loader.cores:
            lead = "Every core is already loading. "
        what, transform = "this line", next(findings.transforms(case), None)
        if place and not places.is_users(place.file) and transform and transform.place:
            what, hottest, place = transform.message.split()[0], transform, transform.place
        share = hottest.share or share if hottest else share
        message = f"{lead}Make {what} cheaper. The gain is for half of its time."
        yield Finding("advice", message, place, gain=plans.without(case, share / 2))
        yield from _precomputing(case)


def _precomputing(case: Case) -> Iterator[Finding]:
    subject, loader = case.subject, case.subject.loader
    total = subject.batch_bytes * (loader.length or math.inf)
    fixed = not subject.search(r"(?i)rand|rng|transform|augment|noise")
    fits = 0 < total <= _FITS_IN_MEMORY and not (loader.stateful or loader.is_stream)
    if fixed and fits and case.cause != "transfer" and plans.epoch_count(subject) > 1:
        message = (
            f"Or, if a sample is the same in every epoch, load each once. That takes about "
            f"{size(total)}, and the gain is for the epochs after it."
        )
        code = (
            "import stoker\n\ndataset = stoker.SharedList(dataset[i] for i in range(len(dataset)))"
        )
        share = 1 - wall(case.blame.ticks["transfer"]) / (wall(subject.ticks) or 1)
        yield Finding("advice", message, subject.site, code=code, gain=plans.without(case, share))


def _for_a_hang(case: Case) -> Iterator[Finding]:
    subject, loader = case.subject, case.subject.loader
    proven = hangs.proven(subject)
    frames = case.hangs[0].frames if case.hangs else proven[0].frames
    if case.hangs:  # the loader's own reports come with their cause
        from stoker import reports  # which imports torch

        stack: Any = [
            SimpleNamespace(file=f.file, source=subject.recording.source(f.file, f.line))
            for f in frames
        ]
        message = f"{reports.likely_cause(stack)} If it is only slow, watch for more --seconds."
        yield Finding("advice", message, subject.blamed(frames)[0])
    cured = any("now start as fresh" in n.message or n.topic == "fewer" for n in proven)
    if cured and not case.hangs and not any(note.topic == "raised" for note in proven):
        yield _per_worker(subject)
    elif not loader.is_stream and all(hang.in_sample for hang in case.hangs):
        longest = max((sample.seconds for sample in findings.slowest(subject)), default=0.0)
        changes: Changes = {"timeout": max(10, math.ceil(10 * longest)), "on_error": "skip"}
        changes |= {} if loader.arguments["num_workers"] else {"num_workers": 1}
        message = "Until that is fixed, the loader can leave out a sample that hangs, and go on."
        yield Finding(
            "advice", message, subject.site, code=rewrite.with_arguments(subject, changes)
        )


def _per_worker(subject: Subject, more: str = "") -> Finding:
    name = subject.loader.dataset
    message = f"Build the dataset in each worker, where its threads and handles then live.{more}"
    code = f"import stoker\n\ndataset = stoker.PerWorker({name}, {rewrite.arguments_of(subject)})"
    return Finding("advice", message, subject.site, code=code.replace(", )", ")"))


def _for_wrong_data(subject: Subject) -> Iterator[Finding]:
    loader, said = subject.loader, {note.topic: note.message for note in subject.notes}
    if "PerWorker" in said.get("fewer", ""):
        advice = _per_worker(subject, " Each copy must then read a share of its own.")
        share = f"\n\n# in {loader.dataset}.__init__:\n{_OWN_SHARE}"
        yield Finding("advice", advice.message, advice.place, code=advice.code + share)
    if "repeats" in said and loader.is_stream:
        message = (
            "Wrap the dataset, so that each worker keeps its own records. Splitting the source "
            "itself in __iter__ also saves reading it in every worker."
        )
        code = f"{_SPLIT}\n\n\ndataset = SplitByWorker(dataset)"
        yield Finding("advice", message, subject.site, code=code)
    if "generator" in said:
        message = "Draw from the sample's own generator, which differs between workers and epochs."
        yield Finding("advice", message, code="import stoker\n\nrng = stoker.rng()  # in each read")
    if "set_epoch" in said:
        code = "loader.sampler.set_epoch(epoch)"
        yield Finding("advice", "Shuffle anew before each epoch.", subject.site, code=code)


def _for_memory(case: Case) -> Iterator[Finding]:
    subject, growth = case.subject, case.growth
    if growth is None:
        return
    held = growth.holding
    if held is None:
        message = "Look for a cache or a list that each read adds to, here or in a library."
        yield Finding("advice", message)
        return
    is_attribute = bool(re.match(r"(dataset|collate_fn)\b", held.path))
    name = f"self.{growth.name}" if is_attribute else growth.name
    place = subject.search(rf"{re.escape(name)}(: .*)? = ")
    if growth.copied:
        saved = size(growth.size * max(1, subject.workers))
        message = f"Hold it in one block that workers share. That would have saved about {saved}."
        items = f"{name}.values()" if held.kind == "dict" else name
        note = "  # and look items up by position" * (held.kind == "dict")
        code = f"import stoker\n\n{name} = stoker.SharedList({items}){note}"
    elif held.kind == "dict":
        message = (
            "Remove it, or bound it after each addition: every worker fills a copy of its own."
        )
        place, code = None, f"if len({name}) > 100:\n    del {name}[next(iter({name}))]"
    else:
        message = "Remove it, or bound it: every worker fills a copy of its own."
        code = f"import collections\n\n{name} = collections.deque(maxlen=100)"
    yield Finding("advice", message, place, code=code)
