"""The gain that the doctor states, against the gain from following its advice.

For each slow script in examples/doctor: ask the doctor, paste its code in place of the line that it
names, and time the script as it was and as it is then, with no doctor attached.
"""

import _thread
import json
import statistics
import subprocess
import sys
import threading
import time
import warnings
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import stoker
from benchmarks.harness import Bench, ratios, row

EXAMPLES = Path(__file__).parents[2] / "examples" / "doctor"
WARM_UP_SECONDS = 1.0
MAX_ERROR = 0.25


def ask(script: Path, seconds: float, report: Path) -> dict[str, Any]:
    flags = ["--seconds", str(seconds), "--json", str(report)]
    command = [sys.executable, "-m", "stoker", "doctor", *flags, str(script)]
    subprocess.run(command, check=True, capture_output=True)
    (loader,) = json.loads(report.read_text())["loaders"]
    for finding in loader["findings"]:
        if finding.get("code") and finding.get("gain"):
            return finding
    raise RuntimeError("the doctor gave no advice with code and a gain")


def rate(source: str, seconds: float) -> float:
    """Samples per second of the script's `loader`."""
    names: dict[str, Any] = {"__name__": "__main__"}
    stats = []

    def watch() -> None:
        while "loader" not in names:
            time.sleep(0.05)
        for pause in (WARM_UP_SECONDS, seconds):
            time.sleep(pause)
            stats.append(names["loader"].stats())
        _thread.interrupt_main()

    warnings.simplefilter("ignore")
    stoker.install()
    threading.Thread(target=watch, daemon=True).start()
    with suppress(KeyboardInterrupt):
        exec(source, names)
    before, after = stats
    return (after.samples - before.samples) / (after.seconds - before.seconds)


def follow_advice(script: Path, bench: Bench) -> None:
    seconds = 2.0 if bench.quick else 4.0
    advice = ask(script, seconds, bench.folder / "report.json")
    lines = script.read_text().splitlines()
    lines[advice["line"] - 1] = advice["code"]
    sources = {"before": script.read_text(), "after": "\n".join(lines)}
    rates = bench.compare_isolated({n: partial(rate, text, seconds) for n, text in sources.items()})
    gains = ratios(rates["after"], rates["before"])
    change = advice["message"].partition(". ")[0].removeprefix("Pass ").rstrip(".")
    how = "from a trial" if advice["measured"] else "an estimate"
    bench.report(f"stated gain of `{change}`, {how}", [advice["gain"]])
    bench.report("gain when pasted", gains)
    error = abs(statistics.median(gains) / advice["gain"] - 1)
    bench.report("relative error", [error], at_most=MAX_ERROR)


for name in ("cpu_transform", "io_latency", "stragglers", "slow_collate", "slow_worker_init"):
    measure = partial(follow_advice, EXAMPLES / f"{name}.py")
    row(name.replace("_", "-"), f"The doctor's advice for {name}.py", runs=2)(measure)
