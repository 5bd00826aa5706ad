"""A bounded walk over what a dataset can reach. It runs none of the dataset's code."""

from __future__ import annotations

import functools
import itertools
import logging
import sys
import threading
import types
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from stoker.errors import show
from stoker.fetching.copies import Copies

MOST_NODES = 10_000
_SHORT = 64  # a container no longer than this is read whole
_PROBES = 16
_MOST_TYPES_SCANNED = 20_000

ATOMS = frozenset({str, bytes, int, float, bool, complex, type(None), range})
_PLAIN_DATA = ATOMS | {list, tuple, dict, set, frozenset, np.ndarray, torch.Tensor}
_SEQUENCES = (list, tuple, deque, set, frozenset)
_OPAQUE = (
    types.ModuleType,
    np.ndarray,
    np.generic,
    torch.Tensor,
    logging.Logger,
    threading.Thread,
)
_LIBRARIES = sys.stdlib_module_names | {
    *("torch", "torchvision", "torchaudio", "numpy", "pandas", "scipy", "PIL", "pyarrow", "h5py"),
    *("datasets", "transformers", "albumentations", "pydantic", "lightning", "pytorch_lightning"),
    *("requests", "urllib3", "httpx", "httpcore", "botocore", "boto3", "fsspec", "redis"),
    *("stoker", "_pytest"),
}


class Node(NamedTuple):
    value: Any
    parent: Node | None
    step: str  # ".name", "[key]", or the name of a root, a global or a closed-over variable

    @property
    def path(self) -> str:
        if self.parent is None or not self.step.startswith((".", "[")):
            return self.step
        return (self.parent.path + self.step).replace("._copies.copy", "")

    def ancestors(self) -> Iterator[Node]:
        node = self.parent
        while node is not None:
            yield node
            node = node.parent


def is_a(value: object, kinds: type | tuple[type, ...]) -> bool:
    """isinstance that does not ask a proxy for its __class__."""
    return issubclass(type(value), kinds)


def is_users(definition: Any) -> bool:
    """Whether a class or function is worth reading: not from Python or a large known library."""
    module = getattr(definition, "__module__", None)
    if not isinstance(module, str):
        return is_a(definition, types.FunctionType)
    package = module.partition(".")[0]
    return package not in _LIBRARIES or package in ("__main__", "test")


def attributes(value: object) -> dict[str, Any]:
    """Instance attributes, from __dict__ and __slots__."""
    try:
        found = object.__getattribute__(value, "__dict__")
    except AttributeError:
        found = {}
    slotted = [kind for kind in type(value).__mro__ if vars(kind).get("__slots__")]
    found = dict(found) if is_a(found, dict) else {}
    for kind in slotted:
        for name, member in vars(kind).items():
            if is_a(member, types.MemberDescriptorType):
                try:
                    found[name] = member.__get__(value)
                except AttributeError:
                    continue
    return found


def variables(function: types.FunctionType) -> dict[str, Any]:
    """The closed-over variables of a function and, for the user's, the globals that it names."""
    found = {}
    if is_users(function):
        scope = function.__globals__
        found = {name: scope[name] for name in _names(function.__code__) if name in scope}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            found[name] = cell.cell_contents
        except ValueError:
            continue
    return found


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names(constant)


def walk(roots: dict[str, Any], *, with_copies: bool = False) -> list[Node]:
    """Every object reached, nearest first, once each. Strings and numbers are left out."""
    nodes = [Node(value, None, name) for name, value in roots.items() if value is not None]
    seen = {id(node.value) for node in nodes}
    for node in nodes:  # grows as it is read
        for step, child in _children(node.value, with_copies):
            if type(child) not in ATOMS and id(child) not in seen:
                if len(nodes) == MOST_NODES:
                    return nodes
                seen.add(id(child))
                nodes.append(Node(child, node, step))
    return nodes


def _children(value: Any, with_copies: bool) -> Iterator[tuple[str, Any]]:
    if is_a(value, _OPAQUE):
        return
    if is_a(value, type):
        for kind in filter(is_users, value.__mro__):
            yield from ((f".{name}", member) for name, member in list(vars(kind).items()))
    elif is_a(value, types.FunctionType):
        yield from variables(value).items()
        yield ".__defaults__", value.__defaults__
    elif is_a(value, types.MethodType | types.BuiltinMethodType):  # type: ignore[arg-type]
        yield ".__self__", value.__self__
        yield ".__func__", getattr(value, "__func__", None)
    elif is_a(value, (staticmethod, classmethod, property)):
        yield ".__func__", value.fget if is_a(value, property) else value.__func__
    elif is_a(value, functools.partial):
        yield from ((f".{name}", getattr(value, name)) for name in ("func", "args", "keywords"))
    elif is_a(value, Copies):
        # A copy made in the training process is nothing that workers inherit.
        yield ".copy", value.existing() if with_copies else None
        yield ".arguments", value.arguments
    elif is_a(value, types.GeneratorType):
        yield from value.gi_frame.f_locals.items() if value.gi_frame else ()
    else:
        if is_a(value, (dict, *_SEQUENCES)):
            yield from ((f"[{show(key)}]", item) for key, item in _items_worth_a_look(value))
        if type(value) not in _PLAIN_DATA:
            yield from ((f".{name}", item) for name, item in attributes(value).items())
            yield ".__class__", type(value)


def probe(container: Any) -> list[tuple[Any, Any]]:
    """The keys and items of a short container, or some from all over a long one."""
    base: Any = next(kind for kind in (dict, *_SEQUENCES) if is_a(container, kind))
    size = base.__len__(container)
    if size > _SHORT and base in (list, tuple):
        places = [place * (size - 1) // (_PROBES - 1) for place in range(_PROBES)]
        return [(place, base.__getitem__(container, place)) for place in places]
    found = list(itertools.islice(_items(container), _SHORT if size <= _SHORT else _PROBES))
    if size > _SHORT and base is dict:
        found.append(next(reversed(dict.items(container))))
    return found


def _items(container: Any) -> Iterable[tuple[Any, Any]]:
    if is_a(container, dict):
        return dict.items(container)
    base: Any = next(kind for kind in _SEQUENCES if is_a(container, kind))
    return enumerate(base.__iter__(container))


def _items_worth_a_look(container: Any) -> list[tuple[Any, Any]]:
    """Long containers are mostly records. They are read whole only if they hold something live."""
    try:
        items = probe(container)
        if len(items) < _SHORT < len(container):
            if any(_holds_something_live(item, 3) for _, item in items):
                items = list(itertools.islice(_items(container), MOST_NODES))
            elif len(container) <= _MOST_TYPES_SCANNED:
                usual = {type(item) for _, item in items}
                items += [pair for pair in _items(container) if type(pair[1]) not in usual][:_SHORT]
    except RuntimeError:  # another thread resized it
        return []
    return [(key, item) for key, item in items if type(item) not in ATOMS]


def _holds_something_live(value: Any, depth: int) -> bool:
    """Whether a value is, or soon leads to, a handle, a dataset or a generator."""
    kind = type(value)
    if kind in ATOMS or is_a(value, _OPAQUE):
        return False
    if is_a(value, (dict, *_SEQUENCES)):
        inner = [item for _, item in probe(value)[:_PROBES]]
    elif any(hasattr(kind, name) for name in ("close", "release", "random", "__next__")):
        return True
    else:
        inner = list(attributes(value).values())
    return depth > 0 and any(_holds_something_live(item, depth - 1) for item in inner)
