"""Accelerate, and so the Hugging Face Trainer, builds new loaders from torch's arguments alone."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from stoker import options
from stoker.compat.patching import Original, after_import, is_stokers, wrap
from stoker.errors import warn
from stoker.samplers import ranks

_EPOCH = "accelerate_iteration"

_installed = False


def install() -> None:
    global _installed
    _installed = True
    after_import("accelerate.data_loader", _hook_loaders)
    after_import("accelerate.checkpointing", _hook_checkpoints)


def _hook_loaders(module: Any) -> None:
    adapter = getattr(module, "DataLoaderAdapter", None)
    wrap(adapter, "__init__", _adapt)
    wrap(adapter, "_update_state_dict", _update_state)
    wrap(adapter, "state_dict", _give_state)
    wrap(adapter, "load_state_dict", _load_state)
    wrap(getattr(module, "DataLoaderDispatcher", None), "_fetch_batches", _fetch_for_all_ranks)


def _hook_checkpoints(module: Any) -> None:
    wrap(module, "save_accelerator_state", _save_checkpoint)
    wrap(module, "load_accelerator_state", _load_checkpoint)


def _inner(loader: Any) -> Any:
    """The loader inside Accelerate's wrappers."""
    return getattr(loader, "base_dataloader", loader)


def _adapt(
    init: Original,
    adapter: Any,
    dataset: Any,
    use_stateful_dataloader: bool = False,
    *args: Any,
    **kwargs: Any,
) -> None:
    """The flag would make the new loader torchdata's. stoker's speaks the same protocol."""
    stays_stokers = isinstance(kwargs.get("pin_memory_device"), _Carrier)
    init(adapter, dataset, use_stateful_dataloader and not stays_stokers, *args, **kwargs)
    adapter.use_stateful_dataloader = use_stateful_dataloader


def _update_state(update: Original, adapter: Any) -> None:
    """Called for every batch, so it must cost nothing where no state is wanted."""
    if not is_stokers(_inner(adapter)):
        update(adapter)
    elif adapter.use_stateful_dataloader:
        update(adapter)
        adapter.dl_state_dict[_EPOCH] = getattr(adapter, "iteration", 0) + adapter.end_of_dataloader
    else:
        adapter.dl_state_dict = None


def _give_state(give: Original, adapter: Any) -> Any:
    state = give(adapter)
    if state is None and is_stokers(_inner(adapter)):
        raise RuntimeError(
            "Accelerate reads ahead of the loop, so a prepared loader knows its place only if it "
            "is asked to keep it.\nFix: pass Accelerator "
            "dataloader_config=DataLoaderConfiguration(use_stateful_dataloader=True)."
        )
    return state


def _load_state(load: Original, adapter: Any, state_dict: Any) -> None:
    """Accelerate gives samplers its own count of epochs, which would start again from 0."""
    load(adapter, state_dict)
    if is_stokers(_inner(adapter)):
        adapter.dl_state_dict = dict(state_dict)
        adapter.iteration = state_dict.get(_EPOCH, 0)


def _fetch_for_all_ranks(fetch: Original, dispatcher: Any, iterator: Any) -> Any:
    """It reads a batch for each rank ahead, and can take them off only a state of torchdata's."""
    if not (is_stokers(_inner(dispatcher)) and dispatcher.use_stateful_dataloader):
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
        if own and getattr(loader, "use_stateful_dataloader", False) and is_stokers(_inner(loader))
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


class _Carrier(str):
    """A value of pin_memory_device, with the arguments of the loader that it was read from."""

    value: Any
    extra: options.Options


class ReadToRebuild:
    """pin_memory_device, which Accelerate reads only to give it to the loader that it builds."""

    def __set__(self, loader: Any, value: Any) -> None:
        if isinstance(value, _Carrier):
            for name, option in value.extra._asdict().items():
                setattr(loader, name, option)
            value = value.value
        vars(loader)["pin_memory_device"] = value

    def __get__(self, loader: Any, owner: type | None = None) -> Any:
        if loader is None:
            return self
        if "pin_memory_device" not in vars(loader):
            raise AttributeError("pin_memory_device")
        value = vars(loader)["pin_memory_device"]
        reader = str(sys._getframe(1).f_globals.get("__name__"))
        if not (reader.startswith("accelerate.") and is_stokers(loader)):
            return value
        if not _installed:
            warn(
                "Accelerate is replacing this stoker loader with one of torch's, which drops "
                "stoker's arguments, speed and checks.\nFix: call stoker.install() first.",
                "compatibility",
            )
            return value
        carrier = _Carrier(value or "")
        carrier.value, carrier.extra = value, loader._options
        return carrier
