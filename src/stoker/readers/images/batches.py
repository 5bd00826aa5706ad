"""Finds the images in a batch."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, MutableMapping
from typing import Any


def map_leaves(
    batch: Any, is_wanted: Callable[[Any], bool], change: Callable[[Any], Any], problem: str
) -> Any:
    """A batch of the same structure with each wanted part changed. Finding none is an error."""
    changed: list[bool] = []
    result = _map(batch, is_wanted, change, changed)
    if not changed:
        raise TypeError(problem)
    return result


def _map(
    node: Any, is_wanted: Callable[[Any], bool], change: Callable[[Any], Any], changed: list[bool]
) -> Any:
    """Not a closure that calls itself, which only the cycle collector would free."""
    visit = functools.partial(_map, is_wanted=is_wanted, change=change, changed=changed)
    if is_wanted(node):
        changed.append(True)
        return change(node)
    if isinstance(node, MutableMapping):
        result = copy.copy(node)
        result.update({key: visit(value) for key, value in node.items()})
        return result
    if isinstance(node, tuple) and hasattr(node, "_fields"):
        return type(node)(*map(visit, node))
    return type(node)(map(visit, node)) if isinstance(node, list | tuple) else node
