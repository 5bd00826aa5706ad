"""Follows an epoch batch by batch, as the loop receives them."""

from __future__ import annotations

import pickle
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from stoker.checkpoint.pulls import Trail
from stoker.checkpoint.state import Loading, RngStates, State
from stoker.fetch.iterable import StreamPosition, StreamSnapshot, StreamStep
from stoker.fetch.spec import BatchRequest
from stoker.fetch.stateful import SavedState
from stoker.transport import packing
from stoker.worker.arguments import Heritage


@dataclass
class Page:
    """One worker's, or the training process's: a Loading in the forms that travel."""

    draws: RngStates = field(default_factory=dict)
    late_generators: dict[str, bytes] = field(default_factory=dict)
    stream: StreamPosition = field(default_factory=StreamPosition)
    problem: str = ""  # why the stream's state_dict() gave nothing
    ran_out: bool = False

    def advance(self, draws: RngStates, step: StreamStep | None) -> None:
        self.draws.update(draws)
        if step is None:
            return
        self.problem, batches = step.problem or self.problem, self.stream.batches + 1
        if step.anchor is not None:
            self.stream = StreamPosition(step.drawn, step.anchor, dict(self.draws), batches)
        elif step.drawn:
            self.stream = self.stream._replace(drawn=step.drawn, batches=batches)

    def heritage(self, *, is_stream: bool) -> Heritage:
        """For the worker that goes on from here."""
        stream = self.stream if is_stream else None
        return Heritage(dict(self.draws), dict(self.late_generators), stream)

    def copy(self) -> Page:
        return replace(self, draws=dict(self.draws), late_generators=dict(self.late_generators))

    def next_epoch(self) -> Page:
        """For a copy of the dataset that goes on."""
        anchor = self.stream.anchor
        if anchor is not None and anchor.drawn is not None:
            anchor = anchor._replace(drawn=None, runs_out=self.ran_out and not anchor.ended)
        return Page(
            dict(self.draws),
            dict(self.late_generators),
            StreamPosition(0, anchor, dict(self.draws)),
        )

    def save(self) -> Loading:
        late = {name: pickle.loads(data) for name, data in self.late_generators.items()}
        place, anchor = self.stream, self.stream.anchor
        loading = Loading(self.draws, late, place.drawn, place.batches, snapshot_draws=place.draws)
        if anchor is None:
            return loading
        snapshot: Any = tuple(packing.unpack(anchor.snapshot))
        return replace(
            loading,
            snapshot=snapshot,
            snapshot_drawn=anchor.drawn,
            snapshot_ended=anchor.ended,
            snapshot_runs_out=anchor.runs_out,
            snapshot_shufflers=anchor.shufflers,
        )

    @classmethod
    def load(cls, saved: Loading) -> Page:
        late = {name: pickle.dumps(found) for name, found in saved.late_generators.items()}
        anchor = saved.snapshot and StreamSnapshot(
            packing.pack(SavedState(*saved.snapshot)),
            saved.snapshot_drawn,
            saved.snapshot_ended,
            saved.snapshot_runs_out,
            saved.snapshot_shufflers,
        )
        place = StreamPosition(
            saved.drawn, anchor or None, dict(saved.snapshot_draws), saved.batches
        )
        return cls(dict(saved.draws), late, place)


def pages_of(state: State | None, workers: int) -> list[Page]:
    """For as many workers as did start, which the dataset may have kept below what was asked."""
    if state is None:
        return []
    if state.workers == workers:
        return list(map(Page.load, state.loadings))
    if state.shape.is_stream and state.within is not None and state.batches:
        raise RuntimeError(
            f"The checkpoint was saved while {state.workers} workers read the stream, but "
            f"{workers} can start now, so samples would be lost or repeated. Start the epoch "
            "again with a new loader, without load_state_dict()."
        )
    return []


@dataclass
class Bookmark:
    epoch: int
    base_seed: int
    trail: Trail
    batches: int = 0
    finished: bool = False
    workers: int = 0  # 0: the training process loads
    pages: list[Page] = field(default_factory=list)  # none under schedule="sample"
    turn: int = 0
    due: tuple[BatchRequest, Callable[[], object] | None] | None = None
    """The batch on its way to the loop, and what turns its worker's page."""

    def settle(self) -> None:
        """The loop has that batch, or has caught its error and gone on."""
        if self.due is not None:
            (order, turn_page), self.due = self.due, None
            self.batches += 1
            self.trail.delivered(order)
            if turn_page is not None:
                turn_page()
