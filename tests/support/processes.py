"""Run code in a process group of its own, with a deadline and a check for orphans."""

import contextlib
import ctypes
import faulthandler
import functools
import importlib
import multiprocessing
import os
import runpy
import signal
import subprocess
import sys
import textwrap
import traceback
import warnings

import psutil
import pytest

import stoker
from stoker.system import WINDOWS
from tests.support import optional
from tests.support.events import eventually
from tests.support.leaks import running

DEADLINE = 60

linux_only = pytest.mark.linux_only

# A fork of this server is as clean as a new interpreter, without the seconds of importing torch.
if not WINDOWS:
    _server = multiprocessing.get_context("forkserver")
    _server.set_forkserver_preload(
        ["torch", "stoker.engine.iterator", "stoker.per_worker", "hypothesis", "pytest"]
    )


def needs_process_groups():
    if WINDOWS:
        pytest.skip("needs Unix's process groups")


def worker_pids(iterator):
    return [worker.pid for worker in iterator._workers]


def all_exit(pids, within=3.0):
    """The promise is one second; the rest is room for a busy machine."""
    return eventually(lambda: not any(map(running, pids)), within)


def wait_until_idle(pids):
    """Return once the processes have done all that they can do for now."""
    looks = []

    def asleep_for_a_while():
        looks.append(all(psutil.Process(pid).status() == psutil.STATUS_SLEEPING for pid in pids))
        return looks[-10:] == [True] * 10

    assert eventually(asleep_for_a_while)


def die():
    psutil.Process().kill()


def segfault():
    import resource  # which Windows lacks

    faulthandler.disable()  # pytest's would write past the capture of output
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    ctypes.memset(0, 0, 1)


def _members(group):
    found = []
    for pid in psutil.pids():
        with contextlib.suppress(OSError):
            if os.getpgid(pid) == group and running(pid):
                found.append(pid)
    return found


@contextlib.contextmanager
def _group_must_end(group):
    try:
        yield
        assert eventually(lambda: not _members(group), within=3), f"orphans: {_members(group)}"
    finally:
        if _members(group):
            with contextlib.suppress(ProcessLookupError):
                os.killpg(group, signal.SIGKILL)


def run_script(directory, source, *, prefix=(), arguments=(), env=None):
    """Run `source` as script.py in a new interpreter; return its (stdout, stderr).

    It must exit with status 0 and leave no process.
    """
    needs_process_groups()
    script, out, err = (directory / name for name in ("script.py", "stdout", "stderr"))
    script.write_text(textwrap.dedent(source))
    with out.open("w") as stdout, err.open("w") as stderr:
        process = subprocess.Popen(
            [*prefix, sys.executable, script, *arguments],
            cwd=directory,
            env={**os.environ, "PYTHONWARNINGS": "ignore:This DataLoader will", **(env or {})},
            stdin=subprocess.DEVNULL,
            stdout=stdout,
            stderr=stderr,
            start_new_session=True,
        )
    try:
        with _group_must_end(process.pid):
            assert process.wait(DEADLINE) == 0, err.read_text()
    finally:
        process.wait()
    return out.read_text(), err.read_text()


def _train(function, args, environment, results):
    os.setsid()
    os.environ.clear()
    os.environ.update(environment)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    multiprocessing.set_start_method("fork", force=True)
    warnings.simplefilter("error", stoker.StokerWarning)
    warnings.filterwarnings("ignore", "This DataLoader will create")
    try:
        results.send((True, function(*args)))
    except BaseException as error:
        results.send((False, error if optional.is_missing(error) else traceback.format_exc()))


@contextlib.contextmanager
def training_process(function, *args):
    """Start a module-level function; yield its pid and a function that waits for its result."""
    needs_process_groups()
    ours, theirs = _server.Pipe(duplex=False)
    process = _server.Process(target=_train, args=(function, args, dict(os.environ), theirs))

    def result():
        assert ours.poll(DEADLINE), f"{function.__name__} hangs"
        returned, value = ours.recv()
        if not returned and optional.is_missing(value):
            raise value
        assert returned, value
        return value

    with ours:
        with theirs:
            process.start()
        try:
            with _group_must_end(process.pid):
                yield process.pid, result
        finally:
            process.kill()
            process.join()
            process.close()


def isolated(function, *args):
    """Call a function that changes its process (limits, signals, thread pools) elsewhere."""
    with training_process(function, *args) as (_, result):
        return result()


def in_own_process(test):
    """The test's body runs in a fork of a clean interpreter."""

    @functools.wraps(test)
    def run(**arguments):
        isolated(_call_body, test.__module__, test.__name__, arguments)

    return run


def _call_body(module, name, arguments):
    getattr(importlib.import_module(module), name).__wrapped__(**arguments)


def _run_as_main(script, arguments, directory):
    for descriptor, name in ((1, "stdout"), (2, "stderr")):
        os.dup2(os.open(directory / name, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), descriptor)
    warnings.resetwarnings()
    sys.argv[1:] = arguments
    sys.path.insert(0, str(script.parent))
    try:
        runpy.run_path(str(script), run_name="__main__")
    finally:
        sys.stdout.flush()
        sys.stderr.flush()


def run_as_main(directory, script, *arguments):
    """Like `run_script` for a file, in a fork of the server. It tests no start-up and no exit."""
    isolated(_run_as_main, script, arguments, directory)
    return (directory / "stdout").read_text(), (directory / "stderr").read_text()
