"""What a function reads besides its arguments: attributes of `self`, its closure, and globals.

Where its code hands `self` on, or does something with it that is not understood here, all of `self`
counts. So a misreading of the bytecode costs hits, and never gives a wrong result.
"""

from __future__ import annotations

import dis
import functools
import inspect
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from stoker.cache import hashing

MAX_FUNCTIONS = 200

_ATTRIBUTE_OPS = frozenset({"LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR"})
_NO_EFFECT = frozenset({"EXTENDED_ARG", "COPY", "DUP_TOP"})  # the last two begin `self.n += 1`
_REFLECTION = frozenset({"__dict__", "__getattribute__", "__reduce__", "__getstate__"})


class Input(NamedTuple):
    """One variable that a function reads."""

    label: str
    read: Callable[[Any], Any]  # given `self`
    is_global: bool = False  # then its name alone tells it from any other in the job


class Inputs:
    """The inputs of a function, and of the user's functions and methods that it names."""

    def __init__(self, function: Any, owner: type | None) -> None:
        """`owner` is the class of `self`, if the function is a method."""
        self.variables: dict[str, Input] = {}
        self.code: list[Any] = [owner and hashing.name_of(owner)]
        self.increments = False  # whether any of that code has a `+=`
        self._owner = owner
        self._visited: set[tuple[Any, bool]] = set()
        self._add_function(function, is_method=owner is not None)

    def _add(self, label: str, read: Callable[[Any], Any], *, is_global: bool = False) -> None:
        if not is_global and label in self.variables and not label.startswith("self"):
            label += f" #{len(self.variables)}"  # two closures of one function
        self.variables.setdefault(label, Input(label, read, is_global))

    def _add_function(self, function: Any, *, is_method: bool) -> None:
        function = hashing.undecorated(function)
        if (function, is_method) in self._visited:
            return
        self._visited.add((function, is_method))
        code = function.__code__
        steps = [step for each in hashing.nested_code(code) for step in _instructions(each)]
        self.code.append((hashing.name_of(function), code))
        if is_method:
            self._add_attributes(code, steps)
        if not hashing.is_users(code.co_filename) and len(self._visited) > 1:
            return
        self.increments |= any(
            step.argrepr in ("+=", "add_") or step.opname == "INPLACE_ADD" for step in steps
        )
        attributes = dict.fromkeys(step.argval for step in steps if step.opname in _ATTRIBUTE_OPS)
        name = function.__qualname__
        for field in ("__defaults__", "__kwdefaults__"):
            if defaults := getattr(function, field):
                for place in defaults if isinstance(defaults, dict) else range(len(defaults)):
                    read = functools.partial(defaults.__getitem__, place)
                    self._add_value(f"default {place} of {name}", read, attributes)
        for variable, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            read = functools.partial(hashing.contents, cell)
            self._add_value(f"{variable} in {name}", read, attributes)
        space = function.__globals__
        module = hashing.name_of(function)[0]
        for variable in dict.fromkeys(s.argval for s in steps if s.opname.endswith("_GLOBAL")):
            if variable in space:
                read = functools.partial(space.get, variable)
                self._add_value(f"{module}.{variable}", read, attributes, is_global=True)

    def _add_value(
        self, label: str, read: Callable[[], Any], attributes: Any, *, is_global: bool = False
    ) -> None:
        value = read()
        if type(value) is types.FunctionType and len(self._visited) < MAX_FUNCTIONS:
            function = hashing.undecorated(value)
            if hashing.is_users(function.__code__.co_filename):
                self.code.append((label, hashing.name_of(function)))
                return self._add_function(function, is_method=False)
        is_module = isinstance(value, types.ModuleType)
        if not (is_module or isinstance(value, type | types.BuiltinFunctionType)):
            return self._add(label, lambda _: read(), is_global=is_global)
        if not is_module and not isinstance(value, type) and not _is_unbound(value):
            return self._add(label, lambda _: read(), is_global=is_global)
        self.code.append((label, value))
        home = value if is_module else inspect.getmodule(value)
        is_main = getattr(home, "__name__", "__main__") == "__main__"
        if not (is_main or hashing.is_users(getattr(home, "__file__", None))):
            return
        if (value, False) not in self._visited and (is_module or isinstance(value, type)):
            for name in attributes:
                member = vars(value).get(name)
                if name in vars(value) and not isinstance(member, types.ModuleType):
                    self._add_member(value, name, f"{value.__name__}.{name}", attributes)

    def _add_member(self, holder: Any, name: str, label: str, attributes: Any) -> None:
        """A setting or a function in one of the user's modules or classes."""
        if (label, True) in self._visited:
            return
        self._visited.add((label, True))
        functions = list(_functions_in(vars(holder)[name]))
        for function in functions if isinstance(holder, type) else ():
            self._add_function(function, is_method=False)
        if not (functions and isinstance(holder, type)):
            read = functools.partial(getattr, holder, name, None)
            self._add_value(label, read, attributes, is_global=True)

    def _add_attributes(self, code: types.CodeType, steps: list[dis.Instruction]) -> None:
        owner = self._owner
        assert owner is not None
        names = _attributes_of_self(code, steps)
        is_dynamic = hasattr(owner, "__getattr__") or issubclass(owner, dict | list | tuple)
        if names is None or is_dynamic or not _REFLECTION.isdisjoint(names):
            self._add("self", lambda instance: instance)
            return
        for name in names:
            members = [vars(base)[name] for base in owner.__mro__ if name in vars(base)]
            for member in members:
                for function in _functions_in(member):
                    self._add_function(function, is_method=not isinstance(member, staticmethod))
            is_opaque = (
                members and hasattr(members[0], "__get__") and not any(_functions_in(members[0]))
            )
            if is_opaque and not isinstance(
                members[0], types.MemberDescriptorType | types.GetSetDescriptorType
            ):
                self._add("self", lambda instance: instance)  # such as a method under lru_cache
            elif members and any(_functions_in(members[0])):
                # An instance can have a value of its own in a method's place.
                self._add(f"self.{name}", functools.partial(_own_attribute, name))
            else:
                self._add(f"self.{name}", functools.partial(_attribute, name))


def _is_unbound(builtin: Any) -> bool:
    return builtin.__self__ is None or isinstance(builtin.__self__, types.ModuleType | type)


def _attribute(name: str, instance: Any) -> Any:
    return getattr(instance, name, None)


def _own_attribute(name: str, instance: Any) -> Any:
    return getattr(instance, "__dict__", {}).get(name)


def _functions_in(member: Any) -> Iterator[Any]:
    """The Python functions that run when this member of a class is read or called."""
    if isinstance(member, property):
        member = member.fget
    elif isinstance(member, functools.cached_property):
        member = member.func
    elif isinstance(member, staticmethod | classmethod):
        member = member.__func__
    if type(member) is types.FunctionType:
        yield member


def _instructions(code: types.CodeType) -> list[dis.Instruction]:
    return [step for step in dis.get_instructions(code) if step.opname not in _NO_EFFECT]


def _attributes_of_self(code: types.CodeType, steps: list[dis.Instruction]) -> list[str] | None:
    """None if the code does anything with its first argument but get and set attributes."""
    if not code.co_argcount:
        return None
    own = code.co_varnames[0]
    names = []
    for step, following in zip(steps, steps[1:], strict=False):  # noqa: RUF007
        if step.opname == "LOAD_SUPER_ATTR" or (step.opname, step.argval) == (
            "LOAD_GLOBAL",
            "super",
        ):
            reads = _ATTRIBUTE_OPS | {"LOAD_SUPER_ATTR"}
            names += [each.argval for each in steps if each.opname in reads]
        if step.opname == "LOAD_GLOBAL" and step.argval in ("locals", "eval", "exec", "vars"):
            return None
        if "LOAD_FAST" not in step.opname and step.opname != "LOAD_DEREF":
            continue
        # Newer Pythons load two variables in one instruction.
        *earlier, last = step.argval if isinstance(step.argval, tuple) else (step.argval,)
        if own in earlier:
            return None
        if last == own and following.opname in _ATTRIBUTE_OPS:
            names.append(following.argval)
        elif last == own and following.opname != "LOAD_SUPER_ATTR":
            return None
    return list(dict.fromkeys(names))
