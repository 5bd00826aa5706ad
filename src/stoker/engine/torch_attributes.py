"""The private attributes of torch's iterator, for the libraries and scripts that use them."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from typing import Any

from stoker.compat import torch_iterator


class _Attribute:
    """An attribute of torch's iterator, read from stoker's own state.

    To set it, or to read one that has no counterpart, raises.
    """

    def __init__(self, read: str | Callable[[Any], Any] | None, name: str = "") -> None:
        self._read = operator.attrgetter(read) if isinstance(read, str) else read
        self._name = name

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, iterator: Any, owner: type | None = None) -> Any:
        if iterator is None:
            return self
        if self._read is None:
            raise self._refusal("has no")
        return self._read(iterator)

    def __set__(self, iterator: Any, value: Any) -> None:
        raise self._refusal("cannot be given another")

    def _refusal(self, what: str) -> AttributeError:
        return AttributeError(
            f"stoker's iterator {what} {self._name}, which is private to torch's.\nFix: leave this "
            "loader to torch, by naming its class or its dataset's in stoker.install(exclude=...)."
        )


class TorchAttributes:
    """A base of LoaderIterator, with those of torch's names that can mean the same here."""

    _config: Any
    _state: Any
    _progress: Any
    _yielded: int
    _yielded_offset = 0

    _dataset = _Attribute("_config.spec.dataset")
    _dataset_kind = _Attribute(lambda iterator: int(iterator._config.spec.is_iterable))
    _auto_collation = _Attribute("_config.spec.batched")
    _collate_fn = _Attribute("_config.spec.collate_fn")
    _drop_last = _Attribute("_config.spec.drop_last")
    _worker_init_fn = _Attribute("_config.spec.worker_init_fn")
    _index_sampler = _Attribute("_config.sampler.sampler")
    _num_workers = _Attribute("_config.workers")
    _prefetch_factor = _Attribute("_config.prefetch")
    _persistent_workers = _Attribute("_config.persistent")
    _pin_memory = _Attribute("_config.pin_memory")
    _timeout = _Attribute("_config.timeout")
    _in_order = _Attribute("_config.in_order")
    _rank = _Attribute("_config.ranks.own")
    _world_size = _Attribute("_config.ranks.total")
    _IterableDataset_len_called = _Attribute("_length_told")
    _shutdown = _Attribute(lambda iterator: not any(w.is_alive() for w in iterator._workers))
    _rcvd_idx = _Attribute("_progress.batches")
    _tasks_outstanding = _Attribute(lambda iterator: len(iterator._progress.in_flight))
    _send_idx = _Attribute(lambda iterator: iterator._rcvd_idx + iterator._tasks_outstanding)
    _next_data = _Attribute("__next__")

    @property
    def _num_yielded(self) -> int:
        resumed = self._state.checkpointer.has_loaded
        return int(self._progress.batches if resumed else self._yielded) + self._yielded_offset

    @_num_yielded.setter
    def _num_yielded(self, count: int) -> None:
        self._yielded_offset += count - self._num_yielded

    @property
    def _sampler_iter(self) -> Iterator[Any]:
        """Scripts pull from it, to skip batches without loading them."""
        self._state.consumer.moved_in = self._progress.epoch
        found: Iterator[Any] = self._progress.indices._iterator
        return found

    @_sampler_iter.setter
    def _sampler_iter(self, iterator: Iterator[Any]) -> None:
        self._state.consumer.moved_in = self._progress.epoch
        self._progress.indices._iterator = iterator

    def _next_index(self) -> Any:
        return next(self._sampler_iter)


for _name in torch_iterator.QUEUE_NAMES:
    setattr(TorchAttributes, _name, _Attribute(None, _name))
