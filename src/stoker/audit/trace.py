"""Follows a method through the user's code, to the objects that it touches and how."""

from __future__ import annotations

import functools
import types
from collections import deque
from dataclasses import dataclass, field
from typing import Any

from stoker.audit import bytecode, graph
from stoker.audit.graph import is_a

_MOST_FUNCTIONS = 60
_MISSING = object()


@dataclass(eq=False)
class Touch:
    """A variable or attribute that the code reaches."""

    label: str
    value: Any
    owner: Any  # None for a variable
    verbs: set[str] = field(default_factory=set)  # methods called on it, and bytecode's marks


class Trace:
    def __init__(self) -> None:
        self.touches: dict[tuple[int, str], Touch] = {}
        self.names: set[str] = set()
        self._followed: set[tuple[int, int]] = set()

    @classmethod
    def of_methods(cls, owner: Any, label: str, *names: str) -> Trace:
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
            for function in (*methods(target, "__call__"), *methods(target, "forward")):
                self.follow(function, target, label)

    def follow(self, function: Any, owner: Any, label: str) -> None:
        if not is_a(function, types.FunctionType) or not graph.is_users(function):
            return
        visit = id(function), id(owner)
        if visit in self._followed or len(self._followed) >= _MOST_FUNCTIONS:
            return
        self._followed.add(visit)
        code = function.__code__
        bound = {code.co_varnames[0]: owner} if owner is not _MISSING and code.co_argcount else {}
        if is_a(wrapped := vars(function).get("__wrapped__"), types.FunctionType):
            self.follow(wrapped, owner, label)
        self.follow_code(code, graph.variables(function), bound, label)

    def follow_code(
        self, code: types.CodeType, variables: dict[str, Any], bound: dict[str, Any], label: str
    ) -> None:
        """`bound` holds `self`, and `variables` whatever else the code names."""
        for chain in sorted(bytecode.read(code).chains):
            self.names.update(chain)
            root, *steps = chain
            if root in bound:
                self._descend(bound[root], None, label, steps)
            elif root in variables and not is_a(variables[root], types.ModuleType):
                touch = self._touch(None, root, root, variables[root])
                self._descend(touch.value, touch, root, steps)

    def _touch(self, owner: Any, name: str, label: str, value: Any) -> Touch:
        key = id(value if owner is None else owner), name
        return self.touches.setdefault(key, Touch(label, value, owner))

    def _descend(self, value: Any, touch: Touch | None, label: str, steps: list[str]) -> None:
        if not steps:
            if touch is not None and callable(value):
                self.follow_callable(value, label)
            return
        step, rest = steps[0], steps[1:]
        if step == bytecode.ITEM and is_a(value, (list, tuple, dict, deque)):
            for key, item in graph.probe(value)[:1]:
                inner = self._touch(value, step, f"{label}[{key!r}]", item)
                self._descend(item, inner, inner.label, rest)
        elif (found := _attribute(value, step)) is not _MISSING or bytecode.STORE in rest:
            found = None if found is _MISSING else found
            inner = self._touch(value, step, f"{label}.{step}", found)
            self._descend(found, inner, inner.label, rest)
            return
        if touch is not None:
            touch.verbs.add(step)
        special = {bytecode.NEXT: "__next__", bytecode.LOOP: "__iter__"}
        for function in methods(value, special.get(step, step)):
            self.follow(function, value, label)

    def verbs_on(self, value: Any) -> set[str]:
        return {verb for t in self.touches.values() if t.value is value for verb in t.verbs}


def _attribute(value: Any, name: str) -> Any:
    if type(value) in graph.ATOMS:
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
            function = member.fget if is_a(member, property) else member
            if not is_a(function, types.FunctionType) or not graph.is_users(function):
                break
            found.append(function)
            if "super" not in function.__code__.co_names:
                break
    return found


def ignores_key(dataset: Any) -> bool:
    """Whether __getitem__ does nothing with its key but check it."""
    found = methods(dataset, "__getitems__") or methods(dataset, "__getitem__")
    return bool(found) and not _uses_argument(found[0], dataset, 0, depth=4)


def _uses_argument(function: types.FunctionType, owner: Any, place: int, depth: int) -> bool:
    code = function.__code__
    if depth == 0 or place + 1 >= code.co_argcount:
        return True
    name, reading = code.co_varnames[place + 1], bytecode.read(code)
    for variable, callee, callee_place in reading.handed_on:
        if variable == name:
            is_own_method = len(callee) == 2 and callee[0] == code.co_varnames[0]
            helpers = methods(owner, callee[1]) if is_own_method else []
            if not helpers or _uses_argument(helpers[0], owner, callee_place, depth - 1):
                return True
    return reading.real_uses[name] > 0
