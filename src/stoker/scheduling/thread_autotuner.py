"""threads="auto": how many samples to load in one run, and on how many threads."""

from __future__ import annotations

import math

from stoker.scheduling.hill_climber import HillClimber

MAX_THREADS = 256
# Seconds. While cores idle, a step up shows at once. Near the top it takes longer to tell.
_QUICK_ROUND = 0.004
_CAREFUL_ROUND = 0.15
_IDLE = 0.25  # cores
_MAX_RUN = 0.5  # seconds, so that a wrong count does not last through a long batch


class ThreadAutotuner:
    """The chooser of the number of threads in one fetcher."""

    def __init__(self, first: int, cores: float) -> None:
        self._climber = HillClimber(1, MAX_THREADS, cores, stride=8, shares_a_gil=True)
        self._climber.reset_to(first)
        self._run_size = 0
        self._samples = 0
        self._seconds = 0.0
        self._cpu = 0.0

    @property
    def threads(self) -> int:
        return self._climber.count

    def allow(self, cores: float) -> None:
        self._climber.cores = cores

    def plan(self, left: int) -> tuple[int, int]:
        """The size of the next run, and its threads: no more than keep its waves as few."""
        size = max(self._run_size, 2 * self.threads)
        size = left if left < 2 * size else size
        return size, math.ceil(size / math.ceil(size / self.threads))

    def ran(self, samples: int, seconds: float, cpu: float, batch_size: int) -> None:
        self._samples += samples
        self._seconds += seconds
        self._cpu += cpu
        used = self._cpu / max(self._seconds, 1e-9)
        length = _QUICK_ROUND if used < _IDLE * min(1.0, self._climber.cores) else _CAREFUL_ROUND
        rate = self._samples / max(self._seconds, 1e-9)
        if self._seconds >= length:
            self._samples = 0
            self._seconds = 0.0
            self._cpu = 0.0
            before = self.threads
            waves = math.ceil(batch_size / self.threads)
            grew = self._climber.observe(rate, used, batch_size) > before
            if grew and self._climber.on_trial and waves > 1:  # only fewer waves can show a gain
                fewer_waves = min(MAX_THREADS, math.ceil(batch_size / (waves - 1)))
                self._climber.count = max(self.threads, fewer_waves)
        wanted = int(rate * (length if self._climber.on_trial else _MAX_RUN))
        self._run_size = min(wanted, 4 * samples + 8)
