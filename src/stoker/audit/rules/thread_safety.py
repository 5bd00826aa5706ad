"""Threads that share a handle move its position under one another."""

from __future__ import annotations

import io
import tarfile
import threading

from stoker.audit import bytecode
from stoker.audit.graph import is_a
from stoker.audit.scene import Scene
from stoker.audit.trace import Touch
from stoker.system import procfs

_LOCKS = (type(threading.Lock()), type(threading.RLock()), threading.Condition)
_MOVING = frozenset({"seek", "read", "readline", "readinto", "extractfile", "grab", "decode"})
_HANDLES = ("VideoCapture", "_TemporaryFileWrapper", "InputContainer", "mmap", "VideoReader")


def refuse_shared_handles(scene: Scene) -> None:
    if (handle := shared_handle(scene)) is not None:
        raise ValueError(
            f"threads={scene.job.threads!r} cannot be used: the threads would share the "
            f"position of {handle.label} and read one another's data. Give each thread its own "
            "with stoker.PerWorker(YourDataset, ...), open it in __getitem__, read with "
            "os.pread, or hold a lock around the seek and the read."
        )


def shared_handle(scene: Scene) -> Touch | None:
    for reader in scene.readers:
        touches = reader.trace.touches.values()
        if any(is_a(touch.value, _LOCKS) for touch in touches):
            continue
        seeks_descriptor = "lseek" in reader.trace.names
        for touch in touches:
            if _is_moved(touch) or (seeks_descriptor and _is_open(touch)):
                return touch
    return None


def _is_open(touch: Touch) -> bool:
    """Whether this is a descriptor, or gives one."""
    if type(touch.value) is int and bytecode.ARGUMENT in touch.verbs:
        return touch.value in procfs.open_regular_files()
    return "fileno" in touch.verbs and not is_a(touch.owner, threading.local)


def _is_moved(touch: Touch) -> bool:
    if is_a(touch.owner, threading.local):
        return False
    if touch.value is None:  # opened later, by the first sample or worker_init_fn
        return not touch.verbs.isdisjoint({"seek", "extractfile"}) or {"set", "read"} <= touch.verbs
    kind = type(touch.value).__name__
    if not (is_a(touch.value, (io.IOBase, tarfile.TarFile)) or kind in _HANDLES):
        return False
    is_log = is_a(touch.value, io.IOBase) and (touch.value.closed or not touch.value.readable())
    handed_on = bytecode.ARGUMENT in touch.verbs and kind != "mmap" and not is_log
    return handed_on or not touch.verbs.isdisjoint(_MOVING)
