"""Every private name of torch's that stoker uses, besides the DataLoader hooks it overrides."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch.utils.data import DataLoader

CollateRules = dict[Any, Callable[..., Any]]

_UTILS = "utils.data._utils"
_NEEDED = (
    *(f"{_UTILS}.collate.{name}" for name in ("collate", "default_collate_fn_map")),
    *(f"{_UTILS}.collate.{name}" for name in ("collate_tensor_fn", "collate_numpy_array_fn")),
    *(f"{_UTILS}.worker.{name}" for name in ("WorkerInfo", "_worker_info")),
    f"{_UTILS}.pin_memory.pin_memory",
    "utils.data.DataLoader._get_iterator",
    *("_C._autograd._profiler_enabled", "_C._storage_Use_Count"),
    *("Tensor._use_count", "Tensor._version", "UntypedStorage._cdata", "TypedStorage._new_shared"),
    *("TypedStorage._element_size", "Tensor._indices", "Tensor._values"),
)
_ABSENT: Any = object  # serves as a base class, and is never called


def _find(path: str) -> Any:
    try:
        return operator.attrgetter(path)(torch)
    except AttributeError:
        return _ABSENT


@functools.cache
def missing() -> list[str]:
    """The names that this torch lacks. Nothing else in this file may then be used."""
    absent = [f"torch.{path}" for path in _NEEDED if _find(path) is _ABSENT]
    try:
        untyped(typed(torch.UntypedStorage(0, device="cpu"), torch.uint8))
    except (AttributeError, TypeError):
        absent.append("torch.TypedStorage._untyped_storage")
    return absent


_collate, _pin_memory, _worker = (
    _find(f"{_UTILS}.{name}") for name in ("collate", "pin_memory", "worker")
)
stack_tensors: Callable[..., Any] = _find(f"{_UTILS}.collate.collate_tensor_fn")
stack_arrays: Callable[..., Any] = _find(f"{_UTILS}.collate.collate_numpy_array_fn")
profiler_is_on: Callable[[], bool] = _find("_C._autograd._profiler_enabled")
if TYPE_CHECKING:
    from torch.utils.data._utils.worker import WorkerInfo as _TorchWorkerInfo
else:
    _TorchWorkerInfo = _find(f"{_UTILS}.worker.WorkerInfo")


def collate_rules() -> CollateRules:
    """The live table behind default_collate, which users may edit."""
    rules: CollateRules = _collate.default_collate_fn_map
    return rules


def collate_with(samples: Any, rules: CollateRules) -> Any:
    return _collate.collate(samples, collate_fn_map=rules)


def pin(batch: Any) -> Any:
    return _pin_memory.pin_memory(batch)


class WorkerInfo(_TorchWorkerInfo):
    """torch's, which also notices if anything asks how many workers there are, or which this is."""

    consulted = False
    counted = False  # it was asked how many there are, as a split must and a seeding need not

    def __getattribute__(self, name: str) -> Any:
        if name in ("id", "num_workers"):
            WorkerInfo.consulted = True
            WorkerInfo.counted |= name == "num_workers"
        return super().__getattribute__(name)


def set_worker_info(worker: int, workers: int, seed: int, dataset: Any) -> None:
    WorkerInfo.consulted = WorkerInfo.counted = False
    _worker._worker_info = WorkerInfo(id=worker, num_workers=workers, seed=seed, dataset=dataset)


def length_told(loader: DataLoader[Any]) -> int | None:
    """What an iterable dataset answered when len(loader) was last called."""
    return getattr(loader, "_IterableDataset_len_called", None)


def forget_iterator(loader: DataLoader[Any]) -> None:
    """So that the next iter() of a persistent loader makes a new one."""
    loader._iterator = None


def owns_its_memory(tensor: torch.Tensor) -> bool:
    """Whether no other tensor, array or process can write to this tensor's elements."""
    storage = tensor.untyped_storage()
    # The storage's two users are the tensor and the Python object just made.
    return (
        tensor._use_count() == 1  # type: ignore[attr-defined]
        and torch._C._storage_Use_Count(storage._cdata) == 2
        and storage.resizable()
    )


def untyped(storage: torch.TypedStorage) -> torch.UntypedStorage:
    return storage._untyped_storage


def typed(storage: torch.UntypedStorage, dtype: torch.dtype) -> torch.TypedStorage:
    return torch.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)


def coo_parts(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Indices and values. The public methods refuse a tensor that is not coalesced."""
    return tensor._indices(), tensor._values()


def redirect_shared_storage(allocate: Callable[[int], torch.UntypedStorage]) -> None:
    """Serve the CPU memory that default_collate, and copies of it, ask of /dev/shm in a worker."""
    original: Callable[..., Any] = torch.TypedStorage._new_shared

    def new_shared(self: torch.TypedStorage, size: int, *, device: Any = None) -> Any:
        if torch.device(device or "cpu").type != "cpu":
            return original(self, size, device=device)
        return typed(allocate(size * self._element_size()), self.dtype)

    torch.TypedStorage._new_shared = new_shared  # type: ignore[method-assign]


def edit_count(tensor: torch.Tensor) -> tuple[int, int] | None:
    """Changes when the tensor is replaced or written to. None if workers see its changes too."""
    if tensor.layout is torch.strided and tensor.is_cpu and tensor.is_shared():
        return None
    return id(tensor), 0 if tensor.is_inference() else tensor._version


def clear_worker_info() -> None:
    _worker._worker_info = None


def collate_rules_are_torchs() -> bool:
    return all(
        getattr(rule, "__module__", "") == _collate.__name__ for rule in collate_rules().values()
    )
