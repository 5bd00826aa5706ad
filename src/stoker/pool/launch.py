"""Starts worker processes, by a guarded fork or as fresh interpreters."""

from __future__ import annotations

import contextlib
import gc
import multiprocessing
import threading
from collections.abc import Iterator, Sequence
from multiprocessing import spawn
from typing import Any

from stoker.fetch.spec import FetchSpec
from stoker.pool.process import WorkerProcess
from stoker.safety.analysis import Repair
from stoker.system import native_pools
from stoker.system.forks import ProcessLock
from stoker.worker import main_module
from stoker.worker.arguments import Forked, WorkerSetup
from stoker.worker.payload import Payload

# Starting a worker changes process-wide settings for a moment.
_starting = ProcessLock()


def default_method(context: Any) -> str:
    """torch's choice. Asking must not fix multiprocessing's default for the rest of the program."""
    if context is not None:
        return str(context.get_start_method())
    chosen = multiprocessing.get_start_method(allow_none=True)
    return chosen or pythons_default()


def pythons_default() -> str:
    return multiprocessing.get_all_start_methods()[0]


def launch(
    spec: FetchSpec,
    method: str,
    repairs: tuple[Repair, ...],
    setups: Sequence[WorkerSetup],
    *,
    in_place_of_fork: bool,
) -> list[WorkerProcess]:
    """Raises Unpicklable if the job cannot reach a fresh interpreter."""
    if main_module.importing:
        raise RuntimeError(
            "The script starts DataLoader workers while a worker imports it. "
            "Move that code under the script's `if __name__ == '__main__':`."
        )
    started: list[WorkerProcess] = []
    setting = (
        _guarded_fork(spec, repairs)
        if method == "fork"
        else _fresh_start(spec, method, in_place_of_fork)
    )
    try:
        with _starting.get(), _allowed_children(), setting as source:
            for setup in setups:
                started.append(WorkerProcess(method, setup, source))
    except BaseException:
        for worker in started:
            worker.dispose()
        raise
    return started


@contextlib.contextmanager
def _guarded_fork(spec: FetchSpec, repairs: tuple[Repair, ...]) -> Iterator[Forked]:
    was_on = gc.isenabled()
    gc.disable()  # until the child has frozen what it inherits
    try:
        with native_pools.stopped(blas=spec.caps_native_threads):
            yield Forked(spec, repairs, was_on)
    finally:
        if was_on:
            gc.enable()


@contextlib.contextmanager
def _fresh_start(spec: FetchSpec, method: str, in_place_of_fork: bool) -> Iterator[Payload]:
    """multiprocessing would run the script again whether or not it has a guard."""
    original, thread = spawn.get_preparation_data, threading.get_ident()

    def without_main(name: str) -> dict[str, Any]:
        data = original(name)
        if threading.get_ident() != thread:
            return data
        return {key: value for key, value in data.items() if not key.startswith("init_main_")}

    with contextlib.closing(Payload(spec, in_place_of_fork=in_place_of_fork)) as payload:
        unset = multiprocessing.get_start_method(allow_none=True) is None
        spawn.get_preparation_data = without_main
        try:
            with _server_for(spec, method):
                yield payload
        finally:
            spawn.get_preparation_data = original
            if unset:  # a spawn fixes the default as a side effect
                multiprocessing.set_start_method(None, force=True)


def _server_for(spec: FetchSpec, method: str) -> contextlib.AbstractContextManager[None]:
    if method != "forkserver":
        return contextlib.nullcontext()
    from stoker.pool import fork_server  # Windows has none

    return fork_server.preloading(spec)


@contextlib.contextmanager
def _allowed_children() -> Iterator[None]:
    """A daemon may have no children lest it orphan them, which the lifeline rules out."""
    process = multiprocessing.current_process()
    was_daemon = process.daemon
    if was_daemon:
        process.daemon = False
    try:
        yield
    finally:
        if was_daemon:
            process.daemon = True
