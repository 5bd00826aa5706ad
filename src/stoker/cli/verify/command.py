"""Runs the script under each loader, compares the records, and gives the verdict."""

from __future__ import annotations

import argparse
import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from stoker.cli import launch
from stoker.cli.verify import records
from stoker.cli.verify.comparison import Difference, first_difference
from stoker.cli.verify.records import LoaderRecord
from stoker.system import lifeline

_POLL = 0.25
_SECONDS_TO_EXIT = 20.0  # for a script that has been told to end
_QUIET_SECONDS = 30.0
# These keep torch's batches. Any other of stoker's arguments may be why they differ.
_EXACT = ("max_", "stall_warning", "memory_limit", "progress", "executor", "cache", "device")


class Run(NamedTuple):
    """What one run of the script has left."""

    loaders: dict[Any, LoaderRecord]  # by a key that is the same in every run
    failure: int | None  # its exit status, unless that is 0 or comes from having been stopped
    was_cut: bool


def main(options: argparse.Namespace) -> int:
    command = launch.command(options)
    if options.target[0] == "-":
        raise launch.UsageError("--verify runs the script more than once, so it cannot be stdin")
    if os.environ.get("WORLD_SIZE", "1") != "1":
        raise launch.UsageError(
            "--verify has to start all ranks itself: stoker run --verify torchrun ... SCRIPT"
        )
    _tell(
        "--verify starts the script more than once: twice, and a third time if the batches differ. "
        f"Each run has its epochs cut short after {options.batches} batches, and is ended early. "
        "Whatever the script writes or sends on its way, checkpoints included, it does each time."
    )
    with tempfile.TemporaryDirectory(prefix="stoker-verify-", ignore_cleanup_errors=True) as path:

        def run(name: str, title: str) -> Run:
            _tell(f"running {title}")
            return _run(command, options, Path(path, name), is_baseline=name != "stoker")

        try:
            with _ending_on_sigterm():
                torchs = run("torch", "under torch's loader")
                stokers = run("stoker", "under stoker's loader")
                differences = _differences(torchs, stokers, ("torch", "stoker"))
                again = None
                if differences:
                    again = run("again", "under torch's loader again, to see if it repeats itself")
            lines, is_equal = verdict(torchs, stokers, differences, again)
        except KeyboardInterrupt:
            _tell("interrupted, with no verdict")
            return 130
    print("\n".join(["", *lines]))
    return 0 if is_equal else 1


def _tell(text: str) -> None:
    print(f"stoker: {text}", file=sys.stderr, flush=True)


@contextlib.contextmanager
def _ending_on_sigterm() -> Iterator[None]:
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


def _run(
    command: list[str], options: argparse.Namespace, folder: Path, *, is_baseline: bool
) -> Run:
    folder.mkdir()
    settings = {"folder": str(folder), "batches": options.batches, "is_baseline": is_baseline}
    environment = launch.environment(options, verify=settings)
    if environment.get("PYTHONHASHSEED", "random") == "random":  # it decides the order of a set
        environment["PYTHONHASHSEED"] = "0"
    script = launch.start(command, environment)
    started: set[psutil.Process] = set()
    try:
        _wait(script, folder, started)
    finally:
        if script.poll() is None:
            started.update(lifeline.descendants(script.pid))
        lifeline.kill(list(started))
        script.kill()
        script.wait()
    was_stopped = any(folder.glob(f"*.{records.STOPPED}"))
    failure = None if was_stopped else script.returncode or None
    return Run(_read(folder), failure, any(folder.glob(f"*.{records.CUT}")))


def _wait(script: subprocess.Popen[bytes], folder: Path, started: set[psutil.Process]) -> None:
    """Until it ends, or has had its time to. `started` gets its descendants meanwhile."""
    size = 0
    changed = time.monotonic()
    quiet_seconds = _QUIET_SECONDS
    while True:
        with contextlib.suppress(subprocess.TimeoutExpired):
            script.wait(_POLL)
            return
        started.update(lifeline.descendants(script.pid))
        if (new_size := sum(file.stat().st_size + 1 for file in folder.iterdir())) != size:
            size = new_size
            changed = time.monotonic()
        quiet = time.monotonic() - changed
        if quiet > _SECONDS_TO_EXIT and any(folder.glob(f"*.{records.STOPPED}")):
            return
        if size and quiet > quiet_seconds:
            quiet_seconds *= 2
            _tell(f"no new batch for {quiet:.0f} s. If the script hangs, `stoker doctor` says why.")


def _read(folder: Path) -> dict[Any, LoaderRecord]:
    files = folder.glob(f"*.{records.LOADER}")
    in_order = sorted(files, key=lambda file: [int(part) for part in file.stem.split("-")])
    found = [record for record in map(LoaderRecord.read, in_order) if record is not None]
    # A framework iterates a loader of its own in place of the one that it was given, and a forked
    # rank one that its parent has made.
    used = {name for one in found if one.count for name in (one.header.dataset, one.header.key)}
    loaders = {}
    repeats = Counter[Any]()  # processes that are not ranks may run the same code
    for record in sorted(found, key=lambda one: one.header.key[0]):
        key = record.header.key
        if record.count or used.isdisjoint((record.header.dataset, key)):
            loaders[key, repeats[key]] = record
            repeats[key] += 1
    return loaders


def _differences(first: Run, second: Run, names: tuple[str, str]) -> dict[Any, Difference]:
    found = {}
    for key in first.loaders | second.loaders:
        one, other = (
            run.loaders[key].batches() if key in run.loaders else () for run in (first, second)
        )
        if (difference := first_difference((one, other), names)) is not None:
            found[key] = difference
    return found


def verdict(
    torchs: Run, stokers: Run, differences: dict[Any, Difference], again: Run | None
) -> tuple[list[str], bool]:
    """The report, and whether it is a proof that the batches are equal."""
    unsteady = {} if again is None else _differences(torchs, again, ("one run", "the next"))
    lines = []
    compared = 0
    for key, record in (torchs.loaders | stokers.loaders).items():
        lines.append(record.header.label)
        if key in differences:
            *facts, hint = _explain(differences[key], unsteady.get(key), record.header.arguments)
            lines += facts if hint in lines else [*facts, hint]
        elif record.count:
            compared += record.count
            lines.append(f"  Equal: {record.count} batch{'es' * (record.count != 1)}, bit for bit.")
            lines += _unreadable(record)
        else:
            lines.append("  Not compared: the script took no batch from it.")
        if record.header.unserved:
            lines.append(f"  stoker does not serve it, because {record.header.unserved}.")
        lines += _rates(torchs.loaders.get(key), stokers.loaders.get(key))
    failures = _failures(torchs, stokers)
    if torchs.failure and torchs.was_cut and stokers.failure:
        lines.append(
            "The script failed in both runs after an epoch was cut short, which it may not expect. "
            "Loaders that it would have made later are not compared."
        )
    if differences:
        last = "NOT VERIFIED: the batches differ."
    elif failures:
        last = "NOT VERIFIED: the script failed."
    elif not compared:
        last = "NOT VERIFIED: the script took no batch from a DataLoader."
    else:
        last = "Verified: stoker's batches are torch's."
    return [*lines, *failures, last], bool(compared) and not (differences or failures)


def _explain(
    difference: Difference, own: Difference | None, arguments: tuple[str, ...]
) -> list[str]:
    """The last line is a hint at the cause."""
    lines = [f"  Different at {difference}."]
    if own is not None and own.batch <= difference.batch:
        return [
            *lines,
            f"  torch does not agree with itself either, at {own}.",
            "  So the script is not repeatable. Look for a generator with no seed, the time, "
            "in_order=False, or a file that the earlier run left, such as a checkpoint.",
        ]
    lines.append(f"  torch agrees with itself{'' if own is None else f' until batch {own.batch}'}.")
    if suspects := [argument for argument in arguments if not argument.startswith(_EXACT)]:
        return [*lines, f"  stoker was given {', '.join(suspects)}, which can change the batches."]
    return [
        *lines,
        "  If stoker warned of a repair above, torch's batches may be the wrong ones. Otherwise "
        "please report this, and meanwhile try --no-fast-images or stoker.install(exclude=...).",
    ]


def _unreadable(record: LoaderRecord) -> list[str]:
    fields = next(record.batches())
    paths = [field.path for field in fields if field.kind.startswith(records.UNREADABLE)]
    return [f"  Only the type of {', '.join(paths[:3])} could be compared."] if paths else []


def _rates(torchs: LoaderRecord | None, stokers: LoaderRecord | None) -> list[str]:
    if not (torchs and stokers and torchs.seconds and stokers.seconds):
        return []
    old, new = (record.count / record.seconds for record in (torchs, stokers))
    return [
        f"  torch {old:,.1f} batches/s, stoker {new:,.1f} batches/s ({new / old:.2f}x), with the "
        "workers' start and the script's steps."
    ]


def _failures(torchs: Run, stokers: Run) -> list[str]:
    if torchs.failure and torchs.was_cut:
        return []
    return [
        f"Under {name}'s loader the script ended with status {run.failure}."
        for name, run in (("torch", torchs), ("stoker", stokers))
        if run.failure
    ]
