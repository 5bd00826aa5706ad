"""Runs contenders in turns, each in a process of its own, and prints how they compare."""

import multiprocessing
import statistics
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ProcessPoolExecutor
from typing import Any

Rates = dict[str, list[float]]

WORKERS = 2
_job: Callable[[], Any]


def isolated(job: Callable[[], Any]) -> Any:
    # Inherited through the fork, since closures cannot be pickled.
    global _job
    _job = job
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(_run_job).result()


def _run_job() -> Any:
    return _job()


def rate(make_batches: Callable[[], Iterable[Any]], expected: int) -> float:
    """Samples per second. A batch is its samples, or starts with them."""
    started, count = time.perf_counter(), 0
    for batch in make_batches():
        count += len(batch[0] if isinstance(batch, list | tuple) else batch)
    seconds = time.perf_counter() - started
    if count != expected:
        raise RuntimeError(f"got {count} samples instead of {expected}")
    return count / seconds


def compete(contenders: Mapping[str, Callable[[], float]], runs: int, unit: str) -> Rates:
    """A peer that cannot be imported is named and left out."""
    rates: Rates = {name: [] for name in contenders}
    for turn in range(runs):
        for name in list(rates)[:: -1 if turn % 2 else 1]:
            try:
                rates[name].append(isolated(contenders[name]))
            except ImportError as error:
                print(f'Not run: {name} ({error}). Try pip install ".[bench]".\n')
                del rates[name]
    print(f"| Contender | {unit} | Least-greatest |\n|---|--:|--:|")
    for name, found in rates.items():
        print(f"| {name} | {statistics.median(found):,.0f} | {min(found):,.0f}-{max(found):,.0f} |")
    print()
    return rates


def compare(rates: Rates, subject: str, baseline: str, target: float | None = None) -> None:
    if subject in rates and baseline in rates:
        ratios = [a / b for a, b in zip(rates[subject], rates[baseline], strict=True)]
        ratio = statistics.median(ratios)
        verdict = (
            f"; target {target:g}x: {'met' if ratio >= target else 'MISSED'}" if target else ""
        )
        print(
            f"- {subject} / {baseline}: {ratio:.2f}x ({min(ratios):.2f}-{max(ratios):.2f}){verdict}"
        )
