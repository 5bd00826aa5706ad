"""A two-way stream of messages, each of which may carry a shared file."""

from __future__ import annotations

import array
import contextlib
import errno
import os
import pickle
import select
import socket
import struct
import sys
import time
from collections import deque
from typing import Any

from stoker.system import WINDOWS
from stoker.system.forks import ForkAware
from stoker.system.shared_file import SharedFile

if sys.platform == "win32":
    from stoker.system import windows

_HEADER = struct.Struct("<Q?")  # length, and whether a descriptor came with it
_SOCKET_BUFFER = 1 << 20
_READ_SIZE = 1 << 18
_NO_SIGPIPE = getattr(socket, "MSG_NOSIGNAL", 0)
# macOS says so of a socket that is full, or lacks the room for a descriptor, and polls as writable.
_NO_ROOM = (errno.EMSGSIZE, errno.ENOBUFS)
_SMALL_WRITE = 512
_PAUSE_FOR_ROOM = 0.001

Delivery = tuple[Any, SharedFile | None]


class Channel(ForkAware):
    """One end of a socket for messages. It never blocks, so no peer can hold it up."""

    def __init__(self, endpoint: socket.socket) -> None:
        super().__init__()
        endpoint.setblocking(False)
        self._socket = endpoint
        self._outbox: deque[tuple[memoryview, SharedFile | None]] = deque()
        self._inbox = bytearray()
        self._files: deque[SharedFile] = deque()
        self._scratch: memoryview | None = None
        self.peer_gone = False
        self.worker_pid: int | None = None  # at the training process's end; Windows needs it

    @classmethod
    def pair(cls) -> tuple[Channel, Channel]:
        ends = socket.socketpair()
        for end in ends:
            with contextlib.suppress(OSError):
                end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SOCKET_BUFFER)
            if WINDOWS:  # where the pair is a TCP connection, which would hold small messages back
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return cls(ends[0]), cls(ends[1])

    def __reduce__(self) -> tuple[Any, ...]:
        return Channel, (self._socket,)

    def detach(self) -> socket.socket:
        """Give up the socket of a channel that has not been used."""
        return socket.socket(fileno=self._socket.detach())

    def fileno(self) -> int:
        return self._socket.fileno()

    @property
    def has_unsent(self) -> bool:
        return bool(self._outbox)

    def has_input(self) -> bool:
        return bool(wait_for([self.fileno()], [], 0))

    def post(self, message: object, file: SharedFile | None = None) -> None:
        """Queue a message for the next flush."""
        handle = None
        attached = file
        if sys.platform == "win32" and file is not None:
            handle = self._offer(file)
            attached = None
        body = pickle.dumps((message, handle), pickle.HIGHEST_PROTOCOL)
        frame = _HEADER.pack(len(body), attached is not None) + body
        if attached is None and self._outbox and len(self._outbox[-1][0]) < _READ_SIZE:
            earlier, attached = self._outbox.pop()
            frame = b"".join((earlier, frame))
        self._outbox.append((memoryview(frame), attached))

    def flush(self) -> None:
        """Send as much as the socket takes."""
        while self._outbox:
            data, file = self._outbox[0]
            try:
                sent = self._write(data, file)
            except BlockingIOError:
                return
            except ConnectionError:
                self._outbox.clear()
                return
            if sent == len(data):
                self._outbox.popleft()
            else:
                self._outbox[0] = data[sent:], None

    def _write(self, data: memoryview, file: SharedFile | None) -> int:
        try:
            if file is None:
                return self._socket.send(data, _NO_SIGPIPE)
            rights = socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack("i", file.descriptor)
            return self._socket.sendmsg([data], [rights], _NO_SIGPIPE)
        except OSError as error:
            if error.errno not in _NO_ROOM:
                raise
            if len(data) > _SMALL_WRITE:
                return self._write(data[:_SMALL_WRITE], file)
            time.sleep(_PAUSE_FOR_ROOM)
            raise BlockingIOError from error

    if sys.platform == "win32":
        # The training process does all copying of handles, so that none is left in it unknown.

        def _offer(self, file: SharedFile) -> tuple[int | None, int | None]:
            """A handle, and the process to take it from, unless it is the receiver's already."""
            if self.worker_pid is None:
                return file.handle, os.getpid()
            return windows.copy_handle(file.handle, os.getpid(), self.worker_pid), None

        @staticmethod
        def _take(handle: int | None, holder: int | None) -> SharedFile | None:
            if handle is not None and holder is not None:
                handle = windows.copy_handle(handle, holder, os.getpid())
            return None if handle is None else SharedFile.from_handle(handle)

    def send(self, message: object, file: SharedFile | None = None) -> None:
        """Post a message and wait until the socket has taken all of it."""
        self.post(message, file)
        self.flush()
        while self._outbox:
            wait_for([], [self.fileno()], None)
            self.flush()

    def receive(self) -> list[Delivery]:
        """The messages that have arrived whole."""
        while self._read():
            pass
        deliveries = []
        inbox = self._inbox
        start = 0
        while len(inbox) - start >= _HEADER.size:
            length, has_descriptor = _HEADER.unpack_from(inbox, start)
            end = start + _HEADER.size + length
            if end > len(inbox):
                break
            message, handle = pickle.loads(memoryview(inbox)[end - length : end])
            file = self._files.popleft() if has_descriptor else None
            if (
                sys.platform == "win32"
                and handle is not None
                and (file := self._take(*handle)) is None
            ):
                # The file has gone with its worker, and so have the batches that follow.
                self.peer_gone = True
                start = len(inbox)
                break
            deliveries.append((message, file))
            start = end
        del inbox[:start]
        return deliveries

    def _read(self) -> bool:
        """Read once, and tell whether more may be waiting."""
        if self._scratch is None:
            self._scratch = memoryview(bytearray(_READ_SIZE))
        files_before = len(self._files)
        try:
            size = self._read_into(self._scratch)
        except BlockingIOError:
            return False
        except ConnectionError:
            size = 0
        self.peer_gone = size == 0
        self._inbox += self._scratch[:size]
        return size == _READ_SIZE or len(self._files) > files_before

    def _read_into(self, scratch: memoryview) -> int:
        if WINDOWS:
            return self._socket.recv_into(scratch)
        size, rights, flags, _ = self._socket.recvmsg_into([scratch], socket.CMSG_SPACE(256))
        for _, _, data in rights:
            for descriptor in array.array("i", data):
                os.set_inheritable(descriptor, False)
                self._files.append(SharedFile(descriptor))
        if flags & socket.MSG_CTRUNC:
            raise OSError(
                errno.EMFILE,
                "Too many open files to receive a batch's shared buffer. "
                "Raise the limit (ulimit -n), or lower num_workers or prefetch_factor",
            )
        return size

    def hang_up(self) -> None:
        """Let the peer see the end of the stream, even if a stray process holds this socket."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._socket.close()
        self._outbox.clear()
        self._files.clear()

    after_fork = close


def wait_for(readers: list[int], writers: list[int], timeout: float | None) -> set[int]:
    """Wait until a descriptor is ready, and return the ready ones."""
    if WINDOWS:
        readable, writable, _ = select.select(readers, writers, [], timeout)
        return {*readable, *writable}
    poller = select.poll()
    for descriptor in readers:
        poller.register(descriptor, select.POLLIN)
    for descriptor in writers:
        poller.register(descriptor, select.POLLOUT | (descriptor in readers and select.POLLIN))
    return {descriptor for descriptor, _ in poller.poll(None if timeout is None else timeout * 1e3)}
