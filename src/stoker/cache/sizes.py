"""Sizes as users write them. The command line uses this too, so it must not import torch."""

from __future__ import annotations

import math
import numbers
import re

FORMS = 'None, a number of bytes above 0, or a size such as "512M", "8G" or "1.5GiB"'

_UNITS = {"": 1, "k": 2**10, "m": 2**20, "g": 2**30, "t": 2**40}
_SIZE = re.compile(r"(\d{1,20}(?:\.\d{0,20})?|\.\d{1,20}) *(?:([kmgt])i?)?b?", re.ASCII)


def parse_size(value: object) -> int | None:
    """The number of bytes, or None if this is no size of a byte or more."""
    if isinstance(value, str):
        found = _SIZE.fullmatch(value.strip().lower())
        value = found and float(found[1]) * _UNITS[found[2] or ""]
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        return None
    size: float = value  # type: ignore[assignment]
    return int(size) if 1 <= size < math.inf else None
