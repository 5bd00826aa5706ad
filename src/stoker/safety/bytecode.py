"""Reads a function's bytecode for what it does to the things it names.

Bytecode, because notebooks and `python -c` have no source file. The reading is linear and
approximate. It follows a chain such as `self.shards[0].next()`, also through a local variable, and
it follows each argument into whatever is computed from it.
"""

from __future__ import annotations

import dis
import functools
import sys
import types
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

# A chain starts at a variable. Each later step is an attribute's name, or one of these.
Chain = tuple[str, ...]
ITEM = "[]"  # for a key that is a literal string, the step is that string in brackets
STORE = "<store>"  # assigned to
ADVANCE = "<advance>"  # assigned a value that is computed from itself
ARGUMENT = "<argument>"  # used as a subscript, handed to a call, or returned
SUBSCRIPT = "<subscript>"  # chooses an item to read
LENGTH = "<length>"
SEEKS = "<seeks>"  # in any way but the next
WRAPS = "<wraps>"  # seek(0) under a condition, as at the end of a file
CALLED = "<called>"  # called with arguments
NEXT = "<next>"
LOOP = "<loop>"
SUPER = "<super>"  # starts a chain, in place of a variable

_LOADS = ("LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL", "LOAD_NAME")
_CALLS = ("CALL", "CALL_KW", "CALL_METHOD", "CALL_FUNCTION", "CALL_FUNCTION_KW")
_NO_EFFECT = ("PRECALL", "KW_NAMES", "NOP", "EXTENDED_ARG", "RESUME", "MAKE_CELL", "NOT_TAKEN")
_ONLY_POPS = ("POP_", "JUMP", "END_", "DELETE_", "RAISE", "RERAISE", "RETURN")
_OPERATORS = ("BINARY_", "INPLACE_", "UNARY_", "TO_BOOL", "IS_OP", "BUILD_", "FORMAT_", "CONVERT_")
_CONVERSIONS = frozenset({"int", "abs", "str", "float", "tensor", "as_tensor", "isinstance"})
_ONLY_LOOKING = frozenset(
    {"print", "is_tensor", "log", "debug", "info", "warn", "warning", "error"}
)
_NEW_SUBSCRIPT = ("BINARY_OP", "[]")  # from Python 3.14
_MAX_CHAIN = 8


@dataclass
class CodeReading:
    """What one function does, as far as its bytecode shows."""

    chains: set[Chain] = field(default_factory=set)
    # What becomes of each argument. One that is only tested, logged or raised is in none of these.
    selecting: set[str] = field(default_factory=set)  # is a subscript, or goes out of sight
    returned: set[str] = field(default_factory=set)
    handed_on: set[tuple[str, Chain, int]] = field(default_factory=set)  # to a callee, as its nth
    passed: set[tuple[Chain, Chain, int]] = field(default_factory=set)  # likewise, any chain
    imports: bool = False


class _Value(NamedTuple):
    """An entry of the simulated stack."""

    chain: Chain | None = None
    origins: frozenset[str] = frozenset()  # the arguments that it was computed from
    literal: str | None = None
    is_zero: bool = False


_UNKNOWN = _Value()


def _computed(values: Iterable[_Value], chain: Chain | None = None) -> _Value:
    return _Value(chain, frozenset().union(*(value.origins for value in values)))


@functools.lru_cache(maxsize=1024)
def read(code: types.CodeType) -> CodeReading:
    return _Interpreter(code).run()


def _item_step(keys: list[_Value]) -> str:
    return f"[{keys[0].literal}]" if keys and keys[0].literal else ITEM


def _example(self: Any, index: int) -> Any:
    self.count += 1
    self.file.seek(index)
    return next(self.rows), self.options["size"]


@functools.cache
def is_understood() -> bool:
    """Whether this Python's bytecode reads as expected."""
    found = read(_example.__code__)
    expected = [("count", ADVANCE), ("file", "seek"), ("rows", NEXT), ("options", "[size]")]
    return bool(found.handed_on) and all(("self", *chain) in found.chains for chain in expected)


def loops(code: types.CodeType) -> Iterator[set[str]]:
    """For each `while` loop, the names in its test and its body."""
    steps = list(dis.get_instructions(code))
    for step in steps:
        if "JUMP" in step.opname and isinstance(step.argval, int) and step.argval <= step.offset:
            body = [inner for inner in steps if step.argval <= inner.offset <= step.offset]
            if all(inner.opname != "FOR_ITER" for inner in body[:2]):
                yield {inner.argval for inner in body if isinstance(inner.argval, str)}


class _Interpreter:
    """A simulation of the stack, in one pass that ignores jumps."""

    def __init__(self, code: types.CodeType) -> None:
        self._code = code
        self._reading = CodeReading()
        self._stack: list[_Value] = []
        arguments = code.co_varnames[: code.co_argcount]
        self._locals = {name: _Value((name,), frozenset({name})) for name in arguments}
        self._compared: list[tuple[Chain, frozenset[str]]] = []
        self._has_branched = False

    def run(self) -> CodeReading:
        reading = self._reading
        for instruction in dis.get_instructions(self._code):
            if instruction.opname not in _NO_EFFECT:
                self._step(instruction)
        for constant in self._code.co_consts:
            if isinstance(constant, types.CodeType):
                self._include(constant)
        for chain, origins in self._compared:  # as in: while self.position < index
            if (*chain, STORE) in reading.chains:
                reading.selecting |= origins
        return reading

    def _include(self, nested: types.CodeType) -> None:
        for root, *steps in read(nested).chains:
            if root not in nested.co_varnames:
                self._reading.chains.add((*(self._variable(root).chain or (root,)), *steps))
        self._select(*map(self._variable, nested.co_freevars))

    def _variable(self, name: str) -> _Value:
        return self._locals.get(name, _Value((name,)))

    def _take(self, count: int) -> list[_Value]:
        return [self._stack.pop() if self._stack else _UNKNOWN for _ in range(count)][::-1]

    def _extend(self, value: _Value, step: str) -> _Value:
        if value.chain is None or len(value.chain) > _MAX_CHAIN:
            return _Value(None, value.origins)
        self._reading.chains.add((*value.chain, step))
        return _Value((*value.chain, step), value.origins)

    def _select(self, *values: _Value) -> None:
        self._reading.selecting |= _computed(values).origins

    def _step(self, instruction: dis.Instruction) -> None:
        name = instruction.opname
        argument = instruction.argval
        stack = self._stack
        effect = dis.stack_effect(instruction.opcode, instruction.arg, jump=False)
        names = argument if isinstance(argument, tuple) else (argument,)
        if name == "STORE_FAST_LOAD_FAST":
            self._store(names[0])
            self._load(names[1])
        elif name.startswith(_LOADS) and name != "LOAD_FAST_AND_CLEAR":
            stack += [_UNKNOWN] * (effect - len(names))  # the empty slot of a call to come
            for variable in names:
                self._load(variable)
        elif name.startswith(("STORE_FAST", "STORE_DEREF", "STORE_GLOBAL")):
            for variable in names:
                self._store(variable, local=name.startswith("STORE_FAST"))
        elif name in ("LOAD_ATTR", "LOAD_METHOD"):
            stack += [self._extend(self._take(1)[0], argument)] + [_UNKNOWN] * effect
        elif name == "LOAD_SUPER_ATTR":
            self._take(3)
            stack += [self._extend(_Value((SUPER,)), argument)] + [_UNKNOWN] * (effect + 2)
        elif name == "STORE_ATTR":
            self._store_attribute(argument)
        elif (
            name.endswith(("_SUBSCR", "Y_SLICE", "E_SLICE"))
            or (name, instruction.argrepr) == _NEW_SUBSCRIPT
        ):
            self._subscript(name)
        elif name in _CALLS:
            self._call(instruction, effect)
        else:
            self._compute(instruction, effect)

    def _load(self, name: str) -> None:
        self._reading.chains.add((name,))
        self._stack.append(self._variable(name))

    def _store(self, name: str, *, local: bool = True) -> None:
        (value,) = self._take(1)
        sources = [value, self._variable(name)] if self._has_branched else [value]
        is_alias = value.chain is not None and len(value.chain) > 1
        self._locals[name] = _computed(sources, value.chain if is_alias else (name,))
        if not local:
            self._extend(_Value((name,)), STORE)

    def _store_attribute(self, name: str) -> None:
        value, owner = self._take(2)
        target = self._extend(owner, name)
        self._extend(target, STORE)
        self._select(value)
        if target.chain == value.chain:
            self._extend(target, ADVANCE)

    def _subscript(self, name: str) -> None:
        container, *keys = self._take(3 if name.endswith("_SLICE") else 2)
        self._select(*keys)
        for key in keys:
            self._extend(key, ARGUMENT)
        if name.startswith("STORE_"):
            self._extend(container, "__setitem__")
            self._select(*self._take(1))
        elif name != "DELETE_SUBSCR":
            for key in keys:
                self._extend(key, SUBSCRIPT)
            self._stack.append(self._extend(container, _item_step(keys)))

    def _call(self, instruction: dis.Instruction, effect: int) -> None:
        count = instruction.arg or 0
        if sys.version_info[:2] == (3, 11):  # which books the arguments on PRECALL
            effect -= count
        taken = self._take(1 - effect)
        if instruction.opname.endswith("_KW"):
            taken.pop()
        head = taken[: len(taken) - count]
        arguments = taken[len(taken) - count :]
        callee = next((value.chain for value in head if value.chain), ("",))
        name = callee[-1]
        if name == "seek":
            wraps = self._has_branched and [value.is_zero for value in arguments] == [True]
            self._extend(_Value(callee[:-1] or None), WRAPS if wraps else SEEKS)
        if callee == ("super",):
            self._stack.append(_Value((SUPER,)))
        elif name in _ONLY_LOOKING or name.endswith(("Error", "Exception", "StopIteration")):
            self._stack.append(_computed(arguments))
        elif callee in (("enumerate",), ("iter",)) and arguments:
            self._stack.append(arguments[0])
        elif callee == ("len",) and arguments:
            self._stack.append(_computed([self._extend(arguments[0], LENGTH)]))
        elif name == "choice" and len(arguments) == 1:
            self._stack.append(self._extend(arguments[0], ITEM))
        elif name == "values" and len(callee) > 1:
            self._stack.append(_computed(head, callee[:-1]))
        else:
            for place, value in enumerate(arguments):
                self._extend(value, NEXT if callee == ("next",) and place == 0 else ARGUMENT)
                self._extend(_Value(callee), CALLED)
                if value.chain is not None:
                    self._reading.passed.add((value.chain, callee, place))
                if name not in _CONVERSIONS:
                    self._reading.handed_on |= {(origin, callee, place) for origin in value.origins}
            item = None
            if name == "get" and arguments and callee[1:]:
                item = self._extend(_Value(callee[:-1]), _item_step(arguments)).chain
            self._stack.append(_computed(taken if name in _CONVERSIONS else head, item))

    def _compute(self, instruction: dis.Instruction, effect: int) -> None:
        name = instruction.opname
        stack = self._stack
        depth = {"DUP_TOP": 1, "ROT_TWO": 2}.get(name, instruction.arg or 0)
        self._reading.imports |= name == "IMPORT_NAME"
        self._has_branched |= "JUMP" in name or name == "FOR_ITER"
        if name in ("COPY", "DUP_TOP") and len(stack) >= depth:
            stack.append(stack[-depth])
        elif name in ("SWAP", "ROT_TWO") and len(stack) >= depth:
            stack[-1], stack[-depth] = stack[-depth], stack[-1]
        elif name == "RETURN_VALUE":
            self._reading.returned |= self._extend(self._take(1)[0], ARGUMENT).origins
        elif name.startswith(_ONLY_POPS):
            self._take(max(0, -effect))
        elif name == "COMPARE_OP":
            left, right = self._take(2)
            pairs = (left.chain, right.origins), (right.chain, left.origins)
            self._compared += [(chain, origins) for chain, origins in pairs if chain]
            stack.append(_computed([left, right]))
        elif name.startswith(_OPERATORS):
            self._operate(name, self._take(1 - effect))
        elif name in ("GET_ITER", "GET_YIELD_FROM_ITER"):
            (iterable,) = self._take(1)
            self._select(iterable)
            self._extend(iterable, LOOP)
            stack.append(_Value(iterable.chain and (*iterable.chain, ITEM)))
        elif name == "FOR_ITER":
            stack += stack[-1:] or [_UNKNOWN]
        elif name in ("LOAD_CONST", "LOAD_SMALL_INT") and type(instruction.argval) is int:
            stack.append(_Value(is_zero=not instruction.argval))
        elif name == "LOAD_CONST" and type(instruction.argval) is str:
            stack.append(_Value(literal=instruction.argval))
        elif name.startswith(("LOAD_", "PUSH_")):
            stack += [_UNKNOWN] * effect
        else:  # not understood, so whatever it takes may be used for anything
            taken = self._take(max(1, 1 - effect))
            self._select(*taken)
            stack += [_UNKNOWN] * (len(taken) + effect)

    def _operate(self, name: str, operands: list[_Value]) -> None:
        attributes = [value.chain for value in operands if value.chain and len(value.chain) > 1]
        is_arithmetic = name.startswith(("BINARY_", "INPLACE_"))
        if name.startswith("BUILD_"):
            for value in operands:
                self._extend(value, ARGUMENT)
        # A sum stands for the attribute in it, so that `self.n = self.n + 1` is seen to advance.
        chain = attributes[0] if is_arithmetic and attributes else None
        self._stack.append(_computed(operands, chain))
