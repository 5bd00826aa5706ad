"""What the loader's warnings and errors mean. A rank or an exception's name may come first."""

from __future__ import annotations

import re

from stoker.doctor.records import Note

_HANG = re.compile(r"DataLoader worker \(.*\) is deadlocked|DataLoader timed out after")
_OUT_OF_MEMORY = re.compile(
    r"was killed by signal SIGKILL \(.*\): out of memory"
    r"|^[\w.]*MemoryError\b"  # numpy's and CUDA's are subclasses
    r"|DefaultCPUAllocator: can't allocate memory"
)


def proves_a_hang(note: Note) -> bool:
    return bool(_HANG.search(note.message))


def says_out_of_memory(note: Note) -> bool:
    return bool(_OUT_OF_MEMORY.search(note.message))


def says_forks_were_given_up(note: Note) -> bool:
    return note.kind == "fewer" or "now start as fresh" in note.message
