"""Finds the sample and the field behind an error that names neither."""

from __future__ import annotations

import itertools
import numbers
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from stoker.errors import show

_MAX_DEPTH = 8
_MAX_FIELDS = 1000
_MAX_VISITS = 100_000
MAX_NESTING = 100  # always within Python's default recursion limit


def bottomless(samples: Sequence[Any], keys: Sequence[Any]) -> str | None:
    """Describe the first sample that contains itself, or is nested too deeply."""
    for key, sample in zip(keys, samples, strict=True):
        if found := lacks_bottom(sample, "sample"):
            return f"In sample {show(key)}, {found}"
    return None


def lacks_bottom(value: Any, name: str) -> str | None:
    trail = [(id(value), name, iter(_fields(value, attributes=True)))]
    for _ in range(_MAX_VISITS):
        if not trail:
            break
        step, field = next(trail[-1][2], (None, None))
        if step is None:
            trail.pop()
        elif any(id(field) == above for above, _, _ in trail):
            path = "".join(part for _, part, _ in trail[:_MAX_DEPTH]) + step
            return f"{path} contains itself. Remove that reference before returning it."
        elif len(trail) > MAX_NESTING:
            return f"the {name} is nested over {MAX_NESTING} levels deep. Flatten it."
        else:
            trail.append((id(field), step, iter(_fields(field, attributes=True))))
    return None


def odd_one_out(samples: Sequence[Any], keys: Sequence[Any]) -> str | None:
    """Describe the first sample whose form differs from most of its batch."""
    forms = [
        dict(itertools.islice(_form(sample, "sample"), _MAX_FIELDS * 10)) for sample in samples
    ]
    for path in dict.fromkeys(path for form in forms for path in form):
        column = [form.get(path, "missing") for form in forms]
        usual = Counter(column).most_common(1)[0][0]
        for key, found in zip(keys, column, strict=True):
            if found != usual:
                return (
                    f"In sample {show(key)}, {path} is {found}, but in sample "
                    f"{show(keys[column.index(usual)])} it is {usual}. Make the samples alike, "
                    "or pass a collate_fn that can combine them."
                )
    return None


def refused_field(
    samples: Sequence[Any], keys: Sequence[Any], attempt: Callable[[Any], object]
) -> str | None:
    """Describe the innermost field of the first sample on which `attempt` raises."""
    for key, sample in zip(keys, samples, strict=True):
        if found := innermost_refused(sample, "sample", attempt):
            return f"In sample {show(key)}, {found}"
    return None


def innermost_refused(value: Any, path: str, attempt: Callable[[Any], object]) -> str | None:
    if not _raises(attempt, value):
        return None
    seen = {id(value)}
    for _ in range(_MAX_DEPTH):
        for step, field in _fields(value, attributes=True):
            if id(field) not in seen and _raises(attempt, field):
                value = field
                path = path + step
                seen.add(id(field))
                break
        else:
            break
    return f"{path} is of type {type(value).__name__}"


def _raises(attempt: Callable[[Any], object], value: Any) -> bool:
    try:
        attempt(value)
    except Exception:
        return True
    return False


def _fields(value: Any, *, attributes: bool = False) -> list[tuple[str, Any]]:
    if isinstance(value, Mapping):
        return [(f"[{show(key)}]", value[key]) for key in list(value)[:_MAX_FIELDS]]
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return [(f".{name}", field) for name, field in zip(value._fields, value, strict=True)]
    if isinstance(value, list | tuple):
        return [(f"[{place}]", field) for place, field in enumerate(value[:_MAX_FIELDS])]
    if attributes and not isinstance(value, type):
        return [(f".{name}", field) for name, field in getattr(value, "__dict__", {}).items()]
    return []


def _form(value: Any, path: str, depth: int = 0) -> Iterator[tuple[str, str]]:
    if isinstance(value, torch.Tensor) and (value.is_nested or value.layout is not torch.strided):
        yield path, "a sparse or nested tensor"
    elif isinstance(value, torch.Tensor | np.ndarray):
        kind = "a tensor" if isinstance(value, torch.Tensor) else "an array"
        yield path, f"{kind} of shape {tuple(value.shape)} and type {value.dtype}"
    elif isinstance(value, list | tuple):
        yield path, f"a sequence of {len(value)}"
    elif isinstance(value, numbers.Real):
        yield path, "a number"
    else:
        yield path, "None" if value is None else f"of type {type(value).__name__}"
    if depth < _MAX_DEPTH:
        for step, field in _fields(value):
            yield from _form(field, path + step, depth + 1)
