"""`stoker doctor`: profile the script, then write the reports."""

from __future__ import annotations

import argparse
import dataclasses
import functools
import os
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from stoker.cli import launch
from stoker.doctor import session
from stoker.doctor.analysis import diagnosis
from stoker.doctor.folder import Folder
from stoker.doctor.formats import data, page, terminal, trace
from stoker.doctor.report import Report

_FORMATS: dict[str, Callable[[Report], str]] = {
    "json": data.render,
    "html": page.render,
    "trace": trace.render,
}
_MIN_SETUP_SECONDS = 15.0
_TRIAL_SECONDS = 1.5, 4.0


def main(options: argparse.Namespace) -> int:
    command = launch.command(options)
    outputs = _outputs(options)
    setup = options.setup_seconds or max(_MIN_SETUP_SECONDS, 4 * options.seconds)
    trial = min(max(options.seconds / 8, _TRIAL_SECONDS[0]), _TRIAL_SECONDS[1])
    with tempfile.TemporaryDirectory(prefix="stoker-doctor-", ignore_cleanup_errors=True) as path:
        folder = Folder(path, os.getpid(), 0.0 if options.no_trials else trial)
        environment = launch.environment(options, dataclasses.asdict(folder))
        environment["PYTHONUNBUFFERED"] = "1"  # the script may have to be killed
        start = functools.partial(launch.start, command, environment)
        recording = session.record(start, folder, options.seconds, setup)
    report = diagnosis.diagnose(recording, options.target[0])
    report.notes += [
        f"--{flag} came after the script's name, so the script got it. Flags for the doctor go "
        "before the name."
        for flag in ("seconds", *_FORMATS)
        if f"--{flag}" in options.target
    ]
    failures = []
    for kind, file in outputs.items():
        try:
            file.write_text(_FORMATS[kind](report), encoding="utf-8")
        except OSError as error:
            failures.append(f"cannot write {str(file)!r}: {error.strerror}")
    terminal.show(report, sys.stdout)
    if failures:
        raise launch.UsageError("; ".join(failures))
    return 1 if report.failed else 0


def _outputs(options: argparse.Namespace) -> dict[str, Path]:
    """Checked before the script runs. Under torchrun each rank has a doctor, and its own files."""
    rank = os.environ.get("RANK", "0")
    files = dict[str, Path]()
    taken = {Path(options.target[0]).resolve(): "the script"}
    for kind in _FORMATS:
        if (name := vars(options)[kind]) is None:
            continue
        file = Path(name)
        if file.is_dir():
            raise launch.UsageError(f"--{kind} needs a file, but {name!r} is a folder")
        if rank.isdecimal() and int(rank):
            file = file.with_name(f"{file.stem}.rank{rank}{file.suffix}")
        if not file.parent.is_dir():
            raise launch.UsageError(f"--{kind}: there is no folder {str(file.parent)!r}")
        if not os.access(file if file.exists() else file.parent, os.W_OK):
            raise launch.UsageError(f"--{kind}: no permission to write {name!r}")
        if file.resolve() in taken:
            raise launch.UsageError(f"--{kind} {name!r} would overwrite {taken[file.resolve()]}")
        if file.suffix == ".py":
            raise launch.UsageError(f"--{kind} needs a file to write, but {name!r} is Python code")
        taken[file.resolve()] = f"the file of --{kind}"
        files[kind] = file
    return files
