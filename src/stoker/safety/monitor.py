"""What a worker observes about its own copy of the dataset, for the training process to judge."""

from __future__ import annotations

import contextlib
import itertools
import os
import pickle
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from types import GeneratorType
from typing import Any

from stoker.compat import torch_private
from stoker.errors import log
from stoker.fetch import rng_state
from stoker.inspect import discovery, graph
from stoker.safety import digests
from stoker.safety.analysis import DatasetAnalysis, WatchedFile
from stoker.safety.history import HistoryWatch
from stoker.safety.rules import cursors
from stoker.scheduling.repeats import SampleDigest, Suspicion

_MAX_DIGESTS_OF_A_STREAM = 256
_MAX_DIGESTS = 64
_MAX_GENERATORS = 32  # one is enough for a warning


@dataclass
class WorkerReport:
    """What a worker has observed since its last report."""

    digests: list[SampleDigest] = field(default_factory=list)
    field_names: list[str] = field(default_factory=list)  # of its first sample
    splits: bool = False  # the dataset or worker_init_fn may tell the workers apart
    divides: bool = False  # it has also asked how many there are
    suspicion: Suspicion = Suspicion.NONE
    # For each generator of the dataset's that was drawn from, what equal draws have in common.
    draws: dict[str, set[int]] = field(default_factory=dict)
    late_generators: dict[str, bytes] = field(default_factory=dict)  # made by the first sample
    cores: frozenset[int] | None = None
    cursor: str | None = None  # through records, which a replacement would repeat
    cursor_is_common: bool = False  # it is certain, and starts at the same record in every worker
    history: str | None = None  # what carries earlier samples into later ones
    disturbed_file: WatchedFile | None = None
    unchecked: str = ""  # a check that failed, and why


class WorkerMonitor:
    """A worker's watch on its dataset. It is made after worker_init_fn, where users reseed."""

    def __init__(
        self,
        analysis: DatasetAnalysis,
        late_generators: Mapping[str, bytes],
        files: Sequence[WatchedFile],
        *,
        compares: bool,
    ) -> None:
        """`late_generators` are its predecessor's. `compares`: its samples with other workers'."""
        spec = self._spec = analysis.spec
        nodes = analysis.nodes
        if late_generators:
            made = {path: pickle.loads(data) for path, data in late_generators.items()}
            discovery.put_back(discovery.walk(spec, loads_here=True, whole=True), made)
            nodes = discovery.walk(spec, loads_here=True, whole=True)
        # Seeded for each sample, generators have nothing to show, and nothing to hand on.
        self._own = discovery.OwnGenerators(() if spec.by_sample else nodes)
        self.generators = self._own.now()
        self._may_make_generators = not spec.by_sample and analysis.may_add_attributes
        self._pending: WorkerReport | None = None
        self._undrawn: dict[str, tuple[Any, object]] = {}
        self._files = list(files)
        self._digests_wanted = 0
        self._suspicion = Suspicion.NONE
        self._history: HistoryWatch | None = None
        self._init_splits = self._cursor_is_certain = self._has_named_fields = False
        self.has_cursor = False
        if spec.audit:
            if compares:
                self._digests_wanted = (
                    _MAX_DIGESTS_OF_A_STREAM if spec.is_iterable else _MAX_DIGESTS
                )
            with self._checking("the dataset in its worker") as report:
                self._start_watching(analysis, report)

    def _start_watching(self, analysis: DatasetAnalysis, report: WorkerReport) -> None:
        if hasattr(os, "sched_getaffinity"):
            report.cores = frozenset(os.sched_getaffinity(0))
        suspects = (p for p in self.generators.items() if not _is_meant_to_agree(analysis, p[1]))
        for name, generator in itertools.islice(suspects, _MAX_GENERATORS):
            with graph.best_effort():  # a subclass may be anything
                self._undrawn[name] = rng_state.clone(generator), rng_state.fingerprint(generator)
        self._init_splits = self._spec.worker_init_fn is not None and analysis.init_sets_up
        self._suspicion = cursors.suspicion(analysis)
        report.cursor = next((use.label for _, use in cursors.through_records(analysis)), None)
        self.has_cursor = report.cursor is not None
        self._cursor_is_certain = any(cursors.certain(analysis))
        if self._spec.by_sample:
            self._history = HistoryWatch(analysis)

    @contextlib.contextmanager
    def _checking(self, subject: str) -> Iterator[WorkerReport]:
        report = self._pending = self._pending or WorkerReport()
        try:
            yield report
        except Exception as error:
            log.debug("The check of %s failed.", subject, exc_info=True)
            report.unchecked = f"{subject} ({type(error).__name__}: {error})"

    def note_unchecked(self, what: str) -> None:
        self._pending = self._pending or WorkerReport()
        self._pending.unchecked = what

    def forget_batch(self) -> None:
        """It is going to be loaded again."""
        if self._pending is not None:
            self._digests_wanted += len(self._pending.digests)
            self._pending.digests = []

    def observe(self, keys: Sequence[Any], samples: Any) -> None:
        """Called with the samples of each batch, before collate_fn can change them."""
        if not self._digests_wanted or not isinstance(samples, list | tuple | GeneratorType):
            return
        count = min(len(keys), self._digests_wanted)
        if not (self._spec.is_iterable or self._spec.by_sample):
            count = min(count, _MAX_DIGESTS // 2)  # two batches tell a cursor from periodic data
        wanted = self._digests_wanted - count
        self._digests_wanted = 0
        with self._checking("the workers' first samples") as report:
            first = list(itertools.islice(samples, count))
            report.digests = list(map(digests.sample_digest, keys, first))
            if first and not self._has_named_fields:
                self._has_named_fields = True
                report.field_names = digests.field_names(first[0])
            self._digests_wanted = wanted

    def after_batch(self, *, ended: bool) -> WorkerReport | None:
        if self.generators:
            self._own.now()
        if self._may_make_generators:
            self._may_make_generators = False
            with self._checking("the dataset's random generators") as report:
                self._adopt_late_generators(report)
        if self._undrawn:
            self._report_draws()
        if self._files and (file := _first_disturbed(self._files)) is not None:
            self._files = []
            self._pending = self._pending or WorkerReport()
            self._pending.disturbed_file = file
        if self._history is not None and self._history.is_due():
            with self._checking("what samples keep of earlier ones") as report:
                report.history = self._history.carrier()
        if self._pending is None and not ended:
            return None
        report = self._pending or WorkerReport()
        self._pending = None
        report.splits = torch_private.WorkerInfo.consulted or self._init_splits
        report.divides = torch_private.WorkerInfo.counted
        report.suspicion = self._suspicion
        report.cursor_is_common = self._cursor_is_certain and not report.splits
        return report

    def _report_draws(self) -> None:
        for name, (start, before) in list(self._undrawn.items()):
            if rng_state.fingerprint(generator := self.generators[name]) != before:
                del self._undrawn[name]
                with self._checking("the dataset's random generators") as report:
                    report.draws[name] = digests.draw_digests(start, generator)

    def _adopt_late_generators(self, report: WorkerReport) -> None:
        found = discovery.own_generators(discovery.walk(self._spec, loads_here=True, whole=True))
        late = {name: found[name] for name in found if name not in self.generators}
        self.generators.update(found)
        report.late_generators = {name: pickle.dumps(made) for name, made in late.items()}
        if late and self._spec.audit:
            analysis = DatasetAnalysis(self._spec, loads_here=True)
            for name, generator in late.items():
                if not _is_meant_to_agree(analysis, generator):
                    report.draws[name] = {digests.state_digest(generator)}


def _is_meant_to_agree(analysis: DatasetAnalysis, generator: Any) -> bool:
    """It is seeded while loading, or shuffles a stream that workers then divide."""
    seeding = {"seed", "manual_seed"}
    if any(each.usage.methods_called_on(generator) & seeding for each in analysis.datasets):
        return True
    shuffles = analysis.code_names("shuffle", "permutation", "randperm", "sample")
    return analysis.spec.is_iterable and shuffles and analysis.code_names("num_workers")


def _first_disturbed(files: list[WatchedFile]) -> WatchedFile | None:
    """A shared file that someone has sought in, or an unshared one that this worker has grown."""
    for file in files:
        with contextlib.suppress(OSError):  # the dataset has closed it
            status = os.fstat(file.descriptor)
            offset = os.lseek(file.descriptor, 0, os.SEEK_CUR)
            if status.st_ino != file.inode:
                continue
            if not file.is_shared and offset > file.offset:
                return file
            went_back = offset < file.offset or (file.is_at_end and offset < status.st_size)
            if file.is_shared and went_back and offset != file.offset:
                return file
    return None
