"""What loading needs to know of a dataset: its random generators, PerWorker parts and globals."""

from __future__ import annotations

import contextlib
import enum
import io
import os
import socket
import sys
import types
from collections.abc import Callable, Mapping, Sequence
from multiprocessing.connection import Connection
from typing import Any

from stoker.fetch import rng_state
from stoker.fetch.copies import PerThreadCopies
from stoker.fetch.spec import FetchSpec
from stoker.inspect import graph
from stoker.inspect.graph import Node


def walk(spec: FetchSpec, *, loads_here: bool = False, whole: bool = False) -> list[Node]:
    """`loads_here`: this process does the loading, so its copies of a PerWorker count."""
    roots = {name: getattr(spec, name) for name in ("dataset", "collate_fn", "worker_init_fn")}
    return graph.walk(roots, with_copies=loads_here, whole=whole)


def named_globals(spec: FetchSpec) -> list[tuple[str, str, Any]]:
    """The module, name and value of each global datum that the user's own loading code names.

    An installed package's globals are left to its import: they may be half of its inner state.
    """
    found = {}
    for node in walk(spec, whole=True):
        function = node.value
        if not graph.is_a(function, types.FunctionType) or not graph.is_users(function):
            continue
        variables = graph.variables(function)
        for qualified, value in variables.items():
            alias, _, name = qualified.rpartition(".")
            scope = vars(variables[alias]) if alias else function.__globals__
            module = scope.get("__name__")
            is_code = graph.is_a(value, (type, types.FunctionType, types.ModuleType))
            is_own_pid = type(value) is int and value == os.getpid()  # each process's to set
            is_users = module == "__main__" or graph.is_users_module(sys.modules.get(module or ""))
            if is_users and name in scope and not (is_code or is_own_pid):
                found[str(module), name] = scope[name]
    return [(*address, value) for address, value in found.items()]


def class_settings(spec: FetchSpec) -> list[tuple[type, str, Any]]:
    """The class, name and value of each datum in the user's own classes, as in `class Config:`."""
    classes = [node.value for node in walk(spec, whole=True) if graph.is_a(node.value, type)]
    own = {
        id(base): base for kind in classes for base in kind.__mro__ if not graph.is_installed(base)
    }
    return [
        (kind, name, value)
        for kind in own.values()
        if not issubclass(kind, enum.Enum)
        for name, value in vars(kind).items()
        if not (name.startswith(("__", "_abc_")) or hasattr(type(value), "__get__"))
    ]


def sockets_with_timeouts(spec: FetchSpec) -> set[int]:
    """Their descriptors. To the system these look non-blocking, but their owners wait on them."""
    found = [node.value for node in walk(spec) if graph.is_a(node.value, socket.socket)]
    return {each.fileno() for each in found if each.gettimeout()}


def holder_of(spec: FetchSpec, descriptors: Sequence[int]) -> str:
    """The path of the socket, file or Pipe end that has one of these. Empty if none is reached."""
    for node in walk(spec):
        if graph.is_a(node.value, (socket.socket, io.IOBase, Connection)):
            with graph.best_effort():
                if node.value.fileno() in descriptors:
                    return node.path
    return ""


def copy_builder(spec: FetchSpec) -> Callable[[], object]:
    """A function that builds the calling thread's copy of each PerWorker in the dataset."""
    nodes = walk(spec) if PerThreadCopies.in_use else []
    found = [node.value for node in nodes if type(node.value) is PerThreadCopies]
    return lambda: [copies.get() for copies in found]


class OwnGenerators:
    """The random generators that a dataset holds, followed through reassignments."""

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


def _self_seeding(nodes: Sequence[Node]) -> list[Node]:
    """albumentations keeps its generators to itself, and replaces them when it is seeded."""
    return [node for node in nodes if hasattr(type(node.value), "set_random_seed")]


def seedable(nodes: Sequence[Node]) -> dict[str, Any]:
    """By path, all that schedule="sample" seeds besides the global generators."""
    inside = {id(node.value) for node in _self_seeding(nodes)}
    if inside:
        nodes = [n for n in nodes if not any(id(above.value) in inside for above in n.ancestors())]
    transforms = {node.path: node.value for node in nodes if id(node.value) in inside}
    return {**own_generators(nodes), **transforms}


class RngGuard:
    """A saved copy of the training process's RNG states, which a batch must leave as they were."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        self._tracker = rng_state.RngTracker(own_generators(nodes))
        self._transforms = [vars(node.value) for node in _self_seeding(nodes)]
        self._seeds: list[dict[str, Any]] = []

    def save(self) -> None:
        self._tracker.changes()
        self._seeds = [
            {
                name: value
                for name, value in attributes.items()
                if "seed" in name or rng_state.is_generator(value)
            }
            for attributes in self._transforms
        ]

    def restore(self) -> None:
        self._tracker.rewind()
        for attributes, seeds in zip(self._transforms, self._seeds, strict=True):
            attributes.update(seeds)
