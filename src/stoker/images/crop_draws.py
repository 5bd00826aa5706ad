"""RandomResizedCrop's draws, with fewer calls into torch. They cost as much as its resize does.

The library's own function still runs, and so decides what is drawn. Only its `torch` is a stand-in,
which makes the same draws into tensors that it keeps.
"""

from __future__ import annotations

import functools
import threading
import types
from collections.abc import Callable
from typing import Any

import torch
from PIL import Image

_SAMPLE_SIZES = (500, 375), (9, 400), (31, 32)


class _Scalars(threading.local):
    """One thread's tensors to draw into, kept because making them costs more than the draw."""

    def __init__(self) -> None:
        with torch.inference_mode(False):
            self.real = torch.empty(1, dtype=torch.float32, device="cpu")
            self.whole = torch.empty(1, dtype=torch.int64, device="cpu")


_scalars = _Scalars()


@functools.lru_cache(64)
def _logarithms(values: tuple[float, ...]) -> list[float]:
    return torch.log(torch.tensor(values)).tolist()


_QUICK = types.SimpleNamespace(
    tensor=tuple,
    log=_logarithms,
    empty=lambda size: _scalars.real,
    exp=torch.Tensor.exp_,
    randint=lambda low, high, size: _scalars.whole.random_(low, high),
)


def _with_torch(function: Any, stand_in: Any) -> Callable[..., Any]:
    return types.FunctionType(function.__code__, {**function.__globals__, "torch": stand_in})


def _drawing_from(generator: torch.Generator, *, is_quick: bool) -> Any:
    """For the self-test, which must leave the global generator alone."""

    def empty(size: int) -> Any:
        tensor = _QUICK.empty(size) if is_quick else torch.empty(size)
        return types.SimpleNamespace(
            uniform_=functools.partial(tensor.uniform_, generator=generator)
        )

    def randint(low: int, high: int, size: tuple[int]) -> torch.Tensor:
        if is_quick:
            return _scalars.whole.random_(low, high, generator=generator)
        return torch.randint(low, high, size, generator=generator)

    rest = {name: getattr(_QUICK if is_quick else torch, name) for name in vars(_QUICK)}
    return types.SimpleNamespace(**rest | {"empty": empty, "randint": randint})


@functools.cache
def quicker(get_params: Any) -> Callable[..., Any] | None:
    """None if this version of the function does something that the stand-in does not."""
    outcomes = []
    for is_quick in (False, True):
        generator = torch.Generator().manual_seed(0)
        function = _with_torch(get_params, _drawing_from(generator, is_quick=is_quick))
        try:
            boxes = [function(Image.new("1", n), (0.08, 1.0), (0.75, 4 / 3)) for n in _SAMPLE_SIZES]
        except (AttributeError, TypeError):
            return None
        outcomes.append((boxes, torch.rand(1, generator=generator).item()))
    return _with_torch(get_params, _QUICK) if outcomes[0] == outcomes[1] else None
