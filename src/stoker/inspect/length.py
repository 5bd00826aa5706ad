"""An IterableDataset's length, where asking for it can have no effect.

torch asks only in len(loader), and some datasets count themselves by reading everything.
"""

from __future__ import annotations

import dis
import functools
import types
from typing import Any

import numpy as np
import torch

from stoker.fetch.spec import length_of
from stoker.inspect import graph

_PLAIN = (*graph.ATOMS, *graph.CONTAINERS, np.ndarray, np.int64, torch.Tensor)
_EFFECTS = ("STORE_ATTR", "STORE_SUBSCR", "STORE_GLOBAL", "STORE_DEREF", "GET_ITER", "INPLACE")


def known_length(dataset: Any, told: int | None) -> int | None:
    """`told` is what it last answered to len(loader)."""
    code = getattr(getattr(type(dataset), "__len__", None), "__code__", None)
    if code is None or (names := _attributes_read(code)) is None:
        return told
    own = graph.attributes(dataset)
    values = (own.get(name, getattr(type(dataset), name, ...)) for name in names)
    return length_of(dataset) if all(type(value) in _PLAIN for value in values) else told


@functools.lru_cache(maxsize=256)
def _attributes_read(code: types.CodeType) -> list[str] | None:
    """None unless the code only does sums with attributes and their len()."""
    steps = list(dis.get_instructions(code))
    named = [step.argval for step in steps if step.opname == "LOAD_GLOBAL"]
    calls = sum(step.opname.startswith("CALL") for step in steps)
    if named != ["len"] * calls or any(step.opname.startswith(_EFFECTS) for step in steps):
        return None
    return [step.argval for step in steps if step.opname == "LOAD_ATTR"]
