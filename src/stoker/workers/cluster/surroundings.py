"""What a forked worker would have inherited from the training process, apart from the job."""

from __future__ import annotations

import contextlib
import importlib
import os
import sys
from typing import NamedTuple

import threadpoolctl
import torch

from stoker import errors

_PACKAGE = os.path.dirname(errors.__file__) + os.sep


class Surroundings(NamedTuple):
    """The environment is left out: it describes one machine, and may hold secrets."""

    path: list[str]
    folder: str | None
    package: str  # where stoker lies
    libraries: list[str]
    default_dtype: str
    blas_threads: int

    @classmethod
    def here(cls, libraries: list[str]) -> Surroundings:
        folder, path = None, [entry for entry in sys.path if os.path.isabs(entry)]
        with contextlib.suppress(OSError):
            folder, path = os.getcwd(), list(map(os.path.abspath, sys.path))
        pools = threadpoolctl.ThreadpoolController().select(user_api="blas").info()
        threads = max((pool["num_threads"] for pool in pools), default=1)
        dtype = str(torch.get_default_dtype()).removeprefix("torch.")
        return cls(path, folder, _PACKAGE, libraries, dtype, threads)

    def import_libraries(self) -> None:
        """In the host, so that only its first worker waits for them. The worker reports errors."""
        for name in self.libraries:
            with contextlib.suppress(Exception):
                importlib.import_module(name)

    def enter(self) -> None:
        """In the worker. Places that this machine lacks are passed over."""
        if self.folder is not None:
            with contextlib.suppress(OSError):
                os.chdir(self.folder)
        sys.path += [entry for entry in self.path if entry not in sys.path]
        importlib.invalidate_caches()
        torch.set_default_dtype(getattr(torch, self.default_dtype))

    def match_blas(self) -> None:
        """Ray leaves an actor one thread, which would change the last bits of sums."""
        threadpoolctl.threadpool_limits(min(self.blas_threads, os.cpu_count() or 1), "blas")

    def translate(self, dump: str) -> str:
        """Reports tell stoker's frames from the user's by their path."""
        return dump.replace(f'File "{_PACKAGE}', f'File "{self.package}')
