"""The Ray actor: it starts one worker at a time, watches it and forwards its messages.

It runs none of the user's code, so it can still report when its worker has crashed or holds the
GIL for ever, and can start the next one in milliseconds.
"""

from __future__ import annotations

import contextlib
import gc
import linecache
import queue
import signal
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from stoker.fetch import reports
from stoker.fetch.worker_status import FIRST_SLOT, SLOTS, Activity, Phase
from stoker.pool.handle import Death
from stoker.pool.probes import DeadlockProof, ExitDescriber
from stoker.pool.process import WorkerProcess
from stoker.ray import messages, session, worker_main
from stoker.ray.wakeup import WakeupPipe
from stoker.system import lifeline, memory
from stoker.transport.channel import wait_for
from stoker.transport.packing import Span
from stoker.transport.slab import Bytes, Lease, Slab, SlabId
from stoker.worker.protocol import Created, Forget, Grant, Load, SlabUse

_SLABS = 2  # one is filled while the other is sent; they pass from worker to worker
_MAX_POLL_SECONDS = 5.0  # seconds; an actor that is asked to exit waits for its calls
_NODE_LOSS_GRACE = 0.5  # seconds
_MEMORY_INTERVAL = 5.0  # seconds; reading a process's private memory takes milliseconds


class Host:
    """The actor's class. Ray calls `send` and `poll` on its threads; one more does the work."""

    def __init__(self) -> None:
        ray = session.import_ray()
        self._node = ray.get_runtime_context().get_node_id(), ray.util.get_node_ip_address()
        self._inbound: dict[int, tuple[Sequence[Any], Bytes | None]] = {}
        self._outbound: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._next_call = 0
        self._published = 0  # counts of outbound messages: queued,
        self._fetched = 0  # returned by `poll`,
        self._received = 0  # and known to have reached the training process
        self._hosted: _HostedWorker | None = None
        self._slabs: dict[SlabId, Slab] = {}
        self._wakeup = WakeupPipe()
        threading.Thread(target=self._work, name="stoker-host", daemon=True).start()

    def send(self, number: int, commands: Sequence[Any], spec: Bytes | None = None) -> None:
        """Queue commands for the worker. Calls are numbered, as Ray may run them in any order."""
        self._inbound[number] = commands, spec
        self._wakeup.wake()

    def poll(self) -> list[Any]:
        """Wait for outbound messages. Each call acknowledges the answer to the one before."""
        self._received = self._fetched
        self._wakeup.wake()
        items = []
        with contextlib.suppress(queue.Empty):
            items.append(self._outbound.get(timeout=_MAX_POLL_SECONDS))
            while True:
                items.append(self._outbound.get_nowait())
        self._fetched += len(items)
        return items

    def _publish(self, item: object) -> int:
        self._outbound.put(item)
        self._published += 1
        return self._published

    def _work(self) -> None:
        while True:
            try:
                self._step()
            except BaseException:
                cause = f"Its Ray actor failed.\n{traceback.format_exc()}"
                death = Death("cannot go on", cause, fatal=True)
                self._publish(messages.Ended(death, None, {}))
                return

    def _step(self) -> None:
        if self._hosted is None:
            wait_for([self._wakeup.fileno()], [], None)
        elif not self._hosted.pump(self._wakeup.fileno()):
            self._hosted = None
        self._wakeup.clear()
        while self._next_call in self._inbound:
            commands, spec = self._inbound.pop(self._next_call)
            self._next_call += 1
            for command in commands:
                if isinstance(command, messages.Start) and spec is not None:
                    self._hosted = _HostedWorker(
                        command, spec, self._node, self._slabs, self._publish
                    )
                elif self._hosted is not None:
                    self._hosted.handle(command)
        if self._hosted is not None:
            self._hosted.return_slabs(self._received)


class _HostedWorker:
    """One worker process as its host sees it, from its start to its exit."""

    def __init__(
        self,
        start: messages.Start,
        spec: Bytes,
        node: tuple[str, str],
        slabs: dict[SlabId, Slab],
        publish: Callable[[object], int],
    ) -> None:
        self._publish = publish
        self._env = start.env
        self._describer = ExitDescriber()
        self._slabs = slabs
        self._lent: deque[tuple[int, SlabUse]] = deque()  # with the outbound message's number
        self._children: list[Any] = []
        self._open_tasks = 0
        self._progress = messages.Progress(b"")
        self._activity: Activity | None = None
        self._proof: DeadlockProof | None = None
        self._next_check = 0.0
        self._next_report = 0.0
        self._next_memory_report = 0.0
        self._stopping = False
        self._payload = worker_main.SpecPayload(spec, start.env, node[1])
        if start.env.cache is not None:
            start.env.cache.open()
        method = "fork" if sys.platform == "linux" else "spawn"
        if method == "fork":
            start.env.import_libraries()
            start.env.match_blas()
        gc.disable()  # until the child has frozen what it inherits
        try:
            self._worker = WorkerProcess(method, start.setup, self._payload, worker_main.main)
        finally:
            gc.enable()
        publish(messages.Started(self._worker.pid, *node))
        while len(slabs) < _SLABS:
            slab = Slab.create()
            slabs[slab.name] = slab
        for slab in slabs.values():
            self._worker.channel.post(Grant(slab.name, slab.reserved), slab.file)

    def handle(self, command: object) -> None:
        worker = self._worker
        if isinstance(command, messages.Forward):
            message = command.message
            if isinstance(message, Load):  # memory_limit is kept where the batch arrives
                message = message._replace(allowance=sys.maxsize)
                self._open_tasks += 1
            worker.channel.post(message)
        elif command == messages.Signal("SIGTERM"):
            worker.interrupt()
        elif isinstance(command, messages.Signal):
            worker.signal(signal.Signals[command.name])
        elif isinstance(command, messages.SpareSigterm):
            worker.spare_sigterm(command.spares)
        elif isinstance(command, messages.DumpStack):
            dump = worker.stack_dump()
            self._publish(messages.Stack(self._env.translate(dump), _sources(dump)))
        else:
            self._children += worker.children()
            self._stopping = True
            worker.ask_to_stop()
            if isinstance(command, messages.Kill):
                worker.process.kill()

    def return_slabs(self, received: int) -> None:
        while self._lent and self._lent[0][0] <= received:
            use = self._lent.popleft()[1]
            if use.reusable:
                self._worker.channel.post(Grant(use.slab, use.reserved))
            else:
                self._worker.channel.post(Forget(use.slab))
                self._slabs.pop(use.slab).file.close()

    def pump(self, wakeup: int) -> bool:
        """Wait for the worker or a wake-up. False once the worker has ended."""
        worker = self._worker
        channel = worker.channel
        channel.flush()
        own = [] if self._stopping else [channel.fileno()]
        timeout = max(0.0, self._next_check - time.monotonic())
        wait_for(
            [wakeup, *own, *worker.exit_descriptors()], own if channel.has_unsent else [], timeout
        )
        alive = worker.is_alive()
        for message, file in () if self._stopping else channel.receive():
            if isinstance(message, Created) and file is not None:
                self._slabs[message.slab] = Slab(message.slab, file)
            else:
                self._forward(message)
        if not alive or channel.peer_gone:
            self._end()
            return False
        if time.monotonic() >= self._next_check:
            self._check()
        return True

    def _forward(self, opaque: worker_main.OpaqueMessage) -> None:
        self._open_tasks -= opaque.is_result
        pieces = []
        if opaque.slab is not None:
            slab = self._slabs[opaque.slab.slab]
            slab.reserved = opaque.slab.reserved
            pieces = [(s.offset, Lease(slab.mapping(), *s).array()) for s in merged(opaque.spans)]
        self._report(messages.Progress(self._status(), moving=True))
        number = self._publish(messages.Delivery(opaque.message, pieces, time.monotonic()))
        if opaque.slab is not None:
            self._lent.append((number, opaque.slab))
        if time.monotonic() >= self._next_memory_report:
            self._next_memory_report = time.monotonic() + _MEMORY_INTERVAL
            self._publish(messages.MemoryUse(memory.private_bytes(self._worker.pid)))

    def _check(self) -> None:
        worker = self._worker
        activity = worker.activity()
        now = time.monotonic()
        self._next_check = now + messages.CHECK_INTERVAL
        progress = messages.Progress(self._status(), moving=activity != self._activity)
        if progress.moving or self._open_tasks <= 0:
            self._activity = activity
            self._proof = None
        elif activity.phase is not Phase.LAUNCHING:
            self._proof = self._proof or worker.deadlock_proof()
            deadlocked = self._proof.holds()
            suspended = worker.is_suspended()
            progress = progress._replace(deadlocked=deadlocked, suspended=suspended)
        is_known = progress.moving and self._progress.moving and now < self._next_report
        if progress != self._progress and not is_known:
            self._report(progress)

    def _report(self, progress: messages.Progress) -> None:
        self._progress = progress
        self._next_report = time.monotonic() + messages.PROGRESS_INTERVAL
        self._publish(progress)

    def _status(self) -> bytes:
        return bytes(self._worker.status[: FIRST_SLOT + 2 * self._worker.status[SLOTS]])

    def _end(self) -> None:
        worker = self._worker
        death = worker.describe_exit(self._describer)
        if not self._stopping and worker.process.exitcode in (-9, -15):  # SIGKILL, SIGTERM
            # If the whole node is going down, that is reported first, and no sample is blamed.
            time.sleep(_NODE_LOSS_GRACE)
        self._report(messages.Progress(self._status()))
        worker.dispose()
        lifeline.kill(self._children)
        while len(self._slabs) > _SLABS:
            self._slabs.popitem()[1].file.close()
        translated = death._replace(dump=self._env.translate(death.dump))
        self._publish(messages.Ended(translated, worker.process.exitcode, _sources(death.dump)))


def merged(spans: Sequence[Span]) -> list[Span]:
    """Spans that cover the same bytes without overlap."""
    joined: list[Span] = []
    for offset, size in sorted(spans):
        if joined and offset <= sum(joined[-1]):
            start, length = joined.pop()
            size = max(length, offset + size - start)
            offset = start
        joined.append(Span(offset, size))
    return joined


def _sources(dump: str) -> dict[str, list[str]]:
    """The lines of the files in a stack dump, which the training machine may lack."""
    blocks = dump.split("\n\n")
    files = {frame.file for block in blocks for frame in reports.loading_stack(block, 0)}
    return {file: lines for file in files if (lines := linecache.getlines(file))}
