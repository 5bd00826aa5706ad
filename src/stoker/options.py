"""Checks the values of the arguments that stoker adds."""

from __future__ import annotations

import numbers
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import torch

from stoker.errors import show
from stoker.fetching.job import ErrorPolicy, Threads
from stoker.fetching.progress import MOST_LANES
from stoker.system import cores


class Options(NamedTuple):
    schedule: Literal["batch", "sample"] | None
    threads: Threads
    device: Any
    batch_transform: Callable[[Any], Any] | None
    on_error: ErrorPolicy
    max_errors: int
    max_restarts: int
    stall_warning: float
    memory_limit: int | None


class _Rule(NamedTuple):
    accepts: str
    types: tuple[type, ...]
    allows: Callable[[Any], bool]


_COUNT = _Rule("an integer of 0 or more", (numbers.Integral,), lambda value: value >= 0)
_RULES = {
    "schedule": _Rule(
        'None, "batch" or "sample"',
        (str, type(None)),
        lambda value: value in (None, "batch", "sample"),
    ),
    "threads": _Rule(
        f'"auto" or an integer from 1 to {MOST_LANES}',
        (numbers.Integral, str),
        lambda value: value == "auto" if isinstance(value, str) else 1 <= value <= MOST_LANES,
    ),
    "batch_transform": _Rule(
        "None or a callable", (object,), lambda value: value is None or callable(value)
    ),
    "on_error": _Rule(
        '"raise", "skip" or "replace"', (str,), lambda value: value in ("raise", "skip", "replace")
    ),
    "max_errors": _COUNT,
    "max_restarts": _COUNT,
    "stall_warning": _Rule(
        "a number of seconds above 0 (math.inf for no reports)",
        (numbers.Real,),
        lambda value: value > 0,
    ),
    "memory_limit": _Rule(
        "None or a number of bytes above 0",
        (numbers.Real, type(None)),
        lambda value: value is None or 1 <= value < float("inf"),
    ),
}


class AutoWorkers(int):
    """num_workers="auto", as the number it starts from: frameworks compare it and pass it on."""


def resolve(name: str, value: Any) -> Any:
    """What a loader stores when `name` is set to `value`."""
    if name == "num_workers" and isinstance(value, str):
        if value != "auto":  # TypeError is what torch raises for a string
            raise TypeError(f'num_workers must be an integer or "auto", but got {show(value)}')
        return AutoWorkers(cores.available())
    if name == "device" and value is not None:
        return _usable_device(value)
    if name in _RULES:
        _check(name, _RULES[name], value)
    return value


def _usable_device(value: Any) -> torch.device:
    """Asks without starting CUDA, which would keep forked workers from using it."""
    try:
        device = torch.device(value)
    except (RuntimeError, TypeError) as error:
        raise ValueError(
            f'device must be None or a torch device such as "cuda:0", but got device={show(value)}'
            f" ({str(error).splitlines()[0]})"
        ) from None
    if device.type not in ("cpu", "meta"):
        backend = getattr(torch, device.type, None)
        count = backend.device_count() if hasattr(backend, "device_count") else 0  # type: ignore[union-attr]
        if (device.index or 0) >= count:
            raise ValueError(
                f"device={show(value)} is not available: torch finds {count} {device.type} "
                "devices. Check the driver and the torch build, or pass device=None."
            )
    return device


def _check(name: str, rule: _Rule, value: Any) -> None:
    right_type = isinstance(value, rule.types) and type(value) is not bool
    if not right_type or not rule.allows(value):
        # Also for a wrong type, as torch does for batch_size and drop_last.
        raise ValueError(f"{name} must be {rule.accepts}, but got {name}={show(value)}")
