"""Native thread pools do not survive a fork: stop them before it, and cap them after it."""

from __future__ import annotations

import contextlib
import ctypes
import os
import sys
from collections.abc import Iterator

import torch

from stoker.system import procfs

_OMP_PAUSE_SOFT = 1


def _gnu_openmp() -> list[ctypes.CDLL]:
    """Each copy that is loaded. LLVM's and Intel's runtimes handle a fork themselves."""
    runtimes = [ctypes.CDLL(None)]
    for path in procfs.loaded_libraries("libgomp"):
        with contextlib.suppress(OSError):
            runtimes.append(ctypes.CDLL(path, os.RTLD_NOLOAD))
    return [runtime for runtime in runtimes if hasattr(runtime, "omp_pause_resource_all")]


@contextlib.contextmanager
def stopped() -> Iterator[None]:
    """Around forks. Doing either of these in the child is what hangs it."""
    runtimes = _gnu_openmp()
    for runtime in runtimes:
        runtime.omp_pause_resource_all(_OMP_PAUSE_SOFT)
    cv2 = sys.modules.get("cv2")
    if cv2 is None or not hasattr(cv2, "setNumThreads"):
        yield
        return
    threads = cv2.getNumThreads()
    cv2.setNumThreads(1)  # 0 would leave the threads running
    try:
        yield
    finally:
        cv2.setNumThreads(threads)


def cap() -> None:
    """In a worker. numpy's BLAS is left as torch leaves it: its thread count changes sums."""
    torch.set_num_threads(1)
    os.environ.setdefault("OPENCV_FOR_THREADS_NUM", "1")  # for a cv2 that is imported later
    if hasattr(cv2 := sys.modules.get("cv2"), "setNumThreads"):
        cv2.setNumThreads(1)
