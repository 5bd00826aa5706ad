"""Reads a function's bytecode for what it does to the things it names.

Bytecode, because notebooks and `python -c` have no source file. The reading is linear and
approximate: it follows a chain such as `self.shards[0].next()`, also through a local variable.
"""

from __future__ import annotations

import dis
import functools
import sys
import types
from collections import Counter
from dataclasses import dataclass, field

# A chain starts at a variable. Each later step is an attribute's name, or one of these.
Chain = tuple[str, ...]
ITEM = "[]"
STORE = "<store>"  # assigned to
ADVANCE = "<advance>"  # assigned a value that is computed from itself
ARGUMENT = "<argument>"  # used as a subscript, handed to a call, or returned
NEXT = "<next>"
LOOP = "<loop>"

_LOADS = ("LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL", "LOAD_NAME")
_TESTS = ("COMPARE_OP", "IS_OP")
_CALLS = ("CALL", "CALL_KW", "CALL_METHOD", "CALL_FUNCTION", "CALL_FUNCTION_KW")
_NO_EFFECT = ("PRECALL", "KW_NAMES", "NOP", "EXTENDED_ARG", "RESUME", "MAKE_CELL", "NOT_TAKEN")
_LONGEST_CHAIN = 8


@dataclass
class Reading:
    chains: set[Chain] = field(default_factory=set)
    # Loads of each variable, less those that only test it, put it in an error, or hand it on.
    real_uses: Counter[str] = field(default_factory=Counter)
    handed_on: list[tuple[str, Chain, int]] = field(default_factory=list)  # to a callee, as nth


@functools.lru_cache(maxsize=1024)
def read(code: types.CodeType) -> Reading:
    return _Reader(code).run()


class _Reader:
    def __init__(self, code: types.CodeType) -> None:
        self._code = code
        self._reading = Reading()
        self._stack: list[Chain | None] = []
        self._aliases: dict[str, Chain] = {}
        self._in_raise = False
        self._has_branched = False
        self._overwritten: set[str] = set()

    def run(self) -> Reading:
        instructions = list(dis.get_instructions(self._code))
        starts = dict(dis.findlinestarts(self._code))
        lines, line = [], None
        for instruction in instructions:
            line = starts.get(instruction.offset, line)
            lines.append(line)
        steps = list(zip(instructions, lines, strict=True))
        raising = {line for step, line in steps if step.opname == "RAISE_VARARGS"}
        assertions = {line for step, line in steps if "ASSERT" in step.opname}
        for instruction, line in steps:
            self._in_raise = line in raising or line in assertions
            self._step(instruction)
        for constant in self._code.co_consts:
            if isinstance(constant, types.CodeType):
                self._include(constant)
        return self._reading

    def _include(self, nested: types.CodeType) -> None:
        inner = read(nested)
        for root, *steps in inner.chains:
            if root not in nested.co_varnames:
                self._reading.chains.add((*self._aliases.get(root, (root,)), *steps))
        self._reading.real_uses.update(nested.co_freevars)

    def _pop(self) -> Chain | None:
        return self._stack.pop() if self._stack else None

    def _extend(self, chain: Chain | None, step: str) -> Chain | None:
        if chain is None or len(chain) > _LONGEST_CHAIN:
            return None
        self._reading.chains.add((*chain, step))
        return (*chain, step)

    def _discount(self, chain: Chain | None) -> None:
        if chain is not None and len(chain) == 1 and self._counts(chain[0]):
            self._reading.real_uses[chain[0]] -= 1

    def _counts(self, name: str) -> bool:
        return not self._in_raise and name not in self._overwritten

    def _step(self, instruction: dis.Instruction) -> None:
        name, argument = instruction.opname, instruction.argval
        if name in _NO_EFFECT:
            return
        effect = dis.stack_effect(instruction.opcode, instruction.arg, jump=False)
        if name == "STORE_FAST_LOAD_FAST":
            self._store(argument[0])
            self._load(argument[1])
        elif name.startswith(_LOADS) and name != "LOAD_FAST_AND_CLEAR":
            names = argument if isinstance(argument, tuple) else (argument,)
            for variable in names:
                self._load(variable)
            self._stack += [None] * (effect - len(names))
        elif name in ("STORE_FAST", "STORE_DEREF", "STORE_GLOBAL"):
            self._store(argument, local=name == "STORE_FAST")
        elif name in ("LOAD_ATTR", "LOAD_METHOD"):
            self._stack += [self._extend(self._pop(), argument)] + [None] * effect
        elif name == "STORE_ATTR":
            self._store_in(self._extend(self._pop(), argument), self._pop())
        elif name == "BINARY_SUBSCR" or (name == "BINARY_OP" and instruction.argrepr == "[]"):
            self._extend(self._pop(), ARGUMENT)
            self._stack.append(self._extend(self._pop(), ITEM))
        elif name in ("STORE_SUBSCR", "BINARY_SLICE"):
            self._subscript(name)
        elif name.startswith(("BINARY_", "INPLACE_")):
            right, left = self._pop(), self._pop()
            operand = left if left is not None and len(left) > 1 else right
            self._stack.append(operand if operand is not None and len(operand) > 1 else None)
        elif name in _TESTS:
            self._discount(self._pop())
            self._discount(self._pop())
            self._stack.append(None)
        elif name in _CALLS:
            self._call(instruction, effect)
        else:
            self._shuffle(instruction, effect)

    def _load(self, name: str) -> None:
        if self._counts(name):
            self._reading.real_uses[name] += 1
        self._reading.chains.add((name,))
        self._stack.append(self._aliases.get(name, (name,)))

    def _store(self, name: str, *, local: bool = True) -> None:
        value = self._pop()
        if not self._has_branched:
            self._overwritten.add(name)
        if value is not None and len(value) > 1:
            self._aliases[name] = value
        else:
            self._aliases.pop(name, None)
        if not local:
            self._extend((name,), STORE)

    def _store_in(self, target: Chain | None, value: Chain | None) -> None:
        self._extend(target, STORE)
        if target == value:
            self._extend(target, ADVANCE)

    def _subscript(self, name: str) -> None:
        for _ in range(2 if name == "BINARY_SLICE" else 1):
            self._extend(self._pop(), ARGUMENT)
        container = self._pop()
        if name == "BINARY_SLICE":
            self._stack.append(container)
        else:
            self._extend(container, "__setitem__")
            self._pop()

    def _call(self, instruction: dis.Instruction, effect: int) -> None:
        count = instruction.arg or 0
        if sys.version_info[:2] == (3, 11):  # which books the arguments on PRECALL
            effect -= count
        taken = [self._pop() for _ in range(1 - effect)][::-1]
        if instruction.opname.endswith("_KW"):
            taken.pop()
        head, arguments = taken[: len(taken) - count], taken[len(taken) - count :]
        callee = next(filter(None, head), None)
        for place, chain in enumerate(arguments):
            self._extend(chain, NEXT if callee == ("next",) and place == 0 else ARGUMENT)
            if chain and callee and len(chain) == 1 and self._counts(chain[0]):
                self._discount(chain)
                self._reading.handed_on.append((chain[0], callee, place))
        passes_through = callee in (("enumerate",), ("iter",)) and arguments
        self._stack.append(arguments[0] if passes_through else None)

    def _shuffle(self, instruction: dis.Instruction, effect: int) -> None:
        name, stack = instruction.opname, self._stack
        depth = {"DUP_TOP": 1, "ROT_TWO": 2}.get(name, instruction.arg or 0)
        self._has_branched |= "JUMP" in name or name == "FOR_ITER"
        if name in ("COPY", "DUP_TOP") and len(stack) >= depth:
            stack.append(stack[-depth])
            if stack[-1] is not None and len(stack[-1]) == 1 and self._counts(stack[-1][0]):
                self._reading.real_uses[stack[-1][0]] += 1
        elif name in ("SWAP", "ROT_TWO") and len(stack) >= depth:
            stack[-1], stack[-depth] = stack[-depth], stack[-1]
        elif name in ("GET_ITER", "GET_YIELD_FROM_ITER"):
            self._extend(self._pop(), LOOP)
            stack.append(None)
        elif effect > 0:
            stack += [None] * effect
        else:
            taken = [self._pop() for _ in range(-effect)]
            if name == "RETURN_VALUE":
                self._extend(taken[0], ARGUMENT)
            if not name.startswith(("POP_", "STORE_", "RETURN", "JUMP", "END_", "DELETE_")):
                taken.append(self._pop())
                stack.append(None)
                if name.startswith(("BUILD_", "FORMAT_")):
                    for chain in taken:
                        self._extend(chain, ARGUMENT)
