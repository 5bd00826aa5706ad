"""The command line."""

from __future__ import annotations

import argparse
import math
from collections.abc import Callable, Sequence
from typing import Any

from stoker.cache.sizes import parse_size

_MAX_THREADS = 1024
_VERIFIED_BATCHES = 20
_MAX_VERIFIED_BATCHES = 1_000_000


def _count(least: int, most: float = math.inf, *, auto: bool = False) -> Callable[[str], Any]:
    def convert(text: str) -> int | str:
        if auto and text == "auto":
            return text
        if text.isdecimal() and least <= int(text) <= most:
            return int(text)
        span = f"of {least} or more" if most == math.inf else f"from {least} to {most}"
        other = '"auto" or ' if auto else ""
        raise argparse.ArgumentTypeError(f"must be {other}an integer {span}, but got {text!r}")

    return convert


def _seconds(text: str) -> float:
    try:
        if float(text) > 0:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"must be a number of seconds above 0, but got {text!r}")


def _size(text: str) -> int:
    if (size := parse_size(text)) is None:
        raise argparse.ArgumentTypeError(f"must be a size such as 512M or 4G, but got {text!r}")
    return size


LOADER_FLAGS: dict[str, dict[str, Any]] = {
    "num_workers": {
        "type": _count(0, auto=True),
        "metavar": "N|auto",
        "help": "workers, in place of the script's number",
    },
    "schedule": {"choices": ["batch", "sample"], "help": "how work is shared between workers"},
    "threads": {
        "type": _count(1, _MAX_THREADS, auto=True),
        "metavar": "N|auto",
        "help": "samples loaded at once in each worker; datasets must be thread-safe",
    },
    "device": {"help": "deliver batches on this device"},
    "on_error": {"choices": ["raise", "skip", "replace"], "help": "what becomes of a bad sample"},
    "max_errors": {"type": _count(0), "metavar": "N", "help": "bad samples allowed in an epoch"},
    "max_restarts": {"type": _count(0), "metavar": "N", "help": "worker restarts in an epoch"},
    "stall_warning": {"type": _seconds, "metavar": "SECONDS", "help": "report a stall after this"},
    "memory_limit": {"type": _size, "metavar": "SIZE", "help": "of batches in flight, such as 4G"},
    "cache": {"type": _size, "metavar": "SIZE", "help": "keep decoded images, such as 8G"},
    "uneven_ranks": {
        "choices": ["warn", "stop", "repeat"],
        "help": "what happens when one rank's IterableDataset ends before another's",
    },
    "executor": {"choices": ["local", "ray"], "help": "where workers run"},
    "progress": {"action": "store_const", "const": True, "help": "show a bar for each epoch"},
    "audit": {
        "action": argparse.BooleanOptionalAction,
        "help": "--no-audit: no inspection of datasets, no repairs and no warnings of mistakes",
    },
    "fast_images": {
        "action": argparse.BooleanOptionalAction,
        "help": "--no-fast-images: leave Pillow and torchvision unpatched",
    },
}


def _add_command(commands: Any, name: str, summary: str) -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = commands.add_parser(
        name,
        help=summary,
        description=f"{summary[0].upper()}{summary[1:]}. What follows SCRIPT is the script's.",
        usage="%(prog)s [flags] (SCRIPT | -m MODULE) [args ...]",
        allow_abbrev=False,
    )
    parser.add_argument("-m", dest="is_module", action="store_true", help="run a module")
    parser.add_argument("target", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    group = parser.add_argument_group("arguments for every loader")
    for option, how in LOADER_FLAGS.items():
        group.add_argument(f"--{option.replace('_', '-')}", **how)
    return parser


def parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="stoker", description="Run a PyTorch script with stoker's DataLoader, or diagnose it."
    )
    commands = parser.add_subparsers(dest="command", required=True)
    run = _add_command(
        commands, "run", "run an unchanged script with stoker in place of torch's loader"
    )
    run.add_argument(
        "--summary",
        action="store_true",
        help="end with a line for each loader: served, rate, waiting",
    )
    run.add_argument(
        "--verify",
        action="store_true",
        help="instead of training, compare the first batches under torch's loader and stoker's",
    )
    run.add_argument(
        "--batches",
        type=_count(1, _MAX_VERIFIED_BATCHES),
        metavar="N",
        help=f"how many of each loader's batches --verify compares (default: {_VERIFIED_BATCHES})",
    )
    doctor = _add_command(commands, "doctor", "say why a script's loaders fail or are slow")
    doctor.add_argument(
        "--seconds",
        type=_seconds,
        default=20.0,
        help="how long to profile, from the first use of a loader (default: 20)",
    )
    doctor.add_argument(
        "--setup-seconds",
        type=_seconds,
        metavar="SECONDS",
        help="how long to wait for that first use (default: 4 times --seconds, at least 15)",
    )
    doctor.add_argument(
        "--no-trials", action="store_true", help="estimate gains, and load no extra samples"
    )
    doctor.add_argument("--json", metavar="FILE", help="write the report for programs")
    doctor.add_argument("--html", metavar="FILE", help="write a page with a timeline")
    doctor.add_argument("--trace", metavar="FILE", help="write a trace for Perfetto")
    options = parser.parse_args(argv)
    if options.target[:1] == ["--"]:
        del options.target[0]
    if not options.target:
        commands.choices[options.command].error("name a script, or a module after -m")
    if options.command == "run":
        if options.batches is not None and not options.verify:
            run.error("--batches needs --verify")
        options.batches = options.batches or _VERIFIED_BATCHES
    return options


def loader_defaults(options: argparse.Namespace) -> dict[str, Any]:
    return {name: value for name in LOADER_FLAGS if (value := vars(options)[name]) is not None}
