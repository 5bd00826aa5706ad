"""`stoker.cached`."""

from __future__ import annotations

import contextlib
import functools
import inspect
import random
import types
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast, overload

import numpy as np
import torch

from stoker import sample_rng
from stoker.cache import session, values
from stoker.cache.hashing import Unhashable
from stoker.cache.keys import Keys
from stoker.cache.session import CacheSession
from stoker.errors import show

_Function = TypeVar("_Function", bound=Callable[..., Any])

MAX_FUNCTIONS = 256  # whose keys a fetcher remembers
# Under threads, so many calls of a function in which a generator moved are made twice.
MIN_REPEATED_CALLS = 16
REPEAT_EVERY = 64
MAX_UNSTORED_CALLS = 8  # in a row, each of which changed an input

_GLOBAL_GENERATORS = random, np.random, torch.default_generator


@overload
def cached(function: _Function, /, *, key: Callable[..., Any] | None = None) -> _Function: ...
@overload
def cached(*, key: Callable[..., Any] | None = None) -> Callable[[_Function], _Function]: ...
def cached(function: Any = None, /, *, key: Callable[..., Any] | None = None) -> Any:
    """Declare a function or a method pure, so that a loader with `cache=` keeps its results.

    Anywhere else it is just called. The key covers its code, its arguments, and the values of the
    variables that it reads. `self` counts by its class and by the attributes that the method uses.

    Args:
        key: Takes the function's arguments, and returns what identifies the result. That stands in
            for the arguments, `self` and the variables. The code still counts.
    """
    if key is not None and not callable(key):
        raise TypeError(
            "key must be a function that takes the same arguments, such as "
            f"key=lambda self, index: self.paths[index], but got key={show(key)}"
        )
    if function is None:
        return functools.partial(cached, key=key)
    if isinstance(function, staticmethod | classmethod):
        return type(function)(cached(function.__func__, key=key))
    if not callable(function) or isinstance(function, type):
        raise TypeError(
            f"stoker.cached takes a function or a method, but got {show(function)}. To give a key, "
            "write @stoker.cached(key=...)."
        )
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise TypeError(f"stoker.cached cannot keep what {show(function)} yields. Return a list.")
    return _wrap(function, key)


def _wrap(target: Any, key: Callable[..., Any] | None) -> Any:
    """The wrappers name only functions of this module, since cloudpickle may copy them."""
    function = target
    if type(target) is not types.FunctionType:  # such as a partial or a bound method

        def function(*args: Any, **kwargs: Any) -> Any:
            return target(*args, **kwargs)

        function.__qualname__ = getattr(target, "__qualname__", type(target).__name__)
    takes_self = next(iter(inspect.signature(function).parameters), None) == "self"

    def call(*args: Any, **kwargs: Any) -> Any:
        attempt = _begin(function, takes_self, key, args, kwargs)
        if attempt is None:
            return function(*args, **kwargs)
        if not attempt.find():
            with attempt.watching():
                attempt.result = function(*args, **kwargs)
            if attempt.needs_repeat():
                attempt.compare(function(*args, **kwargs))
            attempt.store()
        return attempt.result

    async def call_async(*args: Any, **kwargs: Any) -> Any:
        attempt = _begin(function, takes_self, key, args, kwargs)
        if attempt is None:
            return await function(*args, **kwargs)
        if not attempt.find():
            with attempt.watching():
                attempt.result = await function(*args, **kwargs)
            if attempt.needs_repeat():
                attempt.compare(await function(*args, **kwargs))
            attempt.store()
        return attempt.result

    wrapper = functools.wraps(function)(call_async if inspect.iscoroutinefunction(target) else call)
    vars(wrapper)["_stoker_cached"] = function
    return wrapper


class _FunctionState:
    """What a fetcher knows of one function in this epoch."""

    def __init__(self, cache: CacheSession, function: Any, keys: Keys) -> None:
        self.keys = keys
        self.name = function.__qualname__
        self.is_off = keys.is_marked("random")
        self.has_drawn = False
        self.doubtful_calls = 0
        self.unstored_calls = 0
        self._cache = cache
        if self.is_off:
            self.warn_of_draws()

    def warn(self, reason: str, remedy: str) -> None:
        self._cache.warn(self.name, f"{self.name} is not cached, as {reason}. {remedy}")

    def warn_of_draws(self) -> None:
        self.has_drawn = True
        self.warn(
            "it draws random numbers, which a cache would freeze",
            "Move the random part out of it, and keep @stoker.cached on the rest.",
        )


def _begin(
    function: Any, takes_self: bool, key: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> _Attempt | None:
    """None: just call the function."""
    cache = session.current.get()
    if cache is None or cache.store is None:
        return None
    owner = type(args[0]) if takes_self and args else None
    states: dict[Any, _FunctionState] = cache.memo.setdefault(_FunctionState, {})
    try:
        if (state := states.get((function, owner, key))) is None:
            if len(states) >= MAX_FUNCTIONS:
                states.clear()
            state = _FunctionState(cache, function, Keys(cache, function, owner, key))
            states[function, owner, key] = state
        return None if state.is_off else _Attempt(cache, state, args, kwargs)
    except Unhashable as error:
        name = function.__qualname__
        remedy = (
            "Say what identifies a result, as in @stoker.cached(key=lambda self, i: self.paths[i])."
        )
        cache.warn(name, f"{name} is not cached, as {error}. {remedy}")
        return None


class _Attempt:
    """One call of a cached function."""

    result: Any

    def __init__(
        self, cache: CacheSession, state: _FunctionState, args: Any, kwargs: dict[str, Any]
    ) -> None:
        self._cache = cache
        self._state = state
        self._call = state.keys.begin(args, kwargs)
        self._key = state.keys.key(self._call)
        self._drew = False
        self._may_have_drawn = False

    def find(self) -> bool:
        cache = self._cache
        entry = None if self._call.stamps is None else cache.find(self._key)
        if entry is not None and cache.store is not None:
            try:
                self.result = values.decode(cache.store, entry)
            except Exception as error:
                self._state.is_off = True
                reason = f"its result cannot be unpickled ({error!r})"
                self._state.warn(reason, "Return arrays, tensors or plain data.")
                entry = None
        cache.count(hit=entry is not None)
        return entry is not None

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Notes whether the code inside draws from a generator."""
        fingerprint = self._cache.fingerprint
        generators = [*_GLOBAL_GENERATORS, *self._state.keys.generators(self._call)]
        before = list(map(fingerprint, generators))
        provide = sample_rng.source.get()

        def provide_and_note() -> np.random.Generator:
            self._drew = True
            return cast(Callable[[], np.random.Generator], provide)()

        with contextlib.ExitStack() as stack:
            if provide is not None:
                stack.callback(sample_rng.source.reset, sample_rng.source.set(provide_and_note))
            if not self._state.has_drawn:
                stack.enter_context(session.keeping_only_the_result())
            yield
        if list(map(fingerprint, generators)) != before:
            self._may_have_drawn = self._cache.has_threads
            self._drew |= not self._cache.has_threads

    def needs_repeat(self) -> bool:
        """Another thread may have made the draws. Then a second call gives the same result."""
        if self._drew or not self._may_have_drawn:
            return False
        count = self._state.doubtful_calls = self._state.doubtful_calls + 1
        return count <= MIN_REPEATED_CALLS or count % REPEAT_EVERY == 0

    def compare(self, second: Any) -> None:
        first = self._encode(self.result)
        other = self._encode(second)
        if first is not None and first != other:
            # Results that were equal by chance are in the store, and must not be used.
            self._drew = self._state.is_off = True
            self._state.keys.mark("random")

    def store(self) -> None:
        state = self._state
        if self._drew:
            return state.warn_of_draws()
        if changed := state.keys.changed_by(self._call):
            state.unstored_calls += 1
            if state.unstored_calls == MAX_UNSTORED_CALLS:
                remedy = (
                    "If its result does not depend on that, say what it does depend on with key=."
                )
                state.warn(f"{changed[0]} changes in each call", remedy)
            return
        state.unstored_calls = 0
        if self._call.stamps is not None and (parts := self._encode(self.result)) is not None:
            self._cache.offer(state.keys.key(self._call), parts)

    def _encode(self, result: Any) -> list[Any] | None:
        try:
            return values.encode(result)
        except Exception as error:
            reason = f"its result cannot be pickled ({error})"
            self._state.warn(reason, "Return arrays, tensors or plain data.")
            return None
