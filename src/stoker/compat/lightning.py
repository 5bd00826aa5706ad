"""Lightning keeps a loader's class and arguments, but not always its place.

It saves a stream's state after reading a batch ahead. It loads a state before it has given the
sampler its epoch, even if it is about to start another epoch, and not at all from a checkpoint
taken at an epoch's end. So the states are held back until the first step after the checkpoint.
"""

from __future__ import annotations

import sys
from typing import Any

from stoker.compat import patching, torch_private
from stoker.compat.patching import Original, after_import, has_stokers_state
from stoker.errors import warn

_SUPPORT = patching.Support("Lightning", oldest=(2, 2), newest_major=2)
_STATES = "combined_loader"
_MAX_FRAMES_TO_LIGHTNING = 6

_unhooked = {"lightning.pytorch", "pytorch_lightning"}
_untold: dict[str, list[str]] = {}  # by package, what it lacks; told when it first meets a loader


def install() -> None:
    for package in list(_unhooked):
        after_import(f"{package}.trainer.trainer", lambda _: _hook_if_imported())


def meet_loader() -> None:
    """Lightning asks each loader for its length before it reads or resumes any."""
    if _unhooked:
        _hook_if_imported()
    if _untold and (package := _calling_package()):
        if missing := _untold.pop(package):
            warn(
                f"{_SUPPORT.lacks(package, missing)} to resume a loader exactly. "
                "After a resume, batches may be repeated, skipped or shuffled differently.\n"
                "Fix: use a Lightning from 2.2 to 2.6, or upgrade stoker.",
                "checkpoint",
            )
        else:
            _SUPPORT.warn_outside(package)


def _calling_package() -> str | None:
    frame: Any = sys._getframe(2)
    for _ in range(_MAX_FRAMES_TO_LIGHTNING):
        module = str(frame.f_globals.get("__name__"))
        if package := next((name for name in _untold if module.startswith(f"{name}.")), None):
            return package
        frame = frame.f_back or frame
    return None


def _hook_if_imported() -> None:
    for package in list(_unhooked):
        if hasattr(sys.modules.get(f"{package}.trainer.trainer"), "Trainer"):
            _unhooked.discard(package)
            _untold[package] = _hook(package)


def _hook(package: str) -> list[str]:
    fit_loop, epoch_loop, fetcher, combined = (
        getattr(sys.modules.get(f"{package}.{module}"), name, None)
        for module, name in (
            ("loops.fit_loop", "_FitLoop"),
            ("loops.training_epoch_loop", "_TrainingEpochLoop"),
            ("loops.fetchers", "_DataFetcher"),
            ("utilities.combined_loader", "CombinedLoader"),
        )
    )
    used = {
        "_combined_loader _combined_loader_states_to_load _data_fetcher epoch_loop": fit_loop,
        "_num_ready_batches_reached batch_progress": epoch_loop,
        "combined_loader length fetched done": fetcher,
        "flattened _mode _iterator _load_state_dicts": combined,
    }
    return patching.wrap_all(
        [
            (fit_loop, "on_save_checkpoint", _save),
            (fit_loop, "_load_combined_loader_states", _hold_back),
            (epoch_loop, "on_run_start", _start_epoch),
            (fetcher, "__next__", _fetch),
        ],
        needs=[(owner, name) for names, owner in used.items() for name in names.split()],
    )


def drop_wrong_record(loader: Any, stokers_class: type) -> None:
    """Lightning records the arguments of the loader classes that exist when it calls a hook.

    If stoker's is first imported inside the hook, those are the ones that it passed to torch's.
    With no record, Lightning rebuilds the loader from its attributes.
    """
    if "__pl_saved_args" in vars(loader) and "__old__init__" not in vars(stokers_class):
        for name in [name for name in vars(loader) if name.startswith("__pl_saved_")]:
            del vars(loader)[name]


def _all_stokers(combined: Any) -> bool:
    return combined is not None and all(map(has_stokers_state, combined.flattened))


def _fetch(fetch: Original, fetcher: Any) -> Any:
    combined = fetcher.combined_loader
    is_training = combined._mode != "sequential"
    if fetcher.length is None and is_training and any(map(has_stokers_state, combined.flattened)):
        fetcher._stoker_states_before = [
            loader.state_dict() for loader in combined.flattened if has_stokers_state(loader)
        ]
    try:
        return fetch(fetcher)
    finally:
        for loader in filter(patching.inherits_stokers_state, combined.flattened):
            # Lightning trains on all that it fetches.
            loader._stoker_state.checkpointer.cancel_reload()


def _save(save: Original, loop: Any) -> Any:
    saved = save(loop)
    fetcher = loop._data_fetcher
    if _STATES not in saved and _all_stokers(loop._combined_loader):
        _warn_of_lost_place("leaves the loader's state out of its checkpoint")
    elif held := getattr(loop, "_stoker_held", None):
        saved[_STATES] = held
    elif _all_stokers(loop._combined_loader) and loop.epoch_loop._num_ready_batches_reached():
        saved[_STATES] = [_state_after_epoch(loader) for loader in loop._combined_loader.flattened]
    elif getattr(fetcher, "batches", None) and hasattr(fetcher, "_stoker_states_before"):
        before = iter(fetcher._stoker_states_before)
        stateful = filter(_is_stateful, fetcher.combined_loader.flattened)
        saved[_STATES] = [
            next(before) if has_stokers_state(loader) else state
            for loader, state in zip(stateful, saved[_STATES], strict=True)
        ]
    return saved


def _state_after_epoch(loader: Any) -> Any:
    """Lightning counts batches and never asks for one more, so the loader sees no end."""
    length = torch_private.length_told(loader)
    return loader._stoker_state.checkpointer.save(
        loader._stoker_config(), length, epoch_is_over=True
    )


def _is_stateful(loader: Any) -> bool:
    return hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")


def _hold_back(load: Original, loop: Any) -> None:
    if loop._combined_loader_states_to_load and _all_stokers(loop._combined_loader):
        loop._stoker_held = loop._combined_loader_states_to_load
        loop._combined_loader_states_to_load = []
        if not hasattr(loop.epoch_loop, "restarted_on_train_batch_end"):
            _count_saved_batch(loop.epoch_loop.batch_progress)
    else:
        load(loop)


def _count_saved_batch(progress: Any) -> None:
    """Before 2.5, a batch on whose end the checkpoint was taken is trained on, but not counted."""
    if progress.current.processed == progress.current.completed + 1:
        progress.increment_completed()


def _start_epoch(start: Original, loop: Any, fetcher: Any) -> None:
    fit_loop = loop.trainer.fit_loop
    combined = fetcher.combined_loader
    held = getattr(fit_loop, "_stoker_held", None)
    if not held:
        start(loop, fetcher)
        return
    if getattr(loop, "restarted_on_train_batch_end", False) and loop.batch_progress.is_last_batch:
        loop.batch_progress.reset_on_run()  # Lightning does so only if it knows the length
    if loop._num_ready_batches_reached():
        start(loop, fetcher)
        fetcher.batches = []
        fetcher.done = True  # it has only to end the epoch that it resumes
        return
    done = loop.batch_progress.current.ready
    fit_loop._stoker_held = None
    iterator = combined._iterator
    if done:
        combined._load_state_dicts(held)
    else:
        _load_between_epochs(combined, held)
    start(loop, fetcher)
    if combined._iterator is iterator:  # made before the states were loaded
        iter(fetcher)
        fetcher.fetched += done
    plain = (loader for loader in combined.flattened if not loader._stoker_overrides)
    if any(loader._stoker_state.checkpointer.plan is not None for loader in plain):
        _warn_of_lost_place("has begun the epoch without the loader's state")


def _warn_of_lost_place(what: str) -> None:
    warn(
        f"This release of Lightning {what}, so a resume may repeat or skip batches.\n"
        "Fix: upgrade stoker, or use a Lightning that its documentation names.",
        "checkpoint",
    )


def _load_between_epochs(combined: Any, states: list[Any]) -> None:
    samplers = [loader._stoker_config().sampler for loader in combined.flattened]
    set_already = [sampler.counters() for sampler in samplers]
    try:
        combined._load_state_dicts(states)
    except (ValueError, RuntimeError) as error:
        # Going on with other data is fine here, as it is with torch's loader: no place is lost.
        warn(
            f"The checkpoint's loader state is not used, and a new epoch starts. {error}",
            "checkpoint",
        )
        return
    for loader, state in zip(combined.flattened, states, strict=True):
        if state.get("batches"):  # its epoch was stopped early, and Lightning does not go back
            iter(loader)
    for sampler, epochs in zip(samplers, set_already, strict=True):
        loaded = sampler.counters()
        sampler.set_counters(
            {key: at for key, at in epochs.items() if key[1] != "seed" and at > loaded.get(key, 0)}
        )
