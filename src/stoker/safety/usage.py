"""Follows a method through the user's code, to the objects that it touches and how."""

from __future__ import annotations

import enum
import functools
import inspect
import types
from collections import deque
from dataclasses import dataclass, field
from typing import Any

from torch.utils.data import Dataset

from stoker.errors import show
from stoker.inspect import graph
from stoker.inspect.graph import is_a
from stoker.safety import bytecode

_MAX_FUNCTIONS = 60
_INSTALLED_WEIGHT = 5  # a function of an installed package counts as so many: it may lead anywhere
_MISSING = object()
_INDEXED = (list, tuple, dict, deque)
BY_KEY = ("__getitem__", "__getitems__")
STREAMING = ("__iter__", "__next__")
TRANSFORMING = ("__call__", "forward")
FOLLOWED = "<followed>"  # handed to a function whose use of it is known
_DRAWING = frozenset(
    {"random", "rand", "randn", "randint", "randrange", "choice", "choices", "integers"}
    | {"uniform", "normal", "multinomial", "urandom"}
)
# Parts of names. Such code may depend on a seed without moving a generator, or draw rarely.
_NEAR_DRAWING = (*_DRAWING, "seed", "rng", "state", "shuffle", "noise")


@dataclass(eq=False)
class AttributeUse:
    """A variable, attribute or item that the code reaches, and what it does with it."""

    label: str
    value: Any
    owner: Any  # None for a variable
    name: str
    function: Any = None  # whose variable it is
    methods_called: set[str] = field(default_factory=set)  # and the steps that bytecode.py adds
    called_with_arguments: set[str] = field(default_factory=set)
    has_known_parts: bool = False  # some are reached by name, or by a method that was followed
    has_unknown_use: bool = False

    @property
    def is_used_whole(self) -> bool:
        return self.has_unknown_use or not self.has_known_parts


class CodeUsage:
    """All that some code uses, through the calls that can be followed."""

    def __init__(self) -> None:
        self.uses: dict[tuple[int, str], AttributeUse] = {}
        self.names: set[str] = set()
        self.codes: list[types.CodeType] = []
        self.escaped: set[int] = set()
        """The ids of objects whose `self` goes to code that is not followed."""
        self.is_complete = True
        """False if it names a module that is not followed, or is too long to follow."""
        self._followed: set[tuple[int, int]] = set()
        self._weight = 0

    @classmethod
    def of_methods(cls, owner: Any, label: str, *names: str) -> CodeUsage:
        usage = cls()
        for name in names:
            for function in methods(owner, name):
                usage.follow(function, owner, label)
        return usage

    def follow_callable(self, target: Any, label: str) -> None:
        if is_a(target, functools.partial):
            self.follow_callable(target.func, label)
        elif is_a(target, types.MethodType):
            self.follow(target.__func__, target.__self__, label)
        elif is_a(target, types.FunctionType):
            self.follow(target, _MISSING, label)
        elif not is_a(target, type):
            for name in TRANSFORMING:
                for function in methods(target, name):
                    self.follow(function, target, label)

    def follow(self, function: Any, owner: Any, label: str) -> None:
        function = _undecorated(function)
        if not is_a(function, types.FunctionType) or not graph.is_users(function):
            return
        visit = id(function), id(owner)
        if visit in self._followed:
            return
        if self._weight >= _MAX_FUNCTIONS:
            self.is_complete = False
            self.escaped.add(id(owner))
            return
        self._followed.add(visit)
        self._weight += _INSTALLED_WEIGHT if graph.is_installed(function) else 1
        code = function.__code__
        bound = {code.co_varnames[0]: owner} if owner is not _MISSING and code.co_argcount else {}
        self.follow_code(code, graph.variables(function), bound, label, function)

    def follow_code(
        self,
        code: types.CodeType,
        variables: dict[str, Any],
        bound: dict[str, Any],
        label: str,
        function: types.FunctionType | None = None,
    ) -> None:
        """`bound` holds `self`, and `variables` whatever else the code names."""
        self.codes.append(code)
        reading = bytecode.read(code)
        scope = {**variables, **bound}
        chains = set(reading.chains)
        for argument, callee, place in reading.passed:
            # What a helper does to its parameter, it does to what it was given.
            if (helper := _resolve(callee, scope)) is not None:
                helper_code = helper[0].__code__
                place += helper[1]
                name = helper_code.co_varnames[place : place + 1]
                if place < helper_code.co_argcount:
                    inner = bytecode.read(helper_code).chains
                    chains |= {(*argument, *chain[1:]) for chain in inner if chain[:1] == name}
                    chains.add((*argument, FOLLOWED))
        for chain in sorted(chains):
            self.names.update(chain)
            root, *steps = chain
            if steps and f"{root}.{steps[0]}" in variables:  # in a module of the user's
                root = f"{root}.{steps[0]}"
                steps = steps[1:]
            if root in bound:
                self._descend(bound[root], None, label, steps)
            elif root == bytecode.SUPER:
                self.escaped.update(id(own) for own in bound.values() if _has_library_base(own))
            elif is_a(variables.get(root), types.ModuleType):
                self.is_complete &= graph.is_users_module(variables[root])
            elif root in variables:
                use = self._record(None, root, root, variables[root])
                use.function = use.function or function
                self._descend(use.value, use, root, steps)
        self.is_complete &= not reading.imports

    def follow_frame(self, frame: types.FrameType) -> None:
        """Code that is under way: a thread's, or a generator's."""
        module = types.SimpleNamespace(__module__=frame.f_globals.get("__name__"))
        visit = id(frame.f_code), id(frame)
        if graph.is_users(module) and visit not in self._followed:
            self._followed.add(visit)
            self.follow_code(frame.f_code, {**frame.f_globals, **frame.f_locals}, {}, "")

    def _record(self, owner: Any, name: str, label: str, value: Any) -> AttributeUse:
        key = id(value if owner is None else owner), name
        return self.uses.setdefault(key, AttributeUse(label, value, owner, name))

    def _descend(self, value: Any, use: AttributeUse | None, label: str, steps: list[str]) -> None:
        if not steps:
            if use is not None and callable(value):
                self.follow_callable(value, label)
            elif is_a(value, types.GeneratorType) and value.gi_frame is not None:
                self.follow_frame(value.gi_frame)
            return
        step = steps[0]
        rest = steps[1:]
        found = _part(value, step)
        if found is not _MISSING or (bytecode.STORE in rest and not step.startswith("[")):
            shown = f"[{step[1:-1]!r}]" if step.startswith("[") else f".{step}"
            inner = self._record(value, step, label + shown, None if found is _MISSING else found)
            self._descend(inner.value, inner, inner.label, rest)
            if use is not None:
                use.has_known_parts = True
            return
        if step.startswith("["):
            step = bytecode.ITEM
            for key, item in graph.probe(value)[:1] if is_a(value, _INDEXED) else ():
                inner = self._record(value, step, f"{label}[{show(key)}]", item)
                self._descend(item, inner, inner.label, rest)
        special = {bytecode.NEXT: "__next__", bytecode.LOOP: "__iter__"}
        followed = methods(value, special.get(step, step))
        for function in followed:
            self.follow(function, value, label)
        if step.isidentifier() and not followed:
            static = inspect.getattr_static(value, step, None)
            if is_a(static, (staticmethod, classmethod)):
                followed = [static.__func__]
                self.follow(followed[0], _MISSING, label)
        is_known = bool(followed) or step == FOLLOWED or (step == "get" and is_a(value, dict))
        if use is None:
            self.escaped.update([] if is_known else [id(value)])
            return
        use.methods_called.add(step)
        if rest == [bytecode.CALLED]:
            use.called_with_arguments.add(step)
        # FOLLOWED sorts after ARGUMENT, and so takes back what that said.
        if step == FOLLOWED and use.methods_called <= {bytecode.ARGUMENT, FOLLOWED}:
            use.has_unknown_use = False
        use.has_known_parts |= is_known
        use.has_unknown_use |= not is_known

    def methods_called_on(self, value: Any) -> set[str]:
        return {
            method for t in self.uses.values() if t.value is value for method in t.methods_called
        }

    def methods_called_on_items(self, container: Any) -> set[str]:
        """One item stands for all."""
        use = self.uses.get((id(container), bytecode.ITEM))
        return set() if use is None else use.methods_called

    @property
    def draws_at_random(self) -> bool:
        return not self.names.isdisjoint(_DRAWING)

    @property
    def may_need_a_seed(self) -> bool:
        """Much wider than `draws_at_random`, for where a false alarm costs only time."""
        return any(part in name.lower() for name in self.names for part in _NEAR_DRAWING)


def _resolve(callee: bytecode.Chain, scope: dict[str, Any]) -> tuple[Any, int] | None:
    """The user's function that a call reaches, and how many parameters precede its arguments."""
    function = _undecorated(scope.get(".".join(callee)))
    skipped = 0
    if function is None and len(callee) == 2 and callee[0] in scope:
        function = next(iter(methods(scope[callee[0]], callee[1])), None)
        skipped = 1
    is_users = is_a(function, types.FunctionType) and graph.is_users(function)
    return (function, skipped) if is_users else None


def _has_library_base(owner: Any) -> bool:
    """Whether super() may lead to loading code that is not followed."""
    bases = (kind for kind in type(owner).__mro__ if not graph.is_users(kind))
    names = (*BY_KEY, *STREAMING, *TRANSFORMING)
    return any(kind is not Dataset and not vars(kind).keys().isdisjoint(names) for kind in bases)


def current_value(use: AttributeUse) -> Any:
    """What the code would find there now. None if it is gone."""
    if use.owner is None:
        return None if use.function is None else graph.variables(use.function).get(use.name)
    found = _part(use.owner, use.name)
    return None if found is _MISSING else found


def _part(value: Any, name: str) -> Any:
    """The attribute, or the item with a literal key, that a step of a chain leads to."""
    if graph.is_atom(value) or name.startswith("<") or name == bytecode.ITEM:
        return _MISSING
    if name.startswith("["):
        return dict.get(value, name[1:-1], _MISSING) if is_a(value, dict) else _MISSING
    found = graph.attributes(value).get(name, _MISSING)
    if found is _MISSING:
        kinds = value.__mro__ if is_a(value, type) else type(value).__mro__
        for kind in filter(graph.is_users, kinds):
            if name in vars(kind) and not hasattr(type(vars(kind)[name]), "__get__"):
                return vars(kind)[name]
    return found


def methods(owner: Any, name: str) -> list[types.FunctionType]:
    """The user's definition of a method, and those above it for as long as it calls super()."""
    found = []
    for kind in type(owner).__mro__:
        if name in vars(kind):
            member = vars(kind)[name]
            if is_a(member, staticmethod):
                break
            function = _undecorated(member.fget if is_a(member, property) else member)
            if not is_a(function, types.FunctionType) or not graph.is_users(function):
                break
            found.append(function)
            if "super" not in function.__code__.co_names:
                break
    return found


def _undecorated(function: Any) -> Any:
    for _ in range(8):
        inner = graph.attributes(function).get("__wrapped__")
        if inner is None:
            break
        function = inner
    return function


class KeyUse(enum.IntEnum):
    """How much of a say a dataset's index has in the sample that it gives."""

    NONE = 0  # at most tested, logged or put in an error
    RETURNED = 1  # part of the sample, but not what finds it
    SELECTS = 2


def key_use(dataset: Any) -> KeyUse:
    found = methods(dataset, "__getitems__") or methods(dataset, "__getitem__")
    return _argument_use(found, dataset, 0, depth=5)


def _argument_use(found: list[types.FunctionType], owner: Any, place: int, depth: int) -> KeyUse:
    if not found or depth == 0 or place + 1 >= found[0].__code__.co_argcount:
        return KeyUse.SELECTS
    code = found[0].__code__
    name = code.co_varnames[place + 1]
    reading = bytecode.read(code)
    if name in reading.selecting:
        return KeyUse.SELECTS
    uses = [KeyUse.RETURNED if name in reading.returned else KeyUse.NONE]
    for variable, callee, callee_place in reading.handed_on:
        if variable == name:
            helpers = []
            if callee == (bytecode.SUPER, code.co_name):
                helpers = found[1:]
            elif len(callee) == 2 and callee[0] == code.co_varnames[0]:
                helpers = methods(owner, callee[1])
            use = _argument_use(helpers, owner, callee_place, depth - 1)
            # What a helper returns is followed no further, and may be a path or a position.
            uses.append(KeyUse.SELECTS if use and callee[0] != bytecode.SUPER else use)
    return max(uses)
