"""How much of a say a dataset's index has in the sample that it gives."""

from __future__ import annotations

import enum
import types
from typing import Any

from stoker.safety import bytecode
from stoker.safety.usage import methods


class KeyUse(enum.IntEnum):
    NONE = 0  # at most tested, logged or put in an error
    RETURNED = 1  # part of the sample, but not what finds it
    SELECTS = 2


def key_use(dataset: Any) -> KeyUse:
    found = methods(dataset, "__getitems__") or methods(dataset, "__getitem__")
    return _argument_use(found, dataset, 0, depth=5)


def _argument_use(found: list[types.FunctionType], owner: Any, place: int, depth: int) -> KeyUse:
    if not found or depth == 0 or place + 1 >= found[0].__code__.co_argcount:
        return KeyUse.SELECTS
    code = found[0].__code__
    name, reading = code.co_varnames[place + 1], bytecode.read(code)
    if name in reading.selecting:
        return KeyUse.SELECTS
    uses = [KeyUse.RETURNED if name in reading.returned else KeyUse.NONE]
    for variable, callee, callee_place in reading.handed_on:
        if variable == name:
            helpers = []
            if callee == (bytecode.SUPER, code.co_name):
                helpers = found[1:]
            elif len(callee) == 2 and callee[0] == code.co_varnames[0]:
                helpers = methods(owner, callee[1])
            use = _argument_use(helpers, owner, callee_place, depth - 1)
            # What a helper returns is followed no further, and may be a path or a position.
            uses.append(KeyUse.SELECTS if use and callee[0] != bytecode.SUPER else use)
    return max(uses)
