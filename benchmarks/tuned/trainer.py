"""One set-up on one workload, in a process of its own that works only when asked to."""

import os
import sys
import time
import warnings
from collections.abc import Callable, Iterable
from contextlib import closing
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from benchmarks.tuned import peers
from benchmarks.tuned.forked import Forked
from benchmarks.tuned.loop import Expected, Loop, Run
from benchmarks.tuned.setups import Indices, Setup
from benchmarks.tuned.workloads import Workload

_T = TypeVar("_T")

# Lets the last run's exiting workers get off the cores.
PAUSE_SECONDS = 0.05


@dataclass(frozen=True)
class Task:
    workload: Workload
    dataset: Any
    expected: Expected


class Trainer:
    def __init__(self, task: Task, setup: Setup) -> None:
        self.setup = setup
        self._task = task
        self._indices = Indices(task.workload.samples)
        self._loader: Iterable[Any] | None = None
        # The peers complain at length when they are stopped in the middle of an epoch.
        self._process = Forked(str(setup), self._run_here, quiet=setup.library in peers.MODULES)

    def run(
        self, samples: int | None = None, cap: float | None = None, deadline: float = 60.0
    ) -> Run:
        """Only torch's, stoker's and the plain loop's epochs can be cut down to `samples`."""
        time.sleep(PAUSE_SECONDS)
        return self._process.call(samples or self._task.workload.samples, cap, deadline=deadline)

    def close(self) -> None:
        self._process.close()

    def _run_here(self, samples: int, cap: float | None) -> Run:
        workload = self._task.workload
        if self._loader is None:
            warnings.filterwarnings("ignore", "This DataLoader will create")
            if self.setup.one_thread:
                _hold_to_one_thread()
            self._loader = self.setup.build(self._task.dataset, self._indices, workload.batch_size)
        self._indices.count = samples
        loop = Loop(workload.batch_size, self._task.expected, workload.device, self.setup.in_order)
        return loop.run(self._loader, samples, cap)


def apart(label: str, function: Callable[[], _T]) -> _T:
    """Call it in a fork, since threads or connections opened here would pass to every trainer."""

    def answer() -> _T:
        _hold_to_one_thread()
        return function()

    with closing(Forked(label, answer)) as process:
        return process.call()


def _hold_to_one_thread() -> None:
    torch.set_num_threads(1)
    if "cv2" in sys.modules:
        sys.modules["cv2"].setNumThreads(0)
    # For workers that are spawned.
    os.environ.update(OMP_NUM_THREADS="1", OPENCV_FOR_THREADS_NUM="1")
