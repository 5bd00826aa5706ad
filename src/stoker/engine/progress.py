"""How far the loop has got in one epoch."""

from __future__ import annotations

from stoker.engine.index_stream import IndexStream
from stoker.scheduling.request import BatchRequest
from stoker.scheduling.scheduler import Batch
from stoker.worker.state import WorkerState

END = object()
"""What a source of batches returns in place of one at the epoch's end."""


class EpochProgress:
    """An epoch as the loop has seen it, which is what a checkpoint saves.

    Workers are ahead of this by the batches in flight. A batch is `offer`ed when it leaves for the
    loop, and counts once it is `commit`ted: when the loop has it, or has caught its error and asks
    for the next. It outlives its iterator, as a script may save after a break.
    """

    def __init__(self, epoch: int, base_seed: int, indices: IndexStream) -> None:
        self.epoch = epoch
        self.base_seed = base_seed
        self.indices = indices
        self.peeks = 0  # of the epochs before this one
        self.batches = 0
        self.finished = False
        self.is_repeating = False  # its own batches are used up, under uneven_ranks="repeat"
        self.is_closed = False  # its iterator was dropped, or has gone on to another epoch
        self.workers = 0  # 0: the training process loads
        self.worker_states: list[WorkerState] = []  # none under schedule="sample"
        self.next_worker = 0
        self.in_flight: dict[int, Batch] = {}  # the scheduler's own table
        self.loading: BatchRequest | None = None  # in the training process, if it was interrupted
        self.offered: tuple[BatchRequest, int, WorkerState | None] | None = None

    def offer(self, request: BatchRequest, worker: int, state: WorkerState | None) -> None:
        """`state` is that worker's after this batch."""
        self.loading = None
        self.offered = request, worker, state

    def commit(self) -> None:
        if self.offered is None:
            return
        _, worker, state = self.offered
        self.offered = None
        self.batches += 1
        if state is not None:
            self.worker_states[worker] = state
            self.next_worker = worker + 1 if self.workers else 0
        if self.indices.has_old_snapshots:
            self.indices.forget_snapshots(self.pending())

    def pending(self) -> list[BatchRequest]:
        """The requests that have left the sampler, and whose batches do not count yet."""
        offered = [] if self.offered is None else [self.offered[0]]
        in_flight = (batch.request for batch in list(self.in_flight.values()))
        offered += [] if self.loading is None else [self.loading]
        return [*offered, *in_flight, *self.indices.returned]

    @property
    def is_over(self) -> bool:
        return self.finished or (self.indices.has_ended and not self.pending())

    @property
    def may_be_peek(self) -> bool:
        """Whether this has been no more than a look at one batch, so far."""
        return self.batches <= 1 and not self.finished
