"""Keeps a worker from reading answers on a connection that other processes have too.

Nothing can tell beforehand which inherited connections loading will use, or how. So each is swapped
for a stand-in: a socket that holds one byte and then ends. What its owner then does is observed.

- A client that tests a kept connection finds this one stale, and opens its own.
- A logger only writes. Its bytes are passed on to the real connection.
- A client that reads takes the byte, so its batch is void. The batch is loaded again, in case the
  client reconnects after an error. Otherwise the worker names the connection in its status and
  exits, and the supervisor decides. Its request has not been sent, so the real one is intact.
"""

from __future__ import annotations

import _thread
import contextlib
import os
import select
import signal
import socket
import sys
import threading
import time
from collections.abc import Collection

from stoker.compat import process_locks, torch_private
from stoker.errors import log
from stoker.fetch.worker_status import CONNECTION, CONNECTION_USE, STOP, Stopped
from stoker.scheduling.start_policy import ConnectionUse
from stoker.system import connections, procfs
from stoker.system.connections import Connection
from stoker.worker import signals

_MARKER = b"\0"
_DESCRIPTORS_EACH = 3
# Seconds.
_READ_FOLLOWS_WITHIN = 1.0  # of a request
_TO_RECONNECT = 2.0
_BETWEEN_LOOKS = 0.5


class _StandIn:
    """A socket that has taken the place of one inherited socket or pipe."""

    def __init__(self, descriptors: list[int]) -> None:
        self._descriptors = descriptors
        self._real = os.dup(descriptors[0])
        self._clients_end, ours = socket.socketpair()
        os.set_blocking(self._clients_end.fileno(), os.get_blocking(self._real))
        ours.sendall(_MARKER)
        ours.shutdown(socket.SHUT_WR)
        ours.setblocking(False)
        self.our_end = ours.detach()
        self._inode = os.fstat(self._clients_end.fileno()).st_ino
        self.written = bytearray()
        self._point_to(self._clients_end.fileno(), descriptors)

    @staticmethod
    def _point_to(source: int, descriptors: list[int]) -> None:
        for descriptor in descriptors:
            os.dup2(source, descriptor, inheritable=os.get_inheritable(descriptor))

    @property
    def was_read(self) -> bool:
        return not self._clients_end.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT)

    def still_held(self) -> list[int]:
        """The descriptors that the client has not closed."""
        held = []
        for descriptor in self._descriptors:
            with contextlib.suppress(OSError):
                held += [descriptor] if os.fstat(descriptor).st_ino == self._inode else []
        return held

    def collect(self) -> bool:
        """Take in what the client has written. False once it has shut the socket down."""
        try:
            while data := os.read(self.our_end, 1 << 16):
                self.written += data
        except BlockingIOError:
            return True
        return False

    def forward(self) -> None:
        writable = select.poll()
        writable.register(self._real, select.POLLOUT)
        while self.written:
            try:
                del self.written[: os.write(self._real, self.written)]
            except BlockingIOError:
                writable.poll()
            except OSError as error:
                log.info("A worker's bytes could not be sent on a shared connection: %s", error)
                self.written.clear()

    def give_back(self) -> None:
        """Put the real one back in its place."""
        self.collect()
        self.forward()
        self._point_to(self._real, self.still_held())


class _Guarded:
    """An inherited connection, and what has been seen of its use."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self.stand_ins = [_StandIn(descriptors) for descriptors in connection.ends.values()]
        self.written_at: float | None = None  # of the first bytes that have not been passed on
        self.read_at: float | None = None
        self.is_forwarded = False  # it has been written to, and no read has followed
        self.is_under_lock = False

    @property
    def was_read(self) -> bool:
        return self.stand_ins[0].was_read

    @property
    def is_held(self) -> bool:
        return any(stand_in.still_held() for stand_in in self.stand_ins)


class ConnectionGuard:
    """A worker's watch on its inherited connections. A thread passes written bytes on."""

    def __init__(
        self,
        status: memoryview,
        found: list[Connection],
        granted: Collection[int],
        *,
        is_alone: bool,
    ) -> None:
        """`granted` are the inodes of those that the supervisor has left to this worker.

        `is_alone`: it is its loader's only worker, now and later.
        """
        self._status = status
        self._is_alone = is_alone
        self._lock = threading.RLock()
        self._inherited = {connection.inode for connection in found}
        wanted = [connection for connection in found if connection.inode not in granted]
        self.unchecked = ""
        """Why they are not guarded, if they are not."""
        if wanted and not _has_room(_DESCRIPTORS_EACH * len(wanted)):
            self.unchecked = f"{len(wanted)} inherited connections (too few descriptors are free)"
            wanted = []
        self._guarded = list(map(_Guarded, wanted))
        self._in_doubt: list[_Guarded] = []  # read in this batch
        self.is_set_up_by_id = False
        """Whether worker_init_fn may have given this worker a connection of its own."""
        if self._guarded:
            self._watch_for_locks()
            # Not through `threading`: the dataset's code must not find it, or wait for it.
            _thread.start_new_thread(self._relay, (threading.get_ident(),))

    def __bool__(self) -> bool:
        return bool(self._guarded or self._in_doubt)

    def was_read(self) -> bool:
        """After an attempt at a batch: whether it has read from a stand-in, and so is void."""
        with self._lock:
            read = [guarded for guarded in self._guarded if guarded.was_read]
            self._guarded = [guarded for guarded in self._guarded if guarded not in read]
            self._in_doubt += read
        for guarded in read:
            if guarded.is_forwarded:
                self._give_up(guarded)
        return bool(read)

    def end_batch(self, *, is_sound: bool) -> None:
        """Raises Stopped unless each client that has read has a connection of its own by now.

        `is_sound`: the batch has not been spoiled by such a read.
        """
        with self._lock:
            for guarded in self._in_doubt:
                if not (is_sound and self._has_reconnected(guarded)):
                    self._give_up(guarded)
            self._in_doubt = []
            for guarded in self._guarded:
                self._pass_on(guarded, patience=0)

    def give_back(self) -> None:
        """Stop guarding."""
        with self._lock:
            for guarded in list(self._guarded):
                self._give_back(guarded)

    def _give_back(self, guarded: _Guarded) -> None:
        self._guarded.remove(guarded)
        if guarded.is_held:
            for stand_in in guarded.stand_ins:
                stand_in.give_back()

    def _has_reconnected(self, guarded: _Guarded) -> bool:
        peer = guarded.connection.peer
        return any(
            now.inode not in self._inherited and connections.is_same_service(peer, now.peer)
            for now in connections.find(connections.open_descriptors())
        )

    def _report(self, guarded: _Guarded) -> None:
        use = ConnectionUse(0)
        if guarded.is_under_lock:
            use |= ConnectionUse.UNDER_LOCK
        if torch_private.WorkerInfo.consulted or self.is_set_up_by_id:
            use |= ConnectionUse.BY_WORKER_ID
        if guarded.is_forwarded:
            use |= ConnectionUse.REQUEST_SENT
        self._status[CONNECTION_USE] = use
        self._status[CONNECTION] = guarded.connection.inode
        self._status[STOP] = self._status[STOP] or 1

    def _give_up(self, guarded: _Guarded) -> None:
        self._report(guarded)
        raise Stopped

    def _pass_on(self, guarded: _Guarded, patience: float) -> None:
        """Send what was written at least `patience` seconds ago, if no read has followed."""
        for stand_in in guarded.stand_ins:
            stand_in.collect()
        if not any(stand_in.written for stand_in in guarded.stand_ins) or guarded.was_read:
            return
        now = time.monotonic()
        guarded.written_at = guarded.written_at or now
        if not guarded.is_forwarded:
            if now - guarded.written_at < patience:
                return
            if guarded.connection.peer is not None and not guarded.is_held:
                self._guarded = [other for other in self._guarded if other is not guarded]
                return  # a client's goodbye would end the training process's connection
            if connections.is_in_event_loop(guarded.connection.ends):
                self._give_up(guarded)  # it waits for an answer, but on the real one
            guarded.is_forwarded = True
        for stand_in in guarded.stand_ins:
            stand_in.forward()
            if self._is_alone:  # an answer may yet be read, and no other worker can take it
                stand_in.give_back()

    def _relay(self, main_thread: int) -> None:
        procfs.become_bystander()
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        readable = select.poll()
        ends = {each.our_end: each for guarded in self._guarded for each in guarded.stand_ins}
        for descriptor in ends:
            readable.register(descriptor, select.POLLIN)
        try:
            while self._guarded:
                ready = readable.poll(1000 * _BETWEEN_LOOKS)
                with self._lock:
                    for descriptor, _ in ready:
                        if not ends[descriptor].collect():
                            readable.unregister(descriptor)
                    for guarded in self._guarded:
                        self._look_at(guarded)
        except Stopped:  # the client may be waiting or spinning for ever
            signal.pthread_kill(main_thread, signals.INTERRUPT)
            time.sleep(_TO_RECONNECT)
            os._exit(0)

    def _look_at(self, guarded: _Guarded) -> None:
        if not guarded.was_read:
            self._pass_on(guarded, _READ_FOLLOWS_WITHIN)
            return
        guarded.read_at = guarded.read_at or time.monotonic()
        is_late = time.monotonic() - guarded.read_at > _TO_RECONNECT
        if is_late and not self._has_reconnected(guarded):
            self._give_up(guarded)

    def _watch_for_locks(self) -> None:
        """Have a write raise a signal, whose handler runs before the writer lets go of a lock."""
        locks = process_locks.ProcessLocks()
        if sys.platform != "linux" or not locks.exist:
            return
        import fcntl

        def on_write(*_: object) -> None:
            if not locks.is_any_held():
                return
            with self._lock:
                for guarded in list(self._guarded):
                    if any(each.collect() and each.written for each in guarded.stand_ins):
                        guarded.is_under_lock = True
                        if not guarded.was_read:
                            self._give_back(guarded)

        signal.signal(signals.CONNECTION_WRITTEN, on_write)
        signal.siginterrupt(signals.CONNECTION_WRITTEN, False)
        for stand_in in (each for guarded in self._guarded for each in guarded.stand_ins):
            with contextlib.suppress(OSError):  # then no connection counts as used under a lock
                fcntl.fcntl(stand_in.our_end, fcntl.F_SETSIG, signals.CONNECTION_WRITTEN)
                fcntl.fcntl(stand_in.our_end, fcntl.F_SETOWN, os.getpid())
                fcntl.fcntl(stand_in.our_end, fcntl.F_SETFL, os.O_ASYNC | os.O_NONBLOCK)


def _has_room(descriptors: int) -> bool:
    import resource  # only where descriptors are inherited

    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return limit < 0 or descriptors < (limit - len(connections.open_descriptors())) // 2
