"""Subclasses that override how a loader is iterated: whether their batches come from stoker."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable, Generator, Iterator
from typing import Any

from stoker import serving
from stoker.compat import torch_iterator
from stoker.serving import TORCH_LOADER

IterHook = Callable[[Callable[[], Any], Any], Any]
"""Called in place of a loader's __iter__, with a function that runs that, and the loader."""


def prepare(subclass: Any, base: Any) -> None:
    """When a class comes to have `base`, stoker's, among its ancestors."""
    own = [kind for kind in subclass.__mro__ if kind not in base.__mro__]
    members = (member for kind in own for member in vars(kind).values())
    codes = [member.__code__ for member in members if type(member) is types.FunctionType]
    # A name that the class defines for itself is not the iterator's.
    named = {name for code in codes for name in code.co_names if not hasattr(subclass, name)}
    subclass._stoker_reads = ", ".join(sorted(named & torch_iterator.QUEUE_NAMES))
    subclass._stoker_overrides = (
        subclass.__iter__ is not base.__iter__ or subclass._get_iterator is not base._get_iterator
    )
    if subclass._stoker_overrides:
        if _definer(subclass) is TORCH_LOADER:
            _define_iter(subclass)
        around_iter(subclass, _observe)


def around_iter(kind: type, hook: IterHook) -> None:
    """Have `hook` called for iter() of such a loader, though not for a super().__iter__()."""
    if not issubclass(_definer(kind), TORCH_LOADER):  # a mixin, which others may use too
        _define_iter(kind)
    owner: Any = _definer(kind)
    original = vars(owner)["__iter__"]
    hooks = getattr(original, "_stoker_hooks", ())
    if hook in hooks or original is None:
        return

    @functools.wraps(original)
    def hooked(loader: Any, *args: Any, **kwargs: Any) -> Any:
        start = functools.partial(original.__get__(loader, type(loader)), *args, **kwargs)
        return hook(start, loader) if _definer(type(loader)) is owner else start()

    vars(hooked)["_stoker_hooks"] = (*hooks, hook)
    owner.__iter__ = hooked


def _definer(kind: type) -> type:
    return next(ancestor for ancestor in kind.__mro__ if "__iter__" in vars(ancestor))


def _define_iter(kind: Any) -> None:
    def __iter__(loader: Any) -> Any:
        return super(kind, loader).__iter__()

    kind.__iter__ = __iter__


def _observe(start: Callable[[], Any], loader: Any) -> Any:
    state = getattr(loader, "_stoker_state", None)  # which a class that skips __init__ may lack
    if state is None or state.epochs:
        return start()
    judge = functools.partial(_judge, loader, type(state.checkpointer).epochs_begun)
    batches = start()
    if type(batches) is types.GeneratorType:
        return _judged_at_first(batches, judge)
    judge()
    return batches


def _judged_at_first(
    batches: Generator[Any, None, None], judge: Callable[[], None]
) -> Iterator[Any]:
    """A generator has done nothing until it is asked for a batch."""
    try:
        first = [next(batches)]
    except StopIteration:
        return
    try:
        judge()
        yield first.pop()
        yield from batches
    finally:
        batches.close()


def _judge(loader: Any, epochs_before: int) -> None:
    state = loader._stoker_state
    if state.epochs:
        return
    reason = serving.why_not_served(loader)
    if reason is None:
        wraps = type(state.checkpointer).epochs_begun > epochs_before
        reason = serving.ONLY_WRAPS if wraps else serving.OWN_ITERATOR
        vars(loader)["_stoker_iterator_reason"] = reason
    serving.report(loader, reason)
    if state.checkpointer.plan is not None and state.checkpointer.plan.checkpoint.batches:
        serving.warn_of_no_position(loader, reason, is_loading=True, has_one=True)
