"""Types, what is known of an expression, and the conversions that WGSL makes unasked."""

import math
import struct
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from shadegrad.core.dtypes import F32_MAX

INT, FLOAT = "an integer literal", "a float literal"
"""WGSL's abstract types: numbers without a suffix, which take their type from where they are used."""
INTEGERS, FLOATS = frozenset({"u32", "i32", INT}), frozenset({"f32", FLOAT})
NUMBERS = INTEGERS | FLOATS
# WGSL has 64 bits for an abstract integer, but GLSL has 32.
RANGES = {"u32": range(2**32), "i32": range(-(2**31), 2**31), INT: range(-(2**31), 2**32)}
# Half a unit above the largest f32, from where rounding gives infinity.
_F32_OVERFLOW = F32_MAX + 2.0**103


class RuleError(Exception):
    """A broken rule. The checker adds the line."""


class Type(NamedTuple):
    name: str
    scalar: str = ""
    """Of a scalar or a vector."""
    length: int = 1
    """0 for a buffer, whose length is not known."""
    item: "Type | None" = None
    """What an index gives."""
    members: tuple[tuple[str, "Type"], ...] = ()

    def __str__(self) -> str:
        return self.name


def vector(scalar: str, length: int = 1) -> Type:
    """The scalar itself for a length of 1."""
    if length == 1:
        return Type(scalar, scalar)
    return Type(f"vec{length}<{scalar}>", scalar, length, vector(scalar))


def array(item: Type, length: int) -> Type:
    return Type(f"array<{item}, {length}>", "", length, item)


BOOL, F32, I32, U32 = map(vector, ("bool", "f32", "i32", "u32"))
MATRIX = Type("mat4x4<f32>", "", 4, vector("f32", 4))
NOTHING = Type("no value")


class Value(NamedTuple):
    type: Type
    constant: bool = False
    numbers: tuple[Any, ...] | None = None
    """The components of a constant scalar or vector, where they are known."""
    text: Callable[[], str] = lambda: "..."
    """How the template spells it."""


def converts(source: Type, target: Type) -> bool:
    if source.name == INT:
        return target.name in NUMBERS
    return source == target or (source.name == FLOAT and target == F32)


def convert(value: Value, target: Type, what: str) -> Value:
    """The value as `target`, where `what` needs that."""
    if value.type == target:
        return value
    if not converts(value.type, target):
        raise RuleError(f"{what} must be {target}, not {value.type}{cure(value, target)}")
    if target.scalar in FLOATS:
        require_i32(value)
    return Value(target, value.constant, value.numbers and fitted(value.numbers, target.scalar), value.text)


def cure(value: Value, target: Type) -> str:
    """How to make a `target` of the value, as the end of a message."""
    source, text = value.type, value.text()
    if not (source.scalar and target.scalar):
        return ""
    if source.length == target.length:
        return f"; write {target}({text})" if target != BOOL else f"; compare it, as in ({text}) != 0"
    if source.length == 1:
        element = text if converts(source, vector(target.scalar)) else f"{target.scalar}({text})"
        return f"; write {target}({element})"
    return f"; choose components, as in .{'xyzw'[: target.length]}" if source.length > target.length else ""


def require_i32(value: Value) -> None:
    """For the uses of an abstract integer in which GLSL would take its top bit for a sign."""
    if value.type.name == INT and value.numbers and (number := value.numbers[0]) not in RANGES["i32"]:
        raise RuleError(f"{number} would be a negative i32 in GLSL; write {number}u or {number}.0")


def concrete(value: Value) -> Value:
    """An abstract value as the type that it has where nothing else decides."""
    target = {INT: I32, FLOAT: F32}.get(value.type.name)
    return convert(value, target, "") if target else value


def unify(values: Sequence[Value], what: str) -> list[Value]:
    """Scalars and vectors with one element type; each keeps its length."""
    order = ("f32", "i32", "u32", "bool", FLOAT, INT)
    scalar = min((value.type.scalar for value in values), key=order.index)
    for value in values:
        if not converts(vector(value.type.scalar), vector(scalar)):
            types = " and ".join(dict.fromkeys(each.type.name for each in values))
            if value.type.name == FLOAT:
                value, scalar = next(each for each in values if each.type.scalar == scalar), "f32"
            elif value.type.name == INT:
                value, scalar = next(each for each in values if each.type.scalar == scalar), "i32"
            raise RuleError(f"{what} cannot mix {types}{cure(value, vector(scalar, value.type.length))}")
    return [convert(value, vector(scalar, value.type.length), what) for value in values]


def fitted(numbers: Iterable[Any], scalar: str) -> tuple[Any, ...]:
    """Constants as this type holds them."""
    found = []
    for number in numbers:
        if scalar in RANGES and number not in RANGES[scalar]:
            name = "32 bits" if scalar == INT else scalar
            raise RuleError(f"the constant {number} does not fit in {name}; use another type or value")
        if scalar in FLOATS and not abs(number) < (_F32_OVERFLOW if scalar == "f32" else math.inf):
            raise RuleError(
                "this constant is not a finite f32; use LOWEST, minus_infinity() or from_bits(bits)"
            )
        if scalar == "f32":
            number = struct.unpack("f", struct.pack("f", number))[0]
        found.append(float(number) if scalar == FLOAT else number)
    return tuple(found)


def spread(value: Value, length: int) -> tuple[Any, ...]:
    """The known components, with a scalar repeated."""
    return (value.numbers or ()) * (length // value.type.length)


def fold(result: Type, function: Callable[..., Any] | None, *operands: Value) -> Value:
    """The result of a function of each component, which is computed if the operands are known."""
    constant = all(operand.constant for operand in operands)
    if not (function and all(operand.numbers for operand in operands)):
        return Value(result, constant)
    try:
        numbers = list(map(function, *(spread(operand, result.length) for operand in operands)))
    except (ValueError, ArithmeticError):
        numbers = [math.nan]
    return Value(result, constant, fitted(numbers, result.scalar))
