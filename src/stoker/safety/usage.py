"""Follows a method through the user's code, to the objects that it touches and how."""

from __future__ import annotations

import functools
import inspect
import types
from collections import deque
from dataclasses import dataclass, field
from typing import Any

from stoker.errors import show
from stoker.inspect import graph
from stoker.inspect.graph import is_a
from stoker.safety import bytecode

_MAX_FUNCTIONS = 60
_MISSING = object()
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
    """A variable or attribute that the code reaches."""

    label: str
    value: Any
    owner: Any  # None for a variable
    methods_called: set[str] = field(
        default_factory=set
    )  # methods called on it, and bytecode's marks
    asked: set[str] = field(default_factory=set)  # those of the methods that are given arguments


class CodeUsage:
    def __init__(self) -> None:
        self.uses: dict[tuple[int, str], AttributeUse] = {}
        self.names: set[str] = set()
        self.codes: list[types.CodeType] = []
        self._followed: set[tuple[int, int]] = set()

    @classmethod
    def of_methods(cls, owner: Any, label: str, *names: str) -> CodeUsage:
        trace = cls()
        for name in names:
            for function in methods(owner, name):
                trace.follow(function, owner, label)
        return trace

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
        if visit in self._followed or len(self._followed) >= _MAX_FUNCTIONS:
            return
        self._followed.add(visit)
        code = function.__code__
        bound = {code.co_varnames[0]: owner} if owner is not _MISSING and code.co_argcount else {}
        self.follow_code(code, graph.variables(function), bound, label)

    def follow_code(
        self, code: types.CodeType, variables: dict[str, Any], bound: dict[str, Any], label: str
    ) -> None:
        """`bound` holds `self`, and `variables` whatever else the code names."""
        self.codes.append(code)
        reading, scope = bytecode.read(code), {**variables, **bound}
        chains = set(reading.chains)
        for argument, callee, place in reading.passed:
            # What a helper does to its parameter, it does to what it was given.
            if (helper := _resolve(callee, scope)) is not None:
                function, bound_parameters = helper
                place += bound_parameters
                name = function.__code__.co_varnames[place : place + 1]
                if place < function.__code__.co_argcount:
                    inner = bytecode.read(function.__code__).chains
                    chains |= {(*argument, *chain[1:]) for chain in inner if chain[:1] == name}
                    chains.add((*argument, FOLLOWED))
        for chain in sorted(chains):
            self.names.update(chain)
            root, *steps = chain
            if steps and f"{root}.{steps[0]}" in variables:  # in a module of the user's
                root, steps = f"{root}.{steps[0]}", steps[1:]
            if root in bound:
                self._descend(bound[root], None, label, steps)
            elif root in variables and not is_a(variables[root], types.ModuleType):
                use = self._touch(None, root, root, variables[root])
                self._descend(use.value, use, root, steps)

    def follow_frame(self, frame: types.FrameType) -> None:
        """Code that is under way: a thread's, or a generator's."""
        module = types.SimpleNamespace(__module__=frame.f_globals.get("__name__"))
        visit = id(frame.f_code), id(frame)
        if graph.is_users(module) and visit not in self._followed:
            self._followed.add(visit)
            self.follow_code(frame.f_code, {**frame.f_globals, **frame.f_locals}, {}, "")

    def _touch(self, owner: Any, name: str, label: str, value: Any) -> AttributeUse:
        key = id(value if owner is None else owner), name
        return self.uses.setdefault(key, AttributeUse(label, value, owner))

    def _descend(self, value: Any, use: AttributeUse | None, label: str, steps: list[str]) -> None:
        if not steps:
            if use is not None and callable(value):
                self.follow_callable(value, label)
            elif is_a(value, types.GeneratorType) and value.gi_frame is not None:
                self.follow_frame(value.gi_frame)
            return
        step, rest = steps[0], steps[1:]
        if step == bytecode.ITEM and is_a(value, (list, tuple, dict, deque)):
            for key, item in graph.probe(value)[:1]:
                inner = self._touch(value, step, f"{label}[{show(key)}]", item)
                self._descend(item, inner, inner.label, rest)
        elif (found := _attribute(value, step)) is not _MISSING or bytecode.STORE in rest:
            found = None if found is _MISSING else found
            inner = self._touch(value, step, f"{label}.{step}", found)
            self._descend(found, inner, inner.label, rest)
            return
        if use is not None:
            use.methods_called.add(step)
            if rest == [bytecode.ASKED]:
                use.asked.add(step)
        special = {bytecode.NEXT: "__next__", bytecode.LOOP: "__iter__"}
        for function in methods(value, special.get(step, step)):
            self.follow(function, value, label)
        if is_a(static := inspect.getattr_static(value, step, None), (staticmethod, classmethod)):
            self.follow(static.__func__, _MISSING, label)

    def methods_called_on(self, value: Any) -> set[str]:
        return {verb for t in self.uses.values() if t.value is value for verb in t.methods_called}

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
    function, skipped = _undecorated(scope.get(".".join(callee))), 0
    if function is None and len(callee) == 2 and callee[0] in scope:
        function, skipped = next(iter(methods(scope[callee[0]], callee[1])), None), 1
    is_users = is_a(function, types.FunctionType) and graph.is_users(function)
    return (function, skipped) if is_users else None


def _attribute(value: Any, name: str) -> Any:
    if graph.is_atom(value):
        return _MISSING
    found = graph.attributes(value).get(name, _MISSING)
    if found is _MISSING:
        for kind in filter(graph.is_users, type(value).__mro__):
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
