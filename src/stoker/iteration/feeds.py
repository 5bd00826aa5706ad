"""Chooses where an iterator's batches are loaded."""

from __future__ import annotations

from stoker.audit.rules import thread_safety
from stoker.audit.scene import Scene
from stoker.fetching import tensor_dataset
from stoker.iteration.by_batch import BatchFeed
from stoker.iteration.by_sample import SampleFeed
from stoker.iteration.local import LocalFeed
from stoker.iteration.parallel import ParallelFeed
from stoker.iteration.record import Record
from stoker.iteration.settings import Settings
from stoker.resume.state import State
from stoker.scheduling.tuner import MOST_WORKERS, Tuner
from stoker.workers.ladder import Ladder, StartOver, WorkersUnusable

Feed = LocalFeed | ParallelFeed


def open_feed(settings: Settings, record: Record, base_seed: int, state: State | None) -> Feed:
    """`state` is the checkpoint that its first epoch starts from."""
    job = settings.job
    if job.threads != 1:
        thread_safety.refuse_shared_handles(Scene(job))
    workers = most = settings.workers
    if settings.scales:
        record.tuner = record.tuner or Tuner(workers, threads_adapt=job.threads == "auto")
        # Indexing a whole batch at once is quicker than asking a worker for it.
        workers = 0 if tensor_dataset.applies_to(job) else record.tuner.workers
        most = MOST_WORKERS
    if not workers:
        faster = "A TensorDataset is faster without workers."
        return LocalFeed(
            settings, record, faster if settings.workers else "num_workers is 0.", state
        )
    if record.lessons.workers_fail:
        return LocalFeed(settings, record, record.start_reason, state)
    ladder = Ladder(job, workers, most, settings.context, record.lessons)
    if ladder.hazard is not None and ladder.workers:
        problem, fix = ladder.hazard.problem, ladder.hazard.fix
        record.warn_once("fewer", f"Loading with one worker, because {problem}.\nFix: {fix}")
    try:
        if job.by_sample:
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
