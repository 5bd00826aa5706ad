"""The command line."""

import argparse
import sys
import tempfile
from pathlib import Path

from benchmarks import memory, report, speed
from benchmarks.arguments import parse
from benchmarks.loaders import BASELINE, SUBJECT
from benchmarks.trainer import TrainerError
from benchmarks.workloads import WORKLOADS, Case


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description="Compare stoker with torch's loader and print Markdown tables.",
    )
    parser.add_argument("--only", choices=["speed", "memory"], help="measure just this")
    arguments = parse(parser, WORKLOADS, runs=5)
    if arguments.only == "memory" and not memory.AVAILABLE:
        parser.error("memory is measured on Linux only")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    speeds: dict[Case, dict[str, speed.Speed]] = {}
    peaks: dict[Case, dict[str, dict[int, int]]] = {}
    for name in arguments.names:
        workload = WORKLOADS[name]
        with tempfile.TemporaryDirectory(prefix="stoker-benchmark-") as temporary:
            folder = Path(temporary)
            if workload.write_files:
                workload.write_files(folder)
            for case in workload.cases():
                print(f"measuring {name}, workers: {case.workers}", file=sys.stderr)
                if arguments.only != "memory":
                    speeds[case] = speed.measure(case, [BASELINE, SUBJECT], folder, arguments.runs)
                    # The whole takes many minutes, so each row is shown as it comes.
                    row = report.speed_table({case: speeds[case]}, arguments.runs)
                    print(row.splitlines()[-1], file=sys.stderr)
                if arguments.only != "speed" and memory.AVAILABLE:
                    peaks[case] = {
                        BASELINE: memory.measure(case, BASELINE, folder, memory.EARLY_EPOCHS),
                        SUBJECT: memory.measure(case, SUBJECT, folder, memory.ALL_EPOCHS),
                    }

    sections = [report.setting()]
    if speeds:
        sections += [report.speed_table(speeds, arguments.runs), report.first_batch_table(speeds)]
    if peaks:
        sections.append(report.memory_table(peaks))
    print("\n\n".join(sections))


if __name__ == "__main__":
    try:
        main()
    except TrainerError as error:
        sys.exit(str(error))
