"""LMDB shards that are slow to open, and records that are slow to read."""

import itertools
import statistics
import time
from functools import partial
from pathlib import Path
from typing import Any

import lmdb
import torch

from benchmarks.files import write_shards
from benchmarks.harness import Bench, rate, row
from benchmarks.process import isolated
from stoker import DataLoader
from stoker.readers import LmdbShards

WORKERS = 2
SHARDS = 10
BATCH = 256
OPEN_SECONDS, RECORD_SECONDS, STEP_SECONDS = 0.5, 0.005, 0.05


def _open_slowly() -> None:
    open_now = lmdb.open

    def open_later(*args: Any, **kwargs: Any) -> Any:
        time.sleep(OPEN_SECONDS)
        return open_now(*args, **kwargs)

    lmdb.open = open_later


def _number(key: bytes, value: bytes) -> int:
    return int(key)


def _number_later(key: bytes, value: bytes) -> int:
    time.sleep(RECORD_SECONDS)
    return int(key)


@row("slow-shards", "LMDB shards that take 0.5 s to open")
def slow_shards(bench: Bench) -> None:
    """The loop takes 50 ms a step, so a shard lasts 0.2 s: less than the next takes to open."""

    def worst_step(root: Path, shuffle: bool) -> float:
        _open_slowly()
        reader = LmdbShards(root, _number)
        sampler = reader.sampler() if shuffle else None
        times = []
        for _ in DataLoader(reader, BATCH, sampler=sampler, num_workers=WORKERS):
            times.append(time.perf_counter())
            time.sleep(STEP_SECONDS)
        # The loop is running once every worker has given a batch.
        steps = [b - a for a, b in itertools.pairwise(times[WORKERS - 1 :])]
        return max(steps) / statistics.median(steps)

    for shards in (SHARDS, 4 * SHARDS):
        root = bench.folder / str(shards)
        root.mkdir()
        write_shards(root, shards, 4 * BATCH)
        for shuffle in (False, True):
            worst = max(isolated(partial(worst_step, root, shuffle)) for _ in range(bench.runs))
            order = "sampler()" if shuffle else "in order"
            bench.report(f"longest step / median, {shards} shards, {order}", [worst], at_most=2)


@row("slow-records", "LMDB records that take 5 ms to read")
def slow_records(bench: Bench) -> None:
    """torch reads a tenth of the records, and its clock leaves out opening the shards."""
    folder = bench.folder
    records = 20 * BATCH
    write_shards(folder, SHARDS, records)

    def theirs() -> float:
        subset = torch.utils.data.Subset(LmdbShards(folder, _number_later), range(records))
        return rate(lambda: torch.utils.data.DataLoader(subset, BATCH, num_workers=4), records)

    def ours() -> float:
        _open_slowly()
        reader, seen = LmdbShards(folder, _number_later), []

        def batches() -> Any:
            options = {"sampler": reader.sampler(), "num_workers": "auto", "threads": "auto"}
            for batch in DataLoader(reader, BATCH, **options):
                seen.extend(batch.tolist())
                yield batch

        found = rate(batches, len(reader))
        if sorted(seen) != list(range(len(reader))):
            raise RuntimeError("a record was lost or repeated")
        return found

    rates = bench.compare_isolated({"torch, 4 workers": theirs, "stoker, auto": ours})
    bench.report_rates(rates, "records/s", [("stoker, auto", "torch, 4 workers", 10)])
