"""Advice for a slow loader that none of the loader's arguments helps: less work, or elsewhere."""

from __future__ import annotations

import re
from collections.abc import Iterator

from stoker.doctor.analysis import caching, hotspots, rewrite, tuning
from stoker.doctor.analysis.attribution import wall
from stoker.doctor.analysis.history import LoaderHistory
from stoker.doctor.analysis.rewrite import Code
from stoker.doctor.analysis.verdicts import LARGE_BATCH, LoaderEvidence
from stoker.doctor.report import Finding, Location, duration

SHARD_BY_WORKER = """\
info = torch.utils.data.get_worker_info()
shards = shards[info.id :: info.num_workers] if info else shards"""

_BRIEF = 0.005  # seconds of waiting for each batch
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


def less_work(evidence: LoaderEvidence) -> Iterator[Finding]:
    history = evidence.history
    loader = evidence.history.loader
    hottest = next(hotspots.lines(evidence), None)
    location = hottest.location if hottest else None
    share = wall(evidence.attribution.ticks[evidence.cause]) / (wall(history.ticks) or 1)
    tried = [rewrite.listed(changes) for changes, _ in tuning.measured_gains(evidence)[0]]
    lead = f"A trial of {' and of '.join(tried)} gained nothing. " if tried else ""
    if evidence.slowness == "startup":
        yield _starting_once(evidence, lead, location)
    elif evidence.is_outside_the_dataset:
        message = (
            f"{lead}Make this line cheaper, or do its work before the epoch. It runs in the "
            "training process, so workers and threads do not help. The gain is for half of its "
            "time."
        )
        yield Finding("advice", message, location, gain=tuning.gain_without(evidence, share / 2))
    elif (
        not location
        and tuning.has_tiny_batches(evidence)
        and history.waited < _BRIEF * history.batches
    ):
        yield _fewer_batches(evidence, lead)
    elif evidence.slowness == "transfer" and (history.batch_bytes >= LARGE_BATCH or not location):
        yield _smaller_batches(evidence, lead, share)
    elif loader.is_iterable and not loader.splits_itself and not loader.stateful:
        workers = loader.cores if evidence.slowness == "cpu" else 4 * min(loader.cores, 4)
        message = (
            f"Give each worker its own share of the source in __iter__, then pass "
            f"num_workers={workers}. Without that split every worker would read all of it."
        )
        gain = tuning.estimated_gain(evidence, {"num_workers": workers})
        yield Finding(
            "advice", message, history.search("def __iter__"), code=SHARD_BY_WORKER, gain=gain
        )
    elif not (loader.stateful and history.workers < loader.arguments["num_workers"]):
        full = evidence.slowness in ("cpu", "transfer") and history.workers >= loader.cores
        lead = lead or "Every core is already loading. " * full
        cheaper = _cheaper(evidence, lead, hottest, share)
        others = [*caching.for_whole_samples(evidence)]
        yield from (cheaper, *others)
        if evidence.slowness == "cpu" and not (cheaper.code or others):
            yield from _more_machines(history)


def _starting_once(evidence: LoaderEvidence, lead: str, location: Location | None) -> Finding:
    history = evidence.history
    startup = evidence.attribution.waits["startup"]
    once = len(history.epochs) == 1 or history.loader.arguments["persistent_workers"]
    remedy = (
        "Do this work in the dataset's __init__, so that forked workers inherit the result."
        if location
        else "Start fewer workers, or start them by fork if they do not use CUDA."
    )
    message = f"{lead}{'If it happens once, a long run will hardly notice it. ' * once}{remedy}"
    gain = history.seconds / max(history.seconds - startup, history.seconds / 100)
    code = ""
    if not location and history.workers > history.loader.cores:
        code = rewrite.with_arguments(history, {"num_workers": history.loader.cores})
    return Finding("advice", message, location or history.site, code=code, gain=gain)


def _fewer_batches(evidence: LoaderEvidence, lead: str) -> Finding:
    history = evidence.history
    batch_size = evidence.history.loader.arguments["batch_size"]
    each = duration(history.waited / history.batches)
    lead += f"The loop waits only {each} for a batch, but its step is shorter still. "
    dataset = rewrite.dataset_of(history)
    code = ""
    if history.loader.dataset == "TensorDataset" and batch_size and dataset.isidentifier():
        message = "The data is in memory, so index it without a loader."
        code = _SLICES.format(dataset=dataset, size=batch_size)
    else:
        message = "If the model allows it, take larger batches."
        code = rewrite.with_arguments(history, {"batch_size": 8 * batch_size}) if batch_size else ""
    return Finding("advice", lead + message, history.site, code=code)


def _smaller_batches(evidence: LoaderEvidence, lead: str, share: float) -> Finding:
    message = (
        f"{lead}Hand over less: crop or resize in the worker, keep images as uint8, and return "
        "a few arrays rather than many objects. The gain is for a quarter of the bytes."
    )
    code = (
        "image = image.mul(255).round().to(torch.uint8)  # in the dataset, if it is in [0, 1]\n"
        "images = images.to(device).float().div(255)  # in the step"
    )
    code = code if evidence.history.batch_bytes >= LARGE_BATCH else ""
    gain = tuning.gain_without(evidence, 0.75 * share)
    return Finding("advice", message, hotspots.returned_at(evidence.history), code=code, gain=gain)


def _cheaper(evidence: LoaderEvidence, lead: str, hottest: Finding | None, share: float) -> Finding:
    history = evidence.history
    what = "this line" if hottest else "samples"
    move = ""
    code = ""
    if found := hotspots.installed_transform(evidence):
        frame, hottest = found
        what = frame.transform
        step = rewrite.call_at(history, hottest.location, frame.transform)
        movable = "torchvision" in frame.file and _PIXELWISE.search(what)
        if movable and step and rewrite.dataset_of(history):
            move = " If you train on a GPU, the code below moves it there, after the other steps."
            changes = {"device": "cuda", "batch_transform": Code("on_device")}
            code = rewrite.with_arguments(history, changes, _ON_DEVICE.format(step=step))
    location, share = (hottest.location, hottest.share or share) if hottest else (None, share)
    message = f"{lead}Make {what} cheaper. The gain is for half of its time.{move}"
    return Finding(
        "advice", message, location, code=code, gain=tuning.gain_without(evidence, share / 2)
    )


def _more_machines(history: LoaderHistory) -> Iterator[Finding]:
    loader = history.loader
    if loader.arguments["executor"] == "local" and not (loader.stateful or loader.is_iterable):
        message = "Or, with a Ray cluster that can reach the data, load on other machines' cores."
        changes = {"num_workers": 4 * loader.cores, "executor": "ray"}
        code = rewrite.with_arguments(history, changes)
        yield Finding("advice", message, history.site, code=code)
