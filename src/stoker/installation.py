"""Makes torch's DataLoader mean stoker's, also for code that got hold of it earlier."""

from __future__ import annotations

import difflib
import functools
import gc
import inspect
import threading
from typing import Any

from stoker import options
from stoker.compat import accelerate, lightning, patching, torch_private
from stoker.engine.loader_state import LoaderState
from stoker.loader import DataLoader

TorchLoader: Any = DataLoader.__base__

_ADDED_METHODS = ("stats", "state_dict", "load_state_dict", "close", "__enter__", "__exit__")
_BUILT_IN = {
    name: one.default for name, one in inspect.signature(DataLoader.__init__).parameters.items()
}
_lock = threading.RLock()


def install(**defaults: Any) -> None:
    """Make `torch.utils.data.DataLoader` stoker's, for the rest of this process.

    It covers modules, subclasses and loaders from before the call too. A subclass that brings an
    iterator of its own keeps it.

    Args:
        **defaults: Values of stoker's own arguments for each loader that gives none, where they
            can apply to its dataset. `num_workers` overrides what loaders are given. Another call
            adds to them.
    """
    checked = {name: _checked(name, value) for name, value in defaults.items()}
    with _lock:
        options.defaults.update(checked)
        if "__new__" not in vars(TorchLoader):
            _redirect_torchs_class()
            _adopt_descendants(TorchLoader)
            patching.rebind(TorchLoader, DataLoader)
            _convert_loaders()
            accelerate.install()
            lightning.install()


def _checked(name: str, value: Any) -> Any:
    known = ("num_workers", *options.Options._fields)
    if name not in known:
        guesses = difflib.get_close_matches(name, known, n=1)
        raise TypeError(
            f"stoker.install() takes no argument {name!r}. "
            + (f"Did you mean {guesses[0]!r}? " if guesses else "")
            + f"It takes {', '.join(known)}."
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
    TorchLoader.__module__, TorchLoader.__qualname__ = __name__, "TorchLoader"
    for name in ("_options", "_state"):
        setattr(DataLoader, name, _MadeOnDemand(name))


def _adopt_descendants(base: type) -> None:
    subclasses: list[type] = type.__subclasses__(base)
    for subclass in subclasses:
        if subclass is not DataLoader:
            _adopt(subclass)
            _adopt_descendants(subclass)


def _adopt(subclass: type) -> None:
    """Put stoker's class under one that was written for torch's."""
    if DataLoader not in subclass.__mro__:
        subclass.__bases__ = tuple(
            DataLoader if base is TorchLoader else base for base in subclass.__bases__
        )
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
        if "_options" not in vars(loader) and "dataset" in vars(loader):
            _complete(loader)


class _MadeOnDemand:
    """For loaders that never ran stoker's __init__: from an old pickle, or of such a subclass."""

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
    given = {**_BUILT_IN, **options.defaults_for(has.get("dataset"))}
    extra = {name: given[name] for name in options.Options._fields}
    has.setdefault("_options", options.Options(**extra))
    has.setdefault("_state", LoaderState())
    for name, value in extra.items():
        if not hasattr(type(loader), name):
            has.setdefault(name, value)
    if patching.is_stokers(loader) and "num_workers" in has:
        torch_private.forget_iterator(loader)  # persistent workers of torch's
        if (workers := options.imposed_workers(loader.dataset, loader.num_workers)) is not None:
            loader.num_workers = workers
            loader.prefetch_factor = (loader.prefetch_factor or 2) if workers else None
            if not workers:
                loader.timeout, loader.multiprocessing_context = 0, None
                has["persistent_workers"] = False  # which torch lets nobody set
