"""Runs the doctor: as the command, or in a fork that spares the import of torch."""

import dataclasses
import faulthandler
import json
import multiprocessing
import os
import runpy
import subprocess
import sys
import tempfile
import textwrap
import warnings
from pathlib import Path

from stoker import StokerWarning
from stoker.cli.activation import activate
from stoker.doctor import session
from stoker.doctor.analysis import diagnosis
from stoker.doctor.folder import Folder
from stoker.doctor.formats import data
from tests.support.processes import DEADLINE, _group_must_end, isolated

PREAMBLE = """\
import os, sys, threading, time
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset
"""


def write(folder, source, name="script.py", preamble=PREAMBLE):
    script = folder / name
    script.write_text(preamble + textwrap.dedent(source), encoding="utf-8")
    return script


def marked(script, mark):
    lines = Path(script).read_text().splitlines()
    return [number for number, line in enumerate(lines, 1) if line.endswith(f"# {mark}")]


def of_kind(loader, kind):
    return [finding for finding in loader["findings"] if finding["kind"] == kind]


def command(folder, *arguments, python=("-m", "stoker"), stdin="", env=None, during=None):
    """The finished process. It must leave no other behind."""
    streams = [folder / name for name in ("stdin", "stdout", "stderr")]
    streams[0].write_text(stdin)
    with streams[0].open() as given, streams[1].open("w") as out, streams[2].open("w") as err:
        process = subprocess.Popen(
            [sys.executable, *python, *map(str, arguments)],
            cwd=folder,
            env={**os.environ, "PYTHONWARNINGS": "ignore:This DataLoader will", **(env or {})},
            stdin=given,
            stdout=out,
            stderr=err,
            start_new_session=True,
        )
    try:
        with _group_must_end(process.pid):
            if during is not None:
                during(process)
            process.wait(DEADLINE)
    finally:
        process.wait()
    texts = [stream.read_text() for stream in streams[1:]]
    return subprocess.CompletedProcess(arguments, process.returncode, *texts)


def record(script, *arguments, seconds=1.2, trial_seconds=0.0):
    return isolated(_record, str(script), list(map(str, arguments)), seconds, trial_seconds)


def report_of(recording, script):
    """The JSON report, parsed."""
    return json.loads(data.render(diagnosis.diagnose(recording, str(script))))


def examine(script, *arguments, **how):
    return report_of(record(script, *arguments, **how), script)


def _record(script, arguments, seconds, trial_seconds):
    with tempfile.TemporaryDirectory() as path:
        folder = Folder(path, os.getpid(), trial_seconds)
        return session.record(lambda: _Fork(script, arguments, folder), folder, seconds, 30)


class _Fork:
    """As much of a Popen as a session uses."""

    def __init__(self, *arguments):
        self._process = multiprocessing.get_context("fork").Process(target=_run, args=arguments)
        self._process.start()
        self.pid = self._process.pid

    def poll(self):
        return self._process.exitcode

    def kill(self):
        self._process.kill()

    def wait(self, timeout):
        self._process.join(timeout)


def _run(script, arguments, folder):
    warnings.simplefilter("ignore")
    warnings.simplefilter("ignore", StokerWarning)
    faulthandler.disable()  # pytest's, in place of which a script has the doctor's
    activate({"defaults": {}, "doctor": dataclasses.asdict(folder)})
    sys.argv[:] = script, *arguments
    try:
        runpy.run_path(script, run_name="__main__")
    except Exception:  # as the interpreter would
        sys.excepthook(*sys.exc_info())
        sys.exit(1)
