"""Advice for a slow loader that none of the loader's arguments helps: less work, or elsewhere."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator

from stoker.doctor.analysis import gains, hotspots, plans, rewrite
from stoker.doctor.analysis.blame import wall
from stoker.doctor.analysis.rewrite import Code
from stoker.doctor.analysis.subject import Subject
from stoker.doctor.analysis.verdicts import LARGE_BATCH, Case
from stoker.doctor.report import Finding, Place, duration, size

OWN_SHARE = """\
info = torch.utils.data.get_worker_info()
shards = shards[info.id :: info.num_workers] if info else shards"""

_FITS_IN_MEMORY = 2 << 30
_BRIEF = 0.005  # seconds of waiting for each batch
_RANDOM = r"(?i)rand|rng|transform|augment|noise"
# Torchvision's that also take a tensor, and leave its shape alone.
_PIXELWISE = re.compile(
    r"ColorJitter|Gaussian|Elastic|Normalize|Augment|AugMix|Random(?!.*(Crop|Resize|Size|Zoom))"
)
_ON_DEVICE = """\
import torch

step = {step}  # take it out of the dataset's transforms


def on_device(batch):
    images, *rest = batch
    return [torch.stack([step(image) for image in images]), *rest]"""
_SLICES = """\
order = torch.randperm(len({dataset}))  # or torch.arange, to keep the order
for indices in order.split({size}):
    batch = {dataset}[indices]"""


def less_work(case: Case) -> Iterator[Finding]:
    subject, loader = case.subject, case.subject.loader
    hottest = next(hotspots.lines(case), None)
    place = hottest.place if hottest else None
    share = wall(case.blame.ticks[case.cause]) / (wall(subject.ticks) or 1)
    tried = [rewrite.listed(changes) for changes, _ in gains.measured(case)[0]]
    lead = f"A trial of {' and of '.join(tried)} gained nothing. " if tried else ""
    if case.slowness == "startup":
        yield _starting_once(case, lead, place)
    elif case.is_outside_the_dataset:
        message = (
            f"{lead}Make this line cheaper, or do its work before the epoch. It runs in the "
            "training process, so workers and threads do not help. The gain is for half of its "
            "time."
        )
        yield Finding("advice", message, place, gain=gains.without(case, share / 2))
    elif not place and plans.has_tiny_batches(case) and subject.waited < _BRIEF * subject.batches:
        yield _fewer_batches(case, lead)
    elif case.slowness == "transfer" and (subject.batch_bytes >= LARGE_BATCH or not place):
        yield _smaller_batches(case, lead, share)
    elif loader.is_stream and not loader.splits_itself and not loader.stateful:
        workers = loader.cores if case.slowness == "cpu" else 4 * min(loader.cores, 4)
        message = (
            f"Give each worker its own share of the source in __iter__, then pass "
            f"num_workers={workers}. Without that split every worker would read all of it."
        )
        gain = gains.estimated(case, {"num_workers": workers})
        yield Finding("advice", message, subject.search("def __iter__"), code=OWN_SHARE, gain=gain)
    elif not (loader.stateful and subject.workers < loader.arguments["num_workers"]):
        full = case.slowness in ("cpu", "transfer") and subject.workers >= loader.cores
        lead = lead or "Every core is already loading. " * full
        cheaper = _cheaper(case, lead, hottest, share)
        others = [*_precomputing(case)]
        yield from (cheaper, *others)
        if case.slowness == "cpu" and not (cheaper.code or others):
            yield from _more_machines(subject)


def _starting_once(case: Case, lead: str, place: Place | None) -> Finding:
    subject, startup = case.subject, case.blame.waits["startup"]
    once = len(subject.epochs) == 1 or subject.loader.arguments["persistent_workers"]
    remedy = (
        "Do this work in the dataset's __init__, so that forked workers inherit the result."
        if place
        else "Start fewer workers, or start them by fork if they do not use CUDA."
    )
    message = f"{lead}{'If it happens once, a long run will hardly notice it. ' * once}{remedy}"
    gain = subject.seconds / max(subject.seconds - startup, subject.seconds / 100)
    code = ""
    if not place and subject.workers > subject.loader.cores:
        code = rewrite.with_arguments(subject, {"num_workers": subject.loader.cores})
    return Finding("advice", message, place or subject.site, code=code, gain=gain)


def _fewer_batches(case: Case, lead: str) -> Finding:
    subject, batch_size = case.subject, case.subject.loader.arguments["batch_size"]
    each = duration(subject.waited / subject.batches)
    lead += f"The loop waits only {each} for a batch, but its step is shorter still. "
    dataset, code = rewrite.dataset_of(subject), ""
    if subject.loader.dataset == "TensorDataset" and batch_size and dataset.isidentifier():
        message = "The data is in memory, so index it without a loader."
        code = _SLICES.format(dataset=dataset, size=batch_size)
    else:
        message = "If the model allows it, take larger batches."
        code = rewrite.with_arguments(subject, {"batch_size": 8 * batch_size}) if batch_size else ""
    return Finding("advice", lead + message, subject.site, code=code)


def _smaller_batches(case: Case, lead: str, share: float) -> Finding:
    message = (
        f"{lead}Hand over less: crop or resize in the worker, keep images as uint8, and return "
        "a few arrays rather than many objects. The gain is for a quarter of the bytes."
    )
    code = (
        "image = image.mul(255).round().to(torch.uint8)  # in the dataset, if it is in [0, 1]\n"
        "images = images.to(device).float().div(255)  # in the step"
    )
    code = code if case.subject.batch_bytes >= LARGE_BATCH else ""
    gain = gains.without(case, 0.75 * share)
    return Finding("advice", message, hotspots.returned_at(case.subject), code=code, gain=gain)


def _cheaper(case: Case, lead: str, hottest: Finding | None, share: float) -> Finding:
    subject, what, move, code = case.subject, "this line" if hottest else "samples", "", ""
    if found := hotspots.installed_transform(case):
        frame, hottest = found
        what, step = frame.transform, rewrite.call_at(subject, hottest.place, frame.transform)
        movable = "torchvision" in frame.file and _PIXELWISE.search(what)
        if movable and step and rewrite.dataset_of(subject):
            move = " If you train on a GPU, the code below moves it there, after the other steps."
            changes = {"device": "cuda", "batch_transform": Code("on_device")}
            code = rewrite.with_arguments(subject, changes, _ON_DEVICE.format(step=step))
    place, share = (hottest.place, hottest.share or share) if hottest else (None, share)
    message = f"{lead}Make {what} cheaper. The gain is for half of its time.{move}"
    return Finding("advice", message, place, code=code, gain=gains.without(case, share / 2))


def _may_be_random(subject: Subject) -> bool:
    """Samples that are kept would lose their augmentation without a word."""
    frames = {frame for stack in subject.stacks.values() for frame in stack}
    installed = any(frame.transform and not frame.users for frame in frames)
    return installed or not subject.loader.functions or bool(subject.search(_RANDOM))


def _precomputing(case: Case) -> Iterator[Finding]:
    subject, loader = case.subject, case.subject.loader
    total = subject.batch_bytes * (loader.length or math.inf)
    fits = 0 < total <= _FITS_IN_MEMORY and not (loader.stateful or loader.is_stream)
    repeats = plans.epoch_count(subject) > 1
    if fits and repeats and case.cause != "transfer" and not _may_be_random(subject):
        message = (
            f"Or, if a sample is the same in every epoch, load each once. That takes about "
            f"{size(total)}, and the gain is for the epochs after it."
        )
        kept = "stoker.SharedList(source[i] for i in range(len(source)))"
        code = rewrite.around_dataset(subject, kept, "import stoker")
        share = 1 - wall(case.blame.ticks["transfer"]) / (wall(subject.ticks) or 1)
        yield Finding("advice", message, subject.site, code=code, gain=gains.without(case, share))


def _more_machines(subject: Subject) -> Iterator[Finding]:
    loader = subject.loader
    if loader.arguments["executor"] == "local" and not (loader.stateful or loader.is_stream):
        message = "Or, with a Ray cluster that can reach the data, load on other machines' cores."
        changes = {"num_workers": 4 * loader.cores, "executor": "ray"}
        code = rewrite.with_arguments(subject, changes)
        yield Finding("advice", message, subject.site, code=code)
