"""The connection to Ray: the user's own, one to RAY_ADDRESS, or one to a new local cluster.

Ray's private names are all in this file.
"""

from __future__ import annotations

import contextlib
import importlib
import logging
import math
import os
import secrets
import socket
import threading
import time
from collections.abc import Iterator
from concurrent import futures
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from stoker.system import procfs
from stoker.system.forks import ProcessLock

_REPLY_TIMEOUT = 5.0  # seconds
_CONNECT_TIMEOUT = 90.0
_CLIENT_PORT = 10001
_HTTP2_GREETING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + b"\0\0\0\4\0\0\0\0\0"
_HTTP2_SETTINGS = b"\4"
_LOCAL_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system: use the loopback address
    "RAY_worker_niceness": "0",  # as local workers have
}

_connecting = ProcessLock()
_latest: Session | None = None
_attempt: futures.Future[None] | None = None


def import_ray() -> Any:
    try:
        return importlib.import_module("ray")
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            "executor='ray' needs Ray, which is not installed. In stoker's source folder, run: "
            'pip install ".[ray]"',
            name=error.name,
        ) from error


@dataclass(eq=False)
class Session:
    """One connection to Ray, from `ray.init()` to `ray.shutdown()`."""

    setup: tuple[str, str]
    pid: int
    is_own_cluster: bool
    _failed_at: float = -math.inf

    @property
    def is_open(self) -> bool:
        """Whether it still is. Ask before each use of Ray, which would else start a cluster."""
        return self.pid == os.getpid() and _setup() == self.setup

    @property
    def sends_code(self) -> bool:
        environment = import_ray().get_runtime_context().runtime_env
        return bool(environment.get("working_dir") or environment.get("py_modules"))

    @property
    def is_reachable(self) -> bool:
        """Whether the head answers. A failure is cached briefly, so that only one actor waits."""
        if time.monotonic() - self._failed_at < _REPLY_TIMEOUT:
            return False
        try:
            self.check_reachable()
        except (ConnectionError, RuntimeError):
            self._failed_at = time.monotonic()
            return False
        return True

    def check_reachable(self) -> None:
        """Raise if the head is lost. Ray's own calls would wait, and then exit the process."""
        if not self.is_open:
            raise RuntimeError("ray.shutdown() was called while a DataLoader was using Ray.")
        ray = import_ray()
        if not ray.util.client.ray.is_connected():
            _check_answers(ray.get_runtime_context().gcs_address)


def _setup() -> tuple[str, str] | None:
    ray = import_ray()
    if not ray.is_initialized():
        return None
    context = ray.get_runtime_context()
    return context.get_node_id(), context.get_job_id()


def connect() -> Session:
    global _latest
    ray = import_ray()
    with _connecting.get():
        if ray.is_initialized() and _connection_is_inherited():
            raise RuntimeError(
                "executor='ray' cannot be used in a process that was forked after its parent had "
                "connected to Ray. Start this process by spawn, or fork before the first use."
            )
        if _latest is None or not _latest.is_open:
            address = os.environ.get("RAY_ADDRESS") or "local"
            is_new = not ray.is_initialized()
            if is_new:
                _initialise(address)
            setup = _setup()
            assert setup is not None
            _latest = Session(setup, os.getpid(), is_new and address == "local")
        return _latest


def _connection_is_inherited() -> bool:
    """Whether a parent connected before a fork. Ray would wait for ever on missing threads."""
    if _latest is not None and _latest.pid != os.getpid():
        return True
    # The parent may have called ray.init() itself. A driver keeps this thread while connected.
    ray = import_ray()
    listener = getattr(ray._private.worker.global_worker, "listener_thread", None)
    is_gone = listener is not None and not listener.is_alive()
    return is_gone and not ray.util.client.ray.is_connected() and procfs.was_forked()


def _initialise(address: str) -> None:
    """Call `ray.init()` on a thread that never ends.

    A local cluster dies with the thread that started it. And on the main thread Ray would take
    over SIGTERM, and wait for a cluster without a limit.
    """
    global _attempt
    if _attempt is None or _attempt.done():  # otherwise Ctrl-C has cut the last wait short
        if address == "auto":
            address = import_ray()._private.services.get_ray_address_from_environment(address, None)
        if address != "local":
            _check_answers(address)
        _attempt = futures.Future()
        arguments = address, _attempt
        threading.Thread(
            target=_init_and_stay, args=arguments, name="stoker-ray", daemon=True
        ).start()
    if not futures.wait([_attempt], _CONNECT_TIMEOUT).done:
        raise _unreachable(address, f"ray.init() has not returned in {_CONNECT_TIMEOUT:.0f} s")
    _attempt.result()


def _init_and_stay(address: str, outcome: futures.Future[None]) -> None:
    try:
        _call_init(address)
    except BaseException as error:
        outcome.set_exception(error)
    else:
        outcome.set_result(None)
        threading.Event().wait()


def _call_init(address: str) -> None:
    ray = import_ray()
    private = ray._private
    with contextlib.ExitStack() as stack:
        stack.enter_context(_set(private.ray_constants, "RAY_DISABLE_FAILURE_SIGNAL_HANDLER", True))
        if address != "local":
            ray.init(address, logging_level=logging.ERROR)
            return
        os.environ.update(_own_token())  # for good, as Ray remembers it after a shutdown
        stack.enter_context(_environment(_LOCAL_ENVIRONMENT))
        stack.enter_context(_set(private.ray_constants, "ENABLE_RAY_CLUSTER", False))
        # Under `uv run`, Ray would copy the working folder, data and all, and install it anew.
        stack.enter_context(_set(private.ray_constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", False))
        # Even with no dashboard and no usage reports, this server asks clouds' metadata services.
        stack.enter_context(_set(private.node.Node, "start_api_server", lambda *_, **__: None))
        ray.init(
            "local",
            include_dashboard=False,
            num_gpus=0,
            resources={"TPU": 0},  # finding one also leads to a metadata service
            logging_level=logging.ERROR,
        )


def _own_token() -> dict[str, str]:
    """A token for a user who has none. Ray would write one into the home folder, and say so."""
    given = {"RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH"} & os.environ.keys()
    if given or os.path.exists(os.path.expanduser("~/.ray/auth_token")):
        return {}
    return {"RAY_AUTH_TOKEN": secrets.token_hex(32)}


@contextlib.contextmanager
def _set(owner: object, name: str, value: object) -> Iterator[None]:
    before = getattr(owner, name, None)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


@contextlib.contextmanager
def _environment(values: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values:
            os.environ.pop(name, None)
        os.environ.update(before)


def _check_answers(address: str) -> None:
    """Raise unless a gRPC server, as Ray's are, answers the HTTP/2 greeting there."""
    try:
        parts = urlsplit(address if "://" in address else f"//{address}")
        host = parts.hostname
        port = parts.port or (parts.scheme and _CLIENT_PORT)
    except ValueError:
        host = port = None
    if not host or not port:
        raise ValueError(f"RAY_ADDRESS must be host:port, 'auto' or 'local', but is {address!r}.")
    try:
        with socket.create_connection((host, int(port)), _REPLY_TIMEOUT) as connection:
            if os.environ.get("RAY_USE_TLS", "0").lower() in ("1", "true"):
                return
            connection.sendall(_HTTP2_GREETING)
            answer = connection.recv(9)
    except OSError as error:
        raise _unreachable(address, error.strerror or "it does not answer") from None
    if answer[3:4] != _HTTP2_SETTINGS:
        raise _unreachable(address, "what answers there is not Ray")


def _unreachable(address: str, reason: str) -> ConnectionError:
    return ConnectionError(
        f"executor='ray' cannot reach the Ray cluster at {address}: {reason}.\nFix: Check that its "
        "head runs (`ray status`) and that RAY_ADDRESS names it. Without RAY_ADDRESS, a cluster is "
        "started on this machine."
    )
