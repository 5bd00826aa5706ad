"""Chooses where an iterator's batches are loaded."""

from __future__ import annotations

from stoker.checkpoint.state import State
from stoker.engine.by_batch import BatchFeed
from stoker.engine.by_sample import SampleFeed
from stoker.engine.config import Settings
from stoker.engine.loader_state import Record
from stoker.engine.multi_process import ParallelFeed
from stoker.engine.single_process import LocalFeed
from stoker.fetch import tensor_dataset
from stoker.pool.ladder import Ladder, StartOver, WorkersUnusable
from stoker.safety.analysis import DatasetAnalysis
from stoker.safety.rules import thread_safety
from stoker.scheduling.worker_autotuner import MAX_WORKERS, WorkerAutotuner

Feed = LocalFeed | ParallelFeed


def open_feed(settings: Settings, record: Record, base_seed: int, state: State | None) -> Feed:
    """`state` is the checkpoint that its first epoch starts from."""
    spec = settings.spec
    if spec.threads != 1:
        thread_safety.refuse_shared_handles(DatasetAnalysis(spec))
    workers = most = settings.workers
    if settings.scales:
        record.tuner = record.tuner or WorkerAutotuner(
            workers, threads_adapt=spec.threads == "auto"
        )
        # Indexing a whole batch at once is quicker than asking a worker for it.
        workers = 0 if tensor_dataset.applies_to(spec) else record.tuner.workers
        most = MAX_WORKERS
    if not workers:
        faster = "A TensorDataset is faster without workers."
        return LocalFeed(
            settings, record, faster if settings.workers else "num_workers is 0.", state
        )
    if record.lessons.workers_fail:
        return LocalFeed(settings, record, record.start_reason, state)
    ladder = Ladder(spec, workers, most, settings.context, record.lessons)
    if ladder.hazard is not None and ladder.workers:
        problem, fix = ladder.hazard.problem, ladder.hazard.fix
        record.warn_once("fewer", f"Loading with one worker, because {problem}.\nFix: {fix}")
    try:
        if spec.by_sample:
            return SampleFeed(settings, record, base_seed, ladder)
        return BatchFeed(settings, record, base_seed, ladder, state)
    except WorkersUnusable as error:
        explain_local(record, error)
        return LocalFeed(settings, record, str(error), state)
    except StartOver:
        pass  # outside the handler, or every error in a forked worker would have it as its context
    return open_feed(settings, record, base_seed, state)


def explain_local(record: Record, error: WorkersUnusable) -> None:
    record.warn_once(
        "fewer",
        f"Loading in the training process, as with num_workers=0. {error}\nThere is no worker "
        f"info there, and worker_init_fn and timeout do not apply.\nFix: {error.fix}",
    )
