"""Start and drive a measured process (`loop.py`)."""

import json
import select
import subprocess
import sys
from pathlib import Path

from benchmarks.loop import Run
from benchmarks.workloads import Case

REPLY_DEADLINE = 300.0
EXIT_DEADLINE = 10.0


class TrainerError(Exception):
    """The measured process died or hung."""


class Trainer:
    """A fresh interpreter that holds one loader and works only when asked to.

    It is a plain subprocess: a child of multiprocessing would pass its own start method on to
    the loader's workers.
    """

    def __init__(self, case: Case, loader: str, folder: Path) -> None:
        self._label = f"{loader} on {case.workload.name}"
        settings = {
            "workload": case.workload.name,
            "persistent": case.persistent,
            "loader": loader,
            "folder": str(folder),
        }
        self._process = subprocess.Popen(
            [sys.executable, "-m", "benchmarks.loop", json.dumps(settings)],
            cwd=Path(__file__).parent.parent,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self.pid = self._process.pid

    def __enter__(self) -> "Trainer":
        return self

    def __exit__(self, *exception: object) -> None:
        try:
            self._process.communicate(timeout=EXIT_DEADLINE)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
            print(f"{self._label} did not exit and was killed", file=sys.stderr)

    def wait_until_ready(self) -> None:
        self._read_line()

    def start(self, epochs: int, pause: float = 0.0) -> None:
        """Begin a run, which sleeps for `pause` seconds halfway through each epoch."""
        print(json.dumps({"epochs": epochs, "pause": pause}), file=self._process.stdin, flush=True)

    def has_replied(self, within: float) -> bool:
        return bool(select.select([self._process.stdout], [], [], within)[0])

    def result(self) -> Run:
        return Run(**json.loads(self._read_line()))

    def run(self, epochs: int) -> Run:
        self.start(epochs)
        return self.result()

    def _read_line(self) -> str:
        assert self._process.stdout is not None
        if not self.has_replied(REPLY_DEADLINE):
            raise TrainerError(f"{self._label} gave no result in {REPLY_DEADLINE:.0f} s")
        line = self._process.stdout.readline()
        if not line:
            raise TrainerError(f"{self._label} ended early; its own error, if any, is above")
        return line
