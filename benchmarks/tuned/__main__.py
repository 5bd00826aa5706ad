"""The command line."""

import argparse
import json
import sys
import time
from dataclasses import asdict
from pathlib import Path

import torch

from benchmarks.arguments import parse
from benchmarks.report import PACKAGES, setting
from benchmarks.tuned import report
from benchmarks.tuned.forked import CallError
from benchmarks.tuned.measure import measure
from benchmarks.tuned.results import Result
from benchmarks.tuned.trainer import apart
from benchmarks.tuned.workloads import WORKLOADS


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.tuned",
        description="Compare stoker's faster settings with torch, its peers and the machine.",
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="save the results, for the chart")
    parser.add_argument("--no-peers", action="store_true", help="leave the other libraries out")
    arguments = parse(parser, WORKLOADS, runs=3)
    if arguments.json and not arguments.json.parent.is_dir():
        parser.error(f"--json: there is no folder {arguments.json.parent}")
    return arguments


def main() -> int:
    arguments = parse_arguments()
    machine = setting((*PACKAGES, "spdl", "grain", "torchdata"))
    print(machine, end="\n\n")
    results: list[Result] = []
    failed = False
    for name in arguments.names:
        workload, started = WORKLOADS[name], time.monotonic()
        if workload.device == "cuda" and not apart("looking for a GPU", torch.cuda.is_available):
            print(f"`{name}`: skipped, as there is no GPU.\n")
            continue
        try:
            results.append(measure(workload, arguments.runs, with_peers=not arguments.no_peers))
        except CallError as error:
            print(f"`{name}`: **failed**. {error}\n")
            failed = True
            continue
        print(f"{name} took {time.monotonic() - started:.0f} s", file=sys.stderr)
        print(report.details(results[-1]), end="\n\n", flush=True)
        # After every row, so that an interrupted benchmark keeps what it has.
        if arguments.json:
            saved = {"setting": machine, "results": [asdict(result) for result in results]}
            arguments.json.write_text(json.dumps(saved, indent=1) + "\n")
    if results:
        print(report.summary(results))
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
