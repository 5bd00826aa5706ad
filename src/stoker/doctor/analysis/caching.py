"""Advice to do the repeatable part of a sample once: `cache=` and `@stoker.cached`."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator

from stoker.doctor.analysis import rewrite, tuning
from stoker.doctor.analysis.attribution import wall
from stoker.doctor.analysis.history import LoaderHistory
from stoker.doctor.analysis.verdicts import LoaderEvidence
from stoker.doctor.report import Finding, size

_MAX_SAMPLE_BYTES = 16 << 30  # of all samples together
_MARGIN = 1.1
_RANDOM = r"(?i)rand|rng|transform|augment|noise"
_DECORATE = """\
import stoker

{name}.__getitem__ = stoker.cached({name}.__getitem__)  # or write @stoker.cached above its def"""


def argument_for(count: float) -> str:
    """The value of `cache=` that holds so many bytes, with some to spare."""
    mebibytes = math.ceil(_MARGIN * count / 2**20)
    return f"{mebibytes}M" if mebibytes < 2000 else f"{math.ceil(mebibytes / 1024)}G"


def for_decoding(evidence: LoaderEvidence) -> Iterator[Finding]:
    """From what the loader would have put in a cache, or could not fit in the one that it has."""
    history = evidence.history
    use = history.cache
    if use is None or tuning.epoch_count(history) < 2:
        return
    if use.capacity:
        total = use.needed / min(use.share_seen, 1)
        if total > use.capacity:
            message = (
                f"The cache has room for {use.capacity / total:.0%} of what it is offered. If the "
                f"machine has the memory, about {size(total)} would hold everything."
            )
            code = rewrite.with_arguments(history, {"cache": argument_for(total)})
            yield Finding("advice", message, history.site, code=code)
    elif use.offered_bytes:
        total = use.offered_bytes / use.share_seen
        message = (
            f"Pass cache=, so that each image is decoded once for all workers and ranks. About "
            f"{size(total)} holds them all, and half of that gives half the hits. Augmentation "
            "stays random. The gain is for the epochs after the first."
        )
        code = rewrite.with_arguments(history, {"cache": argument_for(total)})
        gain = tuning.gain_without(evidence, min(use.offered_share, 1.0))
        yield Finding("advice", message, history.site, code=code, gain=gain)


def _may_be_random(history: LoaderHistory) -> bool:
    """Then the function would not be cached, and the advice would gain nothing."""
    frames = {frame for stack in history.stacks.values() for frame in stack}
    installed = any(frame.transform and not frame.users for frame in frames)
    return installed or not history.loader.functions or bool(history.search(_RANDOM))


def for_whole_samples(evidence: LoaderEvidence) -> Iterator[Finding]:
    history = evidence.history
    loader = history.loader
    total = history.batch_bytes * (loader.length or math.inf)
    fits = 0 < total <= _MAX_SAMPLE_BYTES and not (loader.stateful or loader.is_iterable)
    repeats = tuning.epoch_count(history) > 1
    has_cache = history.cache is not None and history.cache.capacity
    is_named = re.fullmatch(r"\w+", loader.dataset) and not has_cache
    if (
        fits
        and repeats
        and is_named
        and evidence.cause != "transfer"
        and not _may_be_random(history)
    ):
        message = (
            "Or, if a sample is the same in every epoch, load each once with @stoker.cached. That "
            f"takes about {size(total)}, and the gain is for the epochs after the first."
        )
        before = _DECORATE.format(name=loader.dataset)
        code = rewrite.with_arguments(history, {"cache": argument_for(total)}, before)
        share = 1 - wall(evidence.attribution.ticks["transfer"]) / (wall(history.ticks) or 1)
        gain = tuning.gain_without(evidence, share)
        yield Finding("advice", message, history.site, code=code, gain=gain)
