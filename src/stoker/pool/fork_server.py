"""Has multiprocessing's fork server import the libraries, so that each worker need not.

Under torch the server imports the whole script instead. Its workers then share the files and locks
that the script opens, and a script without a guard runs again.
"""

from __future__ import annotations

import contextlib
import sys
import types
from collections.abc import Iterator
from multiprocessing import forkserver

from stoker.fetch.spec import FetchSpec
from stoker.inspect import graph

_UNTOUCHED = ["__main__"]
# An older server could find another module of the same name.
_SERVER_HAS_OUR_PATH = sys.version_info >= (3, 13, 1)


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
        yield
    finally:
        forkserver.set_forkserver_preload(list(_UNTOUCHED))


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
