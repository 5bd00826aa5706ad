"""The command line."""

import argparse
import dataclasses
import fnmatch
import importlib
import json
import pkgutil
import platform
import sys
from contextlib import suppress
from functools import partial
from importlib import metadata
from pathlib import Path

import psutil

from benchmarks import harness, rows
from benchmarks.process import CallError, isolated

GROUPS = [module.name.replace("_", "-") for module in pkgutil.iter_modules(rows.__path__)]
DEFAULT = ["drop-in", "fixed-costs"]
PACKAGES = "stoker torch torchvision numpy pillow av ray spdl grain torchdata"
MAX_ROW_SECONDS = 3600


def load(group: str) -> dict[str, harness.Row]:
    module = importlib.import_module(f"{rows.__name__}.{group.replace('-', '_')}")
    return {f"{group}/{name}": row for name, row in harness.ROWS[module.__name__].items()}


def titles(group: str) -> dict[str, str]:
    try:
        return {name: row.title for name, row in load(group).items()}
    except ModuleNotFoundError as error:
        print(f'{group} needs {error.name}. Try pip install ".[bench]".', file=sys.stderr)
        return {}


def select(patterns: list[str]) -> dict[str, str]:
    """The titles of the rows that are asked for, by name. Raises KeyError for an unknown name."""
    chosen = {}
    for pattern in patterns:
        groups, _, names = pattern.partition("/")
        if not names and not fnmatch.filter(GROUPS, groups):
            groups, names = DEFAULT[0], pattern
        found = {
            name: title
            for group in fnmatch.filter(GROUPS, groups)
            for name, title in isolated(partial(titles, group)).items()
            if fnmatch.fnmatch(name, f"*/{names or '*'}")
        }
        if not found:
            raise KeyError(pattern)
        chosen |= found
    return chosen


def run(name: str, options: argparse.Namespace) -> list[harness.Figure]:
    row = load(name.partition("/")[0])[name]
    runs = options.runs or (2 if options.quick else row.runs)
    return harness.run(name, row, runs, options.quick, not (options.no_peers or options.quick))


def machine() -> str:
    processor = platform.processor() or platform.machine()
    with suppress(OSError, IndexError):
        details = Path("/proc/cpuinfo").read_text().split("model name")[1]
        processor = details.splitlines()[0].strip("\t :")
    versions = [f"Python {platform.python_version()}"]
    for package in PACKAGES.split():
        with suppress(metadata.PackageNotFoundError):
            versions.append(f"{package} {metadata.version(package)}")
    memory = psutil.virtual_memory().total / 2**30
    return (
        f"{processor}, {harness.usable_cores()} cores, {memory:.0f} GiB, {platform.system()} "
        f"{platform.release()}. {', '.join(versions)}."
    )


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks", description="Measure stoker, and print a Markdown table."
    )
    parser.add_argument(
        "names",
        nargs="*",
        metavar="GROUP[/ROW]",
        help=f"wildcards work, and a bare ROW is {DEFAULT[0]}'s. Groups: {', '.join(GROUPS)} "
        f"(default: {' '.join(DEFAULT)})",
    )
    parser.add_argument("--list", action="store_true", help="name the rows, and measure nothing")
    parser.add_argument("--quick", action="store_true", help="rough: 2 runs, less work, no peers")
    parser.add_argument("--runs", type=int, help="timed runs of each contender (default: 3 or 5)")
    parser.add_argument("--no-peers", action="store_true", help="leave other libraries out")
    parser.add_argument("--json", type=Path, metavar="FILE", help="save the figures, for the chart")
    options = parser.parse_args()
    if options.runs is not None and options.runs < 1:
        parser.error("--runs must be at least 1")
    if options.json and not options.json.parent.is_dir():
        parser.error(f"--json: there is no folder {options.json.parent}")
    importlib.import_module("torch")  # once, for every fork
    try:
        chosen = select(options.names or (["*"] if options.list else DEFAULT))
    except KeyError as error:
        parser.error(f"no row is called {error}. --list names them")
    if options.list:
        print("\n".join(f"{name:32} {title}" for name, title in chosen.items()))
        return 0

    print(f"{machine()}\n\n{harness.TABLE_HEADER}", flush=True)
    figures, failed = [], False
    for name in chosen:
        try:
            figures += isolated(partial(run, name, options), deadline=MAX_ROW_SECONDS)
        except CallError as error:
            print(f"| {name} | **failed**: {error} | | | |", flush=True)
            failed = True
        if options.json:  # after each row, so that an interrupted run keeps what it has
            saved = {"machine": machine(), "figures": list(map(dataclasses.asdict, figures))}
            options.json.write_text(json.dumps(saved, indent=1) + "\n")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
