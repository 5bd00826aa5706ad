"""Finds the images in a batch."""

from __future__ import annotations

import copy
from collections.abc import Callable, MutableMapping
from typing import Any


def map_leaves(
    batch: Any, is_wanted: Callable[[Any], bool], change: Callable[[Any], Any], problem: str
) -> Any:
    """A batch of the same structure with each wanted part changed. Finding none is an error."""
    found = False

    def visit(node: Any) -> Any:
        nonlocal found
        if is_wanted(node):
            found = True
            return change(node)
        if isinstance(node, MutableMapping):
            changed = copy.copy(node)
            changed.update({key: visit(value) for key, value in node.items()})
            return changed
        if isinstance(node, tuple) and hasattr(node, "_fields"):
            return type(node)(*map(visit, node))
        return type(node)(map(visit, node)) if isinstance(node, list | tuple) else node

    result = visit(batch)
    if not found:
        raise TypeError(problem)
    return result
