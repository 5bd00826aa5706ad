"""The Ray actor: it starts one worker at a time, and speaks for it.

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

from stoker import reports
from stoker.fetching.progress import FIRST_LANE, LANES, Activity, Phase
from stoker.system import lifeline, memory
from stoker.transport.channel import wait_for
from stoker.transport.packing import Span
from stoker.transport.slab import Bytes, Lease, Slab, SlabId
from stoker.workers.cluster import guest, letters, session
from stoker.workers.cluster.bell import Bell
from stoker.workers.messages import Created, Forget, Grant, Load, SlabUse
from stoker.workers.probes import Coroner, DeadlockProof
from stoker.workers.process import WorkerProcess
from stoker.workers.worker import Death

_SLABS = 2  # one is filled while the other is sent; they pass from worker to worker
_LONGEST_CALL = 5.0  # seconds; an actor that is asked to exit waits for its calls
_LAST_TO_GO = 0.5
_WEIGHING_INTERVAL = 5.0  # seconds; reading a process's private memory takes milliseconds


class Host:
    """Ray calls `tell` and `news` on threads of its own. One more thread does all the work."""

    def __init__(self) -> None:
        ray = session.import_ray()
        self._node = ray.get_runtime_context().get_node_id(), ray.util.get_node_ip_address()
        self._mail: dict[int, tuple[Sequence[Any], Bytes | None]] = {}
        self._news: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._opened = self._published = self._fetched = self._received = 0
        self._stay: _Stay | None = None
        self._slabs: dict[SlabId, Slab] = {}
        self._bell = Bell()
        threading.Thread(target=self._work, name="stoker-host", daemon=True).start()

    def tell(self, number: int, mail: Sequence[Any], job: Bytes | None = None) -> None:
        """Calls are numbered, as Ray may run them in any order."""
        self._mail[number] = mail, job
        self._bell.ring()

    def news(self) -> list[Any]:
        """Waits a while for some. Each call shows that the last one's answer has arrived."""
        self._received = self._fetched
        self._bell.ring()
        items = []
        with contextlib.suppress(queue.Empty):
            items.append(self._news.get(timeout=_LONGEST_CALL))
            while True:
                items.append(self._news.get_nowait())
        self._fetched += len(items)
        return items

    def _publish(self, item: object) -> int:
        self._news.put(item)
        self._published += 1
        return self._published

    def _work(self) -> None:
        while True:
            try:
                self._turn()
            except BaseException:
                cause = f"Its Ray actor failed.\n{traceback.format_exc()}"
                death = Death("cannot go on", cause, hopeless=True)
                self._publish(letters.Ended(death, None, {}))
                return

    def _turn(self) -> None:
        if self._stay is None:
            wait_for([self._bell.fileno()], [], None)
        elif not self._stay.attend(self._bell.fileno()):
            self._stay = None
        self._bell.silence()
        while self._opened in self._mail:
            mail, job = self._mail.pop(self._opened)
            self._opened += 1
            for letter in mail:
                if isinstance(letter, letters.Begin) and job is not None:
                    self._stay = _Stay(letter, job, self._node, self._slabs, self._publish)
                elif self._stay is not None:
                    self._stay.obey(letter)
        if self._stay is not None:
            self._stay.return_slabs(self._received)


class _Stay:
    """One worker's time with its host."""

    def __init__(
        self,
        begin: letters.Begin,
        job: Bytes,
        node: tuple[str, str],
        slabs: dict[SlabId, Slab],
        publish: Callable[[object], int],
    ) -> None:
        self._publish, self._surroundings = publish, begin.surroundings
        self._coroner = Coroner()
        self._slabs = slabs
        self._lent: deque[tuple[int, SlabUse]] = deque()  # with the number of that news
        self._children: list[Any] = []
        self._unanswered = 0
        self._progress = letters.Progress(b"")
        self._activity: Activity | None = None
        self._proof: DeadlockProof | None = None
        self._next_look = self._next_report = self._next_weighing = 0.0
        self._stopping = False
        self._parcel = guest.ShippedParcel(job, begin.surroundings, node[1])
        method = "fork" if sys.platform == "linux" else "spawn"
        if method == "fork":
            begin.surroundings.import_libraries()
            begin.surroundings.match_blas()
        gc.disable()  # until the child has frozen what it inherits
        try:
            self._worker = WorkerProcess(method, begin.identity, self._parcel, guest.main)
        finally:
            gc.enable()
        publish(letters.Begun(self._worker.pid, *node))
        while len(slabs) < _SLABS:
            slab = Slab.create()
            slabs[slab.name] = slab
        for slab in slabs.values():
            self._worker.channel.post(Grant(slab.name, slab.reserved), slab.file)

    def obey(self, letter: object) -> None:
        worker = self._worker
        if isinstance(letter, letters.Forward):
            message = letter.message
            if isinstance(message, Load):  # memory_limit is kept where the batch arrives
                message = message._replace(allowance=sys.maxsize)
                self._unanswered += 1
            worker.channel.post(message)
        elif isinstance(letter, letters.Signal):
            worker.signal(signal.Signals[letter.name])
        elif isinstance(letter, letters.SpareSigterm):
            worker.spare_sigterm(letter.spares)
        elif isinstance(letter, letters.DumpStack):
            dump = worker.stack_dump()
            self._publish(letters.Stack(self._surroundings.translate(dump), _sources(dump)))
        else:
            self._children += worker.children()
            self._stopping = True
            worker.ask_to_stop()
            if isinstance(letter, letters.Kill):
                worker.process.kill()

    def return_slabs(self, received: int) -> None:
        while self._lent and self._lent[0][0] <= received:
            use = self._lent.popleft()[1]
            if use.reusable:
                self._worker.channel.post(Grant(use.slab, use.reserved))
            else:
                self._worker.channel.post(Forget(use.slab))
                self._slabs.pop(use.slab).file.close()

    def attend(self, bell: int) -> bool:
        """Wait for the worker or the bell. False once the worker has ended."""
        worker, channel = self._worker, self._worker.channel
        channel.flush()
        own = [] if self._stopping else [channel.fileno()]
        patience = max(0.0, self._next_look - time.monotonic())
        wait_for(
            [bell, *own, *worker.exit_descriptors()], own if channel.has_unsent else [], patience
        )
        alive = worker.is_alive()
        for message, file in () if self._stopping else channel.receive():
            if isinstance(message, Created) and file is not None:
                self._slabs[message.slab] = Slab(message.slab, file)
            else:
                self._pass_on(message)
        if not alive or channel.peer_gone:
            self._end()
            return False
        if time.monotonic() >= self._next_look:
            self._look()
        return True

    def _pass_on(self, sealed: guest.Sealed) -> None:
        self._unanswered -= sealed.is_result
        pieces = []
        if sealed.slab is not None:
            slab = self._slabs[sealed.slab.slab]
            slab.reserved = sealed.slab.reserved
            pieces = [(s.offset, Lease(slab.mapping(), *s).array()) for s in merged(sealed.spans)]
        self._report(letters.Progress(self._cells(), moving=True))
        number = self._publish(letters.Delivery(sealed.message, pieces, time.monotonic()))
        if sealed.slab is not None:
            self._lent.append((number, sealed.slab))
        if time.monotonic() >= self._next_weighing:
            self._next_weighing = time.monotonic() + _WEIGHING_INTERVAL
            self._publish(letters.Weight(memory.private_bytes(self._worker.pid)))

    def _look(self) -> None:
        worker, activity, now = self._worker, self._worker.activity(), time.monotonic()
        self._next_look = now + letters.LOOK_INTERVAL
        progress = letters.Progress(self._cells(), moving=activity != self._activity)
        if progress.moving or self._unanswered <= 0:
            self._activity, self._proof = activity, None
        elif activity.phase is not Phase.LAUNCHING:
            self._proof = self._proof or worker.deadlock_proof()
            deadlocked, suspended = self._proof.holds(), worker.is_suspended()
            progress = progress._replace(deadlocked=deadlocked, suspended=suspended)
        is_known = progress.moving and self._progress.moving and now < self._next_report
        if progress != self._progress and not is_known:
            self._report(progress)

    def _report(self, progress: letters.Progress) -> None:
        self._progress, self._next_report = progress, time.monotonic() + letters.MOVING_INTERVAL
        self._publish(progress)

    def _cells(self) -> bytes:
        return bytes(self._worker.cells[: FIRST_LANE + 2 * self._worker.cells[LANES]])

    def _end(self) -> None:
        worker = self._worker
        death = worker.examine(self._coroner)
        if not self._stopping and worker.process.exitcode in (-9, -15):  # SIGKILL, SIGTERM
            # If the whole node is going down, that should be the news, and no sample be blamed.
            time.sleep(_LAST_TO_GO)
        self._report(letters.Progress(self._cells()))
        worker.dispose()
        lifeline.kill(self._children)
        while len(self._slabs) > _SLABS:
            self._slabs.popitem()[1].file.close()
        told = death._replace(dump=self._surroundings.translate(death.dump))
        self._publish(letters.Ended(told, worker.process.exitcode, _sources(death.dump)))


def merged(spans: Sequence[Span]) -> list[Span]:
    """The same bytes, each of them once."""
    joined: list[Span] = []
    for offset, size in sorted(spans):
        if joined and offset <= sum(joined[-1]):
            start, length = joined.pop()
            offset, size = start, max(length, offset + size - start)
        joined.append(Span(offset, size))
    return joined


def _sources(dump: str) -> dict[str, list[str]]:
    """The training machine may lack these files, or keep them elsewhere."""
    blocks = dump.split("\n\n")
    files = {frame.file for block in blocks for frame in reports.loading_stack(block, 0)}
    return {file: lines for file in files if (lines := linecache.getlines(file))}
