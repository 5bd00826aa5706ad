"""What uneven_ranks= adds to a step, on 2 ranks that meet through a TCPStore on loopback.

A step sleeps for 10 ms, as while a GPU works, and ends in an all-reduce over gloo. The samples are
small rows. The baseline is the same loader with its handling of ranks taken out. The policies take
turns within one job, an epoch each. What a policy adds is the time that rank 0 spends in next(),
waits for the other rank included, over the baseline's, as a share of the step. The whole step is
given too, but the all-reduce makes it vary by more than that.
"""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.distributed as dist

from benchmarks.harness import Bench, ratios, row
from benchmarks.process import Process

RANKS = 2
STEP_SECONDS = 0.010
POLICIES = ("off", "warn", "stop", "repeat")


class Step(NamedTuple):
    """The means of one epoch."""

    seconds: float
    in_loader: float


class Rows(torch.utils.data.IterableDataset[Any]):
    def __init__(self, count: int) -> None:
        self.rows = torch.zeros(count, 64)

    def __iter__(self) -> Any:
        return iter(self.rows)


def _with_noise(rows: list[torch.Tensor]) -> torch.Tensor:
    return torch.stack(rows) + torch.rand(())


def _epoch(policy: str, steps: int, options: Any) -> Step:
    import stoker

    make = partial(stoker.DataLoader, Rows(8 * steps), 8, **options)
    if policy == "off":
        with mock.patch("stoker.engine.uneven.wrapper_for", return_value=None):
            batches = iter(make())
    else:
        batches = iter(make(uneven_ranks=policy))
    next(batches)
    in_loader = 0.0
    began = time.perf_counter()
    for _ in range(steps - 1):
        time.sleep(STEP_SECONDS)
        dist.all_reduce(torch.ones(1))
        asked = time.perf_counter()
        next(batches)
        in_loader += time.perf_counter() - asked
    seconds = time.perf_counter() - began
    assert next(batches, None) is None
    return Step(seconds / (steps - 1), in_loader / (steps - 1))


def _job(port: int, own: int, bench: Bench, options: Any) -> dict[str, list[Step]]:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group(
        "gloo", store=dist.TCPStore("127.0.0.1", port), rank=own, world_size=RANKS
    )
    steps = 30 if bench.quick else 100
    found = bench.take_turns({name: partial(_epoch, name, steps, options) for name in POLICIES})
    dist.destroy_process_group()
    return found


def _measure(options: Any, bench: Bench) -> None:
    with ExitStack() as stack:
        job = partial(_job, bench=bench, options=options)
        ranks = [stack.enter_context(Process(f"rank {own}", job)) for own in range(RANKS)]
        store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        with ThreadPoolExecutor(RANKS) as callers:
            steps, *_ = callers.map(lambda own: ranks[own].call(store.port, own), range(RANKS))
    bench.report("off, ms a step", [1e3 * step.seconds for step in steps["off"]])
    bench.report("off, µs in next()", [1e6 * step.in_loader for step in steps["off"]])
    for policy in POLICIES[1:]:
        pairs = zip(steps[policy], steps["off"], strict=True)
        added = [100 * (on.in_loader - off.in_loader) / off.seconds for on, off in pairs]
        bench.report(f"{policy}, % added", added, at_most=1)
        bench.report(f"{policy} / off, whole step", ratios(steps[policy], steps["off"]))


for name, title, options in (
    ("no-workers", "The cost of each policy, without workers", {}),
    ("workers", "The same with a worker on each rank", {"num_workers": 1}),
    ("collate", "Without workers, and with a collate_fn", {"collate_fn": torch.stack}),
    ("no-look-ahead", "Without workers, and with random draws", {"collate_fn": _with_noise}),
):
    row(name, title, runs=5)(partial(_measure, options))
