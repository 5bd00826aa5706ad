"""The arguments that every benchmark's command takes."""

import argparse
from collections.abc import Collection


def parse(parser: argparse.ArgumentParser, names: Collection[str], runs: int) -> argparse.Namespace:
    """`names` in the result lists the chosen workloads once each, or all of them."""
    parser.add_argument(
        "names", nargs="*", metavar="name", help=f"{', '.join(names)} (default: all)"
    )
    parser.add_argument("--runs", type=int, default=runs, help=f"timed runs (default: {runs})")
    arguments = parser.parse_args()
    for name in arguments.names:
        if name not in names:
            parser.error(f"no workload is called {name!r}: choose from {', '.join(names)}")
    if arguments.runs < 1:
        parser.error("--runs must be at least 1")
    arguments.names = list(dict.fromkeys(arguments.names or names))
    return arguments
