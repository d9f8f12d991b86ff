"""The arguments that constructors and built-in functions take, and their results."""

import math
import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from shadegrad.shaders.language.values import (
    BOOL,
    F32,
    FLOAT,
    FLOATS,
    I32,
    INT,
    INTEGERS,
    MATRIX,
    NOTHING,
    NUMBERS,
    U32,
    RuleError,
    Type,
    Value,
    concrete,
    convert,
    cure,
    fitted,
    fold,
    require_i32,
    spread,
    unify,
    vector,
)


class Signature(NamedTuple):
    parameters: tuple[tuple[str, Type], ...]
    result: Type


def signature(result: Type, **parameters: Type) -> Signature:
    return Signature(tuple(parameters.items()), result)


_SIGNED = NUMBERS - {"u32"}
# Functions of each component: how many arguments they take, of which types, and their value.
_COMPONENTWISE: dict[str, tuple[int, frozenset[str], Callable[..., Any]]] = {
    **{
        name: (1, FLOATS, getattr(math, name))
        for name in ("ceil", "cos", "exp", "exp2", "floor", "log", "log2", "sin", "sqrt", "trunc")
    },
    "round": (1, FLOATS, round),
    "inverseSqrt": (1, FLOATS, lambda x: 1 / math.sqrt(x)),
    "abs": (1, _SIGNED, abs),
    "sign": (1, _SIGNED, lambda x: (x > 0) - (x < 0)),
    "min": (2, NUMBERS, min),
    "max": (2, NUMBERS, max),
    "step": (2, FLOATS, lambda edge, x: edge <= x),
    "clamp": (3, NUMBERS, lambda x, low, high: min(max(x, low), high)),
    "fma": (3, FLOATS, lambda a, b, c: a * b + c),
    "mix": (3, FLOATS, lambda a, b, t: a * (1 - t) + b * t),
}
_U32X4, _F32X2 = vector("u32", 4), vector("f32", 2)
_FIXED = {
    "transpose": signature(MATRIX, matrix=MATRIX),
    "pack2x16float": signature(U32, values=_F32X2),
    "unpack2x16float": signature(_F32X2, word=U32),
    "dot4I8Packed": signature(I32, a=U32, b=U32),
    "less4": signature(vector("bool", 4), a=_U32X4, b=_U32X4),
    "equal4": signature(vector("bool", 4), a=_U32X4, b=_U32X4),
    "workgroupBarrier": signature(NOTHING),
}
SUBGROUP_CALLS = {
    **dict.fromkeys(("subgroupAdd", "subgroupMax", "subgroupMin"), 1),
    **dict.fromkeys(("subgroupBroadcast", "subgroupShuffle", "subgroupShuffleXor"), 2),
}
ATOMIC = Type("atomic<u32>")
ATOMIC_POINTER = Type("the address of an atomic")
ATOMICS = {
    **dict.fromkeys(
        ("atomicAdd", "atomicAnd", "atomicOr", "atomicMax", "atomicExchange"),
        signature(U32, word=ATOMIC_POINTER, value=U32),
    ),
    "atomicLoad": signature(U32, word=ATOMIC_POINTER),
    "atomicStore": signature(NOTHING, word=ATOMIC_POINTER, value=U32),
}
_COUNTS = {"select": 3, "dot": 2, "all": 1, "any": 1, "extractBits": 3} | SUBGROUP_CALLS
BUILTINS = frozenset({*_COMPONENTWISE, *_FIXED, *ATOMICS, *_COUNTS})
NOT_IN_CONSTANTS = frozenset({"bitcast", "mix", "extractBits", *_FIXED} - {"dot4I8Packed"})
"""wgpu cannot compute these in the declaration of a constant."""
_LARGEST_SUBGROUP, _F16_MAX = 128, 65504


def _count(name: str, arguments: Sequence[Value], wanted: int, names: str = "") -> None:
    if len(arguments) != wanted:
        raise RuleError(f"{name} takes {wanted} argument{'s' * (wanted != 1)}{names}, not {len(arguments)}")


def call(name: str, function: Signature, arguments: Sequence[Value]) -> Value:
    if len(arguments) != len(function.parameters):
        listed = ", ".join(f"{parameter}: {kind}" for parameter, kind in function.parameters)
        _count(name, arguments, len(function.parameters), f" ({listed})" if listed else "")
    for (parameter, kind), argument in zip(function.parameters, arguments, strict=True):
        convert(argument, kind, f"the argument {parameter} of {name}")
    return Value(function.result)


def builtin(name: str, arguments: Sequence[Value]) -> Value:
    if function := _FIXED.get(name) or ATOMICS.get(name):
        result = call(name, function, arguments)
        if name == "pack2x16float" and max(map(abs, arguments[0].numbers or (0,))) > _F16_MAX:
            raise RuleError(f"pack2x16float takes constants up to {_F16_MAX}; f16_bits takes any")
        return fold(result.type, None, *arguments) if name == "dot4I8Packed" else result
    _count(name, arguments, _COUNTS.get(name) or _COMPONENTWISE[name][0])
    for argument in arguments:
        if not argument.type.scalar:
            raise RuleError(f"{name} takes scalars or vectors, not {argument.type}")
    if name in _COMPONENTWISE:
        return _componentwise(name, arguments)
    if name in SUBGROUP_CALLS:
        return _subgroup(name, arguments)
    if name == "select":
        return _select(*arguments)
    if name == "extractBits":
        return _extract_bits(*arguments)
    values = _alike(name, arguments, FLOATS if name == "dot" else frozenset({"bool"}))
    if values[0].type.length == 1:
        raise RuleError(f"{name} takes vectors, not {values[0].type}")
    return fold(F32 if name == "dot" else BOOL, None, *values)


def _alike(name: str, arguments: Sequence[Value], scalars: frozenset[str]) -> list[Value]:
    """The arguments as one type, whose elements are among `scalars`."""
    values = unify(arguments, name)
    kind = max((value.type for value in values), key=lambda each: each.length)
    if kind.name == INT and scalars == FLOATS:
        kind = vector(FLOAT)
    if kind.scalar not in scalars:
        allowed = [scalar for scalar in ("f32", "i32", "u32", "bool") if scalar in scalars]
        advice = cure(values[0], vector(allowed[0], values[0].type.length))
        raise RuleError(f"{name} takes {' or '.join(allowed)}, not {kind}{advice}")
    for value in values:
        require_i32(value)
    return [convert(value, kind, f"each argument of {name}") for value in values]


def _componentwise(name: str, arguments: Sequence[Value]) -> Value:
    _, scalars, function = _COMPONENTWISE[name]
    if name == "mix" and arguments[0].type.length > arguments[2].type.length == 1:
        values = [*_alike(name, arguments[:2], scalars), convert(arguments[2], F32, "the weight of mix")]
    else:
        values = _alike(name, arguments, scalars)
    if name == "clamp":
        bounds = zip(values[1].numbers or (), values[2].numbers or (), strict=False)
        if any(low > high for low, high in bounds):
            raise RuleError("the low bound of clamp is above the high one; write clamp(value, low, high)")
    return fold(values[0].type, function, *values)


def _select(if_false: Value, if_true: Value, condition: Value) -> Value:
    values = _alike("select", (if_false, if_true), NUMBERS | {"bool"})
    if not condition.constant:
        values = [concrete(value) for value in values]
    kind = values[0].type
    condition = convert(condition, vector("bool", kind.length), "the condition of select, which comes last,")
    return fold(kind, lambda no, yes, chosen: yes if chosen else no, *values, condition)


def _extract_bits(value: Value, *field: Value) -> Value:
    value = concrete(_alike("extractBits", (value,), INTEGERS)[0])
    offset, count = (convert(each, U32, "the offset and count of extractBits") for each in field)
    if offset.numbers and count.numbers and offset.numbers[0] + count.numbers[0] > 32:
        raise RuleError("the offset and count of extractBits must add up to 32 at most")
    return fold(value.type, None, value, offset, count)


def _subgroup(name: str, arguments: Sequence[Value]) -> Value:
    value = concrete(_alike(name, arguments[:1], NUMBERS)[0])
    for argument in arguments[1:]:
        if argument.type.name == INT:
            # wgpu would make it an i32, and refuse that.
            raise RuleError(f"the second argument of {name} must be u32{cure(argument, U32)}")
        lane = convert(argument, U32, f"the second argument of {name}")
        if name == "subgroupBroadcast" and not lane.constant:
            raise RuleError("subgroupBroadcast takes a constant lane; subgroupShuffle takes any")
        if lane.numbers and lane.numbers[0] >= _LARGEST_SUBGROUP:
            raise RuleError(f"the second argument of {name} must be below {_LARGEST_SUBGROUP}")
    return Value(value.type)


def bitcast(target: Type, arguments: Sequence[Value]) -> Value:
    _count("bitcast", arguments, 1)
    value = concrete(arguments[0])
    source = value.type
    if not {source.scalar, target.scalar} <= NUMBERS or source.length != target.length or source.length == 3:
        raise RuleError(f"cannot bitcast {source} to {target}; both must be 1, 2 or 4 numbers, and as many")
    if source == target:
        raise RuleError(f"{value.text()} is {target} already; leave the bitcast out")
    codes = {"f32": "f", "i32": "i", "u32": "I"}
    before, after = codes[source.scalar], codes[target.scalar]
    return fold(target, lambda number: struct.unpack(after, struct.pack(before, number))[0], value)


def construct(target: Type, arguments: Sequence[Value]) -> Value:
    name, first = target.name, arguments[0] if arguments else None
    if first is None:
        raise RuleError(f"GLSL has no {name}() without arguments; write out the zeros")
    if target.members:
        call(name, Signature(target.members, target), arguments)
    elif not target.scalar:
        assert target.item
        if not (target == MATRIX == first.type and len(arguments) == 1):
            elements = target == MATRIX and len(arguments) == 16
            _count(name, arguments, 16 if elements else target.length)
            for argument in arguments:
                convert(argument, F32 if elements else target.item, f"each argument of {name}")
    elif len(arguments) == 1 and first.type.scalar and first.type.length == target.length:
        return _conversion(target, first)
    else:
        return _from_components(target, arguments)
    return fold(target, None, *arguments)


def _conversion(target: Type, value: Value) -> Value:
    if target == F32:
        require_i32(value)
    if {value.type.scalar, target.scalar} == {"i32", "u32"}:
        return bitcast(target, (value,)) if target.length != 3 else fold(target, None, value)
    return fold(target, {"f32": float, "bool": bool}.get(target.scalar, int), value)


def _from_components(target: Type, arguments: Sequence[Value]) -> Value:
    given = sum(argument.type.length for argument in arguments)
    if given not in (1, target.length) or not all(argument.type.scalar for argument in arguments):
        types = ", ".join(argument.type.name for argument in arguments)
        wanted = "one scalar" + (f" or {target.length} components" if target.length > 1 else "")
        raise RuleError(f"{target} takes {wanted}, not ({types})")
    what = f"this argument of {target}"
    values = [convert(argument, vector(target.scalar, argument.type.length), what) for argument in arguments]
    if not all(value.numbers for value in values):
        return fold(target, None, *values)
    numbers = [number for value in values for number in spread(value, value.type.length)]
    return Value(target, True, fitted(numbers * (target.length // given), target.scalar))
