"""A dataset that is built in each worker, where its threads and handles then live."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch.utils.data import Dataset, IterableDataset, get_worker_info

from stoker.compat import torch_private
from stoker.errors import show
from stoker.fetch.copies import PerThreadCopies
from stoker.loader import DataLoader


class _Shape(NamedTuple):
    """What kind of dataset a factory builds, and how long it is."""

    is_iterable: bool
    length: int | None
    reads_batches: bool

    @classmethod
    def of(cls, dataset: Any) -> _Shape:
        is_iterable = isinstance(dataset, IterableDataset) or not hasattr(dataset, "__getitem__")
        if is_iterable and not hasattr(dataset, "__iter__"):
            raise TypeError(f"PerWorker's factory must return a dataset, but gave {show(dataset)}")
        length = len(dataset) if hasattr(dataset, "__len__") else None
        return cls(is_iterable, length, bool(getattr(dataset, "__getitems__", None)))


class _ShapeFinder(Dataset[Any]):
    """What builds a throwaway copy elsewhere, as it would leave threads and handles here."""

    def __init__(self, copies: PerThreadCopies) -> None:
        self._copies = copies

    def __len__(self) -> int:
        return 1

    def __getitem__(self, index: int) -> _Shape:
        # The length wanted is the whole dataset's, so the factory is not told of any worker,
        # unless it cannot do without one.
        torch_private.clear_worker_info()
        try:
            return _Shape.of(self._copies.get())
        except (AttributeError, AssertionError):
            torch_private.set_worker_info(0, 1, 0, self)
            return _Shape.of(self._copies.get())


def _find_shape(copies: PerThreadCopies) -> _Shape:
    if copies.existing() is not None or get_worker_info() is not None:
        return _Shape.of(copies.get())
    with DataLoader(
        _ShapeFinder(copies), None, num_workers=1, generator=torch.Generator()
    ) as loader:
        return _Shape(*next(iter(loader)))


class PerWorker(Dataset[Any]):
    """A dataset that `factory(*args, **kwargs)` builds in each worker, and each loading thread.

    It is map-style or iterable as the factory's result is. To learn that, or a length, one more
    copy is built in a short-lived process.
    """

    _copies: PerThreadCopies
    _shape: _Shape | None

    def __new__(cls, factory: Callable[..., Any], /, *args: Any, **kwargs: Any) -> PerWorker:
        if not callable(factory):
            raise TypeError(
                "PerWorker's factory must be a class or function that makes the dataset, as in "
                f"PerWorker(MyDataset, path), but got {show(factory)}"
            )
        copies = PerThreadCopies(functools.partial(factory, *args, **kwargs))
        shape = None
        if isinstance(factory, type) and issubclass(factory, Dataset):
            is_iterable = issubclass(factory, IterableDataset)
        else:
            shape = _find_shape(copies)
            is_iterable = shape.is_iterable
        return _make(_PerWorkerStream if is_iterable else cls, copies, shape)

    def __init__(self, factory: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
        pass

    def __reduce__(self) -> tuple[Any, ...]:
        return _make, (type(self), self._copies, self._shape)

    def __len__(self) -> int:
        length = self._get_shape().length if self._copies.may_have("__len__") else None
        if length is None:
            raise TypeError("The dataset that PerWorker builds has no len()")
        return length

    def _get_shape(self) -> _Shape:
        self._shape = self._shape or _find_shape(self._copies)
        return self._shape

    def __getitem__(self, key: Any) -> Any:
        return self._copies.get()[key]

    def __getattr__(self, name: str) -> Any:
        """The copy's attributes, as worker_init_fn expects of get_worker_info().dataset."""
        if name == "__getitems__":
            if self._copies.may_have(name) and self._get_shape().reads_batches:
                return lambda keys: self._copies.get().__getitems__(keys)
        elif not name.startswith("__") and get_worker_info() is not None:
            return getattr(self._copies.get(), name)
        raise AttributeError(f"{name!r} belongs to PerWorker's copies, which live in the workers")

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("_copies", "_shape", "__orig_class__"):
            super().__setattr__(name, value)
        elif get_worker_info() is not None:
            self._copies.assign(name, value)
        else:
            raise AttributeError(
                f"Setting {name!r} here would not reach PerWorker's copies. "
                "Pass it to the factory, or set it in worker_init_fn."
            )


class _PerWorkerStream(PerWorker, IterableDataset[Any]):
    """The PerWorker of an IterableDataset."""

    def __iter__(self) -> Iterator[Any]:
        stream: Iterator[Any] = iter(self._copies.get())
        return stream


def _make(kind: type[PerWorker], copies: PerThreadCopies, shape: _Shape | None) -> PerWorker:
    dataset = object.__new__(kind)
    dataset._copies = copies
    dataset._shape = shape
    return dataset
