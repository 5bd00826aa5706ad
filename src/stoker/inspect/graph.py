"""A bounded walk over what a dataset can reach. It runs none of the dataset's code."""

from __future__ import annotations

import contextlib
import functools
import gc
import glob
import itertools
import logging
import os
import sys
import threading
import types
import weakref
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np
import torch

from stoker.errors import log, show
from stoker.fetch.copies import PerThreadCopies

# Bounds the work, at some 2 us a step. A count and not a time, so that every walk finds the same.
_MAX_STEPS = 12_000
# A walk of more steps than the first is worth shortening, by skipping parts as large as the others.
_MIN_STEPS_TO_SHORTEN = 300
_MIN_STEPS_TO_SKIP = 150
_MIN_STEPS_TO_SKIP_IN_CODE = 20
MAX_OF_A_CLASS = 4  # the parts of a ConcatDataset mostly behave alike
_STANDARD_LIBRARY = os.path.dirname(os.__file__)
_FEW = 8  # a container no longer than this is always read whole
_SHORT = 64
_PROBES = 16
_MAX_TYPES_SCANNED = 2000  # in a worker, each item looked at is a page copied

ATOMS = (str, bytes, int, float, bool, complex, type(None), range)
_ATOM_IDS = frozenset(map(id, ATOMS))  # a metaclass can make its classes unhashable
CONTAINERS = (dict, list, tuple, deque, set, frozenset)
_DATA = (types.ModuleType, np.ndarray, np.generic, torch.Tensor, PurePath, logging.Logger)
_MEMOISED = type(functools.cache(id))
# Methods that tell a handle, an iterator or a random generator from data.
_STATEFUL_METHODS = ("close", "release", "shutdown", "random", "manual_seed", "__next__")
_STATEFUL_TYPES = (PerThreadCopies, threading.Thread, np.random.BitGenerator)
_LIBRARIES = sys.stdlib_module_names | {
    *("torch", "torchvision", "torchaudio", "numpy", "pandas", "scipy", "PIL", "pyarrow", "h5py"),
    *("datasets", "transformers", "albumentations", "pydantic", "lightning", "pytorch_lightning"),
    *("requests", "urllib3", "httpx", "httpcore", "botocore", "boto3", "fsspec", "redis"),
    *("stoker", "_pytest"),
}
_installed: dict[str, tuple[object, bool]] = {}  # by package: its module, and whether installed


class Node(NamedTuple):
    """An object that the walk has reached, and the way to it."""

    value: Any
    parent: Node | None
    step: str | tuple[Any]  # ".attribute", (key,), or the name of a root or a variable
    held: bool  # by the dataset, through attributes and items only

    @property
    def path(self) -> str:
        steps = []
        for node in (self, *self.ancestors()):
            steps.append(
                f"[{_show_key(node.step[0])}]" if isinstance(node.step, tuple) else node.step
            )
            if not steps[-1].startswith((".", "[")):
                break
        return "".join(reversed(steps)).replace("._copies.copy", "")

    def ancestors(self) -> Iterator[Node]:
        node = self.parent
        while node is not None:
            yield node
            node = node.parent


def _show_key(key: Any) -> str:
    return str(key) if type(key) is int and abs(key) < 1 << 64 else show(key)


@contextlib.contextmanager
def best_effort() -> Iterator[None]:
    """Objects are endlessly odd, and a look at one must never be what stops a loader."""
    try:
        yield
    except Exception:
        log.debug("An object could not be inspected.", exc_info=True)


def is_atom(value: object) -> bool:
    return id(type(value)) in _ATOM_IDS


def is_a(value: object, kinds: type | tuple[type, ...]) -> bool:
    """isinstance that does not ask a proxy for its __class__."""
    try:
        return issubclass(type(value), kinds)
    except TypeError:  # an abstract class hashes the other, which its metaclass may refuse
        return False


def package_of(definition: Any) -> str:
    return str(getattr(definition, "__module__", None)).partition(".")[0]


def is_users(definition: Any) -> bool:
    """Whether a class or function is worth reading: not from Python or a large known library."""
    package = package_of(definition)
    if package not in _LIBRARIES or package == "__main__":
        return True
    if package not in sys.modules:  # some of Python's C types name a module that is not imported
        return package not in sys.stdlib_module_names
    # The name is not enough: many projects have a `datasets` of their own.
    return package != "stoker" and not is_installed(definition)


def is_users_module(value: Any) -> bool:
    """Of modules, only those that are not installed: any other may be of any size."""
    return is_a(value, types.ModuleType) and not _is_installed(value)


def is_installed(definition: Any) -> bool:
    """Whether a class or function comes from Python or from any installed package."""
    package = package_of(definition)
    module = sys.modules.get(package)
    if module is None or package == "__main__":
        return False
    known = _installed.get(package)
    if known is None or known[0] is not module:  # another module can take over a name
        known = _installed[package] = (module, _is_installed(module))
    return known[1]


def _is_installed(module: Any) -> bool:
    found = attributes(module)
    places = [found["__file__"]] if found.get("__file__") else found.get("__path__", ())
    place = next(iter(places), None)
    if place is None:  # built in, unless it was made at run time
        return found.get("__spec__") is not None
    if place.startswith(_STANDARD_LIBRARY) or "site-packages" in place or "dist-packages" in place:
        return True
    package = str(found.get("__name__")).partition(".")[0]
    folder, separator, _ = place.partition(os.sep + package + os.sep)
    return bool(separator) and package.lower() in _distributions_in(folder)


@functools.lru_cache(maxsize=256)
def _distributions_in(folder: str) -> frozenset[str]:
    """Those that `pip install --target` has put there."""
    found = glob.glob(os.path.join(glob.escape(folder), "*.dist-info"))
    return frozenset(os.path.basename(path).partition("-")[0].lower() for path in found)


def attributes(value: object) -> dict[str, Any]:
    """Instance attributes, from __dict__ and __slots__."""
    try:
        base = threading.local if is_a(value, threading.local) else object
        found = base.__getattribute__(value, "__dict__")
    except AttributeError:
        found = {}
    slotted = [kind for kind in type(value).__mro__ if "__slots__" in vars(kind)]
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
    for alias, module in list(found.items()):
        if is_users_module(module):
            named = {*_names(function.__code__)} & vars(module).keys()
            found.update({f"{alias}.{name}": vars(module)[name] for name in sorted(named)})
    return found


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names(constant)


def walk(roots: dict[str, Any], *, with_copies: bool = False, whole: bool = False) -> list[Node]:
    """The objects reached, nearest first, once each. Plain data is left out.

    A large part that had nothing stateful in it, such as a model, is not entered again by later
    walks of the same dataset, unless they are `whole`.
    """
    nodes = [Node(v, None, name, name == "dataset") for name, v in roots.items() if v is not None]
    seen = {id(node.value) for node in nodes}
    explorer = _Explorer(with_copies)
    known = _NOTHING_KNOWN if whole else _shortcuts.get(id(roots["dataset"]), _NOTHING_KNOWN)
    costs: list[int] = []  # the steps that each node took, for as far as the budget went
    skipped_steps = 0
    for node in nodes:  # grows as it is read
        before = explorer.steps
        part = known.parts.get(id(node.value))
        if part is not None and part.signature == _signature(node.value):
            explorer.steps += part.steps  # so that every walk stops at the same place
            skipped_steps += part.steps
        else:
            try:
                _expand(node, explorer, nodes, seen)
            except Exception:
                log.debug("An object could not be inspected.", exc_info=True)
        if explorer.steps > _MAX_STEPS:
            break
        costs.append(explorer.steps - before)
    if explorer.steps - skipped_steps > _MIN_STEPS_TO_SHORTEN + known.other_steps and not whole:
        with best_effort():
            _remember_shortcuts(roots["dataset"], nodes, costs, explorer.steps)
    return nodes


def _expand(node: Node, explorer: _Explorer, nodes: list[Node], seen: set[int]) -> None:
    for step, child in explorer.children(node.value):
        explorer.steps += 1
        if explorer.steps > _MAX_STEPS:
            return
        if id(child) not in seen and not _is_inert(child):
            seen.add(id(child))
            named = isinstance(step, str) and (step[0] != "." or step == ".__class__")
            nodes.append(Node(child, node, step, node.held and not named))


class _Part(NamedTuple):
    """An object with nothing stateful in it."""

    signature: tuple[int, int]
    steps: int


class _Shortcuts(NamedTuple):
    """The parts of one dataset that a walk may skip. It keeps no object alive."""

    parts: dict[int, _Part]  # by id
    other_steps: int
    dataset: object = None  # a weak reference, whose callback forgets all this


_NOTHING_KNOWN = _Shortcuts({}, 0)
_shortcuts: dict[int, _Shortcuts] = {}  # by the dataset's id


def _signature(value: Any) -> tuple[int, int]:
    return id(type(value)), size(value) if is_a(value, CONTAINERS) else len(attributes(value))


def _remember_shortcuts(dataset: Any, nodes: list[Node], costs: list[int], total: int) -> None:
    if not type(dataset).__weakrefoffset__:
        return
    steps = Counter({id(node): cost for node, cost in zip(nodes, costs, strict=False)})
    unfinished = set(map(id, nodes[len(costs) :]))
    wanted = set(map(id, filter(_stateful_filter(), nodes)))
    children = Counter(id(node.parent) for node in nodes)
    for node in reversed(nodes):
        steps[id(node.parent)] += steps[id(node)]
        for found in (wanted, unfinished):
            if id(node) in found:
                found.add(id(node.parent))
    parts = {}
    for node in nodes:
        if node.parent is not None and id(node) not in wanted and id(node.parent) in wanted:
            is_large = steps[id(node)] > (
                _MIN_STEPS_TO_SKIP if node.held else _MIN_STEPS_TO_SKIP_IN_CODE
            )
            if is_large or id(node) in unfinished or children[id(node.parent)] > _SHORT:
                parts[id(node.value)] = _Part(_signature(node.value), steps[id(node)])
    key = id(dataset)
    reference = weakref.ref(dataset, functools.partial(_shortcuts.pop, key))
    _shortcuts[key] = _Shortcuts(parts, total - sum(p.steps for p in parts.values()), reference)


def _stateful_filter() -> Callable[[Node], bool]:
    """A test for the nodes that every walk must find again."""
    by_type: dict[int, bool] = {}
    datasets = Counter[int]()

    def is_stateful(node: Node) -> bool:
        kind = type(node.value)
        if id(kind) not in by_type:
            names = (*_STATEFUL_METHODS, "set_random_seed")
            has_method = any(callable(vars(b).get(name)) for b in kind.__mro__ for name in names)
            is_lock = _has_any(kind, ("acquire",))
            by_type[id(kind)] = issubclass(kind, _STATEFUL_TYPES) or (has_method and not is_lock)
        if issubclass(kind, torch.utils.data.Dataset):
            datasets[id(kind)] += 1
        return node.parent is None or by_type[id(kind)] or 0 < datasets[id(kind)] <= MAX_OF_A_CLASS

    return is_stateful


def _has_any(kind: type, names: tuple[str, ...]) -> bool:
    return any(name in vars(base) for base in kind.__mro__ for name in names)


def _is_inert(value: Any) -> bool:
    kind = type(value)
    if kind is OrderedDict or kind is dict or kind is list or kind is set:
        return not value
    if is_atom(value) or issubclass(kind, _DATA):
        return True
    # A Pillow image holds a file only until it is loaded.
    return package_of(kind) == "PIL" and attributes(value).get("fp") is None


class _Explorer:
    """The finder of an object's children, which counts the steps of one walk."""

    def __init__(self, with_copies: bool) -> None:
        self._with_copies = with_copies
        self.steps = 0

    def children(self, value: Any) -> Iterator[tuple[str | tuple[Any], Any]]:
        if is_a(value, type):
            for kind in filter(is_users, value.__mro__):
                yield from ((f".{name}", member) for name, member in list(vars(kind).items()))
        elif is_a(value, types.FunctionType):
            yield from variables(value).items()
            yield ".__defaults__", value.__defaults__
        elif is_a(value, (types.MethodType, types.BuiltinMethodType)):
            yield ".__self__", value.__self__
            yield ".__func__", getattr(value, "__func__", None)
        elif is_a(value, (staticmethod, classmethod, property)):
            yield ".__func__", value.fget if is_a(value, property) else value.__func__
        elif is_a(value, functools.partial):
            yield from ((f".{name}", getattr(value, name)) for name in ("func", "args", "keywords"))
        elif is_a(value, _MEMOISED):
            yield from ((".cache", held) for held in gc.get_referents(value))
        elif is_a(value, PerThreadCopies):
            # A copy made in the training process is nothing that workers inherit.
            yield ".copy", value.existing() if self._with_copies else None
            yield ".arguments", value.arguments
        elif is_a(value, types.GeneratorType):
            yield from value.gi_frame.f_locals.items() if value.gi_frame else ()
        elif not is_a(value, threading.Thread):
            if is_a(value, CONTAINERS):
                yield from (((key,), item) for key, item in self._items_worth_a_look(value))
            for name, item in attributes(value).items():
                if not _is_inert(item):
                    yield f".{name}", item
            if is_users(type(value)):
                yield ".__class__", type(value)

    def _items_worth_a_look(self, container: Any) -> Iterable[tuple[Any, Any]]:
        """Most containers hold records. One is read whole only if it holds something live."""
        length = size(container)
        if length <= _FEW:
            return list(_items(container))
        examples: list[Any] = []
        if length <= _MAX_TYPES_SCANNED:  # one of each type
            self.steps += length // 64
            values = list(dict.values(container) if is_a(container, dict) else _values(container))
            examples += dict(zip(map(id, map(type, values)), values, strict=True)).values()
        probes = [item for _, item in probe(container)]
        examples += probes if length > _SHORT or is_a(container, dict) else probes[-2:]
        if not any(self._holds_something_live(item, 3) for item in examples):
            return ()
        live = (pair for pair in _items(container) if not is_atom(pair[1]))
        return list(itertools.islice(live, _MAX_STEPS))

    def _holds_something_live(self, value: Any, depth: int) -> bool:
        """Whether a value is, or soon leads to, a handle, a dataset, a transform or a generator."""
        if _is_inert(value):
            return False
        self.steps += 1
        if is_a(value, CONTAINERS):
            inner = [item for _, item in itertools.islice(_items(value), _FEW)]
            inner = inner if is_a(value, (dict, tuple)) else inner[:2]
        elif is_a(value, torch.utils.data.Dataset) or _has_any(
            type(value), (*_STATEFUL_METHODS, "__call__")
        ):
            return True
        else:
            inner = list(attributes(value).values())
        return depth > 0 and any(self._holds_something_live(item, depth - 1) for item in inner)


def _base(container: Any) -> Any:
    """Its methods are used, since a subclass's may do anything."""
    return next(kind for kind in CONTAINERS if is_a(container, kind))


def size(container: Any) -> int:
    return int(_base(container).__len__(container))


def _values(container: Any) -> Iterable[Any]:
    values: Iterable[Any] = _base(container).__iter__(container)
    return values


def _items(container: Any) -> Iterable[tuple[Any, Any]]:
    return dict.items(container) if is_a(container, dict) else enumerate(_values(container))


def probe(container: Any) -> list[tuple[Any, Any]]:
    """The keys and items of a short container, or some from all over a long one."""
    base = _base(container)
    length = size(container)
    if length > _SHORT and base in (list, tuple):
        places = [place * (length - 1) // (_PROBES - 1) for place in range(_PROBES)]
        return [(place, base.__getitem__(container, place)) for place in places]
    found = list(itertools.islice(_items(container), _SHORT if length <= _SHORT else _PROBES))
    if length > _SHORT and base is dict:
        found.append(next(reversed(dict.items(container))))
    return found
