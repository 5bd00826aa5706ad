"""A read-only list that workers share without copying it."""

from __future__ import annotations

import array
import operator
import pickle
from collections.abc import Iterable, Sequence
from multiprocessing import context
from typing import Any, TypeVar, overload

from stoker.errors import add_note, show
from stoker.system.shared_file import Mapping, SharedFile
from stoker.transport.slab import Lease

_T_co = TypeVar("_T_co", covariant=True)
_WRITE_SIZE = 1 << 20


class SharedList(Sequence[_T_co]):
    """A read-only sequence that holds its items pickled, in one block of shared memory.

    Reading a Python list writes to its items' reference counts, so each worker ends up with its
    own copy. Here each read makes a new object, and changing that does not change the list.
    """

    def __init__(self, items: Iterable[_T_co]) -> None:
        file = SharedFile.create("list")
        ends = array.array("q", [0])
        pending = bytearray()
        for index, item in enumerate(items):
            try:
                data = pickle.dumps(item, pickle.HIGHEST_PROTOCOL)
            except Exception as error:
                add_note(error, f"Item {index} of a SharedList cannot be pickled: {show(item)}")
                raise
            ends.append(ends[-1] + len(data))
            pending += data
            if len(pending) >= _WRITE_SIZE:
                file.append(pending)
                pending.clear()
        padding = bytes(-ends[-1] % ends.itemsize)
        file.append(b"".join((pending, padding, ends)))
        self._attach(file, ends[-1] + len(padding), len(ends) - 1)

    def _attach(self, file: SharedFile, data_size: int, length: int) -> None:
        size = data_size + 8 * (length + 1)
        mapping = Mapping(file, size)
        mapping.prefault(size)
        self._file = file
        self._data_size = data_size
        self._length = length
        self._block = Lease(mapping, 0, size).array().data.toreadonly()
        self._ends = self._block[data_size:].cast("B").cast("q")

    def __len__(self) -> int:
        return self._length

    @overload
    def __getitem__(self, index: int) -> _T_co: ...
    @overload
    def __getitem__(self, index: slice) -> list[_T_co]: ...
    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return [self[place] for place in range(self._length)[index]]
        place = operator.index(index)
        if not -self._length <= place < self._length:
            raise IndexError(f"SharedList index {place} is out of range for {self._length} items")
        place %= self._length
        return pickle.loads(self._block[self._ends[place] : self._ends[place + 1]])

    def __repr__(self) -> str:
        return f"SharedList(<{self._length} items>)"

    def __deepcopy__(self, memo: object) -> SharedList[_T_co]:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """A starting process gets the block itself. Any other pickle holds a copy of it."""
        shares = context.get_spawning_popen() is not None and self._file.is_open
        return _restore, (self._file if shares else bytes(self._block), self._data_size, len(self))


def _restore(block: SharedFile | bytes, data_size: int, length: int) -> SharedList[Any]:
    if isinstance(block, bytes):
        data = block
        block = SharedFile.create("list")
        block.append(data)
    restored: SharedList[Any] = SharedList.__new__(SharedList)
    restored._attach(block, data_size, length)
    return restored
