"""The `stoker` command."""

from __future__ import annotations

import sys
from collections.abc import Sequence


def main(argv: Sequence[str] | None = None) -> int:
    # Imported late: every process of a script imports this package, for `activation` alone.
    from stoker.cli import arguments, launch

    options = arguments.parse(sys.argv[1:] if argv is None else argv)
    try:
        if options.command == "run" and options.verify:
            from stoker.cli.verify import command

            return command.main(options)
        if options.command == "run":
            return launch.become(launch.command(options), launch.environment(options))
        from stoker.cli import doctor

        return doctor.main(options)
    except launch.UsageError as error:
        print(f"stoker {options.command}: {error}", file=sys.stderr)
        return 2
