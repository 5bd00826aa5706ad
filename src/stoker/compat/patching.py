"""The means of changing another package, whether it is imported yet or not."""

from __future__ import annotations

import functools
import re
import sys
import types
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NamedTuple

from stoker.errors import warn

Original = Callable[..., Any]  # what a hook stands in for, and is given first
Hook = tuple[Any, str, Callable[..., Any]]  # a class or module, a function's name, and its hook


def is_stokers_class(kind: type) -> bool:
    return hasattr(kind, "_why_not_served")


def is_stokers(loader: Any) -> bool:
    """Whether stoker's iterator serves it, as far as is known yet."""
    return is_stokers_class(type(loader)) and loader._why_not_served() is None


def inherits_stokers_state(loader: Any) -> bool:
    """A subclass may have a state_dict of its own, as Mosaic's and torchdata's do."""
    method = getattr(type(loader), "state_dict", None)
    return getattr(method, "__module__", "") == "stoker.loader"


def has_stokers_state(loader: Any) -> bool:
    return inherits_stokers_state(loader) and is_stokers(loader)


class Support(NamedTuple):
    """The releases of a library that its hooks are meant for."""

    library: str
    oldest: tuple[int, int]
    newest_major: int

    def lacks(self, package: str, names: Sequence[str]) -> str:
        version = getattr(sys.modules.get(package), "__version__", "")
        return f"{self.library} {version} lacks {', '.join(names)}, which stoker needs"

    def warn_outside(self, package: str) -> None:
        version = str(getattr(sys.modules.get(package), "__version__", ""))
        numbers = tuple(map(int, re.findall(r"\d+", version)[:2]))
        if numbers and not self.oldest <= numbers < (self.newest_major + 1,):
            warn(
                f"stoker supports {self.library} {'.'.join(map(str, self.oldest))} to "
                f"{self.newest_major}.x, and this is {version}. Check that a resumed run goes on "
                "where it should, and compare the batches with `stoker run --verify`.",
                "compatibility",
            )


def rebind(old: object, new: object) -> None:
    """Change each global that means `old`, as if `new` had been there before any import of it."""
    for name, module in list(sys.modules.items()):
        if issubclass(type(module), ModuleType) and name.partition(".")[0] != "stoker":
            names = object.__getattribute__(module, "__dict__")  # vars() would load a lazy module
            names.update({key: new for key, value in list(names.items()) if value is old})


def wrap_all(hooks: Sequence[Hook], needs: Sequence[tuple[Any, str]] = ()) -> list[str]:
    """Have each `hook(original, ...)` called in its function's place, or else none of them.

    `needs` are the classes and attributes that the hooks use. Returns the names that are missing.
    """
    missing = [name for owner, name, _ in hooks if not _can_wrap(owner, name)]
    missing += [name for owner, name in needs if not _has(owner, name)]
    for owner, name, hook in () if missing else hooks:
        if isinstance(owner, ModuleType):
            _wrap_in_place(getattr(owner, name), hook)
        else:
            setattr(owner, name, _wrapper(getattr(owner, name), hook))
    return missing


def _can_wrap(owner: Any, name: str) -> bool:
    return owner is not None and type(getattr(owner, name, None)) is types.FunctionType


def _has(kind: Any, name: str) -> bool:
    """As a member, or as an attribute that its constructor names."""
    inits = (vars(one).get("__init__") for one in getattr(kind, "__mro__", ()))
    codes = (init.__code__ for init in inits if type(init) is types.FunctionType)
    return hasattr(kind, name) or any(name in code.co_names for code in codes)


def _wrapper(original: Original, hook: Callable[..., Any]) -> Original:
    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return hook(original, *args, **kwargs)

    return wrapper


def _wrap_in_place(function: Any, hook: Callable[..., Any]) -> None:
    """The function object itself changes, since scripts have imported it under names of theirs."""
    if function.__closure__:  # a decorator's, whose code cannot be exchanged for one with no cells
        rebind(function, _wrapper(function, hook))
        return
    original = types.FunctionType(
        function.__code__, function.__globals__, None, function.__defaults__
    )
    original.__kwdefaults__ = function.__kwdefaults__
    functools.update_wrapper(original, function)
    del original.__wrapped__  # type: ignore[attr-defined]
    function.__wrapped__ = original
    function.__code__ = _forward.__code__
    function.__defaults__ = None
    function.__kwdefaults__ = {"_stoker_hook": functools.partial(hook, original)}


def _forward(*args: Any, _stoker_hook: Original, **kwargs: Any) -> Any:
    return _stoker_hook(*args, **kwargs)


def after_import(name: str, hook: Callable[[ModuleType], None]) -> None:
    """Call `hook` with the module: now if it is imported, otherwise as soon as it has been."""
    if (module := sys.modules.get(name)) is not None:
        hook(module)
    else:
        sys.meta_path.insert(0, _Watcher(name, hook))


class _Watcher:
    """An import hook that calls back once a module has been imported."""

    def __init__(self, name: str, hook: Callable[[ModuleType], None]) -> None:
        self._name = name
        self._hook = hook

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
    """A module's loader that calls back after running it."""

    def __init__(self, loader: Any, hook: Callable[[ModuleType], None]) -> None:
        self._loader = loader
        self._hook = hook

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._hook(module)
