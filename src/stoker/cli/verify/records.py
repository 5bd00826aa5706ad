"""What a run of the script leaves for the comparison: a file of pickles for each loader."""

from __future__ import annotations

import pickle
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

LOADER = "loader"  # the suffix of those files
# Of files that are mere signals, each named by a pid.
CUT = "cut"  # it has ended an epoch early
STOPPED = "stopped"  # it has all its batches, and is ending the script

UNREADABLE = "unreadable"  # starts the kind of a field that does not show its contents


class Field(NamedTuple):
    """One container, tensor or plain value of a batch."""

    path: str
    kind: str  # its type, with a length, or a dtype and a shape
    value: Any = None  # a numpy array, a Digest, a Python scalar or string, or None


class Digest(NamedTuple):
    """A hash that stands for an array, once too much has been stored."""

    sha256: str


class Header(NamedTuple):
    """Which loader a file is about. A later one replaces an earlier."""

    key: tuple[Any, ...]  # the same in every run
    label: str
    dataset: tuple[int, int]  # the pid, and the object's id there
    unserved: str = ""  # why stoker left it to another iterator
    arguments: tuple[str, ...] = ()  # of stoker's, in force


class RecordedBatch(NamedTuple):
    """A batch, and the loop's seconds since the one before, or since iter()."""

    fields: list[Field]
    seconds: float


@dataclass
class LoaderRecord:
    """One loader's file, read but for its fields."""

    file: Path
    header: Header
    count: int = 0
    seconds: float = 0.0

    @classmethod
    def read(cls, file: Path) -> LoaderRecord | None:
        record = None
        for entry in _entries(file):
            record = record or cls(file, entry)
            if isinstance(entry, Header):
                record.header = entry
            else:
                record.count += 1
                record.seconds += entry.seconds
        return record

    def batches(self) -> Iterator[list[Field]]:
        return (entry.fields for entry in _entries(self.file) if isinstance(entry, RecordedBatch))


def append(file: Path, entry: Header | RecordedBatch) -> None:
    with file.open("ab") as stream:
        pickle.dump(entry, stream, pickle.HIGHEST_PROTOCOL)


def _entries(file: Path) -> Iterator[Any]:
    with file.open("rb") as stream:
        while True:
            try:
                yield pickle.load(stream)
            except (EOFError, pickle.UnpicklingError):  # also where a process was killed
                return
