"""Classes and functions that a spawned worker received by value, and so cannot name in a pickle.

When one comes back inside a batch, it travels as a token, and the training process gets its own
class again rather than a copy.
"""

from __future__ import annotations

import marshal
import types
import weakref
from typing import Any

_sent: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_received: dict[int, Any] = {}
_tokens: dict[int, int] = {}  # by the id of the copy


def remember_sent(definition: Any) -> int:
    _sent[id(definition)] = definition
    return id(definition)


def remember_received(definitions: dict[int, Any]) -> None:
    _received.update(definitions)
    _tokens.update({id(definition): token for token, definition in definitions.items()})


def reduce(value: object) -> tuple[Any, ...] | None:
    if id(value) in _tokens:
        return _look_up, (_tokens[id(value)],)
    if id(value) in _sent:
        return _look_up, (id(value),)
    return None


def reduce_code(code: types.CodeType) -> tuple[Any, ...]:
    """Recent cloudpickles drop the file's name, which tracebacks and stall reports need."""
    return marshal.loads, (marshal.dumps(code),)


def _look_up(token: int) -> Any:
    return _received[token] if token in _received else _sent[token]
