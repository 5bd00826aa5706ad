"""The measured process: one loader, and a loop that reads its batches.

It prints a line once its dataset is built, then answers each JSON request on standard input with
one line of JSON. `trainer.Trainer` is the other end.
"""

import json
import math
import sys
import time
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

from benchmarks.loaders import LOADERS
from benchmarks.workloads import WORKLOADS, Case


@dataclass(frozen=True)
class Run:
    seconds: float
    first_batch_seconds: float
    checksum: int


def read(batch: Any) -> float:
    """Sum every tensor in the batch."""
    if isinstance(batch, torch.Tensor):
        return batch.sum().item()
    return sum(map(read, batch.values() if isinstance(batch, dict) else batch))


def run(loader: Iterable[Any], started: float, epochs: int, pause: float, pause_step: int) -> Run:
    first_batch_at = None
    checksum = 0
    for _ in range(epochs):
        for step, batch in enumerate(loader):
            if first_batch_at is None:
                first_batch_at = time.perf_counter()
            checksum = hash((checksum, read(batch)))
            if pause and step == pause_step:
                time.sleep(pause)
    if first_batch_at is None:
        raise RuntimeError("the loader gave no batch")
    return Run(time.perf_counter() - started, first_batch_at - started, checksum)


def serve(case: Case, loader_name: str, folder: Path) -> None:
    workload = case.workload
    make_loader = LOADERS[loader_name]()
    torch.manual_seed(0)
    dataset = workload.make_dataset(folder, workload.samples)
    halfway = math.ceil(workload.samples / workload.batch_size) // 2
    print("ready", flush=True)

    loader = None
    for line in sys.stdin:
        request = json.loads(line)
        started = time.perf_counter()
        # Built on the clock, so that the cold first batch includes the constructor's work.
        if loader is None:
            loader = make_loader(dataset, **case.loader_arguments())
        result = run(loader, started, request["epochs"], request["pause"], halfway)
        print(json.dumps(asdict(result)), flush=True)


if __name__ == "__main__":
    settings = json.loads(sys.argv[1])
    serve(
        Case(WORKLOADS[settings["workload"]], settings["persistent"]),
        settings["loader"],
        Path(settings["folder"]),
    )
