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

    def visit(part: Any) -> Any:
        nonlocal found
        if is_wanted(part):
            found = True
            return change(part)
        if isinstance(part, MutableMapping):
            changed = copy.copy(part)
            changed.update({key: visit(value) for key, value in part.items()})
            return changed
        if isinstance(part, tuple) and hasattr(part, "_fields"):
            return type(part)(*map(visit, part))
        return type(part)(map(visit, part)) if isinstance(part, list | tuple) else part

    result = visit(batch)
    if not found:
        raise TypeError(problem)
    return result
