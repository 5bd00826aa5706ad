"""The files through which the doctor and the script's processes talk.

Each process appends to files of its own, named by its pid, so one that hangs, crashes or is killed
costs only its last few records. Some files are mere signals.
"""

from __future__ import annotations

import contextlib
import json
import linecache
import signal
from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stoker.doctor import locations, records
from stoker.doctor.records import Call, Ending, Frame, Function, Recording, StackDump

STOP = "stop"
# Suffixes of a process's files.
STACK = "stack"  # exists once it has imported torch; faulthandler writes here on DUMP_SIGNAL
CALLS = "calls"  # exists once it has used a loader; holds the calls that have not returned
RECORDS = "records"
TRYING = "trying"  # its trials have begun; not empty if the doctor stopped its loop
DONE = "done"  # they have ended

# Workers get it too, so it must be none of those in worker/signals.py.
DUMP_SIGNAL = signal.SIGRTMIN + 14 if hasattr(signal, "SIGRTMIN") else None
CALL_SLOTS = 256  # of two doubles: a loader's number, and when its call began

_KINDS = {kind.__name__: kind for kind in records.KINDS}
_NESTED: dict[str, Any] = {"site": Frame, "frames": Frame, "functions": Function}
_NESTED_FIELDS = {name: _NESTED.keys() & set(kind._fields) for name, kind in _KINDS.items()}


@dataclass(frozen=True)
class Folder:
    """The temporary folder of one run of the doctor, with the settings that the script needs."""

    path: str
    doctor: int  # its pid
    trial_seconds: float  # 0: no trials

    def file(self, pid: int, suffix: str) -> Path:
        return Path(self.path, f"{pid}.{suffix}")

    def pids(self, suffix: str) -> set[int]:
        return {int(file.stem) for file in Path(self.path).glob(f"*.{suffix}")}

    @property
    def stop(self) -> Path:
        return Path(self.path, STOP)

    def append(self, pid: int, batch: Iterable[Any]) -> None:
        """Opens the file each time, since scripts close descriptors that they do not know."""
        line = json.dumps([(type(record).__name__, *record) for record in batch], default=str)
        with contextlib.suppress(OSError), self.file(pid, RECORDS).open("ab") as file:
            file.write(f"{line}\n".encode())

    def open_calls(self, pid: int, now: float) -> list[Call]:
        slots = array("d", self.file(pid, CALLS).read_bytes())
        pairs = zip(slots[::2], slots[1::2], strict=True)
        return [Call(f"{pid}.{number:.0f}", began, now, "open") for number, began in pairs if began]

    def read(self, ending: Ending, more: Iterable[Any] = ()) -> Recording:
        found = [*self._records(), *more]
        for pid in self.pids(STACK):
            if dump := self.file(pid, STACK).read_text(errors="replace"):
                found.append(StackDump(pid, locations.main_thread_of(dump)))
        files = {
            location.file
            for record in found
            for name in _NESTED_FIELDS[type(record).__name__]
            for location in getattr(record, name)
        }
        return Recording(found, ending, {file: linecache.getlines(file) for file in files})

    def _records(self) -> Iterator[Any]:
        for pid in sorted(self.pids(RECORDS)):
            for line in self.file(pid, RECORDS).read_bytes().splitlines():
                with contextlib.suppress(ValueError):  # the process ended in mid-line
                    yield from (decode(*entry) for entry in json.loads(line))


def decode(name: str, *values: Any) -> Any:
    """A record, from its class's name and its fields as JSON has them."""
    record: Any = _KINDS[name](*values)
    for field in _NESTED_FIELDS[name]:
        nested = [_NESTED[field](*item) for item in getattr(record, field)]
        record = record._replace(**{field: nested})
    return record
