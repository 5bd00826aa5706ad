"""torch's schedule: which worker loads each batch, and which batch is delivered next."""

from __future__ import annotations


class Window:
    """The batches between the sampler and the loop, numbered in the sampler's order."""

    def __init__(self, workers: int, size: int, *, in_order: bool, turn: int = 0) -> None:
        self._size = size
        self._in_order = in_order
        self._workers = workers
        self._live = set(range(workers))
        self._turn = turn
        self._worker_of: dict[int, int] = {}
        self._finished: dict[int, None] = {}  # in order of arrival

    def __len__(self) -> int:
        return len(self._worker_of)

    @property
    def has_workers(self) -> bool:
        return bool(self._live)

    def assign(self, batch: int) -> int:
        """Workers take turns. Out of order, one that holds its share of the window is passed."""
        turns = [(self._turn + step) % self._workers for step in range(self._workers)]
        candidates = [worker for worker in turns if worker in self._live]
        if not self._in_order:
            held = list(self._worker_of.values())
            share = self._size // len(self._live)
            candidates = [w for w in candidates if held.count(w) < share] or candidates
        worker = self._worker_of[batch] = candidates[0]
        self._turn = worker + 1
        return worker

    def finish(self, batch: int) -> None:
        self._finished[batch] = None

    def retire(self, worker: int) -> list[int]:
        """A worker's stream has ended. Returns its batches that will never come."""
        self._live.discard(worker)
        lost = [b for b, w in self._worker_of.items() if w == worker and b not in self._finished]
        for batch in lost:
            del self._worker_of[batch]
        return lost

    @property
    def has_next(self) -> bool:
        return self._front() in self._finished

    def _front(self) -> int | None:
        return next(iter(self._worker_of if self._in_order else self._finished), None)

    def take(self) -> int | None:
        """The batch to deliver, if it is there."""
        batch = self._front()
        if batch is None or batch not in self._finished:
            return None
        del self._worker_of[batch], self._finished[batch]
        return batch
