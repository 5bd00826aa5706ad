"""LMDB shards that are slow to open, and records that are slow to read."""

import itertools
import statistics
import textwrap
import time
import warnings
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


class Cursors(torch.utils.data.Dataset[int]):
    """A dataset that steps through one cursor after another, whatever its index."""

    def __init__(self, folder: Path, length: int) -> None:
        self.length = length
        self.shards = [lmdb.open(str(path), readonly=True) for path in sorted(folder.iterdir())]
        self.cursors = [shard.begin().cursor() for shard in self.shards]

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> int:
        while not self.cursors[0].next():
            self.cursors.pop(0)
        return _number_later(*self.cursors[0].item())


def _advice_for(folder: Path) -> str:
    """The code in stoker's warning, with the record's work filled in."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        iter(DataLoader(Cursors(folder, 0), BATCH, num_workers=2))
    code = textwrap.dedent(str(caught[0].message).partition("\n\n")[2])
    return code.replace("return value", "return _number_later(key, value)")


@row("slow-records", "LMDB records that take 5 ms to read")
def slow_records(bench: Bench) -> None:
    """torch reads a tenth as many, with repeats, and its clock leaves out opening the shards."""
    folder = bench.folder
    records = 20 * BATCH
    write_shards(folder, SHARDS, records)
    advice = isolated(partial(_advice_for, folder))

    def theirs() -> float:
        dataset = Cursors(folder, records)
        return rate(lambda: torch.utils.data.DataLoader(dataset, BATCH, num_workers=4), records)

    def ours() -> float:
        _open_slowly()
        pasted: dict[str, Any] = {"_number_later": _number_later}
        exec(advice, pasted)
        seen = []

        def batches() -> Any:
            for batch in pasted["loader"]:
                seen.extend(batch.tolist())
                yield batch

        found = rate(batches, SHARDS * records)
        if sorted(seen) != list(range(SHARDS * records)):
            raise RuntimeError("a record was lost or repeated")
        return found

    rates = bench.compare_isolated({"torch, 4 workers": theirs, "stoker's advice": ours})
    bench.report_rates(rates, "records/s", [("stoker's advice", "torch, 4 workers", 10)])
