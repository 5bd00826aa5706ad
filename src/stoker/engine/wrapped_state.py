"""The warnings for a checkpoint that is exact for the loader, but not for the loop behind it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from stoker.engine.config import LoaderConfig
from stoker.errors import warn
from stoker.fetch.spec import length_of

_KEY = "inexact"  # so that the run that resumes is told too


def flag_if_inexact(loader: Any, config: LoaderConfig, saved: dict[str, Any]) -> dict[str, Any]:
    """Warns, once, if `saved` will not resume where the loop stands."""
    state = loader._stoker_state
    progress = state.checkpointer.progress
    if progress is None:
        return saved
    # A subclass that reads on a thread holds the iterator for as long as it has batches to give.
    is_drained = progress.finished and loader._stoker_overrides and not state.iterators()
    problem = _epochs_are_cut_out(loader, config, progress.batches)
    if who := state.consumer.reading_ahead(has_ended=progress.finished, is_drained=is_drained):
        problem = (
            f"{who} takes batches from this loader before the loop does. Its state stands after "
            "the last batch taken, so a resume skips any that the loop has yet to get.\n"
            "Fix: iterate the loader itself, which reads ahead already and takes device= and "
            "batch_transform=. A state from between two epochs is exact."
        )
    elif state.consumer.moved_in == progress.epoch and not progress.finished:
        problem = (
            "The script has used this iterator's _sampler_iter. The state does not count the "
            "batches that it took from there, so a resume goes back by that many.\n"
            "Fix: skip to a place with load_state_dict()."
        )
    if problem:
        state.warnings.warn_once("checkpoint", problem)
        saved[_KEY] = problem
    return saved


def warn_on_load(loader: Any, config: LoaderConfig, saved: Mapping[str, Any]) -> None:
    if problem := saved.get(_KEY) or _epochs_are_cut_out(loader, config, saved["batches"]):
        warn(f"This resume is not exact. {problem}", "checkpoint")


def _epochs_are_cut_out(loader: Any, config: LoaderConfig, batches: int) -> str | None:
    """As timm's MultiEpochsDataLoader and YOLO's InfiniteDataLoader do."""
    if not (loader._stoker_overrides and batches) or config.spec.is_iterable:
        return None
    if length_of(config.sampler.sampler) is not None or not (length := length_of(loader)):
        return None
    return (
        f"{type(loader).__name__} cuts epochs of {length} batches out of one endless iterator, and "
        f"the state knows only that iterator's place, {batches % length} batches into an epoch. "
        "A resumed epoch has its full length, and later passes may be shuffled differently.\n"
        "Fix: use a plain DataLoader with persistent_workers=True, which also keeps its workers."
    )
