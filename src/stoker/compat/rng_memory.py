"""The raw bytes of Python's and numpy's Mersenne Twisters, whose states are slow to export.

Neither documents its layout, so each is tried on a spare generator before it is trusted.
"""

from __future__ import annotations

import ctypes
import functools
import random
import struct
import sys
from typing import Any

import numpy as np

_STATE = struct.Struct("=625I")  # 624 words and a position
_HEAD_SIZE = 16


def python_bytes(generator: random.Random) -> bytes:
    header = object.__basicsize__
    size = random.Random.__mro__[1].__basicsize__
    return ctypes.string_at(id(generator) + header, size - header)


def python_head(generator: random.Random) -> memoryview:
    """A live view of its position and first words, which no draw leaves as they were."""
    return _view(generator, _HEAD_SIZE)


def python_words(raw: bytes) -> tuple[int, ...]:
    """The middle of getstate(), from `python_bytes`."""
    position, *words = _STATE.unpack_from(raw)
    return *words, position


def numpy_view(bits: Any) -> memoryview | None:
    """A live view of a bit generator's own memory, if its state is known to lie there."""
    kind: Any = type(bits)
    return _view(bits, _own_size(kind)) if _holds_its_state(kind) else None


def _own_size(kind: type) -> int:
    return kind.__basicsize__ - object.__basicsize__


def _view(owner: object, size: int) -> memoryview:
    memory = (ctypes.c_char * size).from_address(id(owner) + object.__basicsize__)
    memory.owner = owner  # type: ignore[attr-defined]
    return memoryview(memory).cast("B")


@functools.cache
def _holds_its_state(kind: Any) -> bool:
    is_numpys = kind.__module__.startswith("numpy.random.")
    if sys.implementation.name != "cpython" or not is_numpys:
        return False
    spare = kind(0)
    view = _view(spare, _own_size(kind))
    states = {view.tobytes()}
    for _ in range(8):
        np.random.Generator(spare).random(dtype=np.float32)  # half a word each
        states.add(view.tobytes())
    return len(states) == 9


def numpy_bytes(bits: Any) -> bytes:
    return ctypes.string_at(bits.ctypes.state_address, _STATE.size)


def _python_is_readable() -> bool:
    if sys.implementation.name != "cpython":  # only there is an id an address
        return False
    spare = random.Random(0)
    spare.random()
    *words, position = spare.getstate()[1]
    return python_bytes(spare).startswith(_STATE.pack(position, *words))


def _numpy_is_readable() -> bool:
    spare = np.random.MT19937(0)
    spare.random_raw()
    state = spare.state["state"]
    return numpy_bytes(spare) == _STATE.pack(*state["key"], state["pos"])


PYTHON_IS_READABLE = _python_is_readable()
NUMPY_IS_READABLE = _numpy_is_readable()
