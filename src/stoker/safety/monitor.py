"""What a worker observes about its own copy of the dataset, for the training process to judge."""

from __future__ import annotations

import itertools
import os
import pickle
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from stoker.compat import torch_private
from stoker.fetch import rng_state
from stoker.inspect import graph
from stoker.inspect.generators import OwnGenerators, own_generators, put_back
from stoker.safety import bytecode
from stoker.safety.analysis import DatasetAnalysis
from stoker.safety.digests import field_digests, state_mark, stream_marks
from stoker.safety.rules import cursors
from stoker.scheduling.repeats import Digest

_MAX_DIGESTS = 256
_MAX_GENERATORS = 32  # each costs milliseconds, and one is enough for a warning


@dataclass
class WorkerReport:
    digests: list[Digest] = field(default_factory=list)
    splits: bool = False  # the dataset or worker_init_fn may tell the workers apart
    # Per generator of the dataset's that was drawn from, marks that equal streams have in common.
    streams: dict[str, set[int]] = field(default_factory=dict)
    late_generators: dict[str, bytes] = field(default_factory=dict)  # made by the first sample
    cores: frozenset[int] | None = None
    has_cursor: bool = False  # so a replacement would repeat records
    common_cursor: str | None = None  # one that every worker's copy starts at the same place


class WorkerMonitor:
    """Made once worker_init_fn has run, since that is where users split and reseed."""

    def __init__(self, analysis: DatasetAnalysis, inherited: Mapping[str, bytes]) -> None:
        spec = self._spec = analysis.spec
        put_back(analysis.nodes, {path: pickle.loads(data) for path, data in inherited.items()})
        nodes = DatasetAnalysis(spec, loads_here=True).nodes if inherited else analysis.nodes
        # Seeded for each sample, generators have nothing to show, and nothing to hand on.
        self._own = OwnGenerators(() if spec.by_sample else nodes)
        self.generators = self._own.now()
        suspects = (
            pair for pair in self.generators.items() if not _is_meant_to_agree(analysis, pair[1])
        )
        self._undrawn = {
            name: rng_state.clone(generator)
            for name, generator in itertools.islice(suspects, _MAX_GENERATORS)
        }
        methods_called = {
            v for r in analysis.datasets for t in r.trace.uses.values() for v in t.methods_called
        }
        in_turn = any(r.ignores_key for r in analysis.datasets) or methods_called & (
            cursors.STEPPING - {"read"}
        )
        self._digests_wanted = _MAX_DIGESTS if spec.is_iterable or in_turn else 0
        self._may_make_generators = not spec.by_sample and (
            bytecode.STORE in methods_called or analysis.code_names("setattr", "set_random_seed")
        )
        init = analysis.init_trace
        stores = any(bytecode.STORE in use.methods_called for use in init.uses.values())
        self._init_splits = stores or "dataset" in init.names
        cores = frozenset(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else None
        self._cursor: str | None = None
        self._pending: WorkerReport | None = WorkerReport(cores=cores)
        with graph.best_effort():
            self._pending.has_cursor = cursors.steps_through_something(analysis)
            self._cursor = next((use.label for _, use in cursors.find(analysis)), None)

    def observe(self, samples: Any) -> None:
        if self._digests_wanted and isinstance(samples, list | tuple):
            wanted, self._pending = samples[: self._digests_wanted], self._pending or WorkerReport()
            self._digests_wanted -= len(wanted)
            with graph.best_effort():
                self._pending.digests = [tuple(field_digests(sample)) for sample in wanted]

    def after_batch(self, *, ended: bool) -> WorkerReport | None:
        evidence, self._pending = self._pending, None
        if self.generators:
            self._own.now()
        if evidence is None and not (ended or self._undrawn):
            return None
        evidence = evidence or WorkerReport()
        evidence.splits = torch_private.WorkerInfo.consulted or self._init_splits
        evidence.common_cursor = None if evidence.splits else self._cursor
        evidence.splits |= not self._spec.is_iterable  # its keys differ
        with graph.best_effort():
            if self._may_make_generators:
                self._may_make_generators = False
                self._adopt_late_generators(evidence)
            for name, start in list(self._undrawn.items()):
                if rng_state.get_state(start) != rng_state.get_state(self.generators[name]):
                    del self._undrawn[name]
                    evidence.streams[name] = stream_marks(start, self.generators[name])
        return evidence

    def _adopt_late_generators(self, evidence: WorkerReport) -> None:
        analysis = DatasetAnalysis(self._spec, loads_here=True)
        for name, generator in own_generators(analysis.nodes).items():
            is_new, self.generators[name] = name not in self.generators, generator
            if is_new and not _is_meant_to_agree(analysis, generator):
                evidence.streams[name] = {state_mark(generator)}
            if is_new:
                evidence.late_generators[name] = pickle.dumps(generator)


def _is_meant_to_agree(analysis: DatasetAnalysis, generator: Any) -> bool:
    """It is seeded while loading, or shuffles a stream that workers then divide."""
    reseeded = any(
        r.trace.methods_called_on(generator) & {"seed", "manual_seed"} for r in analysis.datasets
    )
    shuffles = analysis.code_names("shuffle", "permutation", "randperm", "sample")
    return reseeded or (
        analysis.spec.is_iterable and shuffles and analysis.code_names("num_workers")
    )
