"""Starts workers: by a guarded fork, by spawn or the fork server, or on a Ray cluster."""

from __future__ import annotations

import contextlib
import gc
import importlib
import multiprocessing
import threading
from collections.abc import Callable, Iterator, Sequence
from multiprocessing import spawn
from typing import TYPE_CHECKING, Any

from stoker import images
from stoker.fetch.spec import FetchSpec
from stoker.pool.handle import Worker
from stoker.pool.process import WorkerProcess
from stoker.safety.audit import Audit
from stoker.scheduling.start_policy import StartHistory, StartPolicy
from stoker.system import native_pools, on_linux_route
from stoker.system.forks import ProcessLock
from stoker.worker import main_module
from stoker.worker.arguments import InheritedSpec, WorkerSetup
from stoker.worker.payload import Payload

if TYPE_CHECKING:
    from stoker.ray.pool import ActorPool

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


def start_policy(spec: FetchSpec, context: Any) -> StartPolicy:
    method = "ray" if spec.executor == "ray" else default_method(context)
    # From Python 3.14 Linux can still fork, though it is no longer the default.
    is_default = context is None and method == pythons_default()
    can_fork = is_default and method != "fork" and on_linux_route()
    return StartPolicy(method, is_explicit=context is not None, may_resort_to_fork=can_fork)


class WorkerLauncher:
    """The starter of one pool's workers, by the method that its policy gives at that moment."""

    def __init__(
        self,
        spec: FetchSpec,
        policy: StartPolicy,
        history: StartHistory,
        found: Audit,
        actors: ActorPool | None,
        prepare_late_start: Callable[[str], Audit],
    ) -> None:
        """`prepare_late_start` gets the method of a start after the first, and audits anew."""
        self._prepare_late_start = prepare_late_start
        self._spec = spec
        self._policy = policy
        self._history = history
        self._audit = found
        self._actors = actors
        self._has_started = False

    def start(self, setups: Sequence[WorkerSetup], method: str | None = None) -> list[Worker]:
        """Raises Unpicklable if the dataset cannot reach a worker that is not forked."""
        is_first = not self._has_started
        self._has_started = True
        if self._actors is not None:
            return self._actors.start(setups) if is_first else self._actors.add(setups)
        method = method or self._policy.method(self._history)
        # Offsets and positions may have moved since the first look.
        found = self._audit if is_first else self._prepare_late_start(method)
        setups = [each._replace(connections=self._history.granted_to(each.id)) for each in setups]
        if method == "fork":
            return _launch(method, setups, _guarded_fork(self._spec, found))
        in_place_of_fork = self._policy.usual_method == "fork"
        if in_place_of_fork and self._uses_fork_server(is_first=is_first):
            method = "forkserver"
        return _launch(method, setups, _pickled(self._spec, method, in_place_of_fork))

    def _uses_fork_server(self, *, is_first: bool) -> bool:
        """It has imported torch, and run nothing, so that later epochs need not wait for spawn."""
        from stoker.pool import fork_server

        history = self._history
        is_wanted = is_first and history.spawn_works and not history.fork_server_fails
        return is_wanted and fork_server.start_clean()

    def prepare_later_epochs(self) -> None:
        """Once spawning has proved itself: the fork server imports torch in the background."""
        with _starting.get(), _allowed_children():
            self._uses_fork_server(is_first=True)

    def close(self, *, keep: bool) -> None:
        """Once the workers have stopped. `keep`: another epoch is likely to follow."""
        if self._actors is not None:
            self._actors.close(keep=keep)


def _launch(
    method: str, setups: Sequence[WorkerSetup], source: contextlib.AbstractContextManager[object]
) -> list[Worker]:
    if main_module.importing:
        raise RuntimeError(
            "The script starts DataLoader workers while a worker imports it. "
            "Move that code under the script's `if __name__ == '__main__':`."
        )
    started: list[Worker] = []
    try:
        with _starting.get(), _allowed_children(), source as spec:
            for setup in setups:
                started.append(WorkerProcess(method, setup, spec))
    except BaseException:
        for worker in started:
            worker.dispose()
        raise
    return started


@contextlib.contextmanager
def _guarded_fork(spec: FetchSpec, found: Audit) -> Iterator[InheritedSpec]:
    if spec.fast_images:
        images.preload()
    if spec.cache is not None:
        importlib.import_module("stoker.cache.context").preload()
    was_on = gc.isenabled()
    gc.disable()  # until the child has frozen what it inherits
    try:
        with native_pools.stopped(blas=spec.caps_native_threads):
            yield InheritedSpec(spec, found.repairs, found.watched_files, was_on)
    finally:
        if was_on:
            gc.enable()


@contextlib.contextmanager
def _pickled(spec: FetchSpec, method: str, in_place_of_fork: bool) -> Iterator[Payload]:
    """multiprocessing would run the script again whether or not it has a guard."""
    original = spawn.get_preparation_data
    thread = threading.get_ident()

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
            payload.raise_if_unpicklable()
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
