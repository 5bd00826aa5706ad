"""The means of changing another package, whether it is imported yet or not."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from stoker import options

Original = Callable[..., Any]  # what a hook stands in for, and is given first


def is_stokers(loader: Any) -> bool:
    """Whether stoker's iterator serves it. A subclass may bring another, or only wrap a loader."""
    maker = getattr(type(loader), "_get_iterator", None)
    return (
        getattr(maker, "__module__", "") == "stoker.loader"
        and "dataset" in vars(loader)
        and not options.is_left_to_torch(loader.dataset)
    )


def rebind(old: object, new: object) -> None:
    """Change each global that means `old`, as if `new` had been there before any import of it."""
    for name, module in list(sys.modules.items()):
        if issubclass(type(module), ModuleType) and name.partition(".")[0] != "stoker":
            names = object.__getattribute__(module, "__dict__")  # vars() would load a lazy module
            names.update({key: new for key, value in list(names.items()) if value is old})


def wrap(owner: Any, name: str, hook: Callable[..., Any]) -> None:
    """Have `hook(original, ...)` called instead. A version that lacks the name is left as it is."""
    original = getattr(owner, name, None)
    if original is None:
        return

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return hook(original, *args, **kwargs)

    if isinstance(owner, ModuleType):
        rebind(original, wrapper)
    else:
        setattr(owner, name, wrapper)


def after_import(name: str, hook: Callable[[ModuleType], None]) -> None:
    """Call `hook` with the module: now if it is imported, otherwise as soon as it has been."""
    if (module := sys.modules.get(name)) is not None:
        hook(module)
    else:
        sys.meta_path.insert(0, _Watcher(name, hook))


class _Watcher:
    def __init__(self, name: str, hook: Callable[[ModuleType], None]) -> None:
        self._name, self._hook = name, hook

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != self._name:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                if hasattr(spec.loader, "exec_module"):
                    spec.loader = _HookedLoader(spec.loader, self._hook)  # type: ignore[assignment]
                return spec
        return None


class _HookedLoader:
    def __init__(self, loader: Any, hook: Callable[[ModuleType], None]) -> None:
        self._loader, self._hook = loader, hook

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._hook(module)
