"""What a worker has to remember for another to go on in its place."""

from __future__ import annotations

from typing import Any, NamedTuple

from stoker.fetch.iterable import StreamPosition, StreamStep


class WorkerState(NamedTuple):
    """A worker's RNG states and stream position after some batch. It is never changed in place.

    There are two for each worker. The pool keeps the one after the last batch received, for a
    replacement. `EpochProgress` keeps the one after the last batch delivered, for a checkpoint.
    """

    rng_states: dict[str, Any] = {}  # of the generators that loading has moved  # noqa: RUF012
    late_generators: dict[str, bytes] = {}  # pickled; made by its first batch  # noqa: RUF012
    stream: StreamPosition = StreamPosition()
    snapshot_error: str = ""  # why the dataset's state_dict() gave nothing
    stream_ended: bool = False

    def after_batch(
        self, moved: dict[str, Any], step: StreamStep | None, *, ended: bool = False
    ) -> WorkerState:
        rng_states = {**self.rng_states, **moved} if moved else self.rng_states
        stream = self.stream
        if step is None:
            return WorkerState(rng_states, self.late_generators, stream, self.snapshot_error)
        if step.snapshot is not None:
            stream = StreamPosition(step.consumed, step.snapshot, rng_states, stream.batches + 1)
        elif step.consumed:
            stream = stream._replace(consumed=step.consumed, batches=stream.batches + 1)
        error = step.snapshot_error or self.snapshot_error
        return WorkerState(rng_states, self.late_generators, stream, error, ended)

    def abandoned_after(self, earlier: WorkerState) -> WorkerState:
        """For a stream that is left here, in mid-pass: it is to be reached from that state."""
        snapshot = earlier.stream.snapshot
        if self.stream_ended or snapshot is None or snapshot.consumed is None:
            return self
        snapshot = snapshot._replace(read_on=self.stream.consumed - snapshot.consumed)
        return self._replace(stream=self.stream._replace(snapshot=snapshot))

    def next_epoch(self) -> WorkerState:
        """For a copy of the dataset that is iterated again."""
        snapshot = self.stream.snapshot
        if snapshot is not None and snapshot.consumed is not None:
            read_to_end = self.stream_ended and not snapshot.ended
            snapshot = snapshot._replace(consumed=None, read_to_end=read_to_end)
        stream = StreamPosition(0, snapshot, self.rng_states)
        return WorkerState(self.rng_states, self.late_generators, stream)
