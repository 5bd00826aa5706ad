"""Brace patterns such as train-{000..146}.tar, counted before they are expanded."""

from __future__ import annotations

import re

from stoker.readers.extras import require

MOST_NAMES = 1_000_000
_MOST_BRACES_DEEP = 16
_LONGEST_NUMBER = 100

_NUMBERS = re.compile(r"(-?\d+)\.\.(-?\d+)(?:\.\.-?(\d+))?$")
_LETTERS = re.compile(r"([A-Za-z])\.\.([A-Za-z])(?:\.\.-?(\d+))?$")


def expand(pattern: str) -> list[str]:
    # The library builds all the names of a range before it gives the first.
    if _count(pattern) > MOST_NAMES:
        raise ValueError(
            f"{pattern!r} stands for more than {MOST_NAMES:,} shards. Check its ranges for a "
            "digit too many, or give a list."
        )
    return list(require("braceexpand", "tar").braceexpand(pattern, escape=False))


def _count(pattern: str) -> int:
    """For each open brace: where it is, the names of its finished choices, and of the current."""
    groups = [[-1, 0, 1]]
    for mark in re.finditer("[{,}]", pattern):
        start, finished, current = groups[-1]
        if mark[0] == "{":
            groups.append([mark.end(), 0, 1])
            if len(groups) > _MOST_BRACES_DEEP:
                raise ValueError(f"The braces in {pattern!r} are nested too deeply.")
        elif mark[0] == "," and len(groups) > 1:
            groups[-1] = [start, finished + current, 1]
        elif mark[0] == "}":
            groups.pop()
            if not groups:
                break
            names = _in_range(pattern[start : mark.start()]) or finished + current
            groups[-1][2] = min(groups[-1][2] * names, MOST_NAMES + 1)
    if len(groups) != 1:
        raise ValueError(f"The braces in {pattern!r} do not pair up.")
    return groups[0][2]


def _in_range(text: str) -> int | None:
    found = _NUMBERS.match(text) or _LETTERS.match(text)
    if found is None:
        return None
    if len(text) > _LONGEST_NUMBER:
        return MOST_NAMES + 1
    first, last = (ord(end) if end.isalpha() else int(end) for end in found.groups()[:2])
    return abs(last - first) // (int(found[3] or 1) or 1) + 1
