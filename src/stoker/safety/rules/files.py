"""Forked processes share each open file's offset, so one's seek moves another's read."""

from __future__ import annotations

import contextlib
import functools
import io
import os
import stat
from collections.abc import Callable, Iterator

from stoker.inspect.graph import Node
from stoker.safety.analysis import DatasetAnalysis, Finding, Hazard, Repair
from stoker.safety.rules import BUILD_PER_WORKER
from stoker.system import on_linux_route, procfs

_FILES = (io.FileIO, io.BufferedReader, io.BufferedRandom, io.TextIOWrapper)
_WRITING = frozenset({"write", "writelines", "writestr", "writerow", "addfile", "add", "truncate"})
_READING = frozenset({"seek", "read", "readline", "readinto", "open", "extractfile"})


def check(analysis: DatasetAnalysis) -> Iterator[Finding]:
    import fcntl  # only where there is fork

    # Any read-only file is safe to reopen, which covers those that only native code holds.
    held: dict[int, Node | None] = dict.fromkeys(procfs.open_regular_files())
    held.update(_reached_files(analysis))
    for descriptor, node in held.items():
        with contextlib.suppress(OSError):  # closed meanwhile by another thread
            flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
            access = flags & os.O_ACCMODE
            if access == os.O_RDONLY or (
                access == os.O_RDWR and _is_only_read(analysis, descriptor, node)
            ):
                path = _path(descriptor, node)
                # Not a trial open: closing that would release this process's locks on the file.
                rights = os.R_OK if access == os.O_RDONLY else os.R_OK | os.W_OK
                if path is not None and os.access(path, rights):
                    offset = os.lseek(descriptor, 0, os.SEEK_CUR)
                    keep = flags & (os.O_ACCMODE | os.O_APPEND | getattr(os, "O_DIRECT", 0))
                    identity = os.fstat(descriptor)
                    what = node and f"Each worker gets its own position in the file {node.path}."
                    reopen = functools.partial(_reopen, descriptor, identity, path, keep, offset)
                    yield Repair(reopen, what) if what else Repair(_if_possible(reopen))
                elif node is not None and _methods_called(analysis, node) & _READING:
                    problem = f"workers would share the position of the open file {node.path}"
                    yield Hazard(0, problem, BUILD_PER_WORKER)


def _reached_files(analysis: DatasetAnalysis) -> dict[int, Node]:
    found: dict[int, Node] = {}
    for node in analysis.of_type(_FILES):
        with contextlib.suppress(OSError, ValueError, AttributeError):
            descriptor = node.value.fileno()
            if descriptor > 2 and stat.S_ISREG(os.fstat(descriptor).st_mode):
                found.setdefault(descriptor, node)
    return found


def _methods_called(analysis: DatasetAnalysis, node: Node) -> set[str]:
    """What is done to a file, or to the archive or wrapper around it."""
    wrappers = [above for above in node.ancestors() if hasattr(type(above.value), "__exit__")]
    methods_called = set[str]()
    for holder in (node, *wrappers):
        methods_called |= analysis.methods_called_on(holder.value)
        methods_called |= analysis.methods_called_on_items(getattr(holder.parent, "value", None))
    return methods_called


def _is_only_read(analysis: DatasetAnalysis, descriptor: int, node: Node | None) -> bool:
    """Processes that write to one file rely on the shared offset not to overwrite each other."""
    if node is None:
        uses = (use for trace in analysis.traces for use in trace.uses.values())
        named = any(type(use.value) is int and use.value == descriptor for use in uses)
        return named and analysis.code_names("lseek")
    methods_called = _methods_called(analysis, node)
    if methods_called & _READING:
        return "seek" in methods_called or not methods_called & _WRITING
    # It may be handed to code that cannot be followed, which then decides.
    may_write = analysis.code_names("print", "dump", "save", *_WRITING)
    return not methods_called & _WRITING and (analysis.code_names("seek", "lseek") or not may_write)


def _path(descriptor: int, node: Node | None) -> str | None:
    if on_linux_route() and os.path.exists(procfs.path_of(descriptor)):
        return procfs.path_of(descriptor)
    holders = (node, node.parent) if node is not None else ()
    for name in (getattr(getattr(holder, "value", None), "name", None) for holder in holders):
        with contextlib.suppress(OSError):
            if isinstance(name, str) and os.path.samestat(os.stat(name), os.fstat(descriptor)):
                return name
    return None


def _if_possible(reopen: Callable[[], None]) -> Callable[[], None]:
    """For a file that the dataset is not seen to use. One deleted on NFS or FUSE may not open."""

    def attempt() -> None:
        with contextlib.suppress(OSError):
            reopen()

    return attempt


def _reopen(descriptor: int, identity: os.stat_result, path: str, flags: int, offset: int) -> None:
    try:
        if not os.path.samestat(os.fstat(descriptor), identity):
            return
    except OSError:
        return  # closed between the audit and the fork
    fresh = os.open(path, flags)
    try:
        os.lseek(fresh, offset, os.SEEK_SET)
        os.dup2(fresh, descriptor, inheritable=os.get_inheritable(descriptor))
    finally:
        os.close(fresh)
