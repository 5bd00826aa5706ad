"""The thread pools of OpenMP, OpenCV and BLAS: stopped before a fork, and capped while loading."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import threadpoolctl
import torch

from stoker.system import procfs

_OMP_PAUSE_SOFT = 1
_unstoppable: list[ctypes.CDLL] = []  # GNU runtimes from before GCC 9, such as torch 2.4's


def _opencv() -> Any:
    module = sys.modules.get("cv2")
    return module if hasattr(module, "setNumThreads") else None


@functools.lru_cache(maxsize=1)
def _blas(modules_loaded: int) -> Any:
    """Finding the libraries takes milliseconds, so it is redone only after an import."""
    return threadpoolctl.ThreadpoolController().select(user_api="blas")


def _one_blas_thread() -> Any:
    """Takes effect at once. As a context manager, it is undone at the end."""
    return _blas(len(sys.modules)).limit(limits=1)


def _may_stop(library: str, code: Iterable[range]) -> bool:
    """Not in a fork that inherited the pool without its threads: stopping would wait for them."""
    if not procfs.was_forked() or not procfs.code_ranges(library, os.getppid()):
        return True
    return procfs.has_native_thread_in(code)


def _stop_openmp() -> None:
    """GNU's only. LLVM's and Intel's runtimes handle a fork themselves."""
    libraries = procfs.code_ranges("/libgomp")
    runtimes = [] if libraries else [ctypes.CDLL(None)]
    _unstoppable.clear()
    for path, code in libraries.items():
        with contextlib.suppress(OSError):
            runtime = ctypes.CDLL(path, os.RTLD_NOLOAD)
            if not hasattr(runtime, "omp_pause_resource_all"):
                _unstoppable.append(runtime)
            elif _may_stop(path, [code]):
                runtimes.append(runtime)
    for runtime in runtimes:
        if hasattr(runtime, "omp_pause_resource_all"):
            runtime.omp_pause_resource_all(_OMP_PAUSE_SOFT)


def _bypass_dead_openmp_pools() -> None:
    """Enter a region of one thread for good. Regions nested in it start threads of their own."""
    for runtime in _unstoppable:
        if hasattr(runtime, "GOMP_parallel_start"):
            runtime.GOMP_parallel_start(None, None, 1)


@contextlib.contextmanager
def _one_opencv_thread() -> Iterator[None]:
    cv2 = _opencv()
    code = procfs.code_ranges("/cv2").values() if cv2 and procfs.was_forked() else ()
    if cv2 is None or not _may_stop("/cv2", code):
        yield
        return
    threads = cv2.getNumThreads()
    cv2.setNumThreads(1)  # 0 would leave the threads running
    try:
        yield
    finally:
        cv2.setNumThreads(threads)


@contextlib.contextmanager
def stopped(*, blas: bool) -> Iterator[None]:
    """Around forks, which inherit the caps.

    In the child, stopping OpenMP or OpenCV would hang, and capping OpenBLAS would first start its
    threads. torch leaves BLAS alone, and its thread count changes the last bits of sums.
    """
    _stop_openmp()
    with _one_opencv_thread(), _one_blas_thread() if blas else contextlib.nullcontext():
        yield


def cap(*, forked: bool, blas: bool) -> None:
    """In a worker."""
    if forked:
        _bypass_dead_openmp_pools()
    torch.set_num_threads(1)
    os.environ.setdefault("OPENCV_FOR_THREADS_NUM", "1")  # for a cv2 that is imported later
    if not forked and (cv2 := _opencv()):
        cv2.setNumThreads(1)
    if not forked and blas:
        _one_blas_thread()


@contextlib.contextmanager
def single_threaded(*, opencv: bool) -> Iterator[None]:
    """Around loading in the training process. A thread that starts meanwhile keeps torch's cap."""
    threads = torch.get_num_threads()
    with contextlib.ExitStack() as stack:
        stack.enter_context(_one_blas_thread())
        if opencv:
            stack.enter_context(_one_opencv_thread())
        if threads > 1:
            torch.set_num_threads(1)
            stack.callback(torch.set_num_threads, threads)
        yield
