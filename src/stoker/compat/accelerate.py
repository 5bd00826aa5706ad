"""Accelerate, and so the Hugging Face Trainer, builds new loaders from torch's arguments alone."""

from __future__ import annotations

import contextvars
import functools
import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from stoker.compat import patching
from stoker.compat.patching import Original, after_import, has_stokers_state
from stoker.errors import warn
from stoker.samplers import ranks

_SUPPORT = patching.Support("Accelerate", oldest=(0, 33), newest_major=1)
_EPOCH = "accelerate_iteration"

_is_watching = False
_state_problems: list[str] = []  # why the hooks for checkpoints are not in place
_source: contextvars.ContextVar[Any] = contextvars.ContextVar("the loader being rebuilt")


def watch() -> None:
    """From the first loader of stoker's on, whether Accelerate is imported yet or not."""
    global _is_watching
    if not _is_watching:
        _is_watching = True
        after_import("accelerate.data_loader", _hook_rebuilding)


def _hook_rebuilding(loaders: Any) -> None:
    names = "prepare_data_loader", "skip_first_batches"
    if missing := patching.wrap_all([(loaders, name, _rebuild) for name in names]):
        warn(
            f"{_SUPPORT.lacks('accelerate', missing)}, so the loaders that it prepares lose the "
            "arguments that stoker adds.\nFix: give them to stoker.install() instead.",
            "unserved",
        )
    elif hasattr(loaders, "DataLoaderAdapter"):  # before 0.34 it keeps no loader's state
        after_import("accelerate.checkpointing", functools.partial(_hook_states, loaders))


def _hook_states(loaders: Any, checkpoints: Any) -> None:
    adapter = loaders.DataLoaderAdapter
    missing = patching.wrap_all(
        [
            (adapter, "__init__", _adapt),
            (adapter, "_update_state_dict", _update_state),
            (adapter, "state_dict", _give_state),
            (adapter, "load_state_dict", _load_state),
            (
                getattr(loaders, "DataLoaderDispatcher", None),
                "_fetch_batches",
                _fetch_for_all_ranks,
            ),
            (checkpoints, "save_accelerator_state", _save_checkpoint),
            (checkpoints, "load_accelerator_state", _load_checkpoint),
        ],
        needs=[(adapter, "base_dataloader"), (adapter, "use_stateful_dataloader")],
    )
    if missing:
        _state_problems.append(_SUPPORT.lacks("accelerate", missing))


def _inner(loader: Any) -> Any:
    """The loader inside Accelerate's wrappers, of which XLA's is the outer."""
    for name in ("_loader", "base_dataloader"):
        if type(loader).__module__.startswith("accelerate."):
            loader = vars(loader).get(name, loader)
    return loader


def _rebuild(rebuild: Original, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
    """Gives the new loader what was stoker's of the old one, and checks that it can take it."""
    source = _inner(dataloader)
    token = _source.set(source)
    try:
        rebuilt = rebuild(dataloader, *args, **kwargs)
    finally:
        _source.reset(token)
    new = _inner(rebuilt)
    if not patching.is_stokers_class(type(source)) or new is source:
        return rebuilt
    # After install(), a class with a state of its own may well have an iterator too: torchdata's.
    was_served = (has_stokers_state if _is_installed() else patching.is_stokers)(source)
    if was_served:
        _SUPPORT.warn_outside("accelerate")
    if patching.is_stokers_class(type(new)):
        source._hand_over(new)
    if was_served and not has_stokers_state(new):
        _warn_of_replacement(new)
    elif has_stokers_state(new) and getattr(rebuilt, "use_stateful_dataloader", False):
        rebuilt.dl_state_dict = new.state_dict()  # it took one before the arguments had come
    return rebuilt


def _is_installed() -> bool:
    return patching.is_stokers_class(torch.utils.data.DataLoader)


def _warn_of_replacement(new: Any) -> None:
    if not _is_installed():
        fix = "call stoker.install() first."
    elif _state_problems:
        fix = f"turn use_stateful_dataloader off, or upgrade stoker. {_state_problems[0]}."
    else:
        fix = f"upgrade stoker, which does not know this {type(new).__name__}."
    warn(
        "Accelerate is replacing this stoker loader with one of torch's, which drops "
        f"stoker's arguments, speed and checks.\nFix: {fix}",
        "unserved",
    )


def _adapt(
    init: Original,
    adapter: Any,
    dataset: Any,
    use_stateful_dataloader: bool = False,
    *args: Any,
    **kwargs: Any,
) -> None:
    """The flag would make the new loader torchdata's. stoker's speaks the same protocol."""
    stays_stokers = _is_installed() and has_stokers_state(_source.get(None))
    init(adapter, dataset, use_stateful_dataloader and not stays_stokers, *args, **kwargs)
    adapter.use_stateful_dataloader = use_stateful_dataloader


def _update_state(update: Original, adapter: Any) -> None:
    """Called for every batch, so it must cost nothing where no state is wanted."""
    loader = adapter.base_dataloader
    if not patching.inherits_stokers_state(loader):
        update(adapter)
    elif adapter.use_stateful_dataloader:
        # Its own way also corrects counts that only torchdata's states have.
        epoch = getattr(adapter, "iteration", 0) + adapter.end_of_dataloader
        adapter.dl_state_dict = {**loader.state_dict(), _EPOCH: epoch}
    else:
        adapter.dl_state_dict = None


def _give_state(give: Original, adapter: Any) -> Any:
    state = give(adapter)
    if state is None and patching.inherits_stokers_state(adapter.base_dataloader):
        raise RuntimeError(
            "Accelerate reads ahead of the loop, so a prepared loader knows its place only if it "
            "is asked to keep it.\nFix: pass Accelerator "
            "dataloader_config=DataLoaderConfiguration(use_stateful_dataloader=True)."
        )
    return state


def _load_state(load: Original, adapter: Any, state_dict: Any) -> None:
    """Accelerate gives samplers its own count of epochs, which would start again from 0."""
    load(adapter, state_dict)
    if has_stokers_state(adapter.base_dataloader):
        adapter.dl_state_dict = dict(state_dict)
        adapter.iteration = state_dict.get(_EPOCH, 0)


def _fetch_for_all_ranks(fetch: Original, dispatcher: Any, iterator: Any) -> Any:
    """It reads a batch for each rank ahead, and can take them off only a state of torchdata's."""
    if not (dispatcher.use_stateful_dataloader and has_stokers_state(dispatcher.base_dataloader)):
        return fetch(dispatcher, iterator)
    dispatcher._update_state_dict()
    before = dispatcher.dl_state_dict
    fetched = fetch(dispatcher, iterator)
    dispatcher.dl_state_dict = before
    return fetched


def _save_checkpoint(save: Original, *args: Any, **kwargs: Any) -> Any:
    """All ranks would write their states to one file at once. It is kept for rank 0's."""
    given = inspect.signature(save).bind(*args, **kwargs).arguments
    files = _files_of_this_rank(given["output_dir"], given["dataloaders"])
    for file, loader in files.items():
        torch.save(loader.state_dict(), file)
    with _passed_over(list(files.values())):
        return save(*args, **kwargs)


def _load_checkpoint(load: Original, *args: Any, **kwargs: Any) -> Any:
    given = inspect.signature(load).bind(*args, **kwargs).arguments
    files = _files_of_this_rank(given["input_dir"], given["dataloaders"])
    files = {file: loader for file, loader in files.items() if file.exists()}
    for file, loader in files.items():
        loader.load_state_dict(torch.load(file, **(given.get("load_kwargs") or {})))
    with _passed_over(list(files.values())):
        return load(*args, **kwargs)


def _files_of_this_rank(folder: str, loaders: list[Any]) -> dict[Path, Any]:
    own, total = ranks.current()
    return {
        Path(folder, f"dl_state_dict_{index}_rank_{own}_of_{total}.bin"): loader
        for index, loader in enumerate(loaders)
        if own
        and getattr(loader, "use_stateful_dataloader", False)
        and has_stokers_state(_inner(loader))
    }


@contextmanager
def _passed_over(loaders: list[Any]) -> Iterator[None]:
    for loader in loaders:
        loader.use_stateful_dataloader = False
    try:
        yield
    finally:
        for loader in loaders:
            loader.use_stateful_dataloader = True
