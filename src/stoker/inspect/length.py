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
    method: Any = getattr(type(dataset), "__len__", None)
    if type(method) is not types.FunctionType or (read := _names_read(method.__code__)) is None:
        return told
    own = graph.attributes(dataset)
    values = [own.get(name, getattr(type(dataset), name, ...)) for name in read[0]]
    values += [method.__globals__.get(name, ...) for name in read[1]]
    return length_of(dataset) if all(type(value) in _PLAIN for value in values) else told


@functools.lru_cache(maxsize=256)
def _names_read(code: types.CodeType) -> tuple[list[str], list[str]] | None:
    """Its attributes and globals. None unless the code only does sums with them and their len()."""
    steps = list(dis.get_instructions(code))
    named = [step.argval for step in steps if step.opname == "LOAD_GLOBAL"]
    calls = sum(step.opname.startswith("CALL") for step in steps)
    if named.count("len") != calls or any(step.opname.startswith(_EFFECTS) for step in steps):
        return None
    attributes = [step.argval for step in steps if step.opname == "LOAD_ATTR"]
    return attributes, [name for name in named if name != "len"]
