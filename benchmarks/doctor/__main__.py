"""python -m benchmarks.doctor [NAME ...]

For each slow script in examples/doctor: ask the doctor, paste its code in place of the line that it
names, and time the script as it was and as it is then, with no doctor attached.
"""

import argparse
import json
import multiprocessing
import subprocess
import sys
import tempfile
import threading
import time
import warnings
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import stoker

EXAMPLES = Path(__file__).parents[2] / "examples" / "doctor"
SLOW = ["cpu_transform", "io_latency", "stragglers", "slow_collate", "slow_worker_init"]
TOLERANCE = 0.25
WARM_UP = 1.0


def ask(script: Path, seconds: float) -> dict[str, Any] | None:
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.json")
        flags = ["--seconds", str(seconds), "--json", str(report)]
        command = [sys.executable, "-m", "stoker", "doctor", *flags, str(script)]
        subprocess.run(command, check=True, capture_output=True)
        (loader,) = json.loads(report.read_text())["loaders"]
    return next((f for f in loader["findings"] if f.get("code") and f.get("gain")), None)


def paste(source: str, advice: dict[str, Any]) -> str:
    lines = source.splitlines()
    lines[advice["line"] - 1] = advice["code"]
    return "\n".join(lines)


def _run(source: str, seconds: float, results: Connection) -> None:
    names: dict[str, Any] = {"__name__": "__main__"}

    def measure() -> None:
        while "loader" not in names:
            time.sleep(0.05)
        time.sleep(WARM_UP)
        before = names["loader"].stats()
        time.sleep(seconds)
        after = names["loader"].stats()
        results.send((after.samples - before.samples) / (after.seconds - before.seconds))

    warnings.simplefilter("ignore")
    threading.Thread(target=measure, daemon=True).start()
    exec(source, names)


def rate(source: str, seconds: float) -> float:
    """Samples per second of the script's `loader`."""
    ours, theirs = multiprocessing.Pipe(duplex=False)
    process = multiprocessing.get_context("fork").Process(
        target=_run, args=(source, seconds, theirs)
    )
    process.start()
    try:
        if not ours.poll(seconds + 30):
            raise SystemExit("The script ended, or stood still, before it was timed.")
        return float(ours.recv())
    finally:
        process.kill()
        process.join()


def main() -> int:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("names", nargs="*", default=SLOW)
    parser.add_argument("--seconds", type=float, default=4.0, help="for each watch and timing")
    options = parser.parse_args()
    stoker.install()
    print("| Script | Advice | Stated | Then measured |\n| --- | --- | ---: | ---: |")
    missed = False
    for name in options.names:
        script = EXAMPLES / f"{name}.py"
        if (advice := ask(script, options.seconds)) is None:
            print(f"| {name} | none with code and a gain | | |")
            missed = True
            continue
        source = script.read_text()
        versions = source, paste(source, advice)
        # In turns, since a shared host's speed drifts.
        rates = [rate(versions[n], options.seconds) for n in (0, 1, 1, 0)]
        gain = (rates[1] + rates[2]) / (rates[0] + rates[3])
        missed |= abs(gain / advice["gain"] - 1) > TOLERANCE
        stated = f"{advice['gain']:.1f}{'' if advice['measured'] else ' (estimate)'}"
        change = advice["message"].partition(". ")[0].removeprefix("Pass ").rstrip(".")
        print(f"| {name} | `{change}` | {stated} | {gain:.1f} |", flush=True)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
