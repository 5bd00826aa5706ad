"""Makes torch's DataLoader mean stoker's, also for code that got hold of it earlier."""

from __future__ import annotations

import difflib
import functools
import gc
import threading
from collections.abc import Callable, Iterable
from typing import Any

import torch.utils.data

from stoker import options, serving
from stoker.compat import accelerate, lightning, patching, torch_private
from stoker.errors import show
from stoker.loader import DataLoader
from stoker.serving import subclasses

TorchLoader: Any = DataLoader.__base__

_ADDED_METHODS = ("stats", "state_dict", "load_state_dict", "close", "__enter__", "__exit__")
_COMBINED = (
    torch.utils.data.ConcatDataset,
    torch.utils.data.ChainDataset,
    torch.utils.data.StackDataset,
)
_Exclusion = type | Callable[[Any], object]
_lock = threading.RLock()


def install(*, exclude: _Exclusion | Iterable[_Exclusion] = (), **defaults: Any) -> None:
    """Make `torch.utils.data.DataLoader` stoker's, for the rest of this process.

    It covers modules, subclasses and loaders from before the call too. A subclass that brings an
    iterator of its own keeps it.

    Args:
        exclude: What to leave to torch's iterator: a class of loader or of dataset, a function
            that takes a loader and returns True for those, or several of these.
        **defaults: Values of stoker's own arguments for each loader that gives none, where they
            can apply to its dataset. `num_workers` overrides what loaders are given. Another call
            adds to them.
    """
    checked = {name: _checked(name, value) for name, value in defaults.items()}
    exclusions = _as_predicates(exclude)
    with _lock:
        serving.exclusions.extend(exclusions)
        options.defaults.update(checked)
        if "__new__" not in vars(TorchLoader):
            _redirect_torchs_class()
            _adopt_descendants(TorchLoader)
            patching.rebind(TorchLoader, DataLoader)
            _convert_loaders()
            accelerate.watch()
            lightning.install()


def _as_predicates(exclude: Any) -> list[Callable[[Any], object]]:
    given = list(exclude) if isinstance(exclude, list | tuple | set | frozenset) else [exclude]
    given = [] if exclude is None else given
    for one in given:
        if not callable(one) or isinstance(one, TorchLoader | torch.utils.data.Dataset):
            raise TypeError(
                "exclude takes a class of loader or of dataset, a function of a loader, or a list "
                f"of these, but got {show(one)}."
            )
    return [functools.partial(_is_or_reads, one) if isinstance(one, type) else one for one in given]


def _is_or_reads(kind: type, loader: Any) -> bool:
    """Also through torch's Subset, ConcatDataset and their like."""
    candidates = [loader, loader.dataset]
    for found in candidates:  # grows as it is read
        if isinstance(found, torch.utils.data.Subset):
            candidates.append(found.dataset)
        elif isinstance(found, _COMBINED) and isinstance(found.datasets, list | tuple | dict):
            parts = found.datasets
            candidates += parts.values() if isinstance(parts, dict) else parts
    return any(isinstance(found, kind) for found in candidates)


def _checked(name: str, value: Any) -> Any:
    known = ("num_workers", *options.Options._fields)
    if name not in known:
        guesses = difflib.get_close_matches(name, [*known, "exclude"], n=1)
        raise TypeError(
            f"stoker.install() takes no argument {name!r}. "
            + (f"Did you mean {guesses[0]!r}? " if guesses else "")
            + f"It takes exclude, {', '.join(known)}."
        )
    resolved = options.resolve(name, value)
    if name == "num_workers" and (type(value) is bool or not _is_count(resolved)):
        raise ValueError(
            f'num_workers must be "auto" or an integer of 0 or more, but got num_workers={value!r}'
        )
    return resolved


def _is_count(value: Any) -> bool:
    return hasattr(value, "__index__") and value >= 0


def _redirect_torchs_class() -> None:
    """For the references that no search can find: default arguments, closures, partials."""

    @functools.wraps(TorchLoader.__init__, assigned=())  # for inspect.signature
    def new(cls: type, /, *args: Any, **kwargs: Any) -> Any:
        kind = DataLoader if cls is TorchLoader else cls
        inherited = super(TorchLoader, kind).__new__
        return inherited(kind) if inherited is object.__new__ else inherited(kind, *args, **kwargs)

    def init_subclass(cls: type, /, **kwargs: Any) -> None:
        super(TorchLoader, cls).__init_subclass__(**kwargs)
        _adopt(cls)

    TorchLoader.__new__ = staticmethod(new)
    TorchLoader.__init_subclass__ = classmethod(init_subclass)
    # pickle finds a class by its name, and the old name is about to mean another.
    TorchLoader.__module__ = __name__
    TorchLoader.__qualname__ = "TorchLoader"
    setattr(DataLoader, "_stoker_options", _MadeOnDemand("_stoker_options"))  # noqa: B010


def _adopt_descendants(base: type) -> None:
    children: list[type] = type.__subclasses__(base)
    for subclass in children:
        if subclass is not DataLoader:
            _adopt(subclass)
            _adopt_descendants(subclass)


def _adopt(subclass: type) -> None:
    """Put stoker's class under one that was written for torch's."""
    if DataLoader not in subclass.__mro__:
        subclass.__bases__ = tuple(
            DataLoader if base is TorchLoader else base for base in subclass.__bases__
        )
    subclasses.prepare(subclass, DataLoader)
    order = subclass.__mro__
    mixins = order[order.index(TorchLoader) + 1 :]
    # A mixin that is listed after the loader may have a close() or a state_dict() of its own.
    for name in _ADDED_METHODS:
        hidden = next((vars(mixin)[name] for mixin in mixins if name in vars(mixin)), None)
        is_real = hidden is not None and not getattr(hidden, "__isabstractmethod__", False)
        if is_real and getattr(subclass, name) is getattr(DataLoader, name):
            setattr(subclass, name, hidden)


def _convert_loaders() -> None:
    # type(), as isinstance() would ask proxies for their __class__.
    for loader in [found for found in gc.get_objects() if issubclass(type(found), TorchLoader)]:
        if type(loader) is TorchLoader:
            object.__setattr__(loader, "__class__", DataLoader)
        if "_stoker_options" not in vars(loader) and "dataset" in vars(loader):
            _complete(loader)


class _MadeOnDemand:
    """An attribute of loaders that never ran stoker's __init__, as from an old pickle."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, loader: DataLoader[Any] | None, owner: type | None = None) -> Any:
        if loader is None:
            return self
        _complete(loader)
        return vars(loader)[self._name]


def _complete(loader: DataLoader[Any]) -> None:
    """Give a loader what stoker's __init__ would have added to torch's."""
    has = vars(loader)
    given = {**options.built_in, **options.defaults_for(has.get("dataset"))}
    extra = {name: given[name] for name in options.Options._fields}
    has.setdefault("_stoker_options", options.Options(**extra))
    for name, value in extra.items():
        if not hasattr(type(loader), name):
            has.setdefault(name, value)
    has_own_iterator = type(loader)._get_iterator is not DataLoader._get_iterator
    if "num_workers" in has and not has_own_iterator and patching.is_stokers(loader):
        torch_private.forget_iterator(loader)  # persistent workers of torch's
        serving.impose_workers(loader)
