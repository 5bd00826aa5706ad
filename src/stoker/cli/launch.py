"""Starts a script as plain `python SCRIPT`, so that nothing about it differs but the loader.

The change travels in the environment, as a sitecustomize on PYTHONPATH. It therefore also reaches
the interpreters that the script starts: torchrun's ranks, Lightning's, and multiprocessing's.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from stoker.cli import arguments

SETTINGS = "STOKER_RUN"  # named in boot/sitecustomize.py too
_BOOT = Path(__file__).with_name("boot")


class UsageError(Exception):
    """A mistake in the command line, which ends the command with status 2."""


def command(options: argparse.Namespace) -> list[str]:
    target, *rest = options.target
    python = [sys.executable, *_interpreter_flags()]
    if options.is_module:
        return [*python, "-m", target, *rest]
    if target == "-":
        return [*python, target, *rest]
    if os.path.exists(target):
        return [*python, os.path.join(".", target) if target.startswith("-") else target, *rest]
    if program := shutil.which(target):  # such as torchrun or accelerate
        return [program, *rest]
    raise UsageError(f"cannot find the script {target!r} (looked from {os.getcwd()!r})")


def _interpreter_flags() -> list[str]:
    """Those of `python -u -m stoker`, unless they would keep sitecustomize from running."""
    flags = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv)]
    if flags[-1:] != ["-m"] or sys.flags.ignore_environment or sys.flags.no_site:
        return []
    return flags[:-1]


def environment(
    options: argparse.Namespace, doctor: Any = None, verify: Any = None
) -> dict[str, str]:
    settings = {
        "python": sys.executable,
        "defaults": arguments.loader_defaults(options),
        "doctor": doctor,
        "verify": verify,
        "summary": os.getpid() if vars(options).get("summary") else None,
    }
    others = os.environ["PYTHONPATH"].split(os.pathsep) if os.environ.get("PYTHONPATH") else []
    paths = [str(_BOOT), *(path for path in others if path != str(_BOOT))]
    return {**os.environ, SETTINGS: json.dumps(settings), "PYTHONPATH": os.pathsep.join(paths)}


def start(command: list[str], environment: dict[str, str]) -> subprocess.Popen[bytes]:
    with _starting(command):
        return subprocess.Popen(command, env=environment)


def become(command: list[str], environment: dict[str, str]) -> int:
    """The script takes over this process, and with it the signals and the exit status."""
    if sys.platform == "win32":  # where exec returns to the shell at once
        script = start(command, environment)
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # the console sends it to the script too
        return script.wait()
    with _starting(command):
        os.execve(command[0], command, environment)


@contextlib.contextmanager
def _starting(command: list[str]) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(f"cannot start {command[0]!r}: {error.strerror}") from None
