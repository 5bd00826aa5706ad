"""What a fetcher needs that only a look through the dataset can find."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from stoker.audit import graph
from stoker.audit.scene import Scene, roots
from stoker.fetching import random_state
from stoker.fetching.copies import Copies
from stoker.fetching.job import Job
from stoker.fetching.seeding import Seeder

# Code that names one of these may depend on a seed without moving a generator, or draw rarely.
_RANDOMNESS = ("rand", "seed", "rng", "state", "choice", "shuffle", "normal", "uniform", "noise")


def own_generators(nodes: list[graph.Node]) -> dict[str, Any]:
    return {
        node.path: node.value
        for node in nodes
        if random_state.is_generator(node.value) and not random_state.is_global(node.value)
    }


def copy_builder(job: Job) -> Callable[[], object]:
    """Builds the calling thread's copy of each PerWorker in the job."""
    found = [node.value for node in graph.walk(roots(job)) if type(node.value) is Copies]
    return lambda: [copies.get() for copies in found]


def make_seeder(scene: Scene) -> Seeder:
    # albumentations keeps its generators to itself, and replaces them when it is seeded.
    pipelines = [node for node in scene.nodes if hasattr(type(node.value), "set_random_seed")]
    inside = {id(node.value) for node in pipelines}
    outside = [n for n in scene.nodes if not any(id(a.value) in inside for a in n.ancestors())]
    own = own_generators(outside)
    own.update({node.path: node.value for node in outside if id(node.value) in inside})
    names = {name.lower() for reader in scene.readers for name in reader.trace.names}
    suspect = any(word in name for name in names for word in _RANDOMNESS)
    return Seeder(own, may_skip=not suspect and scene.job.threads == 1)
