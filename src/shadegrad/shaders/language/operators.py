"""The operands that each operator takes, and its result."""

import operator as python
from collections.abc import Callable
from typing import Any

from shadegrad.shaders.language.expression_parser import COMPARISONS
from shadegrad.shaders.language.values import (
    BOOL,
    F32,
    INT,
    INTEGERS,
    MATRIX,
    NUMBERS,
    RANGES,
    RuleError,
    Value,
    concrete,
    convert,
    converts,
    cure,
    fold,
    require_i32,
    unify,
    vector,
)

_FUNCTIONS: dict[str, Callable[[Any, Any], Any]] = {
    "+": python.add,
    "-": python.sub,
    "*": python.mul,
    "/": lambda a, b: a / b if isinstance(a, float) else int(a / b),
    "%": python.mod,
    "&": python.and_,
    "|": python.or_,
    "^": python.xor,
    "<<": python.lshift,
    ">>": python.rshift,
    "<": python.lt,
    ">": python.gt,
    "<=": python.le,
    ">=": python.ge,
    "==": python.eq,
    "!=": python.ne,
    "&&": python.and_,
    "||": python.or_,
}


def _wrapped(number: Any, scalar: str) -> Any:
    """Arithmetic on u32 and i32 wraps round, between constants too."""
    if scalar not in ("u32", "i32"):
        return number
    low = RANGES[scalar].start
    return (number - low) % 2**32 + low


def unary(operator: str, value: Value) -> Value:
    kind, scalar = value.type, value.type.scalar
    if operator == "!":
        if scalar == "bool" and kind != BOOL:
            raise RuleError(f"GLSL has no '!' on vectors; write select({kind}(true), {kind}(false), ...)")
        return fold(BOOL, python.not_, convert(value, BOOL, "the operand of '!'"))
    if operator == "-" and scalar == "u32":
        raise RuleError(
            f"'-' cannot negate {kind}{cure(value, vector('i32', kind.length))}, or subtract from 0u"
        )
    if scalar not in (NUMBERS if operator == "-" else INTEGERS):
        raise RuleError(f"'{operator}' takes {'numbers' if operator == '-' else 'integers'}, not {kind}")
    return fold(kind, lambda x: _wrapped(-x if operator == "-" else ~x, scalar), value)


def binary(operator: str, left: Value, right: Value) -> Value:
    what = f"'{operator}'"
    if operator in ("&&", "||"):
        operands = [convert(value, BOOL, f"an operand of {what}") for value in (left, right)]
        return fold(BOOL, _FUNCTIONS[operator], *operands)
    if not (left.type.scalar and right.type.scalar):
        return _matrix(operator, left, right)
    if operator in ("<<", ">>"):
        return _shift(operator, left, right)
    left, right = unify((left, right), what)
    narrow, wide = sorted((left, right), key=lambda value: value.type.length)
    kind, scalar = wide.type, wide.type.scalar
    if operator in COMPARISONS and kind.length > 1:
        raise RuleError(f"{what} on vectors differs in GLSL; use less4 or equal4, or compare each component")
    if narrow.type != kind and (narrow.type.length > 1 or operator in "&|^"):
        raise RuleError(f"{what} cannot mix {left.type} and {right.type}{cure(narrow, kind)}")
    if scalar == "bool" and operator not in ("==", "!="):
        advice = {"&": "use && or select", "|": "use || or select", "^": "use !="}
        raise RuleError(f"{what} does not take {kind}; {advice.get(operator, 'convert it with u32(...)')}")
    if operator in "&|^" and scalar not in INTEGERS:
        raise RuleError(f"{what} takes integers, not {kind}; bitcast<u32>(...) gives a float's bits")
    if operator in COMPARISONS or operator in "/%":
        require_i32(left)
        require_i32(right)
    if operator in "/%" and scalar in INTEGERS:
        _check_division(left, right)
    if operator == "%" and scalar != "u32" and not (scalar == INT and _not_negative(left, right)):
        raise RuleError("'%' differs between WGSL and GLSL on signed values and floats; use u32")
    result, function = BOOL if operator in COMPARISONS else kind, _FUNCTIONS[operator]
    return fold(result, lambda a, b: _wrapped(function(a, b), result.scalar), left, right)


def _not_negative(*values: Value) -> bool:
    return all(number >= 0 for value in values for number in value.numbers or ())


def _check_division(left: Value, right: Value) -> None:
    if 0 in (right.numbers or ()):
        raise RuleError(f"division by {right.text()}, a constant zero; leave it out with {{% if %}}")
    if (left.numbers, right.numbers) == ((-(2**31),), (-1,)):
        raise RuleError("this constant quotient does not fit in i32")


def _shift(operator: str, left: Value, right: Value) -> Value:
    if left.type.scalar not in INTEGERS:
        raise RuleError(f"'{operator}' takes integers, not {left.type}")
    right = convert(right, vector("u32", left.type.length), f"the count of '{operator}'")
    if max(right.numbers or (0,)) > 31:
        raise RuleError(f"a shift by {right.text()} is past the 32 bits of a word; shift by 31 at most")
    if not right.constant:
        left = concrete(left)
    require_i32(left)
    return fold(left.type, _FUNCTIONS[operator], left, right)


def _matrix(operator: str, left: Value, right: Value) -> Value:
    other = right if left.type == MATRIX else left
    if MATRIX in (left.type, right.type):
        if other.type == MATRIX and operator in ("+", "-", "*"):
            return fold(MATRIX, None, left, right)
        if operator == "*" and converts(other.type, F32):
            return fold(MATRIX, None, left, right, convert(other, F32, "a factor"))
        if operator == "*" and other.type == MATRIX.item:
            return fold(other.type, None, left, right)
    raise RuleError(f"'{operator}' does not take {left.type} and {right.type}; apply it to their elements")
