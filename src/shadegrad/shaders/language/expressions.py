"""Looks up names, and gives each expression its type."""

import difflib
import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

from shadegrad.core.launch import Shader
from shadegrad.shaders.language import calls, operators, syntax
from shadegrad.shaders.language.calls import Signature
from shadegrad.shaders.language.names import GENERICS, SCALARS
from shadegrad.shaders.language.values import (
    BOOL,
    FLOAT,
    FLOATS,
    INT,
    INTEGERS,
    MATRIX,
    NOTHING,
    U32,
    RuleError,
    Type,
    Value,
    array,
    cure,
    fitted,
    vector,
)
from shadegrad.shaders.tokens import Tokens

_INTEGER = re.compile(r"0x[0-9a-fA-F]+u|(0|[1-9]\d*)u?", re.ASCII)
_FLOAT = re.compile(r"(\d+\.\d*|\.\d+|\d+(?=[eE]))([eE][-+]?\d+)?f?", re.ASCII)
_ADVICE = {
    "tanh": "it is NaN for large arguments on some GPUs; use tanh4",
    "pow": "it is undefined for negative bases; use exp2 and log2",
    "float": "write f32(...)",
    "int": "write i32(...)",
    "uint": "write u32(...)",
    "barrier": "write workgroupBarrier()",
    "subgroup_lane": "give the Kernel subgroups=True",
}


@dataclass(eq=False, slots=True)
class Symbol:
    """What a name stands for."""

    name: str
    kind: str
    """That of its declaration, or function, struct, params, shared, input or output."""
    meaning: Value | Signature | Type
    origin: str = "the Kernel"


class Expressions:
    def __init__(self, tokens: Tokens, given: Iterable[Symbol], shader: Shader) -> None:
        self.tokens, self.shader = tokens, shader
        self.scopes = [{symbol.name: symbol for symbol in given}]
        self.symbols: dict[int, Symbol] = {}
        """What each `Name` and `Declaration` stands for, by the node's `id`."""
        self.numbers: dict[int, tuple[Any, ...] | None] = {}
        """The components of each constant expression, by the node's `id`."""
        self.builtins_called: set[str] = set()
        self.constant_kind = ""
        """const or private, while the value of such a declaration is checked."""
        self.skipped = False
        """A constant left side of && or || keeps this from being computed."""

    def lookup(self, name: str) -> Symbol | None:
        for scope in reversed(self.scopes):
            if name in scope:
                return scope[name]
        return None

    def unknown(self, name: str, problem: str, others: Iterable[str] = ()) -> str:
        if name in _ADVICE:
            return _ADVICE[name]
        accesses = {binding.name: binding.access for binding in self.shader.bindings}
        if accessor := re.fullmatch(r"(load|store)4?_(\w+)", name):
            verb, operand = accessor.groups()
            if (verb, accesses.get(operand)) in (("load", "write"), ("store", "read")):
                return f"{operand} is declared with {accesses[operand]}; update allows both loads and stores"
        return problem + _suggestion(name, [*others, *(known for scope in self.scopes for known in scope)])

    def type(self, node: syntax.TypeName) -> Type:
        name = node.name
        if name in SCALARS:
            return vector(name)
        if name not in GENERICS:
            symbol = self.lookup(name)
            if symbol and isinstance(symbol.meaning, Type):
                return symbol.meaning
            known = (
                "f32, u32, i32, bool, vec4<f32> and its like, mat4x4<f32>, an array, or a struct from above"
            )
            raise self.tokens.error(node.at, f"'{name}' is not a type of the subset; use {known}")
        assert node.item
        item = self.type(node.item)
        if node.length:
            length = self.value(node.length)
            if length.type.name not in INTEGERS or not length.numbers or length.numbers[0] < 1:
                raise self.tokens.error(node.at, "an array's length must be a constant integer above 0")
            return array(item, length.numbers[0])
        if item.name not in (("f32",) if name == "mat4x4" else SCALARS):
            raise self.tokens.error(node.at, f"{name} cannot hold {item}")
        return MATRIX if name == "mat4x4" else vector(item.name, int(name[3]))

    def value(self, node: syntax.Expression, needed: bool = True) -> Value:
        try:
            kind, constant, numbers, _ = self.evaluate(node)
            if needed and kind == NOTHING:
                raise RuleError(f"{self.tokens.text(node.at, node.end)} returns no value")
        except RuleError as error:
            raise self.tokens.error(node.at, str(error)) from None
        self.numbers[id(node)] = numbers
        return Value(kind, constant, numbers, partial(self.tokens.text, node.at, node.end))

    def evaluate(self, node: syntax.Expression) -> Value:
        match node:
            case syntax.Name():
                return self.named(node)
            case syntax.Literal():
                return _literal(node.text)
            case syntax.Chain():
                return self.chain(node)
            case syntax.Call():
                return self.call(node)
            case syntax.Member():
                return _member(self.value(node.base), node.name)
            case syntax.Index():
                return _element(self.value(node.base), self.value(node.index))
        assert isinstance(node, syntax.Unary)
        operand = self.value(node.operand)
        if node.operator != "&":
            return operators.unary(node.operator, operand)
        # GLSL's atomics take any u32, and a kernel with cooperative matrices is never WGSL.
        if operand.type != calls.ATOMIC and not (self.shader.matrices and operand.type == U32):
            raise RuleError("pointers are not in the subset; pass the value, and return the result")
        return Value(calls.ATOMIC_POINTER)

    def named(self, node: syntax.Name) -> Value:
        name, symbol = node.name, self.lookup(node.name)
        if symbol is None:
            raise RuleError(
                f"{name} is unknown: {self.unknown(name, 'it is not declared above, in this block')}"
            )
        if not isinstance(symbol.meaning, Value):
            raise RuleError(f"{name} is a {symbol.kind}, not a value; write {name}(...)")
        if symbol.kind in ("input", "output") and not self.tokens.origin(node.at).startswith("assembly/"):
            raise RuleError(f"reach {name} through its load_ and store_ functions")
        self.symbols[id(node)] = symbol
        return symbol.meaning

    def chain(self, node: syntax.Chain) -> Value:
        left, skipped = self.value(node.first), self.skipped
        for operator, operand in node.rest:
            self.skipped |= operator in ("&&", "||") and left.numbers == (operator == "||",)
            right = self.value(operand)
            if skipped and not left.constant:
                # `N > 0u && i / N > 1u` divides by nothing.
                right = right._replace(numbers=None)
            try:
                left = operators.binary(operator, left, right)
            except RuleError as error:
                raise self.tokens.error(operand.at, str(error)) from None
            left = Value(*left[:3], partial(self.tokens.text, node.first.at, operand.end))
        self.skipped = skipped
        return left

    def call(self, node: syntax.Call) -> Value:
        name, symbol = node.callee.name, self.lookup(node.callee.name)
        if not (symbol or name in calls.BUILTINS or name in SCALARS or node.callee.item):
            problem = "it is neither defined above nor a built-in of the subset"
            raise RuleError(f"cannot call {name}: {self.unknown(name, problem, calls.BUILTINS)}")
        arguments = [self.value(argument) for argument in node.arguments]
        if symbol and isinstance(symbol.meaning, Value):
            raise RuleError(f"cannot call {name}: the variable from {symbol.origin} hides it; rename that")
        if symbol and isinstance(symbol.meaning, Signature):
            return calls.call(name, symbol.meaning, arguments)
        if self.constant_kind and not self.is_folded(name, arguments):
            raise RuleError(f"not every compiler computes {name} in a constant; use let, inside a function")
        if name == "bitcast" and node.callee.item:
            return calls.bitcast(self.type(node.callee.item), arguments)
        if symbol or name not in calls.BUILTINS:
            return calls.construct(self.type(node.callee), arguments)
        if name in calls.SUBGROUP_CALLS and not self.shader.subgroups:
            raise RuleError(f"cannot call {name}: give the Kernel subgroups=True")
        self.builtins_called.add(name)
        return calls.builtin(name, arguments)

    def is_folded(self, name: str, arguments: list[Value]) -> bool:
        """Whether both compilers can compute this call in the declaration that is being checked."""
        if self.constant_kind == "const" and len(self.scopes) == 1:
            # glslang needs the value only here.
            floats = any(argument.type.scalar in FLOATS for argument in arguments)
            if name == "fma" or (name == "select" and not floats):
                return False
        return name not in calls.NOT_IN_CONSTANTS


def _suggestion(name: str, known: Iterable[str]) -> str:
    return "".join(
        f"; did you mean {near}?" for near in difflib.get_close_matches(name, sorted(known), 1, 0.75)
    )


def _literal(text: str) -> Value:
    if text in ("true", "false"):
        return Value(BOOL, True, (text == "true",))
    if _INTEGER.fullmatch(text) and len(text) < 100:
        scalar, number = "u32" if text[-1] == "u" else INT, int(text.rstrip("u"), 0)
        return Value(vector(scalar), True, fitted([number], scalar))
    if _FLOAT.fullmatch(text):
        scalar = "f32" if text[-1] == "f" else FLOAT
        return Value(vector(scalar), True, fitted([float(text.rstrip("f"))], scalar))
    raise RuleError(f"write numbers as 1, 1u, 0x1u or 1.0, not {text}")


def _member(base: Value, name: str) -> Value:
    kind = base.type
    if kind.members:
        members = dict(kind.members)
        if name not in members:
            advice = _suggestion(name, members) or f"; it has {', '.join(members)}"
            raise RuleError(f"{base.text()} has no member {name}{advice}")
        return Value(members[name], base.constant)
    if not (kind.scalar and kind.item):
        raise RuleError(f"{base.text()} is {kind}, which has no .{name}")
    letters = ("rgba" if name[0] in "rgba" else "xyzw")[: kind.length]
    if len(name) > 4 or not set(name) <= set(letters):
        raise RuleError(f"{kind} has no .{name}; write up to four of the letters {letters}")
    numbers = base.numbers and tuple(base.numbers[letters.index(letter)] for letter in name)
    return Value(vector(kind.scalar, len(name)), base.constant, numbers)


def _element(base: Value, index: Value) -> Value:
    kind = base.type
    if not kind.item:
        raise RuleError(f"{base.text()} is {kind}, which takes no index")
    if index.type.name not in INTEGERS:
        raise RuleError(f"an index must be u32 or i32, not {index.type}{cure(index, U32)}")
    if not index.numbers:
        return Value(kind.item, base.constant and index.constant)
    (at,) = index.numbers
    if at < 0 or 0 < kind.length <= at:
        raise RuleError(f"the index {at} is outside {base.text()}, whose indices are 0 to {kind.length - 1}")
    return Value(kind.item, base.constant, base.numbers and (base.numbers[at],))
