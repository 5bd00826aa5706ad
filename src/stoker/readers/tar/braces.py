"""Brace patterns such as train-{000..146}.tar, counted before they are expanded."""

from __future__ import annotations

import re
from dataclasses import dataclass

from stoker.readers.extras import require

MAX_NAMES = 1_000_000
MAX_DEPTH = 16
MAX_RANGE_LENGTH = 100

_NUMBERS = re.compile(r"(-?\d+)\.\.(-?\d+)(?:\.\.-?(\d+))?$")
_LETTERS = re.compile(r"([A-Za-z])\.\.([A-Za-z])(?:\.\.-?(\d+))?$")


def expand(pattern: str) -> list[str]:
    # The library builds all the names of a range before it gives the first.
    if _count(pattern) > MAX_NAMES:
        raise ValueError(
            f"{pattern!r} stands for more than {MAX_NAMES:,} shards. Check its ranges for a "
            "digit too many, or give a list."
        )
    return list(require("braceexpand", "tar").braceexpand(pattern, escape=False))


@dataclass
class _Group:
    """A brace that is still open."""

    start: int
    finished: int = 0  # names that its choices so far stand for
    current: int = 1  # and the choice that is being read


def _count(pattern: str) -> int:
    groups = [_Group(-1)]
    for symbol in re.finditer("[{,}]", pattern):
        group = groups[-1]
        if symbol[0] == "{":
            groups.append(_Group(symbol.end()))
            if len(groups) > MAX_DEPTH:
                raise ValueError(f"The braces in {pattern!r} are nested too deeply.")
        elif symbol[0] == "," and len(groups) > 1:
            group.finished = group.finished + group.current
            group.current = 1
        elif symbol[0] == "}":
            groups.pop()
            if not groups:
                break
            names = (
                _in_range(pattern[group.start : symbol.start()]) or group.finished + group.current
            )
            groups[-1].current = min(groups[-1].current * names, MAX_NAMES + 1)
    if len(groups) != 1:
        raise ValueError(f"The braces in {pattern!r} do not pair up.")
    return groups[0].current


def _in_range(text: str) -> int | None:
    found = _NUMBERS.match(text) or _LETTERS.match(text)
    if found is None:
        return None
    if len(text) > MAX_RANGE_LENGTH:
        return MAX_NAMES + 1
    first, last = (ord(end) if end.isalpha() else int(end) for end in found.groups()[:2])
    return abs(last - first) // (int(found[3] or 1) or 1) + 1
