"""LMDB shards that are slow to open, and records that are slow to read."""

import itertools
import statistics
import time
from functools import partial
from pathlib import Path
from typing import Any

import lmdb
import torch

from benchmarks.readers.contest import WORKERS, compare, compete, isolated, rate
from stoker import DataLoader
from stoker.readers import LmdbShards

SHARDS, BATCH = 10, 256
OPEN_SECONDS, RECORD_SECONDS, STEP_SECONDS = 0.5, 0.005, 0.05


def write_shards(folder: Path, shards: int, records: int, size: int = 1024) -> None:
    for number in range(shards):
        with lmdb.open(str(folder / f"{number}"), 1 << 32, sync=False) as shard:  # noqa: SIM117
            with shard.begin(write=True) as transaction:
                for key in range(number * records, (number + 1) * records):
                    transaction.put(b"%08d" % key, bytes(size))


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


def slow_shards(folder: Path, runs: int) -> None:
    """The loop takes 50 ms a step, so a shard lasts 0.2 s: less than the next takes to open."""

    def worst_step(root: Path, shuffle: bool) -> tuple[float, float]:
        _open_slowly()
        reader = LmdbShards(root, _number)
        sampler = reader.sampler() if shuffle else None
        times = []
        for _ in DataLoader(reader, BATCH, sampler=sampler, num_workers=WORKERS):
            times.append(time.perf_counter())
            time.sleep(STEP_SECONDS)
        # The loop is running once every worker has given a batch.
        steps = [b - a for a, b in itertools.pairwise(times[WORKERS - 1 :])]
        return statistics.median(steps), max(steps)

    print("| Shards | Order | Median step | Longest step | Ratio (at most 2) |")
    print("|--:|---|--:|--:|--:|")
    for shards in (SHARDS, 4 * SHARDS):
        root = folder / str(shards)
        root.mkdir()
        write_shards(root, shards, 4 * BATCH)
        for shuffle in (False, True):
            found = [isolated(partial(worst_step, root, shuffle)) for _ in range(runs)]
            median, worst = max(found, key=lambda pair: pair[1] / pair[0])
            print(
                f"| {shards} | {'sampler()' if shuffle else 'in order'} | {median * 1e3:.0f} ms "
                f"| {worst * 1e3:.0f} ms | {worst / median:.2f} |"
            )


def slow_records(folder: Path, runs: int) -> None:
    """torch reads a tenth of the records, and its clock leaves out opening the shards."""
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

    rates = compete({"torch, 4 workers": theirs, "stoker, auto": ours}, runs, "Records/s")
    compare(rates, "stoker, auto", "torch, 4 workers", 10)
