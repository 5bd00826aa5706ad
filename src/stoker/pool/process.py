"""One worker process, as the training process holds it."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import time
from collections.abc import Callable
from typing import Any

from stoker.fetch import worker_status
from stoker.fetch.worker_status import HELPER_THREAD, SPARES_SIGTERM, STOP, Activity, Phase
from stoker.pool import probes
from stoker.pool.handle import Death
from stoker.system import WINDOWS, forks, lifeline, on_linux_route, procfs
from stoker.system.lifeline import Pipe
from stoker.transport.channel import Channel, wait_for
from stoker.worker import signals
from stoker.worker.arguments import StatusBuffer, WorkerChannels, WorkerSetup
from stoker.worker.main import run_worker

_TO_VANISH = 5.0  # a process in uninterruptible I/O outlives even SIGKILL


class WorkerProcess(forks.ForkAware):
    """The `Worker` that is a child process on this machine."""

    lag = 0.0

    def __init__(
        self,
        method: str,
        setup: WorkerSetup,
        source: object,
        main: Callable[[WorkerSetup, WorkerChannels, Any], None] | None = None,
    ) -> None:
        super().__init__()
        self.method = method
        self.started = time.monotonic()
        self._child = forks.Child()
        self._pidfd: int | None = None
        self._shares_connections = bool(setup.connections)
        status_buffer = StatusBuffer.create()
        self.status = status_buffer.status
        self.status[SPARES_SIGTERM] = signals.script_handles_sigterm()
        self.channel, their_channel = Channel.pair()
        their_lifeline, self._lifeline = Pipe.pair()
        self._stack_pipe, their_stack_pipe = Pipe.pair()
        theirs = their_channel, their_lifeline, their_stack_pipe, status_buffer.file
        context: Any = multiprocessing.get_context(method)
        self.process: multiprocessing.Process = context.Process(
            target=main or run_worker,
            args=(setup, WorkerChannels(their_channel, status_buffer, *theirs[1:3]), source),
            name=f"stoker-worker-{setup.id}",
            daemon=True,
        )
        # A fork server that began with signals held back would hand that on to everyone.
        quiet = contextlib.nullcontext() if method == "forkserver" else signals.held_back()
        try:
            with quiet, forks.forking(self._child, *theirs):
                self.process.start()
            self.pid = self.channel.worker_pid = self.process.pid or 0
            lifeline.arm(their_lifeline, self.pid)
        except BaseException:
            self._close()
            raise
        finally:
            for end in theirs:
                end.close()
        self.missing_threads = procfs.other_threads() if method == "fork" else []
        if on_linux_route():
            with contextlib.suppress(AttributeError, OSError):
                self._pidfd = os.pidfd_open(self.pid)

    @property
    def label(self) -> str:
        return f"pid {self.pid}"

    def exit_descriptors(self) -> list[int]:
        """Readable once the process has ended. A dataset's children can hold a sentinel open."""
        if WINDOWS:  # where select takes only sockets, and the channel's end tells
            return []
        return [self.process.sentinel if self._pidfd is None else self._pidfd]

    def is_alive(self) -> bool:
        return self.process.is_alive()

    def is_suspended(self) -> bool:
        return probes.is_suspended(self.pid)

    def deadlock_proof(self) -> probes.DeadlockProof:
        return probes.DeadlockProof(self.pid, self.status, self.signal)

    def describe_exit(self, describer: probes.ExitDescriber) -> Death:
        self.wait_for_exit(time.monotonic() + 1)
        code = self.process.exitcode
        return Death(*describer.explain(code), self.read_traceback(), crashed=probes.is_crash(code))

    def silence(self) -> None:
        return None

    def spare_sigterm(self, spares: bool) -> None:
        self.status[SPARES_SIGTERM] = spares

    def ask_to_stop(self) -> None:
        self.status[STOP] = self.status[STOP] or 1
        self.channel.hang_up()

    def interrupt(self) -> None:
        self.signal(signals.INTERRUPT)

    def activity(self) -> Activity:
        return worker_status.activity(self.status)

    def signal(self, number: int) -> None:
        if self.process.is_alive():
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def stack_dump(self) -> str:
        """faulthandler's dump of every thread. On Unix it needs no ptrace, and no GIL."""
        if self.activity().phase is Phase.LAUNCHING:
            return ""
        if WINDOWS:
            return self._ask_lifeline_for_stack()
        self.read_traceback()
        self.signal(signals.DUMP_STACK)
        return self.read_traceback(patience=0.5)

    def _ask_lifeline_for_stack(self) -> str:
        """Its thread answers, unless the sample holds the GIL."""
        answers = self._stack_pipe.connection
        with contextlib.suppress(EOFError, OSError):  # it has ended
            while answers.poll():  # one that came too late
                answers.recv_bytes()
            self._lifeline.connection.send_bytes(b"?")
            if answers.poll(0.5):
                return answers.recv_bytes().decode(errors="replace")
        return ""

    def read_traceback(self, patience: float = 0.0) -> str:
        """What faulthandler has written, as it does on a crash."""
        descriptor = self._stack_pipe.connection.fileno()
        text = b""
        while not WINDOWS and wait_for([descriptor], [], patience):
            if not (chunk := os.read(descriptor, 1 << 16)):
                break
            text += chunk
            patience = 0.03
        return text.decode(errors="replace")

    def wait_for_exit(self, deadline: float) -> bool:
        if self._pidfd is None:
            self.process.join(max(0.0, deadline - time.monotonic()))
        elif wait_for([self._pidfd], [], max(0.0, deadline - time.monotonic())):
            self.process.join()
        return not self.process.is_alive()

    def needs_more_time(self, *, after_epoch: bool) -> bool:
        """Whether killing it now could leave something broken. In doubt, it could."""
        if procfs.blocked_threads(self.pid, self.status[HELPER_THREAD]):
            return False  # it will never finish
        is_exiting = self.method == "spawn" and self.status[STOP] == signals.FINISHED
        if after_epoch or is_exiting or self._shares_connections:
            return True
        is_untouched = self.activity().phase is Phase.LAUNCHING
        return not is_untouched and probes.may_leave_damage(self.pid, self.status)

    def children(self) -> list[Any]:
        # The lifeline's thread exists whenever a worker has started a child.
        return lifeline.descendants(self.pid) if self.status[HELPER_THREAD] else []

    def dispose(self) -> None:
        """Kill it if it still runs, and let go of everything."""
        if self.process.is_alive():
            children = self.children()
            self.process.kill()
            lifeline.kill(children)
            self.wait_for_exit(time.monotonic() + _TO_VANISH)
        self._child.alive = False
        self._close()
        if not self.process.is_alive():
            # Process.close() would also take away pid and exitcode, which outside code reads.
            popen = self.process._popen  # type: ignore[attr-defined]
            if getattr(popen, "finalizer", None) is not None:
                popen.finalizer()

    def _close(self) -> None:
        for end in (self.channel, self._lifeline, self._stack_pipe):
            end.close()
        self.after_fork()

    def after_fork(self) -> None:
        self.status = worker_status.private_status()
        if self._pidfd is not None:
            os.close(self._pidfd)
            self._pidfd = None
