"""Open files. Forked processes share each one's offset, so one's seek moves another's read.

Each worker gets an offset of its own in every open file, whoever holds it. The exceptions are those
whose offset is shared on purpose: logs, and files that are read on by one worker or under a lock.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import io
import os
import stat
from collections.abc import Callable, Iterator
from typing import NamedTuple

from stoker.errors import log
from stoker.inspect import graph
from stoker.inspect.graph import Node
from stoker.safety import bytecode
from stoker.safety.advice import BUILD_PER_WORKER
from stoker.safety.analysis import DatasetAnalysis, Finding, Hazard, Repair, WatchedFile
from stoker.safety.rules import cursors
from stoker.system import on_linux_route, procfs

_FILES = (io.FileIO, io.BufferedReader, io.BufferedWriter, io.BufferedRandom, io.TextIOWrapper)
_WRITING = frozenset({"write", "writelines", "writestr", "writerow", "addfile", "add", "truncate"})
_READING = frozenset({"seek", "read", "readline", "readinto", "open", "extractfile"})
_SHARED_MEMORY = ("/dev/shm/", "/memfd:")
_MAX_HOLDERS_KEPT = 1000

# By descriptor and inode, the type of Python's file object, or None if native code holds it.
_holders: dict[tuple[int, int], type | None] = {}


class _OpenFile(NamedTuple):
    """A descriptor of a regular file."""

    descriptor: int
    node: Node | None  # if the dataset reaches it
    flags: int
    offset: int
    status: os.stat_result

    @property
    def access(self) -> int:
        return self.flags & os.O_ACCMODE

    @property
    def is_at_end(self) -> bool:
        return self.offset >= self.status.st_size

    def watched(self, *, is_shared: bool) -> WatchedFile:
        descriptor = self.descriptor
        node = self.node
        name = os.path.realpath(procfs.path_of(descriptor)) if node is None else node.path
        inode = self.status.st_ino
        return WatchedFile(descriptor, inode, self.offset, self.is_at_end, is_shared, name)


def check(analysis: DatasetAnalysis, *, has_one_worker: bool) -> Iterator[Finding]:
    files = list(_open_files(analysis))
    takes_turns = bool(files) and (
        (has_one_worker and analysis.spec.is_iterable)
        or (
            (has_one_worker or _shares_under_lock(analysis))
            and cursors.reads_a_file_in_turn(analysis)
        )
    )
    for file in files:
        if takes_turns and _is_read_on(analysis, file):
            continue
        may_overwrite = file.access != os.O_RDONLY and not file.flags & os.O_APPEND
        if file.access == os.O_WRONLY and not may_overwrite:
            continue
        if may_overwrite and _is_log(analysis, file):
            if file.node is not None:
                yield file.watched(is_shared=True)
            continue
        yield from _unshare(analysis, file)
        if may_overwrite and file.is_at_end and file.node is None:
            yield file.watched(is_shared=False)


def _open_files(analysis: DatasetAnalysis) -> Iterator[_OpenFile]:
    import fcntl  # only where there is fork

    held: dict[int, Node | None] = dict.fromkeys(procfs.open_regular_files())
    held.update(_reached_files(analysis))
    for descriptor, node in held.items():
        with contextlib.suppress(OSError):  # closed meanwhile by another thread
            flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
            may_be_memory = node is None and flags & os.O_ACCMODE == os.O_RDWR
            if may_be_memory and os.readlink(procfs.path_of(descriptor)).startswith(_SHARED_MEMORY):
                continue  # there may be thousands, and they are only mapped
            offset = os.lseek(descriptor, 0, os.SEEK_CUR)
            yield _OpenFile(descriptor, node, flags, offset, os.fstat(descriptor))


def _unshare(analysis: DatasetAnalysis, file: _OpenFile) -> Iterator[Finding]:
    node = file.node
    path = _path(file.descriptor, node)
    # Not a trial open: closing that would release this process's locks on the file.
    rights = {os.O_RDONLY: os.R_OK, os.O_WRONLY: os.W_OK}.get(file.access, os.R_OK | os.W_OK)
    if path is not None and os.access(path, rights):
        kept = os.O_ACCMODE | os.O_APPEND | os.O_SYNC | getattr(os, "O_DIRECT", 0)
        reopen = functools.partial(
            _reopen, file.descriptor, file.status, path, file.flags & kept, file.offset
        )
        if node is None:
            yield Repair(functools.partial(_if_possible, reopen))
        else:
            yield Repair(reopen, f"Each worker gets its own position in the file {node.path}.")
    elif node is not None and _methods_called(analysis, node) & _READING:
        problem = f"workers would share the position of the open file {node.path}"
        yield Hazard(0, problem, BUILD_PER_WORKER)


def _shares_under_lock(analysis: DatasetAnalysis) -> bool:
    return cursors.uses_process_lock(analysis) and not any(cursors.certain(analysis))


def _is_read_on(analysis: DatasetAnalysis, file: _OpenFile) -> bool:
    """Whether nothing is seen to seek in it. Native readers keep positions of their own."""
    called = set() if file.node is None else _methods_called(analysis, file.node)
    is_followed = bool(called) and bytecode.ARGUMENT not in called
    seeks = bytecode.SEEKS in called if is_followed else analysis.code_names(bytecode.SEEKS)
    if seeks or analysis.code_names("lseek"):
        return False
    if file.node is None:
        return _is_named_by_number(analysis, file) or _python_holder(file) is not None
    archives = (type(above.value) for above in file.node.ancestors())
    return not any(
        "seek" in getattr(getattr(member, "__code__", None), "co_names", ())
        for kind in archives
        if graph.is_installed(kind) and hasattr(kind, "__exit__")
        for member in vars(kind).values()
    )


def _is_named_by_number(analysis: DatasetAnalysis, file: _OpenFile) -> bool:
    uses = (use for usage in analysis.usages for use in usage.uses.values())
    return any(type(use.value) is int and use.value == file.descriptor for use in uses)


def _python_holder(file: _OpenFile) -> type | None:
    """The search takes tens of milliseconds, so it is made once for a file, and only in doubt."""
    key = file.descriptor, file.status.st_ino
    if key not in _holders:
        if len(_holders) > _MAX_HOLDERS_KEPT:
            _holders.clear()
        kinds = {id(io.FileIO), id(io.TextIOWrapper)}
        found: list[type] = []
        for holder in [each for each in gc.get_objects() if id(type(each)) in kinds]:
            with graph.best_effort():  # it is closed, or has no descriptor
                found += [type(holder)] if holder.fileno() == file.descriptor else []
        _holders[key] = io.TextIOWrapper if io.TextIOWrapper in found else next(iter(found), None)
    return _holders[key]


def _is_log(analysis: DatasetAnalysis, file: _OpenFile) -> bool:
    """Processes that write to one file rely on the shared offset not to overwrite each other."""
    if file.node is None:
        if _is_named_by_number(analysis, file) and analysis.code_names("os"):
            return not analysis.code_names("lseek")
        if file.access == os.O_WRONLY or _is_standard_stream(file):
            return True
        return file.is_at_end and _python_holder(file) is io.TextIOWrapper
    called = _methods_called(analysis, file.node)
    if file.access == os.O_WRONLY:
        return "seek" not in called
    if called & _READING:
        return "seek" not in called and bool(called & _WRITING)
    # It may be handed to code that cannot be followed, which then decides.
    may_write = analysis.code_names("print", "dump", "save", *_WRITING)
    return bool(called & _WRITING) or (may_write and not analysis.code_names("seek", "lseek"))


def _is_standard_stream(file: _OpenFile) -> bool:
    for descriptor in (1, 2):
        with contextlib.suppress(OSError):
            if os.path.samestat(os.fstat(descriptor), file.status):
                return True
    return False


def _reached_files(analysis: DatasetAnalysis) -> dict[int, Node]:
    found: dict[int, Node] = {}
    for node in analysis.of_type(_FILES):
        with graph.best_effort():  # it is closed, or has no descriptor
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


def _path(descriptor: int, node: Node | None) -> str | None:
    if on_linux_route() and os.path.exists(procfs.path_of(descriptor)):
        return procfs.path_of(descriptor)
    holders = (node, node.parent) if node is not None else ()
    for name in (getattr(getattr(holder, "value", None), "name", None) for holder in holders):
        with contextlib.suppress(OSError):
            if isinstance(name, str) and os.path.samestat(os.stat(name), os.fstat(descriptor)):
                return name
    return None


def _if_possible(reopen: Callable[[], None]) -> None:
    """For a file that the dataset is not seen to use. One deleted on NFS or FUSE may not open."""
    try:
        reopen()
    except OSError as error:
        log.info("A worker shares a file's position with the training process: %s", error)


def _reopen(descriptor: int, identity: os.stat_result, path: str, flags: int, offset: int) -> None:
    try:
        if not os.path.samestat(os.fstat(descriptor), identity):
            return
    except OSError:
        return  # closed between the audit and the fork
    reopened = os.open(path, flags)
    try:
        os.lseek(reopened, offset, os.SEEK_SET)
        os.dup2(reopened, descriptor, inheritable=os.get_inheritable(descriptor))
    finally:
        os.close(reopened)
