"""Tries a database in a throwaway interpreter, since LMDB aborts its process on a damaged page."""

from __future__ import annotations

import os
import subprocess
import sys
from contextlib import suppress

from stoker.readers.extras import require
from stoker.readers.faults import Damaged

# Apart from stoker, whose import of torch would take a hundred times as long.
_WALK = """
import os, sys
if os.name == "posix":
    import resource
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
sys.path.append(sys.argv[1])
import lmdb
environment = lmdb.open(sys.argv[2], subdir=False, readonly=True, lock=False, readahead=False)
for key in environment.begin().cursor().iternext_nodup():
    pass
"""
# SIGABRT, SIGBUS on Linux and on macOS, SIGSEGV; an abort and an access violation on Windows.
_CRASHES = (-6, -7, -10, -11, 0xC0000409, 0xC0000005)


def check_keys_can_be_listed(path: str) -> None:
    """Only a crash counts. Any other failure is left for the real attempt to report."""
    if getattr(sys, "frozen", False) or not sys.executable:
        return
    packages = os.path.dirname(os.path.dirname(require("lmdb", "lmdb").__file__))
    command = [sys.executable, "-I", "-S", "-c", _WALK, packages, path]
    code = 0
    with suppress(OSError):
        code = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True).returncode
    if code in _CRASHES:
        raise Damaged("the database is corrupt: LMDB crashes on one of its pages")
