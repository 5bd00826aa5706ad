"""The raw bytes of Python's and numpy's Mersenne Twisters, whose states are slow to export.

Neither documents its layout, so each is tried on a spare generator before it is trusted.
"""

from __future__ import annotations

import ctypes
import random
import struct
import sys
from typing import Any

import numpy as np

_STATE = struct.Struct("=625I")  # 624 words and a position


def python_bytes(generator: random.Random) -> bytes:
    header, size = object.__basicsize__, random.Random.__mro__[1].__basicsize__
    return ctypes.string_at(id(generator) + header, size - header)


def numpy_bytes(bits: Any) -> bytes:
    return ctypes.string_at(bits.ctypes.state_address, _STATE.size)


def _python_is_readable() -> bool:
    if sys.implementation.name != "cpython":  # only there is an id an address
        return False
    spare = random.Random(0)
    spare.random()
    *words, position = spare.getstate()[1]
    found = python_bytes(spare)
    return _STATE.pack(position, *words) in found or _STATE.pack(*words, position) in found


def _numpy_is_readable() -> bool:
    spare = np.random.MT19937(0)
    spare.random_raw()
    state = spare.state["state"]
    return numpy_bytes(spare) == _STATE.pack(*state["key"], state["pos"])


PYTHON_IS_READABLE, NUMPY_IS_READABLE = _python_is_readable(), _numpy_is_readable()
