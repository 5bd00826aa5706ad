"""What a fetcher needs that only a look through the dataset can find."""

from __future__ import annotations

import os
import sys
import types
from collections.abc import Callable
from typing import Any

from stoker.fetch import rng_state
from stoker.fetch.copies import PerThreadCopies
from stoker.fetch.seeding import Seeder
from stoker.fetch.spec import FetchSpec
from stoker.inspect import graph
from stoker.inspect.generators import own_generators
from stoker.safety import bytecode
from stoker.safety.analysis import DatasetAnalysis, roots


def named_globals(spec: FetchSpec) -> list[tuple[str, str, Any]]:
    """The module, name and value of each global datum that the user's loading code names."""
    found = {}
    for node in graph.walk(roots(spec)):
        if graph.is_a(node.value, types.FunctionType) and graph.is_users(node.value):
            scope = node.value.__globals__
            variables = graph.variables(node.value)
            for name, value in variables.items():
                alias, _, name = name.rpartition(".")
                home = vars(variables[alias]) if alias else scope
                is_code = graph.is_a(value, (type, types.FunctionType, types.ModuleType))
                is_own_pid = type(value) is int and value == os.getpid()  # each process's to set
                if (
                    not (is_code or is_own_pid)
                    and name in home
                    and home.get("__name__") in sys.modules
                ):
                    found[home["__name__"], name] = home[name]
    return [(*place, value) for place, value in found.items()]


def copy_builder(spec: FetchSpec) -> Callable[[], object]:
    """Builds the calling thread's copy of each PerWorker in the job."""
    nodes = graph.walk(roots(spec)) if PerThreadCopies.in_use else []
    found = [node.value for node in nodes if type(node.value) is PerThreadCopies]
    return lambda: [copies.get() for copies in found]


def _pipelines(analysis: DatasetAnalysis) -> list[graph.Node]:
    """albumentations keeps its generators to itself, and replaces them when it is seeded."""
    return [node for node in analysis.nodes if hasattr(type(node.value), "set_random_seed")]


def _seedable(analysis: DatasetAnalysis) -> dict[str, Any]:
    inside = {id(node.value) for node in _pipelines(analysis)}
    outside = analysis.nodes
    if inside:
        outside = [n for n in outside if not any(id(a.value) in inside for a in n.ancestors())]
    pipelines = {node.path: node.value for node in outside if id(node.value) in inside}
    return {**own_generators(outside), **pipelines}


def make_seeder(analysis: DatasetAnalysis) -> Seeder:
    traces = [dataset.trace for dataset in analysis.datasets]
    assigns = any(bytecode.STORE in trace.names for trace in traces)
    may_skip = analysis.spec.threads == 1 and not any(trace.may_need_a_seed for trace in traces)

    def look_again() -> dict[str, Any]:
        return _seedable(DatasetAnalysis(analysis.spec, loads_here=True)) if assigns else {}

    return Seeder(_seedable(analysis), look_again, may_skip=may_skip)


class RngGuard:
    """Leaves the training process's generators as they were before a batch."""

    def __init__(self, analysis: DatasetAnalysis) -> None:
        self._rng_tracker = rng_state.RngTracker(own_generators(analysis.nodes))
        self._pipelines = [vars(node.value) for node in _pipelines(analysis)]
        self._seeds: list[dict[str, Any]] = []

    def save(self) -> None:
        self._rng_tracker.changes()
        self._seeds = [
            {
                name: value
                for name, value in attributes.items()
                if "seed" in name or rng_state.is_generator(value)
            }
            for attributes in self._pipelines
        ]

    def restore(self) -> None:
        self._rng_tracker.rewind()
        for attributes, seeds in zip(self._pipelines, self._seeds, strict=True):
            attributes.update(seeds)
