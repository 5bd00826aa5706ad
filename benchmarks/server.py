"""An HTTP/1.1 server on loopback that answers `GET /<index>` after a delay.

It shares the cores with the loaders, so it is one event loop with its replies made in advance.
"""

import asyncio
import resource
import struct
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

HOST = "127.0.0.1"
DELAY = 0.02
RECORDS = 16


def record(number: int) -> bytes:
    return struct.pack("f", number + 1) * 256


@contextmanager
def running() -> Iterator[int]:
    """Serve from another process, and give the port."""
    command = [sys.executable, "-m", __name__]
    root = __file__.rpartition("benchmarks")[0]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, cwd=root, stdin=pipe, stdout=pipe) as process:
        assert process.stdout is not None
        try:
            yield int(process.stdout.readline())
        finally:
            process.kill()


class _Connection(asyncio.Protocol):
    def __init__(self, replies: list[bytes]) -> None:
        self._replies = replies
        self._received = b""
        self._loop = asyncio.get_running_loop()

    def connection_made(self, transport: Any) -> None:
        self._transport = transport

    def data_received(self, data: bytes) -> None:
        *requests, self._received = (self._received + data).split(b"\r\n\r\n")
        for request in requests:
            index = int(request.split(b" ", 2)[1][1:])
            self._loop.call_later(DELAY, self._transport.write, self._replies[index % RECORDS])


async def _serve() -> None:
    head = b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n"
    replies = [head % len(body) + body for body in map(record, range(RECORDS))]
    loop = asyncio.get_running_loop()
    listener = await loop.create_server(lambda: _Connection(replies), HOST, 0, backlog=4096)
    print(listener.sockets[0].getsockname()[1], flush=True)
    # Standard input closes if the benchmark is killed.
    await asyncio.to_thread(sys.stdin.read)


if __name__ == "__main__":
    with suppress(ValueError, OSError):
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    asyncio.run(_serve())
