"""Measure one row: its limit, the screening, then runs in turns."""

import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from typing import Any

from benchmarks.loaders import SUBJECT
from benchmarks.tuned import peers
from benchmarks.tuned.datasets import Stamped
from benchmarks.tuned.forked import CallError
from benchmarks.tuned.loop import Expected, Run
from benchmarks.tuned.results import Entry, Result
from benchmarks.tuned.screening import Screening
from benchmarks.tuned.setups import Setup
from benchmarks.tuned.trainer import Task, Trainer, apart
from benchmarks.tuned.workloads import Workload

SETTLE_SECONDS = 5.0
SLEEPING_PEER_SECONDS = 2.5


def measure(workload: Workload, runs: int, *, with_peers: bool) -> Result:
    with workload.open_dataset(workload.samples) as source:
        dataset = Stamped(source)
        task = Task(workload, dataset, apart("a direct read", lambda: _read(workload, dataset)))
        limit = apart("the limit", lambda: workload.limit(dataset))
        screening = Screening(task)
        setups, notes = [screening.best_baseline(), workload.subject], []
        for library in peers.MODULES if with_peers and workload.peer_counts else ():
            if not peers.is_installed(library):
                notes.append(f"{library}: not installed")
            elif best := screening.best_of_peer(library):
                setups.append(best)
        baseline, subject, *others = _time_in_turns(task, setups, runs, notes)
    return Result(
        name=workload.name,
        title=f"{workload.title}; batch {workload.batch_size}",
        limit=limit.rate,
        limit_basis=limit.basis,
        baseline=baseline,
        subject=subject,
        peers=others,
        screened=screening.rates,
        notes=notes + screening.failures,
    )


def _read(workload: Workload, dataset: Any) -> Expected:
    sums = [dataset[index][0].sum().item() for index in range(workload.distinct or 0)]
    return Expected(tuple(dataset[0][0].shape), sums or None)


def _time_in_turns(task: Task, setups: Sequence[Setup], runs: int, notes: list[str]) -> list[Entry]:
    workload = task.workload
    with ExitStack() as stack:
        trainers = [stack.enter_context(closing(Trainer(task, setup))) for setup in setups]
        entries = {t: Entry(t.setup.library, t.setup.settings) for t in trainers}
        for trainer in list(trainers):
            with _dropping_failed_peer(trainer, trainers, notes):
                _warm_up(workload, trainer)
        for turn in range(runs):
            for trainer in trainers[:: -1 if turn % 2 else 1]:
                with _dropping_failed_peer(trainer, trainers, notes):
                    if run := _timed_run(workload, trainer, turn):
                        entry = entries[trainer]
                        entry.rates.append(run.rate(from_iter=entry.library == SUBJECT))
                        entry.first_batches.append(run.arrivals[0])
                        entry.unevenness.append(run.unevenness)
    return [entry for entry in entries.values() if entry.rates]


@contextmanager
def _dropping_failed_peer(
    trainer: Trainer, trainers: list[Trainer], notes: list[str]
) -> Iterator[None]:
    try:
        yield
    except CallError as error:
        if trainer.setup.library not in peers.MODULES:
            raise
        trainers.remove(trainer)
        notes.append(f"**while timed**, {error}")


def _warm_up(workload: Workload, trainer: Trainer) -> None:
    setup = trainer.setup
    if setup is workload.subject and workload.settles:
        settled_at = time.monotonic() + SETTLE_SECONDS
        while time.monotonic() < settled_at:
            trainer.run()
    elif not workload.sleeps or len(workload.baselines) > 1:
        if setup.keeps_workers:
            trainer.run()
    # Samples that sleep have nothing to warm, and so it is enough to start the workers.
    elif setup.library == SUBJECT or (
        setup in workload.baselines and not workload.baseline_samples
    ):
        trainer.run(workload.batch_size)


def _timed_run(workload: Workload, trainer: Trainer, turn: int) -> Run | None:
    if trainer.setup is workload.subject:
        return trainer.run()
    if trainer.setup not in workload.baselines:
        return trainer.run(cap=SLEEPING_PEER_SECONDS if workload.sleeps else None)
    if workload.baseline_runs and turn >= workload.baseline_runs:
        return None
    return trainer.run(workload.baseline_samples)
