"""Has multiprocessing's fork server import the libraries, so that each worker need not.

Under torch the server imports the whole script instead. Its workers then share the files and locks
that the script opens, and a script without a guard runs again.
"""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import signal
import stat
import sys
import types
from collections.abc import Iterator
from multiprocessing import forkserver, util

from stoker.errors import log
from stoker.fetch.spec import FetchSpec
from stoker.inspect import graph
from stoker.system import connections

_UNTOUCHED = ["__main__"]
# An older server could find another module of the same name.
_SERVER_HAS_OUR_PATH = sys.version_info >= (3, 13, 1)

_clean_server: int | None = None  # the pid of one that `start_clean` started


def start_clean() -> bool:
    """Start a server that imports only torch and stoker. False if another kind is in the way."""
    global _clean_server
    server = vars(forkserver).get("_forkserver")
    if (running := getattr(server, "_forkserver_pid", None)) is not None:
        return bool(running == _clean_server)
    if getattr(server, "_preload_modules", None) != _UNTOUCHED:
        return False
    forkserver.set_forkserver_preload(["stoker.worker.main"])
    before = os.environ.get("PYTHONPATH")
    os.environ["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
    try:
        forkserver.ensure_running()
    finally:
        forkserver.set_forkserver_preload(list(_UNTOUCHED))
        del os.environ["PYTHONPATH"]
        if before is not None:
            os.environ["PYTHONPATH"] = before
    _clean_server = getattr(server, "_forkserver_pid", None)
    if _clean_server is not None:
        # It notices this process's end only once it has imported torch, which takes seconds.
        util.Finalize(None, _stop, args=(_clean_server,), exitpriority=-10)
    return _clean_server is not None


def _stop(server: int) -> None:
    with contextlib.suppress(OSError):  # it has ended, and been reaped
        if os.waitpid(server, os.WNOHANG)[0] == 0:
            os.kill(server, signal.SIGKILL)
            os.waitpid(server, 0)


@contextlib.contextmanager
def preloading(spec: FetchSpec) -> Iterator[None]:
    """Holds for a server that starts meanwhile, unless the script has made a list of its own."""
    server = vars(forkserver).get("_forkserver")
    is_running = getattr(server, "_forkserver_pid", None) is not None
    has_list = getattr(server, "_preload_modules", None) != _UNTOUCHED
    if is_running or has_list or not _SERVER_HAS_OUR_PATH:
        yield
        return
    forkserver.set_forkserver_preload([*_libraries(spec), "stoker.worker.main"])
    try:
        if not _may_be_shared():
            log.info("A library keeps a file or socket from its import, so each worker imports it.")
            forkserver.set_forkserver_preload(["stoker.worker.main"])
        yield
    finally:
        forkserver.set_forkserver_preload(list(_UNTOUCHED))


def _may_be_shared() -> bool:
    """Starts the server, and kills it again if its children inherit a file or a socket."""
    probe = multiprocessing.get_context("forkserver").Process(target=_exit_with_inherited)
    is_clean = False
    try:
        probe.start()
        probe.join()
        is_clean = probe.exitcode == 0
        probe.close()
    finally:
        server = getattr(vars(forkserver).get("_forkserver"), "_forkserver_pid", None)
        if not is_clean and server is not None:
            os.kill(server, signal.SIGKILL)
            # multiprocessing reaps it, and starts another.
            os.waitid(os.P_PID, server, os.WEXITED | os.WNOWAIT)
    return is_clean


def _exit_with_inherited() -> None:
    for descriptor in connections.open_descriptors():
        with contextlib.suppress(OSError):  # the listing's own
            mode = os.fstat(descriptor).st_mode
            if descriptor > 2 and (stat.S_ISSOCK(mode) or stat.S_ISREG(mode)):
                os._exit(1)
    os._exit(0)


def _libraries(spec: FetchSpec) -> list[str]:
    """The installed modules that the script names, or the modules of its own that it leads to."""
    found: dict[str, None] = {}
    pending = ["__main__", type(spec.dataset).__module__]
    seen = set(pending)
    while pending:
        module = sys.modules.get(name := pending.pop(0))
        if name != "__main__" and not graph.is_users_module(module):
            if module is not None:
                found[name] = None
            continue
        for value in list(graph.attributes(module).values()):
            if (home := _home(value)) is not None and home not in seen:
                seen.add(home)
                pending.append(home)
    return list(found)


def _home(value: object) -> str | None:
    if graph.is_a(value, types.ModuleType):
        name = graph.attributes(value).get("__name__")
    elif graph.is_a(value, (type, types.FunctionType)):
        name = getattr(value, "__module__", None)
    else:
        return None
    return name if isinstance(name, str) else None
