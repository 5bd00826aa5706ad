"""What a worker observes about its own copy of the dataset, for the training process to judge."""

from __future__ import annotations

import itertools
import os
import pickle
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from stoker import torch_private
from stoker.audit import bytecode, graph
from stoker.audit.digests import field_digests, state_mark, stream_marks
from stoker.audit.generators import OwnGenerators, own_generators, put_back
from stoker.audit.rules import cursors
from stoker.audit.scene import Scene
from stoker.fetching import random_state
from stoker.scheduling.repeats import Digest

_MOST_DIGESTS = 256
_MOST_GENERATORS = 32  # each costs milliseconds, and one is enough for a warning


@dataclass
class Evidence:
    digests: list[Digest] = field(default_factory=list)
    splits: bool = False  # the dataset or worker_init_fn may tell the workers apart
    # Per generator of the dataset's that was drawn from, marks that equal streams have in common.
    streams: dict[str, set[int]] = field(default_factory=dict)
    late_generators: dict[str, bytes] = field(default_factory=dict)  # made by the first sample
    cores: frozenset[int] | None = None
    has_cursor: bool = False  # so a replacement would repeat records
    common_cursor: str | None = None  # one that every worker's copy starts at the same place


class Witness:
    """Made once worker_init_fn has run, since that is where users split and reseed."""

    def __init__(self, scene: Scene, inherited: Mapping[str, bytes]) -> None:
        job = self._job = scene.job
        put_back(scene.nodes, {path: pickle.loads(data) for path, data in inherited.items()})
        nodes = Scene(job, loads_here=True).nodes if inherited else scene.nodes
        # Seeded for each sample, generators have nothing to show, and nothing to hand on.
        self._own = OwnGenerators(() if job.by_sample else nodes)
        self.generators = self._own.now()
        suspects = (
            pair for pair in self.generators.items() if not _is_meant_to_agree(scene, pair[1])
        )
        self._undrawn = {
            name: random_state.clone(generator)
            for name, generator in itertools.islice(suspects, _MOST_GENERATORS)
        }
        verbs = {v for r in scene.readers for t in r.trace.touches.values() for v in t.verbs}
        in_turn = any(r.ignores_key for r in scene.readers) or verbs & (cursors.STEPPING - {"read"})
        self._digests_wanted = _MOST_DIGESTS if job.is_stream or in_turn else 0
        self._may_make_generators = not job.by_sample and (
            bytecode.STORE in verbs or scene.code_names("setattr", "set_random_seed")
        )
        init = scene.init_trace
        stores = any(bytecode.STORE in touch.verbs for touch in init.touches.values())
        self._init_splits = stores or "dataset" in init.names
        cores = frozenset(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else None
        self._cursor: str | None = None
        self._pending: Evidence | None = Evidence(cores=cores)
        with graph.best_effort():
            self._pending.has_cursor = cursors.steps_through_something(scene)
            self._cursor = next((touch.label for _, touch in cursors.find(scene)), None)

    def observe(self, samples: Any) -> None:
        if self._digests_wanted and isinstance(samples, list | tuple):
            wanted, self._pending = samples[: self._digests_wanted], self._pending or Evidence()
            self._digests_wanted -= len(wanted)
            with graph.best_effort():
                self._pending.digests = [tuple(field_digests(sample)) for sample in wanted]

    def after_batch(self, *, ended: bool) -> Evidence | None:
        evidence, self._pending = self._pending, None
        if self.generators:
            self._own.now()
        if evidence is None and not (ended or self._undrawn):
            return None
        evidence = evidence or Evidence()
        evidence.splits = torch_private.WorkerInfo.consulted or self._init_splits
        evidence.common_cursor = None if evidence.splits else self._cursor
        evidence.splits |= not self._job.is_stream  # its keys differ
        with graph.best_effort():
            if self._may_make_generators:
                self._may_make_generators = False
                self._adopt_late_generators(evidence)
            for name, start in list(self._undrawn.items()):
                if random_state.get_state(start) != random_state.get_state(self.generators[name]):
                    del self._undrawn[name]
                    evidence.streams[name] = stream_marks(start, self.generators[name])
        return evidence

    def _adopt_late_generators(self, evidence: Evidence) -> None:
        scene = Scene(self._job, loads_here=True)
        for name, generator in own_generators(scene.nodes).items():
            is_new, self.generators[name] = name not in self.generators, generator
            if is_new and not _is_meant_to_agree(scene, generator):
                evidence.streams[name] = {state_mark(generator)}
            if is_new:
                evidence.late_generators[name] = pickle.dumps(generator)


def _is_meant_to_agree(scene: Scene, generator: Any) -> bool:
    """It is seeded while loading, or shuffles a stream that workers then divide."""
    reseeded = any(r.trace.verbs_on(generator) & {"seed", "manual_seed"} for r in scene.readers)
    shuffles = scene.code_names("shuffle", "permutation", "randperm", "sample")
    return reseeded or (scene.job.is_stream and shuffles and scene.code_names("num_workers"))
