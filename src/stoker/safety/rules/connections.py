"""Workers that share a connection read one another's answers."""

from __future__ import annotations

import functools
import os
import socket
from collections.abc import Iterator

from stoker.inspect import graph
from stoker.inspect.graph import Node
from stoker.safety.analysis import DatasetAnalysis, Finding, Hazard, Repair
from stoker.safety.rules import BUILD_PER_WORKER

# Clients that notice a dead connection and open another.
_RECONNECTING = frozenset({"httpcore", "redis", "pymongo", "urllib3"})
_RECEIVING = frozenset({"recv", "recv_into", "makefile"})


def check(analysis: DatasetAnalysis) -> Iterator[Finding]:
    for node in filter(_is_connected, analysis.of_type(socket.socket)):
        holders = [above.value for above in node.ancestors()]
        packages = {graph.package_of(kind) for holder in holders for kind in type(holder).__mro__}
        what = f"Each worker opens a connection of its own in place of {node.path}."
        if holders and any(kind.__name__ == "HTTPConnection" for kind in type(holders[0]).__mro__):
            # It reconnects when it has no socket. Closing a copy sends the server nothing.
            yield Repair(holders[0].close, what)
        elif packages & _RECONNECTING:
            yield Repair(functools.partial(_cut, node.value), what)
        elif analysis.methods_called_on(node.value) & _RECEIVING or _is_used_by_client(
            analysis, holders
        ):
            problem = f"workers would read one another's answers from the connection {node.path}"
            yield Hazard(1, problem, BUILD_PER_WORKER)


def _is_used_by_client(analysis: DatasetAnalysis, holders: list[object]) -> bool:
    """Through a file made from it, or a client of the standard library such as ftplib's."""
    for holder in holders[:2]:
        if graph.package_of(type(holder)) in ("ftplib", "imaplib", "poplib", "telnetlib"):
            return bool(analysis.methods_called_on(holder))
    return bool(holders) and graph.is_a(holders[0], socket.SocketIO)


def _is_connected(node: Node) -> bool:
    try:
        node.value.getpeername()
    except OSError:
        return False
    return bool(node.value.type == socket.SOCK_STREAM)


def _cut(connection: socket.socket) -> None:
    """Swap in a socket whose peer is gone. shutdown() would end the parent's connection too."""
    descriptor = connection.fileno()
    if descriptor < 0:
        return  # closed between the audit and the fork: its number may now be the worker's channel
    dead, peer = socket.socketpair()
    peer.close()
    os.dup2(dead.fileno(), descriptor, inheritable=False)
    dead.close()
