"""Accelerate, and so the Hugging Face Trainer, builds new loaders from torch's arguments alone."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from stoker import options, ranks
from stoker.errors import warn
from stoker.frameworks.patching import after_import, is_stokers, wrap

_Original = Callable[..., Any]
_LOADERS = "accelerate.data_loader"
_EPOCH = "accelerate_iteration"

_installed = False


def install() -> None:
    global _installed
    _installed = True
    after_import(_LOADERS, _hook_loaders)
    after_import("accelerate.checkpointing", _hook_checkpoints)


def _hook_loaders(module: Any) -> None:
    wrap(module, "prepare_data_loader", _rebuild)
    wrap(module, "skip_first_batches", _rebuild)
    adapter = getattr(module, "DataLoaderAdapter", None)
    wrap(adapter, "_update_state_dict", _update_state)
    wrap(adapter, "load_state_dict", _load_state)
    wrap(getattr(module, "DataLoaderDispatcher", None), "_fetch_batches", _fetch_for_all_ranks)


def _hook_checkpoints(module: Any) -> None:
    wrap(module, "save_accelerator_state", _save_checkpoint)
    wrap(module, "load_accelerator_state", _load_checkpoint)


def _inner(loader: Any) -> Any:
    """The loader inside Accelerate's wrappers."""
    if type(loader).__name__ == "MpDeviceLoaderWrapper":
        loader = loader.dataloader
    return getattr(loader, "base_dataloader", loader)


def _rebuild(build: _Original, *args: Any, **kwargs: Any) -> Any:
    call = inspect.signature(build).bind(*args, **kwargs)
    old = _inner(call.arguments["dataloader"])
    if not is_stokers(old):
        return build(*args, **kwargs)
    # The flag would make it torchdata's loader. Ours speaks the same protocol.
    if stateful := call.arguments.get("use_stateful_dataloader", False):
        call.arguments["use_stateful_dataloader"] = False
    built = build(*call.args, **call.kwargs)
    if is_stokers(new := _inner(built)):
        for name in options.Options._fields:
            setattr(new, name, getattr(old._options, name))
        if stateful:
            built.use_stateful_dataloader = True
        if "dl_state_dict" in vars(built):
            built.dl_state_dict = new.state_dict()
    return built


def _update_state(update: _Original, adapter: Any) -> None:
    update(adapter)
    if is_stokers(_inner(adapter)) and "iteration" in vars(adapter):
        adapter.dl_state_dict[_EPOCH] = adapter.iteration + adapter.end_of_dataloader


def _load_state(load: _Original, adapter: Any, state_dict: Any) -> None:
    """Accelerate gives samplers its own count of epochs, which would start again from 0."""
    load(adapter, state_dict)
    if is_stokers(_inner(adapter)):
        adapter.dl_state_dict = dict(state_dict)
        adapter.iteration = state_dict.get(_EPOCH, 0)


def _fetch_for_all_ranks(fetch: _Original, dispatcher: Any, iterator: Any) -> Any:
    """It reads a batch for each rank ahead, and can take them off only a state of torchdata's."""
    if not is_stokers(_inner(dispatcher)):
        return fetch(dispatcher, iterator)
    dispatcher._update_state_dict()
    before = dispatcher.dl_state_dict
    fetched = fetch(dispatcher, iterator)
    dispatcher.dl_state_dict = before
    return fetched


def _save_checkpoint(save: _Original, *args: Any, **kwargs: Any) -> Any:
    """All ranks would write their states to one file at once. It is kept for rank 0's."""
    given = inspect.signature(save).bind(*args, **kwargs).arguments
    files = _files_of_this_rank(given["output_dir"], given["dataloaders"])
    for file, loader in files.items():
        torch.save(loader.state_dict(), file)
    with _passed_over(list(files.values())):
        return save(*args, **kwargs)


def _load_checkpoint(load: _Original, *args: Any, **kwargs: Any) -> Any:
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


class ReadToRebuild:
    """An attribute that nothing of Accelerate's reads, except to copy it to a new loader."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __set__(self, loader: Any, value: Any) -> None:
        vars(loader)[self._name] = value

    def __get__(self, loader: Any, owner: type | None = None) -> Any:
        if loader is None:
            return self
        if self._name not in vars(loader):
            raise AttributeError(self._name)
        if not _installed and sys._getframe(1).f_globals.get("__name__") == _LOADERS:
            warn(
                "Accelerate is replacing this stoker loader with one of torch's, which drops "
                "stoker's arguments, speed and checks.\nFix: call stoker.install() first."
            )
        return vars(loader)[self._name]
