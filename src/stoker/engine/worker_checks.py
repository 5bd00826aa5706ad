"""Warnings of what one pool's workers get wrong, judged from what they report about themselves."""

from __future__ import annotations

import os

from stoker.engine.checks import short_of_length
from stoker.errors import Kind
from stoker.fetch.spec import FetchSpec
from stoker.inspect.length import known_length
from stoker.safety.advice import BUILD_PER_WORKER, SPLIT_THE_STREAM
from stoker.safety.analysis import WatchedFile
from stoker.safety.monitor import WorkerReport
from stoker.scheduling.repeats import Repeat, RepeatDetector

_READ_BY_INDEX = (
    "Read the record that the index names, or make the dataset an IterableDataset and split it "
    "by torch.utils.data.get_worker_info()."
)


def unchecked(what: str) -> tuple[Kind, str]:
    return (
        "unchecked",
        f"stoker could not check {what}. Loading goes on as under torch's loader, but a hang or "
        "wrong data from that cause may go unreported. Pass audit=False to skip the checks.",
    )


class WorkerChecks:
    """The judge of one pool's `WorkerReport`s. It adds to `warnings`, for its owner to give."""

    def __init__(self, spec: FetchSpec, workers: int, warnings: list[tuple[Kind, str]]) -> None:
        self._spec = spec
        self._workers = workers
        self._warnings = warnings
        self._given: set[Kind] = set()
        self._repeats = RepeatDetector(workers, is_iterable=spec.is_iterable)
        self._field_names: list[str] = []
        self._cursor: str | None = None
        self._draws: dict[tuple[str, int], int] = {}  # the first worker that made them
        self._cores: dict[int, frozenset[int]] = {}

    @property
    def has_compared_samples(self) -> bool:
        return self._repeats.has_judged

    def add(self, worker: int, report: WorkerReport, *, ended: bool) -> None:
        if report.unchecked:
            self._warn(*unchecked(report.unchecked))
        if report.disturbed_file is not None:
            self._warn_of_file(report.disturbed_file)
        for name, digests in report.draws.items():
            if any(self._draws.setdefault((name, each), worker) != worker for each in digests):
                self._warn(
                    "generator",
                    f"{name} makes the same random draws in every worker, because each has a copy "
                    "of it in the same state. Draw from stoker.rng(), pass schedule='sample', or "
                    "seed it in worker_init_fn from torch.utils.data.get_worker_info().seed "
                    "(for albumentations, with set_random_seed).",
                )
        if worker < self._workers > 1:  # not one that joined later
            self._check_repeats(worker, report, ended=ended)
            self._check_cores(worker, report.cores)
        is_shared_out = self._spec.by_sample and (worker > 0 or self._workers > 1)
        if is_shared_out and not self._given & {"repeats", "cursor", "history"}:
            self._check_order_matters(report)

    def _check_repeats(self, worker: int, report: WorkerReport, *, ended: bool) -> None:
        self._field_names = self._field_names or report.field_names
        self._cursor = self._cursor or report.cursor
        repeat = self._repeats.add(
            worker,
            report.digests,
            splits=report.splits,
            divides=report.divides,
            ended=ended,
            suspicion=report.suspicion,
        )
        if report.cursor_is_common:
            self._warn(
                "repeats",
                f"Each worker's copy of {self._cursor} starts at the first record, so records are "
                f"repeated {self._workers} times in an epoch. Split them in each copy, as "
                "records[info.id::info.num_workers] with "
                "info = torch.utils.data.get_worker_info().",
            )
        # Equal draws are bound to give equal samples, unless a stream should have split itself.
        elif repeat is not None and (self._spec.is_iterable or "generator" not in self._given):
            self._warn("repeats", self._describe(repeat))

    def _describe(self, repeat: Repeat) -> str:
        what = "samples"
        if repeat.field is not None and len(self._field_names) > max(1, repeat.field):
            what = f"values of {self._field_names[repeat.field]}"
        alike = "the same" if repeat.is_exact else "nearly the same"
        seen = f"All {self._workers} workers give {alike} {what} (in their first {repeat.samples})"
        repeated = f"so records are probably repeated {self._workers} times in an epoch"
        if self._spec.is_iterable:
            return f"{seen}, {repeated}: the IterableDataset is not split. {SPLIT_THE_STREAM}"
        seen = f"{seen} for different indices, {repeated}"
        if self._cursor is not None:
            return f"{seen}: __getitem__ takes what is next from {self._cursor}. {_READ_BY_INDEX}"
        return (
            f"{seen}. If __getitem__ takes the next record whatever its index: {_READ_BY_INDEX} "
            "If that value is random, every worker is seeded alike: leave the seeds to the loader."
        )

    def _check_order_matters(self, report: WorkerReport) -> None:
        if report.cursor is not None:
            self._warn(
                "cursor",
                f'__getitem__ takes what is next from {report.cursor}, but schedule="sample" '
                "gives workers unequal shares, so records may be lost or repeated. Pass "
                'schedule="batch", or read the record that the index names.',
            )
        elif report.history is not None:
            self._warn(
                "history",
                f"Loading changes {report.history} and reads it back, so a sample depends on what "
                'its worker loaded before. Under schedule="sample", which num_workers="auto" '
                "implies, that varies with timing, and so equal seeds give different data. Pass "
                'schedule="batch" for a fixed assignment.',
            )

    def _warn_of_file(self, file: WatchedFile) -> None:
        if file.is_shared:
            message = (
                f"Workers seek in {file.name}, whose position they share, so each may read or "
                f"write at another's place. Use os.pread and os.pwrite. Or: {BUILD_PER_WORKER}"
            )
        else:
            message = (
                f"Workers write past the end of {file.name}, each from its own position, so they "
                'may overwrite one another. Open it with mode "a", or give each worker a file.'
            )
        self._warn("shared-file", message)

    def _check_cores(self, worker: int, allowed: frozenset[int] | None) -> None:
        if allowed is None:
            return
        self._cores[worker] = allowed
        cores = frozenset().union(*self._cores.values())
        if len(cores) == 1 < (os.cpu_count() or 1) and self._workers == len(self._cores):
            self._warn(
                "cores",
                f"All {self._workers} workers are confined to one core (CPU {min(cores)}), so they "
                "take turns. Look for taskset, OMP_PROC_BIND or KMP_AFFINITY, or widen their "
                "affinity in worker_init_fn: os.sched_setaffinity(0, range(os.cpu_count())).",
            )

    def check_length(self, consumed: list[int], length_told: int | None) -> None:
        """At the end of an IterableDataset, of which each worker has given `consumed` samples."""
        length = known_length(self._spec.dataset, length_told)
        if length and len(consumed) > 1 and set(consumed) == {length} and not self._repeats.splits:
            self._warn(
                "repeats",
                f"Each worker gave all {length} samples of len(dataset), so "
                f"they are probably repeated {len(consumed)} times. {SPLIT_THE_STREAM}",
            )
        if message := short_of_length(self._spec, sum(consumed), length):
            self._warn("short", message)

    def _warn(self, kind: Kind, message: str) -> None:
        if self._spec.audit and kind not in self._given:
            self._given.add(kind)
            self._warnings.append((kind, message))
