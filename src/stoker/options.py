"""Checks the values of the arguments that stoker adds."""

from __future__ import annotations

import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

from stoker.errors import show


class _Rule(NamedTuple):
    accepts: str
    types: tuple[type, ...]
    allows: Callable[[Any], bool]


_COUNT = _Rule("an integer of 0 or more", (numbers.Integral,), lambda value: value >= 0)
_RULES = {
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


def check(name: str, value: Any) -> None:
    if (rule := _RULES.get(name)) is None:
        return
    right_type = isinstance(value, rule.types) and (bool in rule.types or type(value) is not bool)
    if not right_type or not rule.allows(value):
        # Also for a wrong type, as torch does for batch_size and drop_last.
        raise ValueError(f"{name} must be {rule.accepts}, but got {name}={show(value)}")
