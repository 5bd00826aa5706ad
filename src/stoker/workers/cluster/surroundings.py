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

    early_path: list[str]  # what comes before the standard library
    late_path: list[str]
    folder: str | None
    package: str  # where stoker lies
    libraries: list[str]
    default_dtype: str
    blas_threads: int

    @classmethod
    def here(cls, libraries: list[str], *, caps_blas: bool, ray_sends_code: bool) -> Surroundings:
        """If Ray sends a working directory, a node's folder of the same name must not hide it."""
        folder, path = None, [entry for entry in sys.path if os.path.isabs(entry)]
        with contextlib.suppress(OSError):
            folder, path = os.getcwd(), list(map(os.path.abspath, sys.path))
        standard = os.path.dirname(os.__file__)
        early = path.index(standard) if standard in path else 0
        if ray_sends_code:
            folder, early = None, 0
        pools = threadpoolctl.ThreadpoolController().select(user_api="blas").info()
        threads = 1 if caps_blas else max((pool["num_threads"] for pool in pools), default=1)
        dtype = str(torch.get_default_dtype()).removeprefix("torch.")
        return cls(path[:early], path[early:], folder, _PACKAGE, libraries, dtype, threads)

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
        sys.path[:] = dict.fromkeys([*self.early_path, *sys.path, *self.late_path])
        importlib.invalidate_caches()
        torch.set_default_dtype(getattr(torch, self.default_dtype))

    def match_blas(self) -> None:
        """Ray leaves an actor one thread, which would change the last bits of sums.

        Best done before the fork, and only once: setting the count starts threads, which spin.
        """
        wanted = min(self.blas_threads, os.cpu_count() or 1)
        pools = threadpoolctl.ThreadpoolController().select(user_api="blas")
        if any(pool["num_threads"] != wanted for pool in pools.info()):
            pools.limit(limits=wanted)

    def translate(self, dump: str) -> str:
        """Reports tell stoker's frames from the user's by their path."""
        return dump.replace(f'File "{_PACKAGE}', f'File "{self.package}')
