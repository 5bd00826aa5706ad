"""What every row uses: its registration, contenders that take turns, and the table of figures."""

import math
import os
import resource
import statistics
import sys
import tempfile
import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import psutil

from benchmarks.process import CallError, Process, isolated

T = TypeVar("T")

LOADERS = ("torch", "stoker")
TABLE_HEADER = "| Row | Measure | Median | Spread | Target |\n| --- | --- | ---: | ---: | --- |"
# Lets the last run's exiting workers and spinning OpenMP threads get off the cores.
PAUSE_SECONDS = 0.1


class Row(NamedTuple):
    """One benchmark. `runs` is its number of timed runs, unless the command gives one."""

    title: str
    measure: Callable[["Bench"], None]
    runs: int


class Run(NamedTuple):
    """One timed call. Its CPU time is that of the contender's process and all of its workers."""

    seconds: float
    cpu_seconds: float
    value: Any


@dataclass
class Figure:
    """One line of the table, with a value for each run."""

    row: str
    measure: str
    values: list[float]
    target: str


ROWS: dict[str, dict[str, Row]] = defaultdict(dict)  # by module and name


def row(name: str, title: str, runs: int = 3) -> Callable[[T], T]:
    """Register the decorated function, which takes a `Bench`, as a row of its file's group."""
    module = sys._getframe(1).f_globals["__name__"]

    def register(measure: Any) -> Any:
        ROWS[module][name] = Row(title, measure, runs)
        return measure

    return register


@dataclass
class Bench:
    """A row's settings, its temporary folder, and the means to measure and report."""

    name: str
    folder: Path
    runs: int
    quick: bool
    with_peers: bool
    figures: list[Figure] = field(default_factory=list)

    def compare(
        self, contenders: Mapping[str, Callable[[], Callable[[], Any]]]
    ) -> dict[str, list[Run]]:
        """Time contenders that last for the whole row, after one warm-up each.

        A contender prepares its work in its own process, and returns the function to be timed.
        """
        with ExitStack() as stack:
            calls = {
                name: stack.enter_context(Process(name, _Timer(prepare))).call
                for name, prepare in contenders.items()
            }
            for warm_up in calls.values():
                warm_up()
            return self.take_turns(calls)

    def compare_isolated(
        self, contenders: Mapping[str, Callable[[], T]], peers: Collection[str] = ()
    ) -> dict[str, list[T]]:
        """What contenders return that time themselves, with a new process for each run."""
        chosen = [name for name in contenders if self.with_peers or name not in peers]
        return self.take_turns({n: partial(isolated, contenders[n], n) for n in chosen}, peers)

    def take_turns(
        self, calls: Mapping[str, Callable[[], T]], peers: Collection[str] = ()
    ) -> dict[str, list[T]]:
        """Call each `runs` times. One of `peers` that fails is named and left out."""
        results: dict[str, list[T]] = {name: [] for name in calls}
        for turn in range(self.runs):
            for name in list(results)[:: -1 if turn % 2 else 1]:
                time.sleep(PAUSE_SECONDS)
                try:
                    results[name].append(calls[name]())
                except CallError as error:
                    if name not in peers:
                        raise
                    self.note(f"Left out: {error}")
                    del results[name]
        return results

    def report(
        self,
        measure: str,
        values: Iterable[float],
        *,
        at_least: float | None = None,
        at_most: float | None = None,
    ) -> None:
        """Print a line of the table. The target applies to the median."""
        values = list(values)
        median = statistics.median(values)
        target = ""
        if at_least is not None:
            target = f"{at_least:g} or more: {'met' if median >= at_least else '**missed**'}"
        elif at_most is not None:
            target = f"{at_most:g} or less: {'met' if median <= at_most else '**missed**'}"
        spread = f"{_number(min(values))} to {_number(max(values))}" if len(values) > 1 else ""
        print(f"| {self.name} | {measure} | {_number(median)} | {spread} | {target} |", flush=True)
        self.figures.append(Figure(self.name, measure, values, target))

    def report_rates(
        self,
        rates: Mapping[str, Sequence[float]],
        unit: str,
        pairs: Iterable[tuple[str, str, float | None]],
    ) -> None:
        """Each contender's rate, then the ratio of each (subject, baseline, least ratio)."""
        for name, values in rates.items():
            self.report(f"{name}, {unit}", values)
        for subject, baseline, least in pairs:
            if subject in rates and baseline in rates:
                found = ratios(rates[subject], rates[baseline])
                self.report(f"{subject} / {baseline}", found, at_least=least)

    def note(self, text: str) -> None:
        print(f"| {self.name} | {text} | | | |", flush=True)


def run(name: str, row: Row, runs: int, quick: bool, with_peers: bool) -> list[Figure]:
    warnings.filterwarnings("ignore", "This DataLoader will create")
    with tempfile.TemporaryDirectory(prefix="stoker-benchmark-") as temporary:
        os.environ["STOKER_CACHE_DIR"] = os.path.join(temporary, "cache")
        bench = Bench(name, Path(temporary, "data"), runs, quick, with_peers)
        bench.folder.mkdir()
        row.measure(bench)
    return bench.figures


def loader_class(name: str) -> Any:
    """The DataLoader of one of LOADERS. torch's contenders thus never import stoker."""
    if name == "torch":
        from torch.utils.data import DataLoader
    else:
        from stoker import DataLoader
    return DataLoader


def ratios(over: Sequence[Any], under: Sequence[Any], of: str = "seconds") -> list[float]:
    """Of numbers, or of that field of runs, round by round."""
    pairs = zip(over, under, strict=True)
    return [getattr(a, of, a) / getattr(b, of, b) for a, b in pairs]


def rate(make_batches: Callable[[], Iterable[Any]], expected: int) -> float:
    """Samples per second over one epoch. A batch is its samples, or starts with them."""
    started, count = time.perf_counter(), 0
    for batch in make_batches():
        count += len(batch[0] if isinstance(batch, list | tuple) else batch)
    seconds = time.perf_counter() - started
    if count != expected:
        raise RuntimeError(f"got {count} samples instead of {expected}")
    return count / seconds


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class _Timer:
    """Prepares a contender at the first call, and times its work at each."""

    def __init__(self, prepare: Callable[[], Callable[[], Any]]) -> None:
        self._prepare = prepare
        self._work: Callable[[], Any] | None = None

    def __call__(self) -> Run:
        self._work = self._work or self._prepare()
        cpu_before = _descendants_cpu_seconds() + time.process_time()
        started = time.perf_counter()
        value = self._work()
        seconds = time.perf_counter() - started
        return Run(seconds, time.process_time() + _descendants_cpu_seconds() - cpu_before, value)


def _descendants_cpu_seconds() -> float:
    living = 0.0
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            living += sum(process.cpu_times()[:4])
    return living + sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def _number(value: float) -> str:
    digits = 2 - math.floor(math.log10(max(abs(value), 1)))
    return f"{value:,.{max(0, digits)}f}"
