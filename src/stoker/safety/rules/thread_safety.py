"""Threads that share a handle move its position under one another."""

from __future__ import annotations

import io
import tarfile
import threading

from stoker.inspect.graph import is_a
from stoker.safety import bytecode
from stoker.safety.analysis import DatasetAnalysis
from stoker.safety.usage import AttributeUse
from stoker.system import procfs

_LOCKS = (type(threading.Lock()), type(threading.RLock()), threading.Condition)
_MOVING = frozenset({"seek", "read", "readline", "readinto", "extractfile", "grab", "decode"})
_HANDLES = ("VideoCapture", "_TemporaryFileWrapper", "InputContainer", "mmap", "VideoReader")


def refuse_shared_handles(analysis: DatasetAnalysis) -> None:
    if (handle := shared_handle(analysis)) is not None:
        raise ValueError(
            f"threads={analysis.spec.threads!r} cannot be used: the threads would share the "
            f"position of {handle.label} and read one another's data. Give each thread its own "
            "with stoker.PerWorker(YourDataset, ...), open it in __getitem__, read with "
            "os.pread, or hold a lock around the seek and the read."
        )


def shared_handle(analysis: DatasetAnalysis) -> AttributeUse | None:
    for dataset in analysis.datasets:
        uses = dataset.usage.uses.values()
        if any(is_a(use.value, _LOCKS) for use in uses):
            continue
        seeks_descriptor = "lseek" in dataset.usage.names
        for use in uses:
            if _is_moved(use) or (seeks_descriptor and _is_open(use)):
                return use
    return None


def _is_open(use: AttributeUse) -> bool:
    """Whether this is a descriptor, or gives one."""
    if type(use.value) is int and bytecode.ARGUMENT in use.methods_called:
        return use.value in procfs.open_regular_files()
    return "fileno" in use.methods_called and not is_a(use.owner, threading.local)


def _is_moved(use: AttributeUse) -> bool:
    if is_a(use.owner, threading.local):
        return False
    if use.value is None:  # opened later, by the first sample or worker_init_fn
        return (
            not use.methods_called.isdisjoint({"seek", "extractfile"})
            or {"set", "read"} <= use.methods_called
        )
    kind = type(use.value).__name__
    if not (is_a(use.value, (io.IOBase, tarfile.TarFile)) or kind in _HANDLES):
        return False
    is_log = is_a(use.value, io.IOBase) and (use.value.closed or not use.value.readable())
    handed_on = bytecode.ARGUMENT in use.methods_called and kind != "mmap" and not is_log
    return handed_on or not use.methods_called.isdisjoint(_MOVING)
