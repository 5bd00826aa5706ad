"""Notices a dataset whose samples depend on what their worker has loaded before."""

from __future__ import annotations

import itertools
import types
from collections import Counter, deque
from typing import Any

from stoker.inspect import graph
from stoker.safety import bytecode
from stoker.safety.analysis import DatasetAnalysis
from stoker.safety.rules import cursors

_MAX_OWNERS = 64
_READING_BACK = frozenset({bytecode.ARGUMENT, bytecode.ITEM, bytecode.LOOP, "copy"})


class HistoryWatch:
    """The lists and counters of a dataset, watched for one that loading changes and reads back.

    A cache is keyed, or is filled once. What keeps changing, such as a buffer of recent samples,
    makes a sample depend on what its worker has loaded before.
    """

    def __init__(self, analysis: DatasetAnalysis) -> None:
        self._analysis = analysis
        own = (node for node in analysis.nodes if node.held and graph.is_users(type(node.value)))
        self._owners = list(itertools.islice(own, _MAX_OWNERS))
        self._last = self._look()
        self._changes = Counter[tuple[int, str]]()
        self._batches = 0

    def is_due(self) -> bool:
        """After batches 1, 2, 4, 8 and so on."""
        self._batches += 1
        return bool(self._owners) and not self._batches & (self._batches - 1)

    def _look(self) -> dict[tuple[int, str], object]:
        found: dict[tuple[int, str], object] = {}
        for number, node in enumerate(self._owners):
            for name, value in graph.attributes(node.value).items():
                if type(value) in (int, float):
                    found[number, name] = value
                elif type(value) in (list, deque):
                    found[number, name] = len(value), id(value[-1]) if value else 0
        return found

    def carrier(self) -> str | None:
        """The path of one that has changed for the second time, and that is read back."""
        before = self._last
        self._last = self._look()
        for (number, name), now in self._last.items():
            if before.get((number, name), now) != now:
                self._changes[number, name] += 1
                node = self._owners[number]
                if self._changes[number, name] == 2 and self._is_read_back(node.value, name):
                    return f"{node.path}.{name}"
        return None

    def _is_read_back(self, owner: Any, name: str) -> bool:
        uses = [u for usage in self._analysis.usages if (u := usage.uses.get((id(owner), name)))]
        called = {method for use in uses for method in use.methods_called}
        if type(graph.attributes(owner)[name]) in (int, float):
            return {bytecode.ADVANCE, bytecode.ARGUMENT} <= called
        if uses and called.isdisjoint(cursors.GIVING):
            return False  # it is assigned, or filled by index
        if called & _READING_BACK:
            return True
        # A transform may read it through a reference to the dataset, out of a reading's reach.
        others = {type(node.value) for node in self._owners if node.value is not owner or not uses}
        return any(
            (name, step) in itertools.pairwise(chain)
            for kind in others
            for base in filter(graph.is_users, kind.__mro__)
            for function in vars(base).values()
            if type(function) is types.FunctionType and name in function.__code__.co_names
            for chain in bytecode.read(function.__code__).chains
            for step in _READING_BACK
        )
