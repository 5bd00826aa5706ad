"""Puts stoker's functions in front of a library's, and takes them away again."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from torch.compiler import is_compiling

from stoker.images import checks
from stoker.images.counts import thread
from stoker.images.payoff import CALL_COST


class Declined(NamedTuple):
    """What a fast function returns to leave the call to the library."""

    cause: str = ""
    pixels: int = 0


# For a call that costs little, or whose work is counted elsewhere.
UNCOUNTED = Declined()


class Patch:
    """One function of a class or module. With no `fast`, it is only required to be unchanged."""

    def __init__(
        self,
        owner: Any,
        name: str,
        fast: Callable[..., Any] | None,
        *,
        checked: bool = False,
        unless: Callable[[Any], bool] | None = None,
    ) -> None:
        """`checked`: it gets spot checks, `unless` that is true of the result."""
        self._owner = owner
        self._name = name
        self._original = vars(owner)[name]
        self._hook = self._original
        is_static = isinstance(self._original, staticmethod)
        function = self._original.__func__ if is_static else self._original
        if fast is not None:
            hook = _make_hook(function, fast, name if checked else None, unless)
            self._hook = staticmethod(hook) if is_static else hook
        package = getattr(owner, "__module__", owner.__name__).partition(".")[0]
        # functools.wraps copies a function's __module__, but not its globals.
        home = getattr(function, "__globals__", {}).get("__name__", "")
        self._is_genuine = home.partition(".")[0] == package

    def obstacle(self) -> str | None:
        if self._is_genuine and vars(self._owner).get(self._name) in (self._original, self._hook):
            return None
        return f"{self._owner.__name__}.{self._name} has been replaced by other code"

    def apply(self) -> None:
        if self._hook is not self._original:
            setattr(self._owner, self._name, self._hook)

    def revert(self) -> None:
        if vars(self._owner).get(self._name) is self._hook is not self._original:
            setattr(self._owner, self._name, self._original)


def _make_hook(original: Any, fast: Callable[..., Any], checked_as: str | None, unless: Any) -> Any:
    @functools.wraps(original)
    def hook(*args: Any, **kwargs: Any) -> Any:
        counts = thread.counts
        if counts is None or is_compiling() or checks.failure is not None:
            return original(*args, **kwargs)
        counts.saved -= CALL_COST
        try:
            result = fast(*args, **kwargs)
        except TypeError as error:
            if error.__traceback__ is None or error.__traceback__.tb_next is not None:
                raise
            result = UNCOUNTED  # arguments that only the library knows, or refuses in its own words
        if type(result) is Declined:
            if result.pixels:
                counts.add_slow(*result)
            return original(*args, **kwargs)
        if checked_as is not None and checks.is_due(checked_as) and not (unless and unless(result)):
            return checks.compare(checked_as, result, lambda: original(*args, **kwargs))
        return result

    # TorchScript compiles the library's source, even while the hook is in place.
    hook.__prepare_scriptable__ = lambda: original  # type: ignore[attr-defined]
    return hook


def count_fast(pixels: int, saved: float) -> None:
    """`saved`: about how many microseconds sooner than the library the operation is done."""
    if (counts := thread.counts) is not None:
        counts.fast += pixels
        counts.saved += saved
