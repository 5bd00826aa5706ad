"""schedule="sample": how large a part of a batch is, and how many parts a worker should hold."""

from __future__ import annotations

import math
from collections import deque

_MIN_PART = 0.004  # seconds; below this the messages cost more than splitting gains
_MIN_PER_WORKER = 0.0015  # since one process answers them all
_MIN_PER_CROWDING = 0.007  # for each further worker on a core, all paying for messages
_MAX_PART = 0.05
_SOCKET_BYTES_PER_SECOND = 5e8
_MAX_SPENT_ON_SENDING = 0.1


class Splitter:
    def __init__(self, cores: float = math.inf) -> None:
        self._cores = cores
        self._costs: deque[float] = deque(maxlen=9)  # seconds per sample
        self._steps: deque[float] = deque([0.0], maxlen=8)
        self._cost: float | None = None
        self.splits = True

    def worked(self, samples: int, seconds: float, sent_bytes: int = 0) -> None:
        """`sent_bytes` is what a part had to send besides the rows that it wrote in place."""
        self._costs.append(seconds / max(1, samples))
        self._cost = sorted(self._costs)[len(self._costs) // 2]  # a straggler is not the rule
        if sent_bytes / _SOCKET_BYTES_PER_SECOND > _MAX_SPENT_ON_SENDING * max(seconds, 0.002):
            self.splits = False

    def stepped(self, seconds: float) -> None:
        self._steps.append(seconds)

    def part_size(self, batch_size: int, workers: int) -> int:
        if not self.splits or workers == 1:
            return batch_size
        parts = workers
        if self._cost is not None:
            seconds = self._cost * batch_size
            crowding = (workers / self._cores - 1) * _MIN_PER_CROWDING
            shortest = max(_MIN_PART, workers * _MIN_PER_WORKER, crowding)
            if seconds < workers * shortest:
                parts = max(1, int(seconds / shortest))
            else:
                parts *= math.ceil(seconds / workers / max(_MAX_PART, 2 * shortest))
        return math.ceil(batch_size / parts)

    def wants_more(self, tasks: int, samples: int, *, loop_is_waiting: bool) -> bool:
        """Whether a worker that holds this much should be given another part.

        While the loop waits, it hands out parts as they are needed, so that little is stuck behind
        a slow sample. Before it leaves for a step, workers get enough to last until it is back.
        """
        if tasks < 2 or self._cost is None:
            return tasks < 2
        away = 0.0 if loop_is_waiting else 2 * max(self._steps)
        return samples * self._cost < away + _MIN_PART
