"""The random generators that a dataset holds: finding them, and handing them on."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

from stoker.fetch import rng_state
from stoker.inspect.graph import Node


class OwnGenerators:
    def __init__(self, nodes: Sequence[Node]) -> None:
        own = [node for node in nodes if _is_own(node.value)]
        self._found = {node.path: node.value for node in own}
        self._holders = {
            node.path: (node.parent.value, node.step[1:])
            for node in own
            if node.held and node.parent and isinstance(node.step, str)
        }

    def now(self) -> dict[str, Any]:
        """By path, always in the same dict. The dataset may have replaced one."""
        for path, (holder, attribute) in self._holders.items():
            if rng_state.is_generator(current := getattr(holder, attribute, None)):
                self._found[path] = current
        return self._found


def _is_own(value: Any) -> bool:
    return rng_state.is_generator(value) and not rng_state.is_global(value)


def own_generators(nodes: Sequence[Node]) -> dict[str, Any]:
    return {node.path: node.value for node in nodes if _is_own(node.value)}


def put_back(nodes: Sequence[Node], generators: Mapping[str, Any]) -> None:
    """Bring each to the state of its namesake, or add it if the dataset has yet to make it."""
    owners = {node.path: node.value for node in nodes} if generators else {}
    for path, generator in generators.items():
        owner, _, name = path.rpartition(".")
        if rng_state.is_generator(owners.get(path)):
            rng_state.set_state(owners[path], rng_state.get_state(generator))
        elif owner in owners and name.isidentifier():
            with contextlib.suppress(AttributeError):
                setattr(owners[owner], name, rng_state.clone(generator))
